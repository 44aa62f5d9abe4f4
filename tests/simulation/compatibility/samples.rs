//! What the files in `records/` hold. Every field and variant is in use, and neighbours differ, so that no swap hides.

use std::sync::Arc;

use rust_decimal::Decimal;

use anabranch_coordination::{
    Assignment, CatalogChange, Cleanup, ControlAction, Controls, HeldAs, Peer, PendingChange, Placement,
    SubscriptionSummary, TopologyEntry,
};
use anabranch_coordination::{
    ControlRequest, ProcessSubscription, ResetTo, Role, Subscription, TaskKey, TopologyIndex, Wipe, WorkerId,
};
use anabranch_engine::operator::repartition::{Content, Envelope, PackedRecord};
use anabranch_engine::record::{Duration, Number, Timestamp, Value, binary};
use anabranch_types::{
    AccumulatorCall, Description, FormatLevel, Input, Layout, LayoutId, Name, Offset, ProcessId, Progress, Watermark,
};
use anabranch_types::{OrderKey, Revision, Sizing, StageLayout, StateSignature, TimestampTracker, Topic, TopicId};

/// Each file's name, and its content as this release writes it at `level`.
pub fn encoded(level: FormatLevel) -> Vec<(String, Vec<u8>)> {
    let mut files = vec![
        ("group-report".into(), report().encode()),
        ("group-assignment".into(), assignment().encode()),
        ("progress".into(), anabranch_runtime::progress::encode(&progress(), level)),
    ];
    let mut stored = Vec::new();
    binary::write(&value(), &mut stored);
    for (name, content) in [
        ("clock", Content::Watermark(WATERMARK)),
        (
            "record",
            Content::Record(PackedRecord {
                time: -5,
                watermark_lead: 6,
                retraction: true,
                attachment: b"a",
                value: &stored,
            }),
        ),
        ("loaded", Content::Loaded),
        ("retired", Content::Retired { time: 7, attachment: b"b" }),
    ] {
        let mut bytes = Vec::new();
        Envelope { port: 1, task: 300, content, order: (name == "record").then_some(ORDER) }.encode(level, &mut bytes);
        files.push((format!("repartition-{name}"), bytes));
    }
    files.extend(catalog().into_iter().map(|(name, _, change)| (name.into(), change.encode().unwrap())));
    files
}

pub const WATERMARK: Watermark = Watermark { time: 1_748_764_800_000, idle: true, pending: 1_748_764_860_000 };
pub const ORDER: OrderKey =
    OrderKey { watermark: 1_748_764_700_000, topic: 2, partition: 301, offset: Offset(1 << 33) };

fn worker_id(worker: u16) -> WorkerId {
    WorkerId { process: ProcessId(0xfedc_ba98_7654_3210), worker }
}

fn task(partition: u32) -> TaskKey {
    TaskKey { topology: TopologyIndex(200), stage: 130, partition }
}

pub fn report() -> Subscription {
    let resets =
        [None, Some(ResetTo::Earliest), Some(ResetTo::Latest), Some(ResetTo::Time(-9))].map(ControlAction::Reset);
    let actions = [
        ControlAction::Pause,
        ControlAction::Resume,
        ControlAction::Restart,
        ControlAction::Skip,
        ControlAction::Purge,
        ControlAction::Resize,
    ];
    let request = |(id, action)| ControlRequest { id, topology: Name::new("sales"), incarnation: Some(77), action };
    let process = ProcessSubscription {
        name: "one".into(),
        url: Some("http://localhost:7420".into()),
        known: [LayoutId(1), LayoutId(u64::MAX)].into(),
        edits: [(LayoutId(2), [LayoutId(3)].into())].into(),
        may_lose: [LayoutId(4)].into(),
        retired: [LayoutId(5)].into(),
        overdue: [TopologyIndex(6)].into(),
        can_skip: [TopologyIndex(7)].into(),
        stored: [task(8)].into(),
        standbys: 9,
        standbys_of: [(LayoutId(10), 11)].into(),
        requests: (1000..).zip(actions.into_iter().chain(resets)).map(request).collect(),
    };
    let holds = [
        HeldAs::Running,
        HeldAs::Starting(None),
        HeldAs::Releasing,
        HeldAs::Standby(Some(12)),
        HeldAs::Warmup(Some(13)),
        HeldAs::FailedWarmup,
    ];
    let held = (0..).map(task).zip(holds).collect();
    Subscription {
        worker_id: worker_id(1),
        workers: 2,
        serial: 3,
        generation: Some(4),
        newcomer: true,
        held,
        process: Some(process),
    }
}

/// The answer to [`report`].
pub fn assignment() -> Assignment {
    Assignment {
        answers: Some(SubscriptionSummary { worker_id: worker_id(1), workers: 2, serial: 3, digest: 0, standbys: 141 }),
        catalog_end: Offset(500),
        tasks: (0..).map(task).zip([Role::Active, Role::Standby, Role::PromotingStandby, Role::Warmup]).collect(),
        rejoin: true,
        acceptable_lag: 10_000,
    }
}

