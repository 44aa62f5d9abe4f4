//! Interactive queries of committed state. Each partition is read on the instance that has it open, and the answers are
//! merged.

mod rows;

use futures_util::future::select_ok;
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Duration, Instant};

pub use rows::{Part, Query, Row, Rows};

use super::peers::{PEER_TIMEOUT, Peer};
use super::{Error, ErrorKind, Instance};
use crate::http::{ApiError, Code};
use anabranch_engine::operator::rows::Selection;
use anabranch_runtime::{QueryError, StateLocation};
use rows::{MAX_LIMIT, PageMerger};

const PARTITIONS_AT_ONCE: usize = 8;
/// How long a partition is retried. While a task moves between instances, it is briefly open on none.
const HANDOVER_TIME: Duration = Duration::from_secs(2);
/// For this long, a query whose page is empty but has a cursor goes on to the next page by itself.
const SEARCH_TIME: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_millis(50);

#[derive(Deserialize, JsonSchema)]
pub struct PartQuery {
    /// What to read, as JSON.
    selection: String,
    stale: bool,
    /// Only from a table that every instance with the definition holds whole.
    #[serde(default)]
    whole: bool,
}

impl Instance {
    /// Reads the committed state of the step or table `id`, from whichever instances have it. Those must
    /// [`listen`](crate::InstanceBuilder::listen), unless it is this one.
    ///
    /// ```
    /// use anabranch::{Instance, Query, Topology};
    ///
    /// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let data = tempfile::tempdir()?;
    /// let instance = Instance::builder("shop").embedded(data.path()).start().await?;
    /// let visits = r#"
    /// name: visits
    /// sources: {views: {generate: {every: 1ms, count: 3, key: "'home'", value: {}}}}
    /// flows: {counted: {from: views, steps: [aggregate: {id: per_page, fields: {views: count()}}]}}"#;
    /// instance.add_named_topology(Topology::from_yaml(visits)?).await?;
    /// instance.until_idle().await?;
    ///
    /// let page = instance.query("visits", "per_page", Query::key("home")).await?;
    /// assert_eq!(page.rows[0].value.get(), r#"{"views":3}"#);
    /// # instance.shutdown().await?; Ok(()) }
    /// ```
    pub async fn query(&self, name: &str, id: &str, query: Query) -> Result<Rows, Error> {
        let (instance, name, id) = (self.borrowed(), name.to_owned(), id.to_owned());
        self.call(|_| async move { gather(&instance, &name, &id, &query).await }).await
    }
}

async fn gather(instance: &Instance, name: &str, id: &str, query: &Query) -> Result<Rows, Error> {
    let first = query.selection(0)?;
    // A `global` or `file` table is not partitioned: any instance with the definition can answer alone.
    let whole = match instance.topology(name) {
        Some(topology) => {
            let part = read_whole(instance, name, id, &first).await?;
            if part.is_none() && instance.context().catalog(|catalog| catalog.entry(topology.plan().name()).is_none()) {
                return Err(Error::new(ErrorKind::Refused, format!("`{name}` has not run yet")));
            }
            part
        }
        None if instance.context().locate(name, id, None).is_err() => ask_for_whole(instance, name, id, &first).await,
        None => None,
    };
    if let Some(part) = whole {
        return Ok(PageMerger::default().with(0, part, first.limit).finish());
    }
    // Other state is partitioned, so each page needs an answer from every partition concerned.
    let (mut query, deadline) = (query.clone(), Instant::now() + SEARCH_TIME);
    loop {
        let page = gather_once(instance, name, id, &query, first.limit).await?;
        if !page.rows.is_empty() || page.cursor.is_none() || Instant::now() >= deadline {
            return Ok(page);
        }
        query.cursor = page.cursor;
    }
}

/// Reads `id` here, if it is a `global` or `file` table of a definition that this instance holds.
async fn read_whole(instance: &Instance, name: &str, id: &str, selection: &Selection) -> Result<Option<Part>, Error> {
    let Some(topology) = instance.topology(name) else { return Ok(None) };
    let page = instance.context().read_whole(topology.plan(), id, selection).await.transpose()?;
    Ok(page.map(|page| Part { page, stale: false }))
}

