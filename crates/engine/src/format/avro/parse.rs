//! A schema's JSON, read into types.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value as Json};
use smol_str::SmolStr;

use super::{Field, NANOS_PER_DAY, Name, Record, Schema, Type, Unit};
use crate::format::decimal;
use crate::record::SchemaFile;

type Parsed<T> = Result<T, String>;
type Object = Map<String, Json>;

#[derive(Default)]
struct Parser {
    named: BTreeMap<String, Type>,
    /// The names that the file at hand defines. It may repeat one of an earlier file.
    defined: BTreeSet<String>,
    records: Vec<Record>,
}

impl Schema {
    /// The schema in the last of `files`, which may use the names that the others define.
    pub fn parse(files: &[SchemaFile]) -> Parsed<Self> {
        let (mut parser, mut root) = (Parser::default(), Type::Null);
        for SchemaFile { name, text, .. } in files {
            let text = without_comments(name, text)?;
            let json = serde_json::from_str(&text).map_err(|error| format!("{name}: invalid JSON: {error}"))?;
            parser.defined.clear();
            root = parser.kind(&json, "").map_err(|cause| format!("{name}: {cause}"))?;
        }
        Ok(Self { root, records: parser.records })
    }
}

/// The text of the file `name` as plain JSON. Avro's Java parser allows comments. They become spaces, so that messages
/// name the right line and column.
pub fn without_comments(name: &str, text: &str) -> Parsed<String> {
    let mut plain = text.to_owned();
    json_strip_comments::strip(&mut plain).map_err(|_| format!("{name}: invalid JSON: a `/` begins no comment"))?;
    let with_line_ends = plain.bytes().zip(text.bytes()).map(|(new, old)| if old == b'\n' { old } else { new });
    String::from_utf8(with_line_ends.collect()).map_err(|error| format!("{name}: {error}"))
}

impl Parser {
    fn kind(&mut self, json: &Json, namespace: &str) -> Parsed<Type> {
        match json {
            Json::String(name) => self.by_name(name, namespace),
            Json::Array(branches) if branches.iter().any(Json::is_array) => Err("a union holds a union".into()),
            Json::Array(branches) => {
                branches.iter().map(|branch| self.kind(branch, namespace)).collect::<Parsed<_>>().map(Type::Union)
            }
            Json::Object(object) => self.object(object, namespace),
            Json::Null => Err("the type null is written in quotes: \"null\"".into()),
            _ => Err(format!("`{json}` is not a type")),
        }
    }

    fn by_name(&self, name: &str, namespace: &str) -> Parsed<Type> {
        Ok(match name {
            "null" => Type::Null,
            "boolean" => Type::Boolean,
            "int" => Type::Int,
            "long" => Type::Long,
            "float" => Type::Float,
            "double" => Type::Double,
            "bytes" => Type::Bytes(None),
            "string" => Type::String,
            _ => {
                let found = self.named.get(&qualify(name, namespace)).or_else(|| self.named.get(name));
                found.cloned().ok_or_else(|| format!("unknown type `{name}`"))?
            }
        })
    }

    fn object(&mut self, object: &Object, namespace: &str) -> Parsed<Type> {
        let inner = required(object, "type")?;
        let kind = match inner.as_str() {
            Some("record" | "error") => return self.record(object, namespace),
            Some("array") => return Ok(Type::Array(self.kind(required(object, "items")?, namespace)?.into())),
            Some("map") => return Ok(Type::Map(self.kind(required(object, "values")?, namespace)?.into())),
            Some("enum") => {
                let symbols = names(required(object, "symbols")?).ok_or("`symbols` must be a list of text")?;
                let default =
                    symbols.iter().position(|symbol| object.get("default").is_some_and(|name| name == symbol.as_str()));
                let name = Name { full: full_name(object, namespace)?, aliases: aliases(object) };
                Type::Enum { name: name.into(), symbols: symbols.into(), default }
            }
            Some("fixed") => {
                logical(object, Type::Bytes(Some(number(object, "size").ok_or("a `fixed` needs a `size`")?)))
            }
            _ => return Ok(logical(object, self.kind(inner, namespace)?)),
        };
        self.define(full_name(object, namespace)?, kind.clone())?;
        Ok(kind)
    }