pub fn progress() -> Progress {
    Progress {
        topic_id: TopicId(*b"0123456789abcdef"),
        next: Offset(1 << 40),
        watermark: Some(-2),
        upstream: vec![vec![WATERMARK, Watermark::START], vec![Watermark::END]],
        steps: vec![(Name::new("totals"), 3)],
        loaded: vec![(1, 400)],
        table: Some(u64::MAX - 5),
        held: vec![(Name::new("forth"), ORDER)],
        waiting: vec![(Name::new("streak"), 500)],
        timestamps: TimestampTracker { have_agreed: true, credit: 8, records_ahead: 600, highest_ahead: Some(-7) },
        skipped: vec![(Offset(9), Offset(11))],
        timing_dependent: vec![Name::new("quiet")],
        finished: Some(12),
        followed: vec![(1, 400, 12)],
        open: vec![anabranch_types::OpenWork { step: Name::new("visits"), from: -4, first_waiting: Some(13) }],
        filled: vec![14],
        scan: Some(Box::new(anabranch_types::RowScan {
            build: Name::new("revenue@2"),
            duty: anabranch_types::Duty::Publish,
            next: Some((Name::new("totals"), vec![0, 15])),
            is_complete: false,
            counts: anabranch_types::PublishCounts { written: 16, deleted: 17, left: 18, failures: 19 },
        })),
        catch_up: Some(anabranch_types::CatchUp::To(20)),
        redriven: None,
    }
}

/// One of each type.
pub fn value() -> Value {
    let items = vec![
        Value::Null,
        Value::Bool(false),
        Value::Bool(true),
        Value::Int(i64::MIN),
        Value::Double(0.1),
        Number::parse(b"1.50e400").unwrap(),
        Value::Decimal(Decimal::new(-1250, 3)),
        Value::text("é"),
        Value::Bytes([0, 255].into()),
        Value::Timestamp(Timestamp::from_nanos(1_748_764_800_000_000_001).unwrap()),
        Value::Duration(Duration::from_nanos(-1_500_000_000).unwrap()),
        Value::Optional(None),
        Value::Optional(Some(Value::Int(1).into())),
    ];
    Value::Map(vec![("z".into(), Value::List(items.into())), ("a".into(), Value::Int(2))].into())
}

/// Each with its file's name, and how its record's key begins.
pub fn catalog() -> Vec<(&'static str, &'static str, CatalogChange)> {
    let (name, step) = (Name::new("sales"), Name::new("totals"));
    let [kind, keyed_by, partitioned_by, window] = ["aggregate", "value.shop", "key", "tumbling"].map(String::from);
    let signature = StateSignature { kind, keyed_by, partitioned_by, window };
    let generator = Input::Generator { source: Name::new("ticks"), partitions: 3 };
    let stage = StageLayout {
        inputs: [Input::Topic(Topic::new("orders")), generator, Input::Repartition(Name::new("back"))].into(),
        feeds: [Name::new("forth")].into(),
        state: [(step.clone(), signature.clone())].into(),
    };
    let layout = Layout { topology: name.clone(), stages: [(Name::new("orders"), stage)].into(), logic: None };
    let call = AccumulatorCall { function: "sum".into(), arguments: "value.total".into() };
    let accumulators = [(step.clone(), [("total".into(), vec![call])].into())].into();
    let sizing = Arc::new(Sizing { topics: [(Topic::new("orders"), 2)].into(), tasks: [(step.clone(), 3)].into() });
    let placements = vec![
        Placement { active: worker_id(0), standbys: Vec::new(), is_pending: false },
        Placement { active: worker_id(1), standbys: vec![worker_id(2)], is_pending: true },
    ];
    let entry = TopologyEntry {
        target: Some(vec![placements]),
        seen: [LayoutId(1), LayoutId(2)].into(),
        refused: [(LayoutId(3), [(step.clone(), "its window changes".into())].into())].into(),
        retained_state: [(Name::new("old"), (signature, 4))].into(),
        next: Some(PendingChange {
            layout: LayoutId(2),
            sizing: sizing.clone(),
            wipe: Some(Wipe::Reset(Some(ResetTo::Time(5)))),
            retains_state: true,
            is_stalled: false,
            awaits_resume: true,
            lost: Default::default(),
        }),
        cleanup: Some(Cleanup {
            changelogs: [step].into(),
            repartitions: [Name::new("forth")].into(),
            wipe: Some(Wipe::Purge),
        }),
        start: Some(ResetTo::Latest),
        controls: Controls { paused: true, restarts: 6, skips: 7 },
        handled: vec![1000, u64::MAX],
        ..TopologyEntry::new(name, 77, TopologyIndex(200), LayoutId(1), Sizing::clone(&sizing))
    };
    let peer = Peer { name: "one".into(), url: Some("http://localhost:7420".into()), workers: [0, 1].into() };
    // The digest version says how the revision was computed. It is data, and not part of the record's format.
    let mut description = serde_json::json!(Description::new(LayoutId(1), Revision(u64::MAX), accumulators));
    description["digest_version"] = 1.into();
    let description: Description = serde_json::from_value(description).unwrap();
    vec![
        ("catalog-layout", "layout/", CatalogChange::Layout(layout.into())),
        ("catalog-description", "description/0000000000000001", CatalogChange::Description(description.into())),
        ("catalog-topology", "topology/sales", CatalogChange::Topology(entry.into())),
        ("catalog-roster", "roster", CatalogChange::Roster([(worker_id(0).process, peer)].into())),
    ]
}
