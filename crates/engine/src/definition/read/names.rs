//! Checks that names are unique, and that each reference finds the right kind of thing.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::definition::diagnostic::Result;
use crate::definition::wording::{quote, unknown};
use crate::definition::{At, Flow, Located, Source, SourceKind, StepKind};
use anabranch_types::Name;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Source,
    Table,
    Flow,
}

impl Kind {
    fn word(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Table => "table",
            Self::Flow => "flow",
        }
    }
}

/// Every source, table and flow, by name.
struct Namespace<'a>(BTreeMap<&'a str, (Kind, At)>);

impl<'a> Namespace<'a> {
    fn declare(&mut self, name: &'a Name, kind: Kind, at: At) -> Result<()> {
        let Some((earlier, earlier_at)) = self.0.insert(name.as_str(), (kind, at)) else { return Ok(()) };
        Err(at.mistake(format!(
            "`{name}` is already the name of the {} on line {}; sources, tables and flows share their names",
            earlier.word(),
            earlier_at.line
        )))
    }

    /// What `name` refers to. If it is unknown, the message suggests one of the names that `fit`.
    fn resolve(&self, name: &Located<Name>, what: &str, fit: impl Fn(&str, Kind) -> bool) -> Result<Kind> {
        self.0.get(name.as_str()).map(|(kind, _)| *kind).ok_or_else(|| {
            let fitting = self.0.iter().filter(|(name, (kind, _))| fit(name, *kind)).map(|(name, _)| *name);
            name.at.mistake(unknown(what, name.as_str(), fitting))
        })
    }

    fn check_references(&self, flow: &Flow) -> Result<()> {
        let is_other = |name: &str| name != flow.name.as_str();
        for input in &flow.from {
            self.resolve(input, "source, table or flow", |name, _| is_other(name))?;
        }
        for step in &flow.steps {
            let (name, what, wrong, why) = match &step.kind {
                StepKind::Lookup(lookup) => {
                    (&lookup.table, "table", Kind::Source, "`lookup` needs rows; move it to `tables`, or use `join`")
                }
                StepKind::Join(join) => {
                    (&join.with, "source or flow", Kind::Table, "`join` needs events; use `lookup`")
                }
                _ => continue,
            };
            if self.resolve(name, what, |name, kind| kind != wrong && is_other(name))? == wrong {
                return Err(name.at.mistake(format!("`{name}` is a {}, but {why}", wrong.word())));
            }
        }
        Ok(())
    }
}

pub fn check(sources: &[Source], flows: &[Flow]) -> Result<()> {
    let mut namespace = Namespace(BTreeMap::new());
    for source in sources {
        let kind = if matches!(source.kind, SourceKind::Table { .. }) { Kind::Table } else { Kind::Source };
        namespace.declare(&source.name, kind, source.at)?;
    }
    for flow in flows {
        namespace.declare(&flow.name, Kind::Flow, flow.at)?;
    }
    flows.iter().try_for_each(|flow| namespace.check_references(flow))?;
    check_step_ids(flows)
}

fn check_step_ids(flows: &[Flow]) -> Result<()> {
    let mut lines = HashMap::new();
    for step in flows.iter().flat_map(|flow| &flow.steps) {
        let Some(id) = step.kind.id() else { continue };
        if let Some(line) = lines.insert(&id.value, id.at.line) {
            let advice = match &step.kind {
                StepKind::Lookup(lookup) if lookup.table.at == id.at => {
                    "a lookup's id defaults to its table's name, so give this one an `id`"
                }
                _ => "ids must be unique in a topology",
            };
            return Err(id.at.mistake(format!("the step on line {line} already has the id `{id}`; {advice}")));
        }
    }
    Ok(())
}

/// Refuses a list that has the same `what` twice.
pub fn distinct<'a>(what: &str, names: impl IntoIterator<Item = (&'a str, At)>) -> Result<()> {
    let mut seen = HashSet::new();
    match names.into_iter().find(|(name, _)| !seen.insert(*name)) {
        Some((name, at)) => Err(at.mistake(format!("{what} {} is listed twice", quote(name)))),
        None => Ok(()),
    }
}
