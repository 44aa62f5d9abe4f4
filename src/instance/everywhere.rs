//! Saves or deletes a topology's file on this instance, and then on the others.
//!
//! A change that names the text which it replaces has two phases. First every instance is asked for its file, and whether
//! it would take the new one. Then each is told to replace exactly what it had, so a change in between is not lost either.

use std::sync::Arc;

use futures_util::future::join_all;

use super::peers::{Peer, unless_hung};
use super::{Added, Error, Instance, Outcome};
use crate::http::{ApiError, Change, Code, FileText, FileTexts, InstanceOutcome, Replaces, Save, etag_of};
use anabranch_engine::plan::EditPlan;

type Result<T> = std::result::Result<T, ApiError>;

/// What each instance is to replace.
struct Targets {
    here: Replaces,
    /// With an error, the instance is left out.
    others: Vec<(Peer, Result<Replaces>)>,
}

impl Targets {
    fn unchecked(peers: Vec<Peer>) -> Self {
        Self { here: Replaces::Anything, others: peers.into_iter().map(|it| (it, Ok(Replaces::Anything))).collect() }
    }
}

/// Saves on this instance alone. It is an error only if nothing was saved; a later failure is in the answer.
pub async fn save_here(instance: &Instance, name: &str, save: Save) -> std::result::Result<Change, Error> {
    let written = instance.write(name, Arc::new(save)).await?;
    let (revision, etag) = (written.topology.plan().revision().to_string(), etag_of(&written.topology.document().text));
    let outcome = unless_hung(instance, instance.until_in_effect(written)).await;
    let saved = |word| Change { revision: Some(revision), etag: Some(etag), ..Change::done(name, word) };
    let in_effect = match outcome.clone().ok().transpose() {
        Ok(in_effect) => in_effect,
        Err(error) => return Ok(Change { error: Some(error.into()), ..saved("saved") }),
    };
    let word = match in_effect {
        Some(Outcome::Added(Added::Unparked { .. })) => "unparked",
        Some(Outcome::Added(Added::Rebalanced { .. })) => "rebalanced",
        Some(Outcome::Updated) => "updated",
        Some(Outcome::Unchanged) => "unchanged",
        None => "pending",
    };
    Ok(Change { waits_for: outcome.err().unwrap_or_default(), ..saved(word) })
}

/// Saves on every instance. It is an error if nothing was saved; other failures are in the answer.
pub async fn save_everywhere(instance: &Instance, name: &str, save: Save) -> Result<Change> {
    let (peers, is_checked) = (Peer::all(instance), save.is_checked_first());
    let targets = if is_checked {
        let (plan, targets) = check(instance, name, &save, peers).await?;
        plan.refusal.map_or(Ok(targets), |refusal| Err(Code::Refused.because(refusal)))?
    } else {
        Targets::unchecked(peers)
    };
    // This instance goes first, so that the others find their tasks parked, and share its one rebalance.
    let here = save_here(instance, name, Save { replaces: targets.here, ..save.clone() }).await;
    match here.map_err(ApiError::from) {
        // The other instances would refuse it too.
        Err(error) if is_checked || error.is(Code::Invalid) || error.is(Code::Refused) => Err(error),
        here => Ok(pass_on(instance, name, here, targets.others, &save).await),
    }
}

/// Saves on the other instances, unchecked, what `instance` has saved with the result `here`.
pub async fn save_elsewhere(instance: &Instance, name: &str, here: Change, save: &Save) -> Change {
    pass_on(instance, name, Ok(here), Targets::unchecked(Peer::all(instance)).others, save).await
}

async fn pass_on(
    instance: &Instance,
    name: &str,
    here: Result<Change>,
    others: Vec<(Peer, Result<Replaces>)>,
    save: &Save,
) -> Change {
    let ask = async |(peer, replaces): (Peer, Result<Replaces>)| {
        let answer = match replaces {
            Ok(replaces) => {
                let save = Save { replaces, ..save.clone() };
                peer.patiently(|remote| async move { remote.put(name, &save, &[]).await }).await
            }
            Err(error) => Err(error),
        };
        (peer.name, answer)
    };
    gather(instance, name, here, join_all(others.into_iter().map(ask)).await)
}

/// What `save` would do, here or on `all` instances.
pub async fn plan(instance: &Instance, name: &str, save: Save, all: bool) -> Result<EditPlan> {
    // Files alone ask for no writable folder, so that an edit can be planned against one that is deployed read-only.
    if save.replaces != Replaces::Anything || all && save.is_checked_first() {
        let peers = if all { Peer::all(instance) } else { Vec::new() };
        return check(instance, name, &save, peers).await.map(|(plan, _)| plan);
    }
    Ok(instance.plan(instance.check_save(name, Arc::new(save)).await?).await?)
}

/// The first phase of a save. The plan has the refusal of any instance.
async fn check(instance: &Instance, name: &str, save: &Save, peers: Vec<Peer>) -> Result<(EditPlan, Targets)> {
    let topology = instance.try_save(name, Arc::new(save.clone())).await?;
    let files = files_of(name, &peers).await;
    let mut targets = check_files(instance, name, save, Some(&save.text), peers.into_iter().zip(files).collect())?;
    // With a precondition, each instance also tries the folders of the files that go along.
    let try_on = async |(peer, replaces): &(Peer, Result<Replaces>)| {
        let (trial, query) = (Save { replaces: replaces.clone()?, ..save.clone() }, [("dry_run", true.to_string())]);
        peer.patiently(|remote| async move { remote.put::<EditPlan>(name, &trial, &query).await }).await
    };
    let (plan, plans) = tokio::join!(instance.plan(topology), join_all(targets.others.iter().map(try_on)));
    let mut plan = plan?;
    for ((peer, replaces), tried) in targets.others.iter_mut().zip(plans).filter(|((_, it), _)| it.is_ok()) {
        match tried {
            Ok(tried) => plan.refusal = plan.refusal.or(tried.refusal.map(|why| format!("on {}: {why}", peer.name))),
            Err(error) => *replaces = Err(leave_out(peer, error, save.partial)?),
        }
    }
    Ok((plan, targets))
}

