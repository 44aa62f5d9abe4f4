//! The items of `tests`.

use super::{Item, Options, scalar};
use crate::definition::diagnostic::Result;
use crate::definition::tree::ScalarKind;
use crate::definition::wording::unknown;
use crate::definition::{Expectation, ExpectedRecord, Header, Located, Origin, Payload, Source, TestCase, TestInput};
use anabranch_types::{Name, Topic};

const KEYS: &[&str] = &["name", "input", "expect", "vars", "expect_error", "close_windows", "any_order", "latest_only"];

pub fn test_case(item: Item<'_>, sources: &[Source]) -> Result<TestCase> {
    let item = item.called("test");
    let own_scope = item.options(KEYS)?.optional("vars", |vars| item.scope.for_test(vars))?;
    let options = Item { scope: own_scope.as_ref().unwrap_or(item.scope), ..item }.options(KEYS)?;
    let name = options.require("name")?.scalar("text")?.text.clone();
    let mut time = 0;
    let input = options.each_item("input", |record| {
        let options = record.options(&["key", "value", "time", "source", "headers", "raw"])?;
        time = options.optional("time", Item::time)?.unwrap_or(time);
        Ok(TestInput {
            at: record.at(),
            source: source(&options, sources)?,
            key: options.optional("key", key)?,
            value: payload(&options)?.unwrap_or(Payload::Null),
            time,
            headers: options.each_entry("headers", header)?,
        })
    })?;
    Ok(TestCase {
        name,
        at: item.at(),
        variables: own_scope.as_ref().map(|scope| scope.overrides().clone()),
        input,
        close_windows: options.optional("close_windows", Item::flag)?.unwrap_or(true),
        expectation: expectation(&options)?,
    })
}

fn source(record: &Options<'_>, sources: &[Source]) -> Result<Name> {
    let Some(name) = record.optional("source", Item::name)? else {
        // A table from a file has its rows already, so a test feeds it only if there is nothing else.
        let mut fed = sources.iter().filter(|source| sources.len() == 1 || !matches!(*source.origin, Origin::File(_)));
        return match (fed.next(), fed.next()) {
            (Some(only), None) => Ok(only.name.clone()),
            _ => Err(record.at().mistake("this record needs `source`, because the topology has more than one")),
        };
    };
    if !sources.iter().any(|source| source.name == name.value) {
        let names = sources.iter().map(|source| source.name.as_str());
        return Err(name.at.mistake(unknown("source or table", name.as_str(), names)));
    }
    Ok(name.value)
}

fn expectation(test: &Options<'_>) -> Result<Expectation> {
    let expected = test.exactly_one(&["expect", "expect_error"])?;
    if expected.key == "expect_error" {
        test.refuse(&["any_order", "latest_only"], "only goes with `expect`")?;
        return Ok(Expectation::Error(expected.text()?));
    }
    Ok(Expectation::Output {
        topics: expected
            .entries("a map from topics to their records")?
            .into_iter()
            .map(output)
            .collect::<Result<_>>()?,
        any_order: test.flag("any_order")?,
        latest_only: test.flag("latest_only")?,
    })
}

fn output(item: Item<'_>) -> Result<(Located<Topic>, Vec<ExpectedRecord>)> {
    let at = item.key_at;
    let topic = Located { value: scalar::topic(&item.scope.substitute(item.key, at)?, at)?, at };
    let records = if item.node.is_null() { Vec::new() } else { item.list()? };
    Ok((topic, records.into_iter().map(expected_record).collect::<Result<_>>()?))
}

fn expected_record(item: Item<'_>) -> Result<ExpectedRecord> {
    let options = item.options(&["key", "value", "time", "headers", "raw"])?;
    Ok(ExpectedRecord {
        at: item.at(),
        key: options.given("key").map(|_| options.optional("key", key)).transpose()?,
        value: payload(&options)?,
        time: options.optional("time", Item::time)?,
        headers: options.each_entry("headers", header)?,
    })
}

fn payload(record: &Options<'_>) -> Result<Option<Payload>> {
    if let Some(raw) = record.get("raw") {
        record.exactly_one(&["value", "raw"])?;
        return Ok(Some(Payload::Raw(sample_text(raw)?)));
    }
    let payload = |value: Item<'_>| {
        if value.node.is_null() { Ok(Payload::Null) } else { value.sample_json().map(Payload::Value) }
    };
    record.given("value").map(payload).transpose()
}

/// Converts a key to text as the engine does for a computed key, so `7`, `7.0` and `"7"` are the same key.
fn key(item: Item<'_>) -> Result<String> {
    if item.node.scalar().is_some_and(|scalar| scalar.kind == ScalarKind::Text) {
        return sample_text(item);
    }
    let json = item.sample_json()?.0;
    let has_fraction = json.contains(['.', 'e', 'E']);
    let whole = json
        .parse::<f64>()
        .ok()
        .filter(|number| has_fraction && number.fract() == 0.0 && number.abs() < i64::MAX as f64);
    Ok(whole.map_or(json, |number| (number as i64).to_string()))
}

fn header(item: Item<'_>) -> Result<Header> {
    let text = if item.node.is_null() { None } else { Some(sample_text(item)?) };
    Ok((item.key.to_owned(), text))
}

fn sample_text(item: Item<'_>) -> Result<String> {
    item.scope.substitute_known(&item.scalar("text")?.text, item.at())
}
