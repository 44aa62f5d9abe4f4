//! This release takes over two applications that an earlier one stopped in mid-window.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::input::{self, Line, START};
use super::stopped::Stopped;
use super::{App, LIBRARY, SHOP, answers, extensions, generations, topologies};
use anabranch::{EventKind, Instance, InstanceBuilder, Query, Status};
use anabranch_coordination::{Catalog, CatalogChange, WarmupConfig};
use anabranch_engine::operator::repartition::{Content, Envelope, PackedRecord};
use anabranch_engine::state::Store;
use anabranch_log::clock::WallClock;
use anabranch_log::embedded::Embedded;
use anabranch_runtime::{DefinitionChange, Runtime, RuntimeConfig};
use anabranch_types::{Millis, Name, ProcessId};

const MINUTE: Millis = 60_000;
const DECADE: Millis = 3650 * 1440 * MINUTE;
const PATIENCE: Duration = Duration::from_secs(120);

/// Gives a copy of this `age` the rest of its input, lets `run` process it, and checks all output since the beginning.
async fn resume(age: Millis, run: impl AsyncFn(&Stopped)) {
    for fixtures in generations() {
        resume_from(&fixtures, age, &run).await;
    }
}

async fn resume_from(fixtures: &Path, age: Millis, run: &impl AsyncFn(&Stopped)) {
    let (fresh, copy) = (Stopped::since(fixtures, MINUTE).await, Stopped::since(fixtures, age).await);
    let mut output = fresh.output().await;
    if age == DECADE {
        // All other clean-up is due before this, and so has been done by the time that this input has gone.
        // Some records of `orders` are unread, so that one must stay.
        assert!(!copy.records("payments").await.is_empty());
        copy.client.set_retention("payments", Duration::from_secs(3600).into()).await.unwrap();
        let expiry = async {
            while !copy.records("payments").await.is_empty() {
                sleep(Duration::from_millis(200)).await;
            }
        };
        timeout(PATIENCE, expiry).await.expect("the old input never expired");
        for topic in copy.topics(|name| name.starts_with("out.")).await {
            let has_records = async |copy: &Stopped| !copy.records(&topic).await.is_empty();
            assert_eq!(has_records(&copy).await, has_records(&fresh).await, "`{topic}` has no retention");
        }
    }
    let rest = fs::read_to_string(copy.fixtures.join("rest.jsonl")).unwrap();
    let rest: Vec<Line> = rest.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    input::produce(&copy.client, &rest).await;

    timeout(PATIENCE, run(&copy)).await.expect("the applications never finished");

    output.extend(copy.output().await);
    answers::assert_same(
        &answers::lines(output.values()),
        &fs::read_to_string(copy.fixtures.join("answers.txt")).unwrap(),
    );
    // With another digest a table is read again, which the answers would not show.
    let tables = async |copy: &Stopped| -> BTreeMap<_, _> {
        copy.progress().await.into_iter().filter_map(|(key, progress)| Some((key, progress.table?))).collect()
    };
    let (before, after) = (tables(&fresh).await, tables(&copy).await);
    assert!(!before.is_empty() && before.iter().all(|(key, digest)| after[key] == *digest), "{before:?} {after:?}");
}

/// Runs `app` on its own state, `age` after it stopped. Gives the changelog offsets that it read, and how many states
/// it threw away.
async fn run_at(copy: &Stopped, app: App, process: ProcessId, age: Millis) -> (u64, usize) {
    let config = RuntimeConfig {
        app: Name::new(app.name),
        process,
        boot: 1,
        name: app.name.into(),
        url: None,
        instance_id: app.instance_id.map(String::from),
        workers: 1,
        session_timeout: Duration::from_secs(60),
        park_timeout: PATIENCE,
        memory_bytes: 64 << 20,
        standbys: 0,
        warmup_config: WarmupConfig { max_warmups: 0, acceptable_lag: 0 },
        schema_registry: None,
    };
    let store = Store::open(&copy.dir().join(app.home).join("store"), 8 << 20).unwrap();
    let clock = WallClock::Simulated { origin: Instant::now(), start: copy.stop.time + age };
    let mut runtime = Runtime::open(config, Embedded::open(copy.dir()).unwrap(), store, clock).await.unwrap();
    let (context, topologies) = (runtime.context.clone(), topologies(&copy.fixtures.join(app.folder)));
    let mut events = context.event_log.listen();
    context.change_definitions(
        topologies.iter().map(|topology| DefinitionChange::Define(topology.plan().clone())).collect(),
    );
    let _workers: JoinSet<()> = runtime.join().into_iter().collect();
    assert_eq!(context.idle().await.stuck, [""; 0]);
    let restored = restored(&context.instance.lock().status());
    assert!(runtime.stop().await);
    (restored, std::iter::from_fn(|| events.try_recv()).filter(|event| event.kind == EventKind::Corrupted).count())
}

