//! Edits that must end at the new file's answer, on whole instances.
//!
//! Every scenario edits a topology of one made-up shop, and compares its outputs with a **fresh run**: the same file on
//! the same input, in an engine that has never seen another file. A failing scenario prints the instances' events, the
//! phases of each rebuild, and the catalog's entry.

mod checks;
mod defaults;
mod faults;
mod files;
mod lifecycle;
mod nine_edits;
mod outputs;
mod random_edits;
mod random_files;
mod refusals;

use std::ops::{Deref, DerefMut};

use fastrand::Rng;
use serde_json::{Value, json};

use super::*;
use anabranch::{EditPlan, InputRecord};
use anabranch_coordination::{Phase, TopologyEntry};
use anabranch_engine::in_memory::batches_of;
use anabranch_engine::operator::rows::Selection;
use anabranch_log::{Log, Position, TopicKind, TopicSpec};
use anabranch_runtime::{TaskStatus, TopologyStatus};
use anabranch_types::{Partition, Topic, partition_for};
use checks::{Table, table_of};
use files::*;

const PARTITIONS: u32 = 2;
const CUSTOMERS: u64 = 12;
const COUNTRIES: [&str; 4] = ["de", "fr", "it", "pl"];
/// The time of the first order. It is long before the wall clock, and every window of the scenarios starts at it.
const OPENING: Millis = 1_600_000_200_000;

/// A world with the shop's input topics: the events `orders` and `payments`, and the table `customers`.
struct Shop<'a> {
    world: &'a mut World,
    random: Rng,
    /// The topology that the checks look at.
    name: Name,
    /// All input so far, even if the log has deleted it.
    input: Vec<(Partition, InputRecord)>,
    /// How many orders there are. Order `n` is `n` seconds after the opening.
    orders: u64,
    /// Whether some records are dated before those that were sent earlier.
    is_disordered: bool,
    /// The phase that the trace last recorded.
    last_phase: Option<Phase>,
    /// B8: a rebuild was seen to go on without the old file.
    has_lost_old_file: bool,
}

/// Runs a scenario in which no instance has started yet.
fn in_empty_shop(seed: u64, scenario: impl AsyncFnOnce(&mut Shop)) {
    simulate(seed, async |world| {
        let (random, name) = (Rng::with_seed(seed), Name::new("shop"));
        let mut shop = Shop {
            world,
            random,
            name,
            input: Vec::new(),
            orders: 0,
            is_disordered: false,
            last_phase: None,
            has_lost_old_file: false,
        };
        shop.create_topic("customers", TopicKind::Rows).await;
        shop.create_topic("payments", TopicKind::Events).await;
        scenario(&mut shop).await;
    });
}

/// Runs a scenario in which the instances `a` and `b` have run `file` over 60 orders.
fn in_shop(file: &Topology, scenario: impl AsyncFnOnce(&mut Shop)) {
    in_empty_shop(1, async |shop| {
        shop.open(&["a", "b"], file).await;
        scenario(shop).await;
    });
}

