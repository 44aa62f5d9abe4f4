//! What an operator can ask of a topology. Each request goes to the group's leader, and applies on every instance.

use futures_util::future::join_all;

use super::everywhere::gather;
use super::peers::Peer;
use super::reset_plan::refusal_to_reset;
use super::{Error, ErrorKind, Instance, Result, parse_name};
use crate::http::Change;
use anabranch_coordination::{ControlAction, ResetTo};
use anabranch_runtime::EventKind;

impl Instance {
    /// Lets every task of `name` commit, and then take no more records. Its state stays open.
    pub async fn pause(&self, name: &str) -> Result<()> {
        self.request(name, ControlAction::Pause).await
    }

    /// Ends a pause.
    pub async fn resume(&self, name: &str) -> Result<()> {
        self.request(name, ControlAction::Resume).await
    }

    /// Closes every task of `name` and opens it again, from its committed progress.
    pub async fn restart(&self, name: &str) -> Result<()> {
        self.request(name, ControlAction::Restart).await
    }

    /// Passes over the record at which each failed task of `name` stands, or over input that expired unread. It is
    /// refused if there is none.
    pub async fn skip(&self, name: &str) -> Result<()> {
        self.request(name, ControlAction::Skip).await
    }

    /// Like [`Self::skip`], but each failed task goes on skipping until a record succeeds, its input ends, or 30 seconds
    /// have passed. [`Change::skipped`] counts the records. The other instances are asked over HTTP, and
    /// [`Change::error`] says if one could not be. It is refused while `name` is paused.
    pub async fn skip_while_failing(&self, name: &str) -> Result<Change> {
        let (path, query) =
            (["v1", "topologies", name, "skip"], ["while_failing", "local"].map(|it| (it, true.to_string())));
        let ask = async |peer: Peer| {
            let (path, query) = (&path, &query);
            let skipping = peer.patiently(|remote| async move { remote.call("POST", path, query, Vec::new()).await });
            let answer: std::result::Result<Change, _> = skipping.await;
            (peer.name, answer)
        };
        let topology = parse_name(name)?;
        if self.context().catalog(|catalog| catalog.entry(&topology).is_some_and(|entry| entry.controls.paused)) {
            let message = format!("`{name}` is paused, so it cannot tell where the bad records end; resume it first");
            return Err(Error::new(ErrorKind::Refused, message));
        }
        let (here, others) = tokio::join!(self.skip_runs_here(name), join_all(Peer::all(self).into_iter().map(ask)));
        let here = here?;
        let answers = others.iter().flat_map(|(_, answer)| answer).chain([&here]);
        match answers.filter_map(|change| change.skipped).sum() {
            // Expired input is skipped through the leader. An instance that did not answer may have a run to skip instead.
            0 if others.iter().all(|(_, answer)| answer.is_ok()) => {
                self.skip(name).await.map(|()| Change::done(name, "skipped"))
            }
            skipped => Ok(Change { skipped: Some(skipped), ..gather(self, name, Ok(here), others) }),
        }
    }

    /// The part of [`Self::skip_while_failing`] that is this instance's.
    pub(crate) async fn skip_runs_here(&self, name: &str) -> Result<Change> {
        let (name, instance) = (parse_name(name)?, self.borrowed());
        self.call(|core| async move {
            let skipped = core.context.skip_runs(&name).await?;
            if skipped > 0 {
                instance.log_action(
                    EventKind::Steered,
                    &name,
                    format!("skipped failing records of `{name}`: {skipped}"),
                );
            }
            Ok(Change { skipped: Some(skipped), ..Change::done(name.as_str(), "skipped") })
        })
        .await
    }

    /// Computes the state of `name` again from its input, while it runs, and then writes the rows that differ. Use it
    /// when something outside the definition has changed, such as a lookup file.
    ///
    /// It returns once the rebuild has begun: [`Self::status`] shows its progress, and [`Self::until_idle`] waits for
    /// its end. It is refused if input that the state was built from is gone.
    pub async fn rebuild(&self, name: &str) -> Result<()> {
        self.request(name, ControlAction::Rebuild { force: false }).await
    }