/// Checks that every instance has what `save` expects, and can write. A deletion has no `new` text.
fn check_files(
    instance: &Instance,
    name: &str,
    save: &Save,
    new: Option<&[u8]>,
    others: Vec<(Peer, Result<FileText>)>,
) -> Result<Targets> {
    let own = instance.file_text(name)?;
    let files: Vec<_> = [&own].into_iter().chain(others.iter().flat_map(|(_, file)| file)).cloned().collect();
    Error::unless_expected(name, &save.replaces, &files, new)?;
    if let Some((file, why)) = files.iter().find_map(|file| Some((file, file.read_only.as_ref()?))) {
        let error = Code::Io.because(why);
        return Err(if others.is_empty() { error } else { error.on(&file.instance) });
    }
    let target = |(peer, file): (Peer, Result<FileText>)| {
        let replaces = match file {
            Ok(file) => Ok(Replaces::exactly(&file)),
            // During a rolling upgrade, an instance may lack the route. It ignores preconditions, too.
            Err(error) if error.is(Code::NotFound) => Ok(Replaces::Anything),
            Err(error) => Err(leave_out(&peer, error, save.partial)?),
        };
        Ok((peer, replaces))
    };
    Ok(Targets { here: Replaces::exactly(&own), others: others.into_iter().map(target).collect::<Result<_>>()? })
}

/// Gives `error` back if the change may go ahead without `peer`, and otherwise fails with it.
fn leave_out(peer: &Peer, error: ApiError, is_partial: bool) -> Result<ApiError> {
    match error.is(Code::Unreachable) || error.is(Code::Conflict) {
        true if is_partial => Ok(error),
        true => Err(ApiError { message: format!("{error}. Nothing was changed"), ..error }.on(&peer.name)),
        false => Err(error.on(&peer.name)),
    }
}

/// The file of `name` on each of `peers`.
pub async fn files_of(name: &str, peers: &[Peer]) -> Vec<Result<FileText>> {
    let ask = async |peer: &Peer| {
        let path = ["v1", "topologies", name, "file"];
        let FileTexts { mut files } = peer.patiently(|remote| async move { remote.get(&path, &[]).await }).await?;
        files.pop().ok_or_else(|| Code::Unreachable.because("its answer has no file"))
    };
    join_all(peers.iter().map(ask)).await
}

/// Deletes on this instance alone.
pub async fn delete_here(instance: &Instance, name: &str, replaces: Replaces) -> Result<Change> {
    instance.unlink(name, replaces).await?;
    let closed = unless_hung(instance, instance.until_closed(name)).await;
    closed.clone().ok().transpose()?;
    Ok(Change { waits_for: closed.err().unwrap_or_default(), ..Change::done(name, "removed") })
}

/// Deletes on every instance. Only `replaces` and `partial` of `request` count.
pub async fn delete_everywhere(instance: &Instance, name: &str, request: &Save) -> Result<Change> {
    let peers = Peer::all(instance);
    let targets = if request.is_checked_first() {
        let files = files_of(name, &peers).await;
        check_files(instance, name, request, None, peers.into_iter().zip(files).collect())?
    } else {
        Targets::unchecked(peers)
    };
    // So repeating a deletion is safe.
    let or_absent = |answer: Result<Change>| match answer {
        Err(error) if error.is(Code::NotFound) => Ok(Change::done(name, "absent")),
        answer => answer,
    };
    let here = match or_absent(delete_here(instance, name, targets.here).await) {
        Err(error) if error.is(Code::Invalid) || error.is(Code::Changed) => return Err(error),
        here => here,
    };
    let ask = async |(peer, replaces): (Peer, Result<Replaces>)| {
        let answer = match replaces {
            Ok(replaces) => peer.patiently(|remote| async move { remote.delete(name, &replaces).await }).await,
            Err(error) => Err(error),
        };
        (peer.name, or_absent(answer))
    };
    Ok(gather(instance, name, here, join_all(targets.others.into_iter().map(ask)).await))
}

/// One answer from how a change went `here` and on the `others`.
pub fn gather(instance: &Instance, name: &str, here: Result<Change>, others: Vec<(String, Result<Change>)>) -> Change {
    let own = here.clone().unwrap_or_else(|_| Change { name: name.to_owned(), ..Change::default() });
    let outcome_on = |(instance, answer): (String, Result<Change>)| match answer {
        Ok(change) => InstanceOutcome { instance, outcome: change.outcome, error: change.error },
        Err(error) => InstanceOutcome { instance, outcome: None, error: Some(error) },
    };
    let all = others.into_iter().chain([(instance.context().config.name.clone(), here)]);
    let mut instances: Vec<_> = all.map(outcome_on).collect();
    instances.sort_by(|a, b| a.instance.cmp(&b.instance));
    let errors = instances.iter().filter_map(|on| on.error.as_ref().map(|error| (&on.instance, error)));
    let error = errors.max_by_key(|(_, error)| error.is(Code::Unreachable));
    let error = error.map(|(instance, error)| error.clone().on(instance));
    Change { instances, error, ..own }
}
