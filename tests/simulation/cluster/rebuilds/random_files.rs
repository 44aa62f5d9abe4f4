//! Random topologies of the shop, and random edits of them.
//!
//! Only steps whose results do not depend on timing are used, so that a fresh run has one right answer.

use fastrand::Rng;

use super::{FINALS, Topology, shop_text};

/// The parts of a flow, each with its alternatives. `#` stands for the flow's number. Every row has the fields `total`,
/// `buyer` and `place`, so that any part can follow any other.
const PARTS: [&[&str]; 13] = [
    // Where the rows come from: from an aggregate of the orders, or else from the table.
    &[
        "",
        "",
        "",
        "",
        "map: {total: value.credit, buyer: key, place: value.country}",
        "map: {total: value.credit + value.tier, buyer: \"'c1'\", place: value.country}",
    ],
    // Steps on events.
    &["", "filter: value.net >= 20", "filter: value.net < 70"],
    &["", "", "set: {net: value.net * 2}", "flat_map: '[value, value]'", "key_by: value.city"],
    &[
        "",
        "",
        "",
        "dedupe: {id: seen_#, within: 10s}",
        "dedupe: {id: seen_#, by: value.city, within: 4s}",
        "fold: {id: run_#, start: 0, update: (state + value.n) % 50, as: net}",
        "fold: {id: run_#, by: value.country, start: 0, update: (state + value.n) % 50, as: net}",
        "join: {id: paid_#, with: payments, key: value.n, with_key: value.order, within: 3s, as: payment}",
        "join: {id: paid_#, with: payments, key: value.n, with_key: value.order, within: 6s, kind: left, as: payment}",
    ],
    // The aggregate: its id, group, window and fields.
    &["sums_#", "sums_#", "sums_#", "tally_#"],
    &["", "by: value.country,", "by: value.city,", "by: {},"],
    &[
        "",
        "",
        "",
        "window: {tumbling: 10s},",
        "window: {tumbling: 15s, grace: 0s},",
        "window: {hopping: 20s, every: 10s, grace: 2s},",
        "window: {session: 4s},",
        "window: {sliding: 5s, grace: 1s},",
        "window: {tumbling: 10s, grace: 1s}, emit: final,",
        "window: {session: 3s}, emit: final,",
    ],
    &["sum(value.net)", "sum(value.gross)", "max(value.net)", "count()", "count_distinct(value.city)"],
    &["", ", sales: count()", ", best: 'top(value.n, value.net, 2)'"],
    // Steps on rows.
    &["", "", "filter: value.total % 3 != 0", "filter: value.total >= 30"],
    &[
        "",
        "",
        "lookup: {id: about_#, table: customers, key: value.buyer, as: about}",
        "lookup: {id: about_#, table: customers, key: value.buyer, as: about, kind: left}",
    ],
    &["", "", "set: {total: value.total * 2}", "set: {note: 1}"],
    &[
        "",
        "",
        "",
        "aggregate: {id: places_#, by: value.place, fields: {total: sum(value.total), rows: count()}}",
        "aggregate: {id: places_#, by: {}, fields: {total: max(value.total)}}",
    ],
];

/// Makes rows of the final results of windows.
const ROLL_UP: &str =
    "aggregate: {id: rolled_#, fields: {total: sum(value.total), buyer: max(value.buyer), place: min(value.place)}}";

/// A topology with up to three flows of rows, and perhaps [`FINALS`].
#[derive(Clone)]
pub struct RandomFile {
    pub flows: Vec<RandomFlow>,
    /// The group and the window of [`FINALS`].
    pub finals: Option<(&'static str, u32)>,
    /// Whether orders come out of order. Steps whose results would then depend on timing are left out.
    pub is_disordered: bool,
    on_edit: &'static str,
    /// Shows in each copied order.
    version: u32,
    flows_made: u32,
}

#[derive(Clone, PartialEq)]
pub struct RandomFlow {
    /// Ends the id of each step and the name of the output. No later flow has it.
    pub number: u32,
    parts: [&'static str; PARTS.len()],
}

impl RandomFile {
    /// `on_edit` is a line of the file, or empty.
    pub fn new(random: &mut Rng, on_edit: &'static str) -> Self {
        let is_disordered = random.u8(..4) == 0;
        let finals = (!is_disordered && random.bool()).then_some(("value.country", 20));
        let mut file = Self { flows: Vec::new(), finals, is_disordered, on_edit, version: 0, flows_made: 0 };
        for _ in 0..random.u8(1..=2) {
            file.add_flow(random);
        }
        file
    }

