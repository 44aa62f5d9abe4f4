//! A client of a Confluent-compatible Schema Registry.
//!
//! Only the registry's own "not found" counts as a missing schema. Any other failure may be temporary, so callers wait
//! it out and never blame a record for it. Concurrent callers with the same question share one request, and a schema
//! that was fetched by id is cached for good. No message shows a credential.

mod api;
mod config;
mod http;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use config::RegistryConfig;
use parking_lot::Mutex;
use tokio::time::Instant;

use anabranch_engine::format::Answer;
use anabranch_engine::record::SchemaRequest;
use http::Http;

/// How long an outcome that can change is reused, so that many tasks do not each ask.
const REUSE: Duration = Duration::from_secs(1);

/// Why a registry cannot be used, or did not answer.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct RegistryError(String);

/// A Schema Registry, and the schemas that have been fetched from it. Clones share both.
///
/// ```
/// # use anabranch_runtime::registry as anabranch;
/// use anabranch::{RegistryConfig, SchemaRegistry};
///
/// let mut config = RegistryConfig::new("http://localhost:8081");
/// config.user = Some("shop:secret".into());
/// let registry = SchemaRegistry::new(&config)?;
/// # Ok::<(), anabranch::RegistryError>(())
/// ```
#[derive(Clone)]
pub struct SchemaRegistry(Arc<Shared>);

struct Shared {
    http: Http,
    /// An entry is locked while its request is under way.
    outcomes: Mutex<BTreeMap<SchemaRequest, Arc<tokio::sync::Mutex<Option<Outcome>>>>>,
}

struct Outcome {
    result: Result<Answer, RegistryError>,
    expires: Option<Instant>,
}

impl Outcome {
    fn is_current(&self) -> bool {
        self.expires.is_none_or(|at| Instant::now() < at)
    }
}

impl SchemaRegistry {
    /// Checks `config` and reads the files that it names. The registry is not contacted until a schema is needed.
    pub fn new(config: &RegistryConfig) -> Result<Self, RegistryError> {
        Ok(Self(Arc::new(Shared { http: Http::new(config).map_err(RegistryError)?, outcomes: Mutex::default() })))
    }

    /// Makes one attempt. Cancel-safe.
    #[doc(hidden)]
    pub async fn ask(&self, request: &SchemaRequest) -> Result<Answer, RegistryError> {
        let entry = {
            let mut outcomes = self.0.outcomes.lock();
            outcomes.retain(|_, entry| {
                Arc::strong_count(entry) > 1
                    || entry.try_lock().is_ok_and(|kept| kept.as_ref().is_some_and(Outcome::is_current))
            });
            outcomes.entry(request.clone()).or_default().clone()
        };
        let mut kept = entry.lock().await;
        if let Some(outcome) = kept.as_ref().filter(|outcome| outcome.is_current()) {
            return outcome.result.clone();
        }
        let result = api::answer(&self.0.http, request).await.map_err(RegistryError);
        let is_final = matches!((request, &result), (SchemaRequest::Id { .. }, Ok(Some(_))));
        *kept = Some(Outcome { result: result.clone(), expires: (!is_final).then(|| Instant::now() + REUSE) });
        result
    }
}

/// Makes one attempt, for a caller that blocks and may or may not be inside a runtime. The error names the request.
pub fn fetch(registry: Option<&SchemaRegistry>, request: &SchemaRequest) -> Result<Answer, RegistryError> {
    let ask = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| RegistryError(error.to_string()))?;
        runtime.block_on(registry.ok_or_else(RegistryError::unset)?.ask(request))
    };
    let outcome =
        std::thread::scope(|scope| scope.spawn(ask).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    outcome.map_err(|error| RegistryError(format!("cannot get {request}: {error}")))
}

impl RegistryError {
    /// For a schema that is needed where no registry was named.
    #[doc(hidden)]
    pub fn unset() -> Self {
        Self("no Schema Registry is set: give --schema-registry URL, or name a `schema` file in the format".into())
    }
}

impl fmt::Debug for SchemaRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SchemaRegistry").finish_non_exhaustive()
    }
}