/// The input.
impl Shop<'_> {
    /// A topic that exists keeps its kind.
    async fn create_topic(&self, topic: &str, kind: TopicKind) {
        let spec = TopicSpec::new(Topic::new(topic), PARTITIONS, kind);
        self.log.ensure_topics(&[spec]).await.unwrap().remove(0).unwrap();
    }

    fn event_time(&mut self) -> Millis {
        let is_delayed = self.is_disordered && self.random.u8(..5) == 0;
        OPENING + self.orders as Millis * 1000 - if is_delayed { self.random.i64(0..25_000) } else { 0 }
    }

    /// Writes a record that is no input of the fresh runs.
    async fn write(&mut self, topic: &str, key: &str, value: Option<String>) -> (Partition, InputRecord) {
        let info = self.log.describe_topics(&[Topic::new(topic)]).await.unwrap().remove(0).unwrap();
        let partition = Partition::new(&Topic::new(topic), partition_for(key.as_bytes(), info.partitions));
        let (key, value, time) = (Some(key.into()), value.map(String::into_bytes), Some(self.event_time()));
        let record = InputRecord { key, value, time, headers: Vec::new() };
        self.append_batches(&[(partition.clone(), batches_of([&record]).unwrap().remove(0))]).await;
        (partition, record)
    }

    async fn send(&mut self, topic: &str, key: &str, value: Option<Value>) {
        let sent = self.write(topic, key, value.map(|value| value.to_string())).await;
        self.input.push(sent);
    }

    /// Sends the next order. `fields` replace those that are chosen at random.
    async fn order(&mut self, fields: Value) {
        let (n, net) = (self.orders, self.random.u64(1..100));
        let mut value = json!({
            "n": n,
            "customer": format!("c{}", self.random.u64(..CUSTOMERS)),
            "country": self.random.choice(COUNTRIES),
            "city": format!("city{}", self.random.u8(..6)),
            "net": net,
            // Books are not taxed, so some results are the same for `net` and `gross`.
            "gross": net + net / 5 * self.random.u64(..2),
        });
        value.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let customer = value["customer"].as_str().unwrap().to_owned();
        self.send("orders", &customer, Some(value)).await;
        if self.random.u8(..3) > 0 {
            self.send("payments", &customer, Some(json!({"order": n, "paid": net}))).await;
        }
        self.orders += 1;
    }

    async fn set_customer(&mut self, number: u64) {
        let (country, tier, credit) = (self.random.choice(COUNTRIES), self.random.u8(..3), self.random.u8(..100));
        let row = json!({"country": country, "tier": tier, "credit": credit});
        self.send("customers", &format!("c{number}"), Some(row)).await;
    }

    /// Sends `orders` orders, with payments and some changes of customers among them.
    async fn trade(&mut self, orders: u64) {
        for _ in 0..orders {
            self.order(json!({})).await;
            let customer = self.random.u64(..CUSTOMERS);
            match self.random.u8(..12) {
                0 => self.send("customers", &format!("c{customer}"), None).await,
                1..=3 => self.set_customer(customer).await,
                _ => {}
            }
        }
    }

    /// Deletes the orders before order `n` from the log, as retention would.
    async fn expire_orders_before(&mut self, n: u64) {
        self.record(format_args!("the orders before {n} expire"));
        for partition in (0..PARTITIONS).map(|index| Partition::new(&Topic::new("orders"), index)) {
            let first_kept = self.offset(&partition, Position::Time(OPENING + n as Millis * 1000)).await;
            self.log.trim(&[(partition, first_kept)]).await.unwrap();
        }
    }
}