fn restored(status: &Status) -> u64 {
    status.topologies.iter().flat_map(|topology| &topology.tasks).map(|task| task.restored).sum()
}

fn builder(copy: &Stopped, app: App) -> InstanceBuilder {
    Instance::builder(app.name).embedded(copy.dir()).workers(1).extensions(extensions())
}

async fn start(copy: &Stopped, builder: InstanceBuilder, app: App) -> Instance {
    let instance = builder.start().await.unwrap();
    for topology in topologies(&copy.fixtures.join(app.folder)) {
        instance.add_named_topology(topology).await.unwrap();
    }
    instance
}

#[tokio::test]
async fn a_minute_later_the_state_directory_is_used_and_no_changelog_is_read() {
    resume(MINUTE, async |copy| {
        assert_eq!(run_at(copy, SHOP, copy.stop.shop, MINUTE).await, (0, 0));
        assert_eq!(run_at(copy, LIBRARY, copy.stop.library, MINUTE).await, (0, 0));
    })
    .await;
}

/// No changelog has grown, so the state has missed no delete.
#[tokio::test]
async fn a_decade_later_it_is_still_used() {
    resume(DECADE, async |copy| {
        assert_eq!(run_at(copy, SHOP, copy.stop.shop, DECADE).await, (0, 0));
        assert_eq!(run_at(copy, LIBRARY, copy.stop.library, DECADE).await, (0, 0));
    })
    .await;
}

