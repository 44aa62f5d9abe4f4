//! Passes a change that this instance has made to its folder on to the other instances.

use std::time::Duration;

use futures_util::future::join_all;

use super::peers::Peer;
use super::{Added, Instance, Outcome};
use crate::http::{ApiError, Change, Code, InstanceOutcome};
use anabranch_engine::plan::Topology;

/// A change may take a rebalance, and that may wait for a dead member's session to end.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(60);

/// How a change went on one instance.
pub type Attempt = Result<Change, ApiError>;

/// The answer to saving `topology` on one instance.
pub fn saved((topology, outcome): (Topology, Outcome)) -> Change {
    let word = match outcome {
        Outcome::Added(Added::Unparked { .. }) => "unparked",
        Outcome::Added(Added::Rebalanced { .. }) => "rebalanced",
        Outcome::Updated => "updated",
        Outcome::Unchanged => "unchanged",
    };
    let (name, revision) = (topology.name().to_owned(), topology.plan().revision().to_string());
    Change { name, revision: Some(revision), outcome: Some(word.to_owned()), ..Change::default() }
}

/// Saves `text` on the other instances too, or deletes without it. `here` is how that went on `instance`.
pub async fn everywhere(instance: &Instance, name: &str, here: Attempt, text: Option<&[u8]>) -> Change {
    let (method, path) = (if text.is_some() { "PUT" } else { "DELETE" }, ["v1", "topologies", name]);
    let outcome_on = |instance: String, result: Attempt| match result {
        Ok(change) => InstanceOutcome { instance, outcome: change.outcome, error: None },
        // So repeating a deletion is safe.
        Err(error) if text.is_none() && error.is(Code::NotFound) => {
            InstanceOutcome { instance, outcome: Some("absent".to_owned()), error: None }
        }
        Err(error) => InstanceOutcome { instance, outcome: None, error: Some(error) },
    };
    let ask = async |peer: Peer| {
        let result = peer.call(CHANGE_TIMEOUT, (method, &path), &[], text.unwrap_or_default()).await;
        outcome_on(peer.name, result)
    };
    let mut instances = join_all(Peer::all(instance).into_iter().map(ask)).await;
    let revision = here.as_ref().ok().and_then(|change| change.revision.clone());
    let own = outcome_on(instance.context().config.name.clone(), here);
    let outcome = own.outcome.clone();
    instances.push(own);
    instances.sort_by(|a, b| a.instance.cmp(&b.instance));
    let errors = instances.iter().filter_map(|on| on.error.as_ref().map(|error| (&on.instance, error)));
    let error = errors.max_by_key(|(_, error)| error.is(Code::Unreachable));
    let error = error.map(|(instance, error)| ApiError { message: format!("on {instance}: {error}"), ..error.clone() });
    Change { name: name.to_owned(), revision, outcome, instances, error }
}
