//! Reads the syntax tree into a [`Definition`], and stops at the first mistake. Each section has its own module.
//!
//! No key is ignored, and each mistake has its position. No message shows a value that came from an override.

mod expression;
mod flow;
mod item;
mod names;
mod scalar;
mod scope;
mod source;
mod step;
mod test_case;

use std::sync::Arc;

use item::{Item, Options};
use scope::Scope;
pub use scope::Secrets;

use super::diagnostic::{Mistake, Result};
use super::tree::{Content, Entry, Node};
use super::{At, Compression, Definition, Document, ErrorPolicy, OnStateLoss, Settings, Variables, yaml};
use super::{Format, KeyFormat, Outline};
use anabranch_types::{Name, OnEdit};

const KEYS: &[&str] = &[
    "name",
    "description",
    "vars",
    "sources",
    "tables",
    "flows",
    "errors",
    "on_edit",
    "on_state_loss",
    "renamed_from",
    "settings",
    "tests",
];

pub fn definition(root: &Node, document: &Document, overrides: &Variables) -> Result<Definition> {
    let no_vars = Scope::default();
    let vars = Item::root(root, &no_vars).options(KEYS)?.get("vars");
    // The name decides which `TOPOLOGY.NAME` overrides apply, so it is read first. `sections` reports a mistake in it.
    let name = overrides.has_topologies().then(|| name_in(root, overrides).ok()).flatten();
    let scope = Scope::declare(vars, &overrides.of_topology(name.as_ref().map(Name::as_str)))?;
    let definition = sections(&Item::root(root, &scope).options(KEYS)?, document).map_err(|mut mistake| {
        mistake.message = scope.secrets().hide(mistake.message);
        mistake
    })?;
    if !overrides.leaves_to_tests() {
        scope.check_supplied()?;
    }
    Ok(definition)
}

pub fn name(document: &Document) -> Result<String> {
    name_in(&tree(document)?, &Variables::default()).map(|name| name.to_string())
}

pub fn outline(document: &Document, overrides: &Variables) -> Outline {
    let root = tree(document).ok();
    let name = root.as_ref().and_then(|root| name_in(root, overrides).ok());
    // A file that is not valid YAML still claims its name, so that no other file takes over a running topology.
    let on_its_line = || {
        let rest = document.yaml().lines().find_map(|line| line.strip_prefix("name:"))?;
        Name::parse(rest.split_whitespace().next()?.trim_matches(['"', '\''])).ok()
    };
    let vars = root.iter().flat_map(entries).filter(|section| section.key == "vars");
    let vars = vars.flat_map(|vars| entries(&vars.value)).map(|var| var.key.clone());
    Outline { name: name.or_else(on_its_line), vars: vars.collect() }
}

fn entries(node: &Node) -> &[Entry] {
    if let Content::Map(entries) = &node.content { entries } else { &[] }
}

/// Reads the topology's name. The `vars` are read only if the name refers to one, so that a mistake in them does not
/// hide the name.
fn name_in(root: &Node, overrides: &Variables) -> Result<Name> {
    let no_vars = Scope::default();
    let read = |scope: &Scope<'_>| Ok(Item::root(root, scope).options(KEYS)?.require("name")?.name()?.value);
    read(&no_vars)
        .or_else(|_: Mistake| read(&Scope::declare(Item::root(root, &no_vars).options(KEYS)?.get("vars"), overrides)?))
}

impl Format {
    /// Reads a `format` that stands by itself, as on a command line.
    pub fn parse(text: &str) -> std::result::Result<Self, String> {
        parse_alone(text, "format", source::format)
    }
}

impl KeyFormat {
    /// Reads a `key_format` that stands by itself.
    pub fn parse(text: &str) -> std::result::Result<Self, String> {
        parse_alone(text, "key_format", source::key_format)
    }
}

fn parse_alone<T>(text: &str, key: &'static str, read: fn(Item<'_>) -> Result<T>) -> std::result::Result<T, String> {
    let root = yaml::load(text).map_err(|mistake| mistake.message)?.ok_or("it is empty")?;
    read(Item::root(&root, &Scope::default()).called(key)).map_err(|mistake| mistake.message)
}

/// Parses the document's text.
pub fn tree(document: &Document) -> Result<Node> {
    yaml::load(document.yaml())?
        .ok_or_else(|| At::START.mistake("the file is empty; a topology needs `name`, `sources` and `flows`"))
}

fn sections(file: &Options<'_>, document: &Document) -> Result<Definition> {
    let name = file.require("name")?.name()?.value;
    let mut sources = file.each_entry("sources", source::source)?;
    sources.extend(file.each_entry("tables", source::table)?);
    let flows = file.each_entry("flows", flow::flow)?;
    if sources.is_empty() {
        return Err(file.at().mistake("a topology needs at least one entry under `sources` or `tables`"));
    }
    if flows.is_empty() && file.get("tables").is_none() {
        return Err(file.at().mistake("a topology needs at least one entry under `flows`"));
    }
    names::check(&sources, &flows)?;
    let renamed_from = file.optional("renamed_from", Item::name)?;
    if let Some(old) = renamed_from.as_ref().filter(|old| old.value == name) {
        return Err(old.at.mistake("`renamed_from` must be the topology's earlier name, and this is its present one"));
    }
    Ok(Definition {
        name,
        renamed_from: renamed_from.map(|old| old.value),
        on_edit: file
            .choice("on_edit", &[("auto", OnEdit::Auto), ("rebuild", OnEdit::Rebuild), ("forward", OnEdit::Forward)])?,
        description: file.optional("description", |item| Ok(item.scalar("text")?.text.clone()))?,
        vars: file.scope().variables(),
        errors: file.optional("errors", error_policy)?.unwrap_or_default(),
        on_state_loss: file
            .choice("on_state_loss", &[("refuse", OnStateLoss::Refuse), ("allow", OnStateLoss::Allow)])?,
        settings: file.optional("settings", settings)?.unwrap_or_default(),
        tests: file.each_item("tests", |test| test_case::test_case(test, &sources))?,
        sources,
        flows,
        files: Default::default(),
        document: Arc::new(document.clone()),
        secrets: file.scope().secrets(),
    })
}

fn error_policy(item: Item<'_>) -> Result<ErrorPolicy> {
    if item.is_map() {
        let options = item.options(&["dead_letter", "payload"])?;
        let topic = options.require("dead_letter")?.topic()?;
        return Ok(ErrorPolicy::DeadLetter {
            topic,
            payload: options.optional("payload", Item::flag)?.unwrap_or(true),
        });
    }
    item.choice(&[("fail", Some(ErrorPolicy::Fail)), ("skip", Some(ErrorPolicy::Skip)), ("dead_letter", None)])?
        .ok_or_else(|| item.mistake("`dead_letter` needs a topic: write `errors: {dead_letter: TOPIC}`"))
}

fn settings(item: Item<'_>) -> Result<Settings> {
    const CODECS: &[(&str, Compression)] = &[
        ("none", Compression::None),
        ("lz4", Compression::Lz4),
        ("zstd", Compression::Zstd),
        ("snappy", Compression::Snappy),
        ("gzip", Compression::Gzip),
    ];
    let options = item.options(&["compression", "standbys", "max_records_per_second"])?;
    let count = |key, least| options.optional(key, |item| Ok(item.locate(item.whole_number(least..=u32::MAX)?)));
    Ok(Settings {
        compression: options.choice("compression", CODECS)?,
        standbys: count("standbys", 0)?,
        max_records_per_second: count("max_records_per_second", 1)?,
    })
}
