//! One screen of `top`, as lines that fit a given size.

use std::collections::BTreeMap;

use anabranch::http::{Cluster, TopologySummary};
use anabranch::{AttentionKind, TopologyState};
use clap::builder::styling::Style;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::order::{Sort, WORDS};
use crate::cli::measures::{self, Measure};
use crate::cli::terminal::{BAD, DOUBTFUL, printable_line};

/// The summary, the worst trouble, the titles and the help.
const FIXED_ROWS: usize = 4;
/// A narrow terminal cuts names down to this before it loses a column.
const MIN_NAME_COLUMNS: usize = 16;
/// The order in which a narrow terminal loses columns.
const DISPENSABLE: [Measure; 7] =
    [Measure::In, Measure::Misses, Measure::Late, Measure::Disk, Measure::Dead, Measure::Trend, Measure::Behind];
const MIN_REASON_COLUMNS: usize = 12;

#[derive(Clone, Copy)]
pub struct Size {
    pub columns: usize,
    pub rows: usize,
}

/// Its text is printable.
#[derive(Clone, Default)]
pub struct Line {
    pub style: Style,
    pub text: String,
}

pub struct Frame<'a> {
    pub cluster: &'a Cluster,
    /// Why the figures are out of date, if they are.
    pub outage: Option<String>,
    pub sort: Sort,
}

impl Size {
    /// How many topologies it shows at once.
    pub fn page(self) -> usize {
        self.rows.saturating_sub(FIXED_ROWS).max(1)
    }
}

impl Frame<'_> {
    /// Every topology, with nothing cut.
    pub fn whole(&self) -> Vec<Line> {
        let mut lines = vec![self.summary(), self.trouble()];
        lines.extend(self.table(usize::MAX));
        lines
    }

    /// Exactly `size.rows` lines, with the topologies from the `first` on.
    pub fn fitted(&self, size: Size, first: usize) -> Vec<Line> {
        let mut table = self.table(size.columns).into_iter();
        let mut lines = vec![self.summary(), self.trouble()];
        lines.extend(table.next());
        lines.extend(table.skip(first).take(size.page()));
        lines.resize(size.page() + FIXED_ROWS - 1, Line::default());

        let (words, total) = (WORDS.map(|(_, word)| word).join(" "), self.cluster.topologies.len());
        let mut help = format!("{words} Quit  {}-{}/{total}", (first + 1).min(total), (first + size.page()).min(total));
        // A number that is cut would be another number.
        if help.len() > size.columns {
            help = format!("{words} Quit");
        }
        lines.push(line(Style::new().dimmed(), &help));
        lines.truncate(size.rows);
        lines.iter_mut().for_each(|line| line.text = cut(&line.text, size.columns));
        lines
    }

    /// Such as "300 topologies by attention, 1 failed; 40% busy; 2/3 instances".
    fn summary(&self) -> Line {
        let Cluster { instances, topologies, .. } = self.cluster;
        let mut kinds: BTreeMap<AttentionKind, usize> = BTreeMap::new();
        for attention in topologies.iter().filter_map(|topology| topology.attention.as_ref()) {
            *kinds.entry(attention.kind).or_default() += 1;
        }
        let kinds: String = kinds.iter().map(|(kind, count)| format!(", {count} {kind}")).collect();
        let reachable = instances.iter().filter(|member| member.reachable).count();
        let busy = topologies.iter().fold(0.0, |sum, topology| sum + topology.measures.worker_share) * 100.0;
        let noun = if topologies.len() == 1 { "topology" } else { "topologies" };
        let text = format!(
            "{} {noun} by {}{kinds}; {busy:.0}% busy; {reachable}/{} instances",
            topologies.len(),
            self.sort.word(),
            instances.len()
        );
        line(Style::new(), &text)
    }

    /// What no row tells of, or else the worst that one does, since a narrow terminal has no room for reasons.
    fn trouble(&self) -> Line {
        if let Some(outage) = &self.outage {
            return line(BAD, outage);
        }
        let attention = &self.cluster.attention;
        let Some(worst) = attention.iter().find(|it| it.topology.is_none()).or(attention.first()) else {
            return Line::default();
        };
        let topology = self.cluster.topologies.iter().find(|it| Some(&it.name) == worst.topology.as_ref());
        let text = match topology {
            Some(topology) => format!("{} {}: {}", worst.kind, topology.name, reason(topology)),
            None => format!("{} on {}: {}", worst.kind, worst.instance, worst.message),
        };
        line(style_of(Some(worst.kind)), &text)
    }

    /// The titles, and then a line for each topology.
    fn table(&self, columns: usize) -> Vec<Line> {
        let rows = self.sort.apply(&self.cluster.topologies);
        let widest = |title: &str, text: &dyn Fn(&TopologySummary) -> String| {
            rows.iter().map(|row| text(row).len()).fold(title.len(), usize::max)
        };
        let (name_columns, state_columns) = (widest("TOPOLOGY", &|row| row.name.clone()), widest("STATE", &state));
        // A least width keeps the columns from moving with every figure.
        let sized = |measure: Measure| (measure, widest(measure.title(), &|row| measure.text(&row.measures)).max(4));
        let mut measures = Measure::ALL.map(sized).to_vec();

        let without_names = |measures: &[(Measure, usize)], gap: usize| {
            state_columns + gap + measures.iter().map(|(_, width)| width + gap).sum::<usize>()
        };
        let gap = if name_columns + without_names(&measures, 2) <= columns { 2 } else { 1 };
        for dispensable in DISPENSABLE.into_iter().filter(|measure| Some(*measure) != self.sort.measure()) {
            if name_columns.min(MIN_NAME_COLUMNS) + without_names(&measures, gap) > columns {
                measures.retain(|(measure, _)| *measure != dispensable);
            }
        }
        let room = columns.saturating_sub(without_names(&measures, gap));
        let name_columns = name_columns.min(room.max(MIN_NAME_COLUMNS));
        let has_reasons = room >= name_columns + MIN_REASON_COLUMNS;

        let join = |name: &str, state: &str, cell: &dyn Fn(Measure) -> String, reason: &str| {
            let mut text = format!("{:name_columns$}{:gap$}{state:state_columns$}", abridged(name, name_columns), "");
            for (measure, width) in &measures {
                text += &format!("{:gap$}{:>width$}", "", cell(*measure));
            }
            if has_reasons && !reason.is_empty() { format!("{text}  {reason}") } else { text }
        };
        let titles = join("TOPOLOGY", "STATE", &|measure| measure.title().to_owned(), "WHY");
        let mut lines = vec![line(Style::new().bold(), &titles)];
        for row in rows.iter() {
            let text = join(&row.name, &state(row), &|measure| measure.text(&row.measures), reason(row));
            lines.push(line(style_of(row.attention.as_ref().map(|attention| attention.kind)), &text));
        }
        lines
    }
}