    pub fn compile(&self) -> Topology {
        let mut flows = String::from_iter(self.flows.iter().map(|flow| flow.text(self.is_disordered)));
        if let Some((by, seconds)) = self.finals {
            flows += &FINALS.replace("value.country", by).replace("20s", &format!("{seconds}s"));
        }
        let text = shop_text(&flows).replace("version: 0", &format!("version: {}", self.version));
        let text = format!("{}\n{text}", self.on_edit);
        Topology::from_yaml(&text).unwrap_or_else(|error| panic!("{error} in\n{text}"))
    }

    /// Any edit, which may also add or remove a flow, or shorten the final windows.
    pub fn edit(&mut self, random: &mut Rng) {
        match (random.u8(..12), &mut self.finals) {
            (0, _) if self.flows.len() < 3 => self.add_flow(random),
            (1, _) if self.flows.len() > 1 => drop(self.flows.remove(random.usize(..self.flows.len()))),
            // Each window lies within one of the longer ones, so no order need be covered twice.
            (2, Some((_, seconds))) if *seconds > 5 => *seconds /= 2,
            _ => self.edit_steps(random),
        }
    }

    /// An edit that keeps every output, and can be undone.
    pub fn edit_steps(&mut self, random: &mut Rng) {
        self.version += u32::from(random.bool());
        if let Some((by, _)) = self.finals.as_mut().filter(|_| random.u8(..4) == 0) {
            // Not `key`: with no repartition each task closes its windows by itself, so regrouping them can overlap.
            *by = random.choice(["value.country", "value.city", "value.customer"]).unwrap();
        }
        for _ in 0..*random.choice(&[1, 1, 1, 2, 3]).unwrap() {
            let at = random.usize(..self.flows.len());
            let flow = &mut self.flows[at];
            let before = flow.text(self.is_disordered);
            while flow.text(self.is_disordered) == before {
                let part = random.usize(..PARTS.len());
                flow.parts[part] = random.choice(PARTS[part]).unwrap();
            }
        }
    }

    fn add_flow(&mut self, random: &mut Rng) {
        self.flows_made += 1;
        let parts = PARTS.map(|alternatives| *random.choice(alternatives).unwrap());
        self.flows.push(RandomFlow { number: self.flows_made, parts });
    }
}

impl RandomFlow {
    pub fn output(&self) -> String {
        format!("out_{}", self.number)
    }

    /// Whether `message` names one of its steps, or its output.
    pub fn is_named_in(&self, message: &str) -> bool {
        message.contains(&format!("_{}`", self.number)) || message.contains(&format!("_{}.", self.number))
    }

    fn text(&self, is_disordered: bool) -> String {
        let [table, filter, shape, keyed, id, by, window, total, field, row_filter, lookup, set, regroup] = self.parts;
        let fields = format!("total: {total}, buyer: max(value.customer), place: min(value.country){field}");
        let aggregate = format!("aggregate: {{id: {id}, {by} {window} fields: {{{fields}}}}}");
        let is_final = window.contains("final");
        // After a left join, how soon a window closes depends on whether an unmatched event was held at the time.
        let keyed = if is_final { keyed.replace(" kind: left,", "") } else { keyed.to_owned() };
        let only_if = |condition, step| if condition { step } else { "" };
        let (from, mut steps) = match table {
            "" => (
                "orders",
                vec![filter, shape, only_if(!is_disordered, keyed.as_str()), &aggregate, only_if(is_final, ROLL_UP)],
            ),
            _ => ("customers", vec![table]),
        };
        // What a lookup gives for a window depends on when the window closed.
        let has_windows = table.is_empty() && !window.is_empty() && !is_final;
        steps.extend([row_filter, only_if(!has_windows, lookup), set, regroup]);
        steps.retain(|step| !step.is_empty());
        let text =
            format!("\n  flow_#:\n    from: {from}\n    steps:\n      - {}\n    to: out_#", steps.join("\n      - "));
        text.replace('#', &self.number.to_string())
    }
}
