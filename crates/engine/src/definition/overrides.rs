//! Finds out whether a topology's records could reveal an override of a variable.

use serde_json::{Value, json};

use super::{Definition, Destination, ErrorPolicy, Flow, Origin, StepKind};
use anabranch_types::Topic;

impl Definition {
    /// Whether an override, or something computed from one, could be in a record that the topology makes. It errs on
    /// the side of yes. An override that only decides a `filter` or names a topic does not count.
    pub fn may_write_overrides(&self) -> bool {
        if !self.vars.values().any(|variable| variable.overridden) {
            return false;
        }
        let steps = self.flows.iter().flat_map(|flow| &flow.steps);
        let steps = Vec::from_iter(steps.filter(|step| !matches!(step.kind, StepKind::Filter(_) | StepKind::Log(_))));
        let sinks = Vec::from_iter(self.flows.iter().flat_map(|flow| &flow.to));
        let names = self.topics().map(Topic::as_str).chain([self.name.as_str()]).chain(self.description.as_deref());
        self.secrets.has_any_but(names) || self.reads_override(&json!([self.sources, steps, sinks]))
    }

    fn topics(&self) -> impl Iterator<Item = &Topic> {
        let read = self.sources.iter().flat_map(|source| match &source.origin.value {
            Origin::Topics(topics) => &topics[..],
            _ => &[],
        });
        let dead_letters = if let ErrorPolicy::DeadLetter { topic, .. } = &self.errors { Some(topic) } else { None };
        read.chain(dead_letters).map(|topic| &topic.value).chain(self.flows.iter().flat_map(Flow::topics))
    }

    /// Whether any text in `part` uses `vars` for anything but a variable that has its default.
    fn reads_override(&self, part: &Value) -> bool {
        let is_in_name = |character: char| character.is_ascii_alphanumeric() || character == '_';
        let names_a_default = |after: &str| {
            let name = after.strip_prefix('.').and_then(|rest| rest.split(|next| !is_in_name(next)).next());
            name.and_then(|name| self.vars.get(name)).is_some_and(|variable| !variable.overridden)
        };
        match part {
            Value::String(text) => text.match_indices("vars").any(|(at, word)| {
                let after = &text[at + word.len()..];
                !after.starts_with(is_in_name) && !names_a_default(after)
            }),
            Value::Array(items) => items.iter().any(|item| self.reads_override(item)),
            Value::Object(fields) => fields.values().any(|field| self.reads_override(field)),
            _ => false,
        }
    }
}

impl Flow {
    /// The topics that its `to` names.
    pub(crate) fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.to.iter().filter_map(|sink| match &sink.destination {
            Destination::Topic { topic, .. } => Some(topic),
            Destination::Computed { .. } => None,
        })
    }
}