/// Runs both applications with empty state directories.
async fn rebuild(copy: &Stopped) {
    for app in [SHOP, LIBRARY] {
        let instance = start(copy, builder(copy, app).data_dir(copy.dir().join("elsewhere")), app).await;
        instance.until_idle().await.unwrap();
        assert!(restored(&instance.status()) > 0);
        instance.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn without_the_state_directory_the_changelogs_give_the_same_answers() {
    resume(MINUTE, async |copy| {
        rebuild(copy).await;
        // The old state is now behind, and its own date decides whether it may catch up.
        assert!(matches!(run_at(copy, LIBRARY, copy.stop.library, MINUTE).await, (1.., 0)));
        assert!(matches!(run_at(copy, SHOP, copy.stop.shop, DECADE).await, (1.., 1..)));
    })
    .await;
}

#[tokio::test]
async fn so_they_do_once_the_log_has_been_compacted_and_has_expired() {
    resume(DECADE, rebuild).await;
}

#[tokio::test]
async fn an_instance_keeps_its_identity_and_runs_its_saved_definitions_when_its_files_are_broken() {
    resume(MINUTE, async |copy| {
        let (folder, files) = (copy.dir().join("broken"), topologies(&copy.fixtures.join(SHOP.folder)));
        fs::create_dir(&folder).unwrap();
        files.iter().for_each(|topology| fs::write(folder.join(&topology.document().file), "{").unwrap());
        let shop = builder(copy, SHOP).instance_id("one").watch(folder).start().await.unwrap();
        let complaints = shop.until_idle().await.unwrap_err().to_string();
        assert!(complaints.lines().all(|line| line.starts_with("rejected")), "{complaints}");
        let library = start(copy, builder(copy, LIBRARY), LIBRARY).await;
        library.until_idle().await.unwrap();
        for (instance, process) in [(shop, copy.stop.shop), (library, copy.stop.library)] {
            assert_eq!(instance.status().process, process.to_string());
            instance.shutdown().await.unwrap();
        }
    })
    .await;
}

#[tokio::test]
async fn a_query_goes_on_from_its_cursor() {
    for fixtures in generations() {
        let copy = Stopped::since(&fixtures, MINUTE).await;
        let library = start(&copy, builder(&copy, LIBRARY), LIBRARY).await;
        library.until_idle().await.unwrap();
        let mut query = Query::default();
        (query.limit, query.cursor) = (Some(1), Some(copy.stop.cursor.clone()));
        let rows = library.query("calls", "items", query).await.unwrap().rows;
        assert_eq!((&*rows[0].key, rows[0].value.get()), ("i11", r#"{"orders":[5,17,29,41,53,65,77,89]}"#));
        library.shutdown().await.unwrap();
    }
}

#[tokio::test]
async fn the_catalog_has_each_layout_and_the_roster() {
    for fixtures in generations() {
        let (copy, mut catalog) = (Stopped::since(&fixtures, MINUTE).await, Catalog::default());
        for record in copy.records("shop.catalog").await {
            let change = CatalogChange::decode(record.key.as_deref().unwrap(), record.value.as_deref()).unwrap();
            assert_eq!(Some(change.key().into()), record.key);
            catalog.apply(change);
        }
        for topology in topologies(&copy.fixtures.join(SHOP.folder)) {
            let (mut plan, entry) = (topology.plan().clone(), catalog.entry(topology.plan().name()).unwrap());
            if fixtures.ends_with("v1") {
                plan = plan.without_logic().unwrap();
            }
            assert_eq!(entry.layout, plan.layout_id());
            assert_eq!(catalog.layout(entry.layout).unwrap().stages, plan.layout().stages);
            assert_eq!(catalog.description(entry.layout).unwrap().accumulators, plan.description().accumulators);
            assert!(entry.is_steady() && entry.placements().all(|(_, place)| place.active.process == copy.stop.shop));
        }
        assert_eq!(catalog.roster()[&copy.stop.shop].name, "one");
    }
}

/// The other tests would prove little without this.
#[tokio::test]
async fn every_step_has_state_and_repartition_records_are_unread() {
    for fixtures in generations() {
        let copy = Stopped::since(&fixtures, MINUTE).await;
        for topic in copy.topics(|name| name.contains(".changelog")).await {
            assert!(copy.records(&topic).await.iter().any(|record| record.value.is_some()), "{topic}");
        }

        let progress = copy.progress().await;
        for last in copy.records("orders").await.chunk_by(|a, b| a.partition == b.partition).filter_map(<[_]>::last) {
            assert!((START + 7 * MINUTE..START + 9 * MINUTE).contains(&last.time));
            for topology in ["events", "functions", "lookups", "windows"] {
                let progress = &progress[&format!("{topology}/orders/{}", last.partition)];
                assert_eq!((progress.next.0, progress.watermark), (last.offset + 1, Some(last.time)), "{topology}");
            }
        }

        let mut unread = BTreeSet::new();
        for topic in copy.topics(|name| name.starts_with("shop.") && name.contains(".repartition")).await {
            let [_, topology, step, ..] = topic.split('.').collect::<Vec<_>>()[..] else { panic!("{topic}") };
            for record in copy.records(&topic).await {
                let kind = match Envelope::decode(record.value.as_deref()).unwrap().content {
                    Content::Watermark(_) => "clock",
                    Content::Record(PackedRecord { retraction: false, .. }) => "record",
                    Content::Record(PackedRecord { retraction: true, .. }) => "retraction",
                    Content::Loaded => "loaded",
                    Content::Followed(_) => "followed",
                    Content::Retired { .. } => "retired",
                    Content::Handover { .. } => "handover",
                };
                let read = progress.get(&format!("{topology}/{topic}/{}", record.partition));
                if read.is_none_or(|read| read.next.0 <= record.offset) {
                    unread.insert(format!("{step} {kind}"));
                }
            }
        }
        for wanted in ["ever record", "days clock", "paid record", "all record", "busiest record", "shelves retraction"]
        {
            assert!(unread.contains(wanted), "{wanted} is not among {unread:?}");
        }
    }
}

#[tokio::test]
async fn records_wait_for_their_turn_in_the_second_generation() {
    let progress = Stopped::since(&generations()[1], MINUTE).await.progress().await;
    assert!(progress.values().any(|progress| !progress.waiting.is_empty()), "{progress:?}");
}
