//! The Schema Registry's REST calls for each kind of [`SchemaRequest`].

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::http::Http;
use anabranch_engine::format::{Answer, MAX_SCHEMA_FILES, RegisteredSchema, Schema};
use anabranch_engine::record::{SchemaFile, SchemaKind, SchemaRequest, SchemaText};

type Result<T> = std::result::Result<T, String>;

/// A schema as the registry gives it. One that is asked for by id may come without `id`, `subject` and `version`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    id: Option<u32>,
    /// Outside the default context, it has the form `:.CONTEXT:NAME`.
    subject: Option<String>,
    version: Option<i32>,
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Reference {
    name: String,
    subject: String,
    version: i32,
}

pub async fn answer(http: &Http, request: &SchemaRequest) -> Result<Answer> {
    match request {
        // Given the subject, the registry looks for the id in the context that has that subject.
        SchemaRequest::Id { id, subject } => {
            match http.call(&["schemas", "ids", &id.to_string()], &[("subject", subject)], None).await? {
                Some(stored) => complete(http, *id, stored).await.map(Some),
                None => Ok(None),
            }
        }
        SchemaRequest::Latest { subject, kind, message, may_be_absent } => {
            let stored: Stored = match http.call(&["subjects", subject, "versions", "latest"], &[], None).await? {
                Some(stored) => stored,
                None if *may_be_absent => return Ok(None),
                None => return Err("the subject has none: register one, or name a `schema` file in the format".into()),
            };
            let latest = complete(http, stored.id.ok_or("the registry gave it no id")?, stored).await?;
            match (&*latest.schema, kind) {
                (schema, Some(kind)) if schema.kind() != *kind => {
                    Err(format!("it is for the format `{}`, not `{}`", schema.kind().name(), kind.name()))
                }
                (Schema::Protobuf(file), _) => file.find(message.as_deref()).map(|_| Some(latest.clone())),
                _ => Ok(Some(latest)),
            }
        }
        SchemaRequest::Register { subject, schema } => {
            let (id, context) = register(http, subject, schema).await?;
            Ok(Some(RegisteredSchema { id, context, schema: compile((**schema).clone()).await? }))
        }
    }
}

/// Fetches what `stored` refers to, depth first, and compiles it all.
async fn complete(http: &Http, id: u32, stored: Stored) -> Result<RegisteredSchema> {
    let context = stored.context(http);
    let kind = match stored.schema_type.as_deref() {
        None | Some("AVRO") => SchemaKind::Avro,
        Some("PROTOBUF") => SchemaKind::Protobuf,
        Some("JSON") => return Ok(RegisteredSchema { id, context, schema: Arc::new(Schema::Json) }),
        Some(other) => return Err(format!("it has the type `{other}`, which is not supported")),
    };
    let (mut files, mut open) = (Vec::<SchemaFile>::new(), vec![(format!("schema {id}"), stored)]);
    while let Some((name, stored)) = open.pop() {
        let references = stored.references.as_deref().unwrap_or_default();
        let Some(next) = references.iter().find(|one| files.iter().all(|file| file.name != one.name)).cloned() else {
            let references = references.iter().map(|one| one.name.clone()).collect();
            files.push(SchemaFile { name, text: stored.schema, references });
            continue;
        };
        let prefix = stored.context(http).filter(|_| context_of(&next.subject).is_none()).unwrap_or_default();
        open.push((name, stored));
        if open.iter().any(|(name, _)| *name == next.name) || files.len() + open.len() >= MAX_SCHEMA_FILES {
            return Err(format!("its references make a cycle, or pass the limit of {MAX_SCHEMA_FILES} files"));
        }
        let Reference { name, subject, version } = next;
        // A reference is to the context of the schema that has it. It may have been soft-deleted along with that one.
        let subject = prefix + &subject;
        let path = ["subjects", &subject, "versions", &version.to_string()];
        let found: Option<Stored> = http.call(&path, &[("deleted", "true")], None).await?;
        let missing = || format!("it refers to version {version} of subject `{subject}`, which is not there");
        open.push((name, found.ok_or_else(missing)?));
    }
    Ok(RegisteredSchema { id, context, schema: compile(SchemaText { kind, files }).await? })
}

impl Stored {
    /// What has to go before a subject's name to reach this schema's context.
    fn context(&self, http: &Http) -> Option<String> {
        context_of(self.subject.as_deref()?).filter(|_| !http.is_within_context()).map(str::to_owned)
    }
}

/// The start of `subject` that names its context, such as `:.eu:`, unless that is the default one.
fn context_of(subject: &str) -> Option<&str> {
    let (name, _) = subject.strip_prefix(":.")?.split_once(':').filter(|(name, _)| !name.is_empty())?;
    Some(&subject[..":.:".len() + name.len()])
}

/// Off the caller's thread, which has other tasks to run.
async fn compile(text: SchemaText) -> Result<Arc<Schema>> {
    let parsed = tokio::task::spawn_blocking(move || Schema::parse(&text)).await.map_err(|error| error.to_string())?;
    parsed.map(Arc::new).map_err(|cause| format!("it cannot be used: {cause}"))
}

/// Registers a schema, and returns its id and context. Each import goes under a subject of its own name, as with
/// Confluent's serializers.
async fn register(http: &Http, subject: &str, text: &SchemaText) -> Result<(u32, Option<String>)> {
    let (mut versions, mut id) = (BTreeMap::<&str, Reference>::new(), None);
    for (at, file) in text.files.iter().enumerate() {
        let subject = if at + 1 == text.files.len() { subject } else { &file.name };
        let references: Vec<_> = file.references.iter().filter_map(|name| versions.get(name.as_str())).collect();
        let body =
            json!({"schema": file.text, "schemaType": text.kind.name().to_uppercase(), "references": references});
        // Look the schema up first, so that read-only credentials are enough if it is already registered.
        let mut stored: Option<Stored> = http.call(&["subjects", subject], &[], Some(&body)).await?;
        if stored.is_none() {
            http.call::<serde_json::Value>(&["subjects", subject, "versions"], &[], Some(&body)).await?;
            stored = http.call(&["subjects", subject], &[], Some(&body)).await?;
        }
        let Some(stored @ Stored { id: Some(own), version: Some(version), .. }) = stored else {
            return Err(format!("the registry does not show {} under subject `{subject}` after taking it", file.name));
        };
        versions.insert(&file.name, Reference { name: file.name.clone(), subject: subject.to_owned(), version });
        id = Some((own, stored.context(http)));
    }
    id.ok_or_else(|| "the schema is empty".into())
}