    /// Like [`Self::rebuild`], even if the state can then be built only from a part of its input.
    pub async fn force_rebuild(&self, name: &str) -> Result<()> {
        self.request(name, ControlAction::Rebuild { force: true }).await
    }

    /// Empties the state of `name` and moves its sources: `to` there, or else to their own `start`. Tables are read
    /// again from their own `start`. What it has written stays in its outputs.
    ///
    /// It is refused if input that the state was built from has expired, and would be needed to build it again.
    pub async fn reset(&self, name: &str, to: Option<ResetTo>) -> Result<()> {
        let topology = parse_name(name)?;
        self.call(|core| async move {
            core.context.refresh_catalog().await?;
            let expired = core.context.expired_input(&topology, to).await?;
            refusal_to_reset(&topology, expired).map_or(Ok(()), |why| Err(Error::new(ErrorKind::Refused, why)))
        })
        .await?;
        self.force_reset(name, to).await
    }

    /// Like [`Self::reset`], even if the state can then be built only from a part of its input.
    pub async fn force_reset(&self, name: &str, to: Option<ResetTo>) -> Result<()> {
        self.request(name, ControlAction::Reset(to)).await
    }

    /// Deletes the state, progress and internal topics of `name`. It is refused while any instance has the topology.
    pub async fn purge(&self, name: &str) -> Result<()> {
        self.request(name, ControlAction::Purge).await
    }

    async fn request(&self, name: &str, action: ControlAction) -> Result<()> {
        let (name, instance) = (parse_name(name)?, self.borrowed());
        self.call(|core| async move {
            core.context.refresh_catalog().await?;
            let (has_run, is_described) =
                core.context.catalog(|catalog| (catalog.entry(&name).is_some(), catalog.describes(&name)));
            if !is_described && core.definitions.get(&name).is_none() {
                return Err(Error::not_found(&name));
            }
            if !(has_run || is_described && action == ControlAction::Purge) {
                return Err(Error::new(ErrorKind::Refused, format!("`{name}` has not run yet")));
            }
            // The leader judges a rebuild too, but its answer has no reasons.
            if let ControlAction::Rebuild { force } = action
                && let Some(refusal) = core.context.refusal_to_rebuild(&name, force).await?
            {
                return Err(Error::new(ErrorKind::Refused, refusal));
            }
            match (core.context.request(&name, action).await, action) {
                (true, _) => {
                    instance.log_action(EventKind::Steered, &name, format!("{} `{name}`", past_tense(action)));
                    Ok(())
                }
                (false, ControlAction::Purge) => {
                    let message = format!("an instance still has `{name}`; remove it from every instance first");
                    Err(Error::new(ErrorKind::Refused, message))
                }
                (false, ControlAction::Skip) => {
                    let message = format!("nothing was skipped: no task of `{name}` has stopped at a record");
                    Err(Error::new(ErrorKind::Refused, message))
                }
                (false, ControlAction::Rebuild { force }) => {
                    let refusal = core.context.refusal_to_rebuild(&name, force).await?;
                    let message = refusal.unwrap_or_else(|| format!("`{name}` was being changed just then; try again"));
                    Err(Error::new(ErrorKind::Refused, message))
                }
                (false, _) => Err(Error::not_found(&name)),
            }
        })
        .await
    }
}

fn past_tense(action: ControlAction) -> &'static str {
    match action {
        ControlAction::Pause => "paused",
        ControlAction::Resume => "resumed",
        ControlAction::Restart => "restarted",
        ControlAction::Skip => "skipped the failed records of",
        ControlAction::Reset(_) => "reset",
        ControlAction::Purge => "purged",
        ControlAction::Resize => "resized",
        ControlAction::Rebuild { .. } => "began to rebuild",
    }
}
