//! The entries of `flows`, and their outputs.

use regex_syntax::ast::parse::Parser;

use super::names::distinct;
use super::source::{PARTITION_LIMIT, formats};
use super::{Item, step};
use crate::definition::diagnostic::Result;
use crate::definition::{Destination, Flow, Format, KeyFormat, Sink};
use anabranch_types::Retention;

pub fn flow(item: Item<'_>) -> Result<Flow> {
    let name = item.key_name()?;
    let options = item.options(&["from", "steps", "to"])?;
    let from = options.require("from")?.one_or_more(Item::name)?;
    distinct("input", from.iter().map(|name| (name.as_str(), name.at)))?;
    let steps = options.each_item("steps", step::step)?;
    let to = options.optional("to", |to| to.one_or_more(sink))?.unwrap_or_default();
    let topics = to.iter().filter_map(|sink| match &sink.destination {
        Destination::Topic { topic, .. } => Some((topic.as_str(), sink.at)),
        Destination::Computed { .. } => None,
    });
    distinct("topic", topics)?;
    Ok(Flow { name, at: item.key_at, from, steps, to })
}

fn sink(item: Item<'_>) -> Result<Sink> {
    if !item.is_map() {
        return Ok(Sink {
            at: item.at(),
            destination: Destination::Topic { topic: item.topic()?.value, partitions: None, retention: None },
            format: item.locate(Format::default()),
            key_format: item.locate(KeyFormat::default()),
        });
    }
    let options = item.options(&["topic", "format", "key_format", "partitions", "retention", "topic_from", "allow"])?;
    let target = options.exactly_one(&["topic", "topic_from"])?;
    let destination = if target.key == "topic" {
        options.refuse(&["allow"], "only goes with `topic_from`")?;
        let partitions = options.optional("partitions", |item| item.whole_number(1..=PARTITION_LIMIT))?;
        let retention = options.optional("retention", retention)?;
        Destination::Topic { topic: target.topic()?.value, partitions, retention }
    } else {
        options.refuse(&["partitions", "retention"], "does not go with `topic_from`, which never creates a topic")?;
        Destination::Computed { topic_from: target.expression()?, allow: allowed_topics(options.require("allow")?)? }
    };
    let (format, key_format) = formats(&options)?;
    Ok(Sink { at: target.at(), destination, format, key_format })
}

fn retention(item: Item<'_>) -> Result<Retention> {
    if item.text().is_ok_and(|text| text == "forever") {
        return Ok(Retention::Forever);
    }
    let age = item.positive_duration().map_err(|_| item.expected("a duration such as `12h` or `7d`, or `forever`"))?;
    Ok(Retention::from_millis(Some(age)))
}

fn allowed_topics(item: Item<'_>) -> Result<String> {
    let pattern = item.text()?;
    let anchored = format!("^(?:{pattern})$");
    // The pattern is checked alone, so that it cannot close the group around it. The planner compiles it.
    if let Err(error) = Parser::new().parse(&pattern) {
        // The whole error would repeat the pattern, which may come from an override.
        let cause = error.kind();
        return Err(item.mistake(format!("`allow` is not a valid regular expression: {cause}")));
    }
    Ok(anchored)
}