/// Asks the other instances for a `global` or `file` table. Only the definition shows that such a table exists, and
/// this instance lacks the definition.
async fn ask_for_whole(instance: &Instance, name: &str, id: &str, selection: &Selection) -> Option<Part> {
    let (peers, path) = (Peer::all(instance), ["v1", "topologies", name, "state", id, "0"]);
    let query = [
        ("selection", serde_json::json!(selection).to_string()),
        ("stale", false.to_string()),
        ("whole", true.to_string()),
    ];
    let calls: Vec<_> =
        peers.iter().map(|peer| Box::pin(peer.call(2 * PEER_TIMEOUT, ("GET", &path), &query, &[]))).collect();
    if calls.is_empty() { None } else { select_ok(calls).await.ok().map(|(part, _)| part) }
}

async fn gather_once(instance: &Instance, name: &str, id: &str, query: &Query, limit: usize) -> Result<Rows, Error> {
    let locations = instance.context().locate(name, id, query.key.as_deref())?;
    let asked = stream::iter(locations).map(|location| async move {
        let part = ask(instance, (name, id), &location, query.selection(location.partition)?, query.stale).await?;
        Ok::<_, Error>((location.partition, part))
    });
    let merged =
        asked.buffer_unordered(PARTITIONS_AT_ONCE).try_fold(PageMerger::default(), |merge, (partition, part)| {
            std::future::ready(Ok(merge.with(partition, part, limit)))
        });
    merged.await.map(PageMerger::finish)
}

/// Reads one partition. Tries this instance, then the one to which the catalog assigns the task, then all the others.
async fn ask(
    instance: &Instance,
    (name, id): (&str, &str),
    location: &StateLocation,
    selection: Selection,
    stale: bool,
) -> Result<Part, Error> {
    let (deadline, partition) = (Instant::now() + HANDOVER_TIME, location.partition.to_string());
    loop {
        let reason = match instance.context().read(location, selection.clone(), stale).await {
            Ok((page, stale)) => return Ok(Part { page, stale }),
            Err(QueryError::Elsewhere(reason)) => reason,
            Err(error) => return Err(error.into()),
        };
        let path = ["v1", "topologies", name, "state", id, &partition];
        let query = [("selection", serde_json::json!(selection).to_string()), ("stale", stale.to_string())];
        let (peers, mut trouble) = (Peer::all(instance), None);
        // With `stale` nobody is preferred, so that a dead owner holds nothing up.
        let (likely, others) = peers.iter().partition(|peer| Some(peer.process) == location.target && !stale);
        for peers in [likely, others].into_iter().filter(|peers: &Vec<&Peer>| !peers.is_empty()) {
            let calls = peers.iter().map(|peer| Box::pin(peer.call::<Part>(PEER_TIMEOUT, ("GET", &path), &query, &[])));
            match select_ok(calls.collect::<Vec<_>>()).await {
                Ok((part, _)) => return Ok(part),
                Err(error) if error.is(Code::Invalid) => return Err(Error::new(ErrorKind::Invalid, error.message)),
                Err(error) => trouble = trouble.or(Some(error.message)),
            }
        }
        if Instant::now() >= deadline {
            let is_meant_here = location.target == Some(instance.context().config.process);
            let reason = trouble.filter(|_| !is_meant_here).unwrap_or(reason);
            let message = format!("partition {partition} of `{id}` cannot be read just now: {reason}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        tokio::time::sleep(RETRY_EVERY).await;
    }
}

/// Answers another instance's query for one partition. It never forwards the query.
pub async fn answer(
    instance: &Instance,
    name: &str,
    id: &str,
    partition: u32,
    query: &PartQuery,
) -> Result<Part, ApiError> {
    let selection: Selection = serde_json::from_str(&query.selection)
        .map_err(|error| Code::Conflict.because(format!("`selection` is not of this release: {error}")))?;
    let selection = Selection { limit: selection.limit.clamp(1, MAX_LIMIT), ..selection };
    if query.whole {
        let absent = || Code::NotFound.because(format!("there is no whole table `{}` here", id.escape_debug()));
        return read_whole(instance, name, id, &selection).await?.ok_or_else(absent);
    }
    let locations = instance.context().locate(name, id, None).map_err(Error::from)?;
    let location = locations.iter().find(|location| location.partition == partition);
    let location = location.ok_or_else(|| Code::NotFound.because(format!("`{id}` has no partition {partition}")))?;
    let (page, stale) = instance.context().read(location, selection, query.stale).await.map_err(Error::from)?;
    Ok(Part { page, stale })
}

impl From<QueryError> for Error {
    fn from(error: QueryError) -> Self {
        match error {
            QueryError::Unknown(message) => Self::new(ErrorKind::NotFound, message),
            QueryError::Elsewhere(message) => Self::new(ErrorKind::Unavailable, message),
            QueryError::Unreadable(message) => Self::new(ErrorKind::Invalid, message),
        }
    }
}