/// `running` would say too little of a topology that is stuck or lags.
fn state(topology: &TopologySummary) -> String {
    match &topology.attention {
        Some(attention) if topology.state == TopologyState::Running => attention.kind.to_string(),
        _ => measures::state(topology),
    }
}

fn reason(topology: &TopologySummary) -> &str {
    let message = topology.attention.as_ref().map(|attention| &attention.message);
    topology.error.as_ref().or(message).or(topology.reason.as_ref()).map_or("", String::as_str)
}

fn style_of(kind: Option<AttentionKind>) -> Style {
    kind.map_or(Style::new(), |kind| if kind.is_fault() { BAD } else { DOUBTFUL })
}

fn line(style: Style, text: &str) -> Line {
    Line { style, text: printable_line(text).into_owned() }
}

/// Keeps both ends of a name, since similar names differ at one of them.
fn abridged(name: &str, columns: usize) -> String {
    let chars = Vec::from_iter(name.chars());
    if chars.len() <= columns {
        return name.to_owned();
    }
    let head = (columns - 1) / 2;
    chars[..head].iter().chain(&['~']).chain(&chars[chars.len() - (columns - 1 - head)..]).collect()
}

fn cut(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    let mut used = 0;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= columns
    };
    text.chars().take_while(fits).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_frame_fits_any_terminal_and_keeps_the_sorted_column() {
        let name = format!("tenant-{}-0042", "x".repeat(50));
        let topology =
            json!({"name": name, "state": "failed", "error": "東京\u{1b}[2J\n".repeat(50), "measures": {"misses": 77}});
        let cluster = from_value(json!({"instances": [], "topologies": vec![topology; 30]})).unwrap();
        let frame = Frame { cluster: &cluster, outage: None, sort: Sort::Misses };
        for (columns, rows) in [(1, 1), (20, 3), (40, 10), (80, 24), (200, 60)] {
            let lines = frame.fitted(Size { columns, rows }, 0);
            assert_eq!(lines.len(), rows);
            assert!(lines.iter().all(|line| line.text.width() <= columns && !line.text.contains(char::is_control)));
        }
        let lines = frame.fitted(Size { columns: 40, rows: 10 }, 0);
        assert_eq!(lines[2].text, "TOPOLOGY         STATE   LAG MISSES  CPU");
        assert_eq!(lines[3].text, "tenant-~xxx-0042 failed    0     77   0%");
    }
}
