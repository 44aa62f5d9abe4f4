//! Feeding a topology's dead letters back to it.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, Instance, Result, parse_name};
use anabranch_runtime::{EventKind, RedriveError};

/// How long a call waits for the tasks. The redrive itself goes on after that.
const REDRIVE_TIMEOUT: Duration = Duration::from_secs(60);

/// What a redrive did with the dead letters that no earlier one had dealt with.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Redrive {
    /// The topology's name.
    pub name: String,
    /// How many went back into the topology. Those that failed again are new dead letters.
    pub redriven: u64,
    /// How many were passed over because a rebuild has read their records again.
    pub passed_over: u64,
    /// Those that cannot be redriven.
    pub left: Vec<LeftLetters>,
}

/// Dead letters that cannot be redriven, all for one reason.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct LeftLetters {
    /// How many there are.
    pub count: u64,
    /// Why, and what else can be done.
    pub cause: String,
}

impl Instance {
    /// Feeds the dead letters of `name` back to it, each at the step where it failed, and returns when their results are
    /// committed. No letter is redriven twice, so repeating the call is safe.
    ///
    /// It is refused during a rebuild, and if a letter failed at a step that the topology no longer has.
    pub async fn redrive(&self, name: &str) -> Result<Redrive> {
        self.run_redrive(name, false).await
    }

    /// Like [`Self::redrive`], but leaves for good the letters whose step the topology no longer has.
    pub async fn force_redrive(&self, name: &str) -> Result<Redrive> {
        self.run_redrive(name, true).await
    }

    async fn run_redrive(&self, name: &str, force: bool) -> Result<Redrive> {
        let (name, instance) = (parse_name(name)?, self.borrowed());
        self.call(|core| async move {
            let context = &core.context;
            context.instance.until(|instance| instance.members.is_ready().then_some(())).await;
            context.refresh_catalog().await?;
            let Some(entry) = context.catalog(|catalog| catalog.entry(&name).cloned()) else {
                core.definitions.get(&name).ok_or_else(|| Error::not_found(&name))?;
                return Err(Error::new(ErrorKind::Refused, format!("`{name}` has not run yet")));
            };
            let started = context.start_redrive(&entry, force).await.map_err(|error| match error {
                RedriveError::Refused(message) => Error::new(ErrorKind::Refused, message),
                RedriveError::Log(error) => error.into(),
            })?;
            let message = format!("redriving the dead letters of `{name}`: {}", started.counts.redriven);
            instance.log_action(EventKind::Steered, &name, message);
            let Ok(is_done) = tokio::time::timeout(REDRIVE_TIMEOUT, context.until_redriven(&started)).await else {
                let message = format!(
                    "the redrive of `{name}` has not ended after {} s, and goes on. It waits for any task that has failed \
                     or is parked. Repeat the request to wait again",
                    REDRIVE_TIMEOUT.as_secs()
                );
                return Err(Error::new(ErrorKind::Unavailable, message));
            };
            if !is_done? {
                let message = format!("`{name}` was removed, or its `errors` changed, before the redrive had ended");
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            let counts = started.counts;
            let left = counts.left.iter().map(|(cause, &count)| LeftLetters { count, cause: cause.to_string() });
            Ok(Redrive {
                name: name.to_string(),
                redriven: counts.redriven,
                passed_over: counts.rebuilt,
                left: left.collect(),
            })
        })
        .await
    }
}
