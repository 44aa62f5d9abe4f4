//! Random edits of random topologies, with random input before, during and after each.

use super::super::random::seeds;
use super::checks::{assert_each_once, assert_same_rows};
use super::random_files::RandomFile;
use super::*;
use anabranch::Fate;

/// In 210 and 224, a rebuilt step's watermark is ahead of the old one's at the switch. In 2266, a new join reads a topic
/// that is behind the old watermark.
const QUICK_SEEDS: [u64; 9] = [0, 1, 2, 3, 4, 5, 210, 224, 2266];
const EDITS: usize = 4;

impl Shop<'_> {
    /// Opens the shop with a random topology, on two instances with random settings.
    async fn open_at_random(&mut self, on_edit: &'static str) -> RandomFile {
        let file = RandomFile::new(&mut self.random, on_edit);
        self.is_disordered = file.is_disordered;
        let (workers, standbys, delay) = (self.random.u16(1..=2), self.random.u32(0..2), self.random.u64(1..8));
        (self.settings.workers, self.settings.standbys) = (workers, standbys);
        self.network.0.lock().max_delay_ms = delay;
        self.open(&["a", "b"], &file.compile()).await;
        file
    }

    async fn trade_up_to(&mut self, orders: u64) {
        let orders = self.random.u64(0..=orders);
        self.trade(orders).await;
    }

    /// Makes the edit, either under load or with no input. In the second case, checks that only the difference is
    /// written, so that no key changes twice. An edit that `repeats_rows` is always made under load.
    async fn edit_at_random(&mut self, old: &Topology, new: &Topology, repeats_rows: bool) {
        self.trade_up_to(20).await;
        if self.random.bool() || repeats_rows {
            self.save(new);
            // The input ends at some point, which may be in any phase.
            let end = self.orders + self.random.u64(..150);
            self.finish_while(new, async |shop| shop.trade_up_to(2 * u64::from(shop.orders < end)).await).await;
        } else {
            self.finish(old).await;
            let mut before = self.outputs(old).await;
            self.apply(new).await;
            // A new flow may start as a new topology does, with no switch.
            for (topic, records) in self.outputs(new).await {
                before.entry(topic).or_insert(records);
            }
            self.assert_only_the_difference(&before, new).await;
        }
    }

    /// Makes an edit that `plan` allows, and checks that each step and output meets the fate that `plan` gave it.
    async fn edit_as_planned(&mut self, old: &Topology, new: &Topology, plan: &EditPlan) {
        self.finish(old).await;
        let (topics, last_rebuild) = (self.topics().await, self.status_on("a").unwrap().last_rebuild);
        let repeats_rows = plan.warnings.iter().any(|warning| warning.contains("writes its rows once more"));
        self.edit_at_random(old, new, repeats_rows).await;
        self.assert_nothing_left_over(new).await;
        assert_eq!(self.status_on("a").unwrap().last_rebuild != last_rebuild, plan.rebuilds, "whether it was rebuilt");

        let topics = [topics, self.topics().await];
        for step in &plan.steps {
            let prefix = format!("app.shop.{}.changelog", step.id);
            let [before, after] =
                topics.each_ref().map(|topics| topics.iter().find(|topic| topic.starts_with(&prefix)));
            let is_as_planned = match step.fate {
                Fate::Kept | Fate::Changed | Fate::Retained | Fate::Resumed => after.is_some() && after == before,
                Fate::New => after.is_some() && before.is_none(),
                Fate::Rebuilt | Fate::Rederived => after.is_some() && after != before,
                Fate::Replaced => after.is_none(),
                // No file here allows state to be lost.
                _ => false,
            };
            assert!(is_as_planned, "{step:?}, but its changelog was {before:?} and is {after:?}");
        }
    }

    /// B5: no event is doubled or lost.
    pub async fn assert_events_once(&mut self, file: &RandomFile) {
        if file.finals.is_some() {
            let (covered, orders) = self.covered_by_finals(&file.compile()).await;
            // B8: a lost version's tasks stopped at different times, so another `by` repeats results, as `plan` warns.
            let covered = match self.has_lost_old_file {
                true => Vec::from_iter(BTreeSet::from_iter(covered)),
                false => covered,
            };
            assert_each_once("`finals`", covered.into_iter(), orders);
        }
        self.assert_copied_once().await;
    }
}

#[test]
fn with_on_edit_rebuild_every_table_equals_a_fresh_run_of_the_last_file() {
    for seed in seeds(QUICK_SEEDS) {
        in_empty_shop(seed, async |shop| {
            let mut file = shop.open_at_random("on_edit: rebuild").await;
            let mut running = file.compile();
            shop.assert_fresh(&running).await;
            for _ in 0..EDITS {
                file.edit(&mut shop.random);
                let new = file.compile();
                shop.edit_at_random(&running, &new, false).await;
                shop.assert_fresh(&new).await;
                running = new;
            }
            shop.assert_ends_at(&running).await;
            shop.assert_events_once(&file).await;
        });
    }
}

/// No table may differ from a fresh run unless `plan` warned of that.
#[test]
fn by_default_each_edit_does_what_plan_said() {
    for seed in seeds(QUICK_SEEDS) {
        in_empty_shop(seed, async |shop| {
            let mut file = shop.open_at_random("").await;
            let mut warned_flows = BTreeSet::new();
            for _ in 0..EDITS {
                let mut edited = file.clone();
                edited.edit(&mut shop.random);
                let (old, new) = (file.compile(), edited.compile());
                let plan = shop.plan(&new).await;
                shop.record(format_args!("plan says {} of:\n{}", json!(plan), new.document().text));
                if plan.refusal.is_some() {
                    shop.finish(&old).await;
                    shop.refusal_of(&old, &new).await;
                    continue;
                }
                shop.edit_as_planned(&old, &new, &plan).await;
                file = edited;
                for flow in &file.flows {
                    if plan.warnings.iter().any(|warning| flow.is_named_in(warning)) {
                        warned_flows.insert(flow.number);
                    } else if !warned_flows.contains(&flow.number) {
                        let expected = table_of(&shop.fresh_run(&new, &flow.output()));
                        assert_same_rows(&flow.output(), &shop.table(&flow.output()).await, &expected);
                    }
                }
            }
            shop.assert_events_once(&file).await;
        });
    }
}
