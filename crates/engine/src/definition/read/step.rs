//! The items of a flow's `steps`.

use std::collections::HashSet;

use jiff::tz;

use super::expression::field_path;
use super::scalar::MINUTE;
use super::{Item, Options};
use crate::definition::diagnostic::Result;
use crate::definition::wording::{quote, unknown};
use crate::definition::{
    Aggregate, Call, Dedupe, Emit, Field, Fold, GroupBy, Join, JoinKind, Json, Lookup, LookupKind, LookupTime, Shape,
    Step, StepKind, Window, WindowKind,
};
use anabranch_types::Millis;

/// A record updates every window that it falls into, so this bounds the work for one record.
const HOPPING_WINDOW_LIMIT: u64 = 10_000;
/// The default `grace` is the size of the window or of the join's bounds, but at most this.
const DEFAULT_GRACE_LIMIT: Millis = MINUTE;

type ReadStep = fn(Item<'_>) -> Result<StepKind>;

const STEPS: &[(&str, ReadStep)] = &[
    ("filter", |item| item.expression().map(StepKind::Filter)),
    ("map", |item| item.shape().map(StepKind::Map)),
    ("set", set),
    ("drop", |item| item.one_or_more(|field| field_path(&field.text()?, field.at())).map(StepKind::Drop)),
    ("flat_map", |item| item.expression().map(StepKind::FlatMap)),
    ("key_by", |item| item.expression().map(StepKind::KeyBy)),
    ("set_headers", |item| nonempty_fields(item, Item::expression).map(StepKind::SetHeaders)),
    ("log", |item| item.shape().map(StepKind::Log)),
    ("changes", changes),
    ("call", call),
    ("aggregate", aggregate),
    ("lookup", lookup),
    ("join", join),
    ("dedupe", dedupe),
    ("fold", fold),
];

pub fn step(item: Item<'_>) -> Result<Step> {
    let find = |name: &str| STEPS.iter().find(|(step, _)| *step == name).map(|(_, read)| read);
    let unknown_step = |name: &str| unknown("step", name, STEPS.iter().map(|(step, _)| *step));

    // Only `changes` may be a bare word. Any other text is most likely a step that lacks its colon.
    if let Some(word) = item.node.scalar().map(|scalar| scalar.text.as_str()).filter(|word| !word.is_empty()) {
        let name = word.split([' ', ':']).next().unwrap_or(word);
        return match find(name) {
            Some(_) if word == "changes" => Ok(Step { at: item.at(), kind: StepKind::Changes }),
            Some(_) => Err(item.mistake(format!("`{name}` needs a colon, a space and then its value"))),
            None => Err(item.mistake(unknown_step(name))),
        };
    }

    // A step is a map with one key. A second key usually means a missing `-` or a wrong indentation.
    let entries = if item.is_map() { item.entries("a map")? } else { Vec::new() };
    let Some((step, others)) = entries.split_first() else {
        return Err(item.mistake("expected a step, such as `filter: value.total > 0`"));
    };
    let read = find(step.key).ok_or_else(|| step.key_at.mistake(unknown_step(step.key)))?;
    if let Some(other) = others.first() {
        let (first, second) = (step.key, quote(other.key));
        return Err(other.key_at.mistake(match find(other.key) {
            Some(_) => format!("{second} is another step, so it needs its own `-`"),
            None if step.node.is_null() || step.is_map() => {
                format!("{second} must be indented further, under `{first}`")
            }
            None => format!("unknown key {second} beside `{first}`; a step has only one key"),
        }));
    }
    Ok(Step { at: step.key_at, kind: read(*step)? })
}

fn nonempty_fields<'a, T>(item: Item<'a>, read: impl Fn(Item<'a>) -> Result<T>) -> Result<Vec<Field<T>>> {
    let fields = item.fields(read)?;
    if fields.is_empty() {
        return Err(item.mistake(format!("{} must not be empty", item.subject())));
    }
    Ok(fields)
}

fn set(item: Item<'_>) -> Result<StepKind> {
    let fields = nonempty_fields(item, Item::inner_shape)?;
    // Setting both `a` and `a.b` would make the result depend on their order.
    let names: HashSet<_> = fields.iter().map(|field| field.name.as_str()).collect();
    for Field { name, at, .. } in &fields {
        if let Some(outer) = name.match_indices('.').map(|(dot, _)| &name[..dot]).find(|outer| names.contains(outer)) {
            return Err(at.mistake(format!("{} is inside {}, which this step also sets", quote(name), quote(outer))));
        }
    }
    let split = |Field { name, at, value }: Field<Shape>| Ok(Field { name: field_path(&name, at)?, at, value });
    fields.into_iter().map(split).collect::<Result<_>>().map(StepKind::Set)
}

fn changes(item: Item<'_>) -> Result<StepKind> {
    if item.node.is_null() || item.entries("a map").is_ok_and(|options| options.is_empty()) {
        return Ok(StepKind::Changes);
    }
    Err(item.mistake("`changes` takes no value; write just `- changes`"))
}

fn call(item: Item<'_>) -> Result<StepKind> {
    let options = item.options(&["processor", "id", "with"])?;
    Ok(StepKind::Call(Call {
        processor: options.require("processor")?.name()?,
        id: options.optional("id", Item::name)?,
        with: options.optional("with", Item::json)?,
    }))
}

fn group_by(options: &Options<'_>) -> Result<GroupBy> {
    match options.given("by") {
        None => Ok(GroupBy::Key),
        Some(by) if by.is_map() => by.fields(Item::expression).map(GroupBy::Fields),
        Some(by) if by.list().is_ok() => {
            Err(by.mistake("to group by several values, name each: `by: {a: value.a, b: value.b}`"))
        }
        Some(by) => by.expression().map(GroupBy::Expression),
    }
}

fn aggregate(item: Item<'_>) -> Result<StepKind> {
    let options = item.options(&["id", "by", "fields", "window", "emit", "ttl"])?;
    let aggregate = Aggregate {
        id: options.require("id")?.name()?,
        by: group_by(&options)?,
        window: options.optional("window", window)?,
        emit: options.choice("emit", &[("updates", Emit::Updates), ("final", Emit::Final)])?,
        fields: options.optional("fields", |fields| fields.fields(Item::expression))?.unwrap_or_default(),
        ttl: options.optional("ttl", Item::positive_duration)?,
    };
    if aggregate.window.is_some() {
        options.refuse(&["ttl"], "does not go with `window`: a window's state is dropped when it closes")?;
    } else if aggregate.emit == Emit::Final {
        return Err(options
            .require("emit")?
            .mistake("`emit: final` needs a `window`: without one no result is ever final"));
    }
    check_output_names(&aggregate)?;
    Ok(StepKind::Aggregate(aggregate))
}

fn check_output_names(aggregate: &Aggregate) -> Result<()> {
    let by = if let GroupBy::Fields(fields) = &aggregate.by { fields.as_slice() } else { &[] };
    let mut taken = HashSet::new();
    for Field { name, at, .. } in by.iter().chain(&aggregate.fields) {
        let is_bound = aggregate.window.is_some() && matches!(name.as_str(), "window_start" | "window_end");
        if is_bound || !taken.insert(name) {
            let origin = if is_bound { "window" } else { "by" };
            return Err(
                at.mistake(format!("the output already has {} from `{origin}`; choose another name", quote(name)))
            );
        }
    }
    Ok(())
}

fn window(item: Item<'_>) -> Result<Window> {
    const KEYS: &[&str] = &["tumbling", "hopping", "session", "sliding", "every", "zone", "grace"];
    let options = item.options(KEYS)?;
    let shape = options.exactly_one(&KEYS[..4])?;
    let size = shape.positive_duration()?;
    if shape.key != "hopping" {
        options.refuse(&["every"], "only goes with `hopping`")?;
    }
    if matches!(shape.key, "session" | "sliding") {
        options.refuse(&["zone"], "only goes with `tumbling` or `hopping`")?;
    }
    let zone = options.optional("zone", zone)?;
    let kind = match shape.key {
        "tumbling" => WindowKind::Tumbling { size, zone },
        "hopping" => WindowKind::Hopping { size, every: hop(options.require("every")?, size)?, zone },
        "session" => WindowKind::Session { gap: size },
        _ => WindowKind::Sliding { size },
    };
    let grace = options.optional("grace", Item::duration)?.unwrap_or(size.min(DEFAULT_GRACE_LIMIT));
    Ok(Window { at: shape.key_at, kind, grace })
}

fn hop(item: Item<'_>, size: Millis) -> Result<Millis> {
    let every = item.positive_duration()?;
    if every > size {
        return Err(item.mistake("`every` is longer than the window, so records between windows would be lost"));
    }
    if size.unsigned_abs().div_ceil(every.unsigned_abs()) > HOPPING_WINDOW_LIMIT {
        return Err(item.mistake("`every` is too short: the limit is 10,000 hopping windows for one record"));
    }
    Ok(every)
}

/// The zone's name as the database spells it.
fn zone(item: Item<'_>) -> Result<String> {
    let name = item.text()?;
    tz::db().get(&name).ok().and_then(|zone| zone.iana_name().map(str::to_owned)).ok_or_else(|| {
        let known: Vec<_> = tz::db().available().collect();
        item.mistake(unknown("time zone", &name, known.iter().map(|name| name.as_str())))
    })
}

fn lookup(item: Item<'_>) -> Result<StepKind> {
    let options = item.options(&["table", "key", "as", "kind", "at", "id"])?;
    let table = options.require("table")?.name()?;
    Ok(StepKind::Lookup(Lookup {
        id: options.optional("id", Item::name)?.unwrap_or_else(|| table.clone()),
        table,
        key: options.expression("key")?,
        field: options.require("as")?.text()?,
        kind: options.choice("kind", &[("inner", LookupKind::Inner), ("left", LookupKind::Left)])?,
        time: options.optional("at", lookup_time)?.unwrap_or_default(),
    }))
}

fn lookup_time(item: Item<'_>) -> Result<LookupTime> {
    if item.is_map() {
        return Ok(LookupTime::EventTime {
            history: item.options(&["event_time"])?.require("event_time")?.positive_duration()?,
        });
    }
    item.choice(&[("latest", Some(LookupTime::Latest)), ("event_time", None)])?
        .ok_or_else(|| item.mistake("`event_time` needs the history to keep: write `at: {event_time: 1h}`"))
}

fn join(item: Item<'_>) -> Result<StepKind> {
    const KINDS: &[(&str, JoinKind)] =
        &[("inner", JoinKind::Inner), ("left", JoinKind::Left), ("outer", JoinKind::Outer)];
    let options = item.options(&["id", "with", "within", "key", "with_key", "grace", "kind", "as"])?;
    let id = options.require("id")?.name()?;
    let with = options.require("with")?.name()?;
    let (before, after) = join_bounds(options.require("within")?)?;
    Ok(StepKind::Join(Join {
        id,
        with,
        key: options.expression("key")?,
        with_key: options.expression("with_key")?,
        before,
        after,
        grace: options.optional("grace", Item::duration)?.unwrap_or(before.max(after).min(DEFAULT_GRACE_LIMIT)),
        kind: options.choice("kind", KINDS)?,
        field: options.require("as")?.text()?,
    }))
}

/// A bound that is left out is zero.
fn join_bounds(item: Item<'_>) -> Result<(Millis, Millis)> {
    if !item.is_map() {
        return item.duration().map(|both| (both, both));
    }
    let options = item.options(&["before", "after"])?;
    match (options.optional("before", Item::duration)?, options.optional("after", Item::duration)?) {
        (None, None) => Err(item.mistake("`within` needs `before` or `after`")),
        (before, after) => Ok((before.unwrap_or(0), after.unwrap_or(0))),
    }
}

fn dedupe(item: Item<'_>) -> Result<StepKind> {
    let options = item.options(&["id", "by", "within"])?;
    Ok(StepKind::Dedupe(Dedupe {
        id: options.require("id")?.name()?,
        by: group_by(&options)?,
        within: options.require("within")?.duration()?,
    }))
}

fn fold(item: Item<'_>) -> Result<StepKind> {
    let options = item.options(&["id", "start", "update", "by", "as", "timeout", "on_timeout"])?;
    if options.get("timeout").is_none() {
        options.refuse(&["on_timeout"], "needs `timeout`")?;
    }
    Ok(StepKind::Fold(Fold {
        id: options.require("id")?.name()?,
        by: group_by(&options)?,
        start: options.optional("start", Item::shape)?.unwrap_or_else(|| Shape::Literal(Json("null".to_owned()))),
        update: options.require("update")?.shape()?,
        field: options.require("as")?.text()?,
        timeout: options.optional("timeout", Item::positive_duration)?,
        on_timeout: options.optional("on_timeout", Item::shape)?,
    }))
}