    fn define(&mut self, name: String, kind: Type) -> Parsed<()> {
        if !self.defined.insert(name.clone()) {
            return Err(format!("`{name}` is defined twice; after the first time, give only its name"));
        }
        self.named.insert(name, kind);
        Ok(())
    }

    fn record(&mut self, object: &Object, namespace: &str) -> Parsed<Type> {
        let (name, index) = (full_name(object, namespace)?, self.records.len());
        let own = Name { full: name.clone(), aliases: aliases(object) };
        self.records.push(Record { name: own, fields: Vec::new() });
        self.define(name.clone(), Type::Record(index))?;
        let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
        let fields = object.get("fields").and_then(Json::as_array);
        let mut seen = BTreeSet::new();
        for field in fields.ok_or_else(|| format!("record `{name}` needs a list of `fields`"))? {
            let own = field["name"].as_str().ok_or_else(|| format!("a field of `{name}` has no `name`"))?;
            if !seen.insert(own) {
                return Err(format!("record `{name}` has the field `{own}` twice"));
            }
            let kind = field.get("type").map_or(Err("it has no `type`".into()), |kind| self.kind(kind, namespace));
            self.records[index].fields.push(Field {
                name: own.into(),
                aliases: names(&field["aliases"]).unwrap_or_default(),
                kind: kind.map_err(|cause| format!("field `{own}`: {cause}"))?,
                default: field.get("default").map(Into::into),
            });
        }
        Ok(Type::Record(index))
    }
}

/// A logical type that is unknown or not valid is its underlying type, as the specification asks.
fn logical(object: &Object, underlying: Type) -> Type {
    let unit = |nanos| Unit { nanos, is_long: underlying == Type::Long };
    let name = object.get("logicalType").and_then(Json::as_str).unwrap_or_default();
    match (name.strip_prefix("local-").unwrap_or(name), &underlying) {
        ("decimal", &Type::Bytes(size)) => match (number(object, "precision"), number(object, "scale").unwrap_or(0)) {
            (Some(precision @ 1..), scale) if scale <= precision.min(decimal::MAX_SCALE) => {
                Type::Decimal { size, precision, scale }
            }
            _ => underlying,
        },
        ("uuid", Type::Bytes(Some(16))) => Type::Uuid,
        ("date", Type::Int) => Type::Instant(unit(NANOS_PER_DAY)),
        ("timestamp-millis", Type::Long) => Type::Instant(unit(1_000_000)),
        ("timestamp-micros", Type::Long) => Type::Instant(unit(1_000)),
        ("timestamp-nanos", Type::Long) => Type::Instant(unit(1)),
        ("time-millis", Type::Int) => Type::Time(unit(1_000_000)),
        ("time-micros", Type::Long) => Type::Time(unit(1_000)),
        _ => underlying,
    }
}

fn required<'a>(object: &'a Object, key: &str) -> Parsed<&'a Json> {
    object.get(key).ok_or_else(|| format!("a type lacks its `{key}`"))
}

fn number(object: &Object, key: &str) -> Option<u32> {
    object.get(key)?.as_u64()?.try_into().ok()
}

fn names(json: &Json) -> Option<Vec<SmolStr>> {
    json.as_array()?.iter().map(|name| name.as_str().map(SmolStr::new)).collect()
}

fn aliases(object: &Object) -> Vec<SmolStr> {
    object.get("aliases").and_then(names).unwrap_or_default()
}

fn full_name(object: &Object, enclosing: &str) -> Parsed<String> {
    let name = required(object, "name")?.as_str().ok_or("a `name` must be text")?;
    Ok(qualify(name, object.get("namespace").and_then(Json::as_str).unwrap_or(enclosing)))
}

fn qualify(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() { name.to_owned() } else { format!("{namespace}.{name}") }
}