/// The instances.
impl Shop<'_> {
    /// Starts `hosts`, and lets them run `file` over the first input.
    async fn open(&mut self, hosts: &[&'static str], file: &Topology) {
        self.create_topic("orders", TopicKind::Events).await;
        for customer in 0..CUSTOMERS {
            self.set_customer(customer).await;
        }
        self.trade(60).await;
        self.start_all(hosts).await;
        self.apply(file).await;
    }

    /// Saves `file` on every running instance at once.
    fn save(&mut self, file: &Topology) {
        self.record(format_args!("the file is now:\n{}", file.document().text));
        for host in self.running() {
            self.give(host, &[file]);
        }
    }

    async fn apply(&mut self, file: &Topology) {
        self.save(file);
        self.finish(file).await;
    }

    /// The topology's entry in the catalog, as an instance has read it.
    fn entry_on(&self, host: &str) -> Option<Arc<TopologyEntry>> {
        self.context(host).catalog(|catalog| catalog.entry(&self.name).cloned())
    }

    /// The entry on the instance that took part in the latest rebalance.
    fn entry(&self) -> Option<Arc<TopologyEntry>> {
        self.entry_on(
            self.running().into_iter().max_by_key(|host| self.context(host).instance.lock().members.generation())?,
        )
    }

    fn phase(&self) -> Option<Phase> {
        Some(self.entry()?.rebuild.as_ref()?.phase)
    }

    fn record_phase(&mut self) {
        let rebuild = self.entry().and_then(|entry| entry.rebuild.clone());
        self.has_lost_old_file |= rebuild.as_ref().is_some_and(|rebuild| rebuild.is_old_lost);
        let phase = rebuild.as_ref().map(|rebuild| rebuild.phase);
        match (std::mem::replace(&mut self.last_phase, phase), rebuild) {
            (last, _) if last == phase => {}
            (None, Some(new)) => self.record(format_args!("{} is {:?}: {}", new.build, new.phase, json!(new.scope))),
            (_, Some(rebuild)) => self.record(format_args!("{} is {:?}", rebuild.build, rebuild.phase)),
            (_, None) => self.record("the rebuild is over"),
        }
    }

    /// Whether every instance runs the layout of `file`, with no rebuild under way.
    fn runs(&self, file: &Topology) -> bool {
        let is_done = |entry: Arc<TopologyEntry>| {
            entry.layout == file.plan().layout_id() && entry.rebuild.is_none() && entry.next.is_none()
        };
        self.running().into_iter().all(|host| {
            self.entry_on(host).is_some_and(is_done)
                && self.state(host, self.name.as_str()) == Some(TopologyState::Running)
        })
    }

    /// Waits until `file` runs and has processed all input.
    async fn finish(&mut self, file: &Topology) {
        self.finish_while(file, async |_| {}).await;
    }

    /// Like `finish`, and calls `meanwhile` every 10 ms at first, until `file` runs.
    async fn finish_while(&mut self, file: &Topology, mut meanwhile: impl AsyncFnMut(&mut Self)) {
        let end = Instant::now() + STEP_TIMEOUT;
        loop {
            assert!(Instant::now() < end, "the edit does not finish; the phase is {:?}", self.phase());
            if self.runs(file) {
                self.settle().await;
                if self.runs(file) {
                    return self.record_phase();
                }
            }
            meanwhile(self).await;
            // An edit that hangs would otherwise take minutes to fail.
            let is_slow = Instant::now() + STEP_TIMEOUT > end + Duration::from_secs(5);
            self.watch(Duration::from_millis(if is_slow { 200 } else { 10 })).await;
        }
    }

    /// Lets `time` pass, which may be less than a tick.
    async fn watch(&mut self, time: Duration) {
        sleep(time).await;
        self.listen();
        self.assert_safe();
        self.record_phase();
    }

    /// Like `pass`, and records each phase.
    async fn observe(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end {
            self.watch(TICK.min(end - Instant::now())).await;
        }
    }

    async fn until_phase(&mut self, phase: Phase) {
        let end = Instant::now() + STEP_TIMEOUT;
        while self.phase() != Some(phase) {
            assert!(Instant::now() < end, "no rebuild came to be {phase:?}");
            self.watch(Duration::from_millis(1)).await;
        }
    }

    /// Gives `file` to `a` alone. Its build cannot finish until `b` has the file too, or the park timeout has passed.
    async fn begin_on_one_instance(&mut self, file: &Topology) {
        self.give("a", &[file]);
        self.until_phase(Phase::Building).await;
        self.settle().await;
    }

    /// Gives `new` to `b`, checks that the application goes on with `old`, and takes `new` back. Returns the reason.
    async fn refusal_of(&mut self, old: &Topology, new: &Topology) -> String {
        let before = self.outputs(old).await;
        self.give("b", &[new]);
        self.settle().await;
        self.pass(Duration::from_secs(1)).await;
        assert_eq!((self.phase(), self.entry_on("a").unwrap().layout), (None, old.plan().layout_id()));
        let status = self.status_on("b").unwrap();
        self.apply(old).await;
        assert!(self.outputs(old).await == before, "a refused edit wrote something");
        status.reason.or(status.error).expect("status says why the edit is refused")
    }

    async fn plan(&self, file: &Topology) -> EditPlan {
        self.context("b").plan_edit(file.plan()).await
    }

    /// Asks for a rebuild with no edit, and returns whether it was granted.
    async fn rebuild(&mut self, force: bool) -> bool {
        let name = self.name.clone();
        self.ask("a", name.as_str(), ControlAction::Rebuild { force }).await
    }

    /// The rows that queries of `step` give.
    async fn served(&self, step: &str) -> Table {
        self.served_by(&self.running(), step, false).await
    }

    async fn served_by(&self, hosts: &[&str], step: &str, allows_stale: bool) -> Table {
        let mut rows = Table::new();
        for location in self.context("a").locate(self.name.as_str(), step, None).ok().unwrap() {
            let mut page = None;
            for host in hosts {
                let all = Selection { limit: 10_000, ..Selection::default() };
                page = page.or(self.context(host).read(&location, all, allows_stale).await.ok());
            }
            let (page, _) = page.unwrap_or_else(|| panic!("no instance answers for partition {}", location.partition));
            rows.extend(page.rows.into_iter().map(|row| (row.key, serde_json::from_str(row.value.get()).unwrap())));
        }
        rows
    }

    fn status_on(&self, host: &str) -> Option<TopologyStatus> {
        self.status(host).topology(self.name.as_str()).cloned()
    }
}

impl Deref for Shop<'_> {
    type Target = World;

    fn deref(&self) -> &World {
        self.world
    }
}

impl DerefMut for Shop<'_> {
    fn deref_mut(&mut self) -> &mut World {
        self.world
    }
}

impl Drop for Shop<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.listen();
            for host in self.running() {
                let Some(TopologyStatus { tasks, mut rebuild, .. }) = self.status_on(host) else { continue };
                let beside = rebuild.as_mut().map(|rebuild| std::mem::take(&mut rebuild.tasks)).unwrap_or_default();
                self.record(format_args!("{host}: {rebuild:?}"));
                for (whose, tasks) in [("own", tasks), ("rebuild's", beside)] {
                    for TaskStatus { id, role, state, lag, error, waiting, .. } in tasks {
                        let why = error.or(waiting).unwrap_or_default();
                        self.record(format_args!("{host}: {whose} {id} {role} {state}, lag {lag}. {why}"));
                    }
                }
            }
            if let Some(host) = self.running().first() {
                let entry = json!(self.entry_on(host));
                self.record(format_args!("the catalog on {host} has {entry}"));
            }
        }
    }
}
