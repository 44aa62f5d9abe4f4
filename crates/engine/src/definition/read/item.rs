//! [`Item`], a node of the syntax tree that is being read, and [`Options`], a map whose keys have been checked.

use super::Scope;
use crate::definition::diagnostic::{Mistake, Result};
use crate::definition::tree::{Content, Entry, Node};
use crate::definition::wording::{advice, one_of, quote};
use crate::definition::{At, Located};

/// Keys that belong to the instance, which users of other systems may look for here.
const CONNECTION_KEYS: [&str; 6] =
    ["brokers", "bootstrap_servers", "bootstrap.servers", "kafka", "username", "password"];

/// A node, with the key that it stands under and the variables that apply to it.
#[derive(Clone, Copy)]
pub struct Item<'a> {
    pub node: &'a Node,
    /// The items of a list have the list's key. For the root, this is empty.
    pub key: &'a str,
    /// The position of the key. For an item of a list, the item's own position.
    pub key_at: At,
    pub scope: &'a Scope<'a>,
}

impl<'a> Item<'a> {
    pub fn root(node: &'a Node, scope: &'a Scope<'a>) -> Self {
        Self { node, key: "", key_at: node.at, scope }
    }

    /// The same node, under the word that messages should use for it.
    pub fn called(self, key: &'a str) -> Self {
        Self { key, ..self }
    }

    /// Where a message about the value points. A value that was left out has no text, so its key stands in for it.
    pub fn at(self) -> At {
        if self.node.is_blank() { self.key_at } else { self.node.at }
    }

    pub fn locate<T>(self, value: T) -> Located<T> {
        Located { value, at: self.at() }
    }

    pub fn mistake(self, message: impl Into<String>) -> Mistake {
        self.at().mistake(message)
    }

    /// What a message calls this item.
    pub fn subject(self) -> String {
        if self.key.is_empty() { "a topology".to_owned() } else { quote(self.key) }
    }

    /// A mistake which says that the item should have been `wanted`.
    pub fn expected(self, wanted: &str) -> Mistake {
        self.mistake(format!("{} must be {wanted}, but is {}", self.subject(), self.node.describe()))
    }

    pub fn is_map(self) -> bool {
        matches!(self.node.content, Content::Map(_))
    }

    fn child(self, entry: &'a Entry) -> Self {
        Self { node: &entry.value, key: &entry.key, key_at: entry.at, scope: self.scope }
    }

    /// The entries of a map, or a mistake that says what was `wanted`.
    pub fn entries(self, wanted: &str) -> Result<Vec<Self>> {
        match &self.node.content {
            Content::Map(entries) => Ok(entries.iter().map(|entry| self.child(entry)).collect()),
            _ => Err(self.expected(wanted)),
        }
    }

    pub fn list(self) -> Result<Vec<Self>> {
        match &self.node.content {
            Content::List(nodes) => Ok(nodes.iter().map(|node| Self { node, key_at: node.at, ..self }).collect()),
            _ => Err(self.expected("a list")),
        }
    }

    /// Reads a list that is not empty, or a single value that stands for a list of one.
    pub fn one_or_more<T>(self, read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = if matches!(self.node.content, Content::List(_)) { self.list()? } else { vec![self] };
        if items.is_empty() {
            return Err(self.mistake(format!("{} must not be empty", self.subject())));
        }
        items.into_iter().map(read).collect()
    }

    /// A map that may have only the keys `known`.
    pub fn options(self, known: &[&str]) -> Result<Options<'a>> {
        let entries = self.entries(&format!("a map with keys such as {}", one_of(&known[..known.len().min(3)])))?;
        let Some(unknown) = entries.iter().find(|entry| !known.contains(&entry.key)) else {
            return Ok(Options { map: self, entries });
        };
        let place = if self.key.is_empty() { String::new() } else { format!(" in {}", quote(self.key)) };
        let advice = if CONNECTION_KEYS.contains(&unknown.key) {
            "; brokers and credentials are given to the instance, never in a topology".to_owned()
        } else {
            advice(unknown.key, known.iter().copied())
        };
        Err(unknown.key_at.mistake(format!("unknown key {}{place}{advice}", quote(unknown.key))))
    }
}

/// A map whose keys are all known. Unless a method says otherwise, a key with a null value counts as absent.
pub struct Options<'a> {
    map: Item<'a>,
    entries: Vec<Item<'a>>,
}

impl<'a> Options<'a> {
    pub fn at(&self) -> At {
        self.map.key_at
    }

    pub fn scope(&self) -> &'a Scope<'a> {
        self.map.scope
    }

    /// The value of `key`, even if it is null.
    pub fn given(&self, key: &str) -> Option<Item<'a>> {
        self.entries.iter().find(|entry| entry.key == key).copied()
    }

    pub fn get(&self, key: &str) -> Option<Item<'a>> {
        self.given(key).filter(|item| !item.node.is_null())
    }

    /// The value of `key`, even if it is null, or a mistake if the key is absent.
    pub fn require(&self, key: &str) -> Result<Item<'a>> {
        self.given(key).ok_or_else(|| self.at().mistake(format!("{} needs `{key}`", self.map.subject())))
    }

    pub fn optional<T>(&self, key: &str, read: impl FnOnce(Item<'a>) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// A boolean option, which is false if it is absent.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional(key, Item::flag)?.unwrap_or(false))
    }

    pub fn choice<T: Clone + Default>(&self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        Ok(self.optional(key, |item| item.choice(choices))?.unwrap_or_default())
    }

    /// Reads each entry of the map under `key`.
    pub fn each_entry<T>(&self, key: &str, read: impl FnMut(Item<'a>) -> Result<T>) -> Result<Vec<T>> {
        self.optional(key, |item| item.entries("a map of names"))?.into_iter().flatten().map(read).collect()
    }

    /// Reads each item of the list under `key`.
    pub fn each_item<T>(&self, key: &str, read: impl FnMut(Item<'a>) -> Result<T>) -> Result<Vec<T>> {
        self.optional(key, Item::list)?.into_iter().flatten().map(read).collect()
    }

    /// The one of `keys` that is present. Having none or several is a mistake.
    pub fn exactly_one(&self, keys: &[&str]) -> Result<Item<'a>> {
        let mut present = self.entries.iter().filter(|entry| keys.contains(&entry.key));
        match (present.next(), present.next()) {
            (Some(only), None) => Ok(*only),
            (Some(first), Some(second)) => {
                Err(second.key_at.mistake(format!("give either `{}` or `{}`, not both", first.key, second.key)))
            }
            _ => Err(self.at().mistake(format!("{} needs {}", self.map.subject(), one_of(keys)))),
        }
    }

    /// Refuses any of `keys`, with a `reason` that follows the key's name.
    pub fn refuse(&self, keys: &[&str], reason: &str) -> Result<()> {
        match keys.iter().find_map(|key| self.get(key)) {
            Some(item) => Err(item.key_at.mistake(format!("`{}` {reason}", item.key))),
            None => Ok(()),
        }
    }
}
