//! Says why a topology cannot be rebuilt on request, so that the user gets the leader's reasons.

use crate::RuntimeContext;
use anabranch_coordination::Catalog;
use anabranch_log::Result;
use anabranch_types::{FormatLevel, Name, Request, Version, judge};

impl RuntimeContext {
    /// Why the leader would refuse to rebuild `topology`, if it would.
    pub async fn refusal_to_rebuild(&self, topology: &Name, force: bool) -> Result<Option<String>> {
        // A leader of release 0.1.0 could not read the request, and so nothing else of this instance's subscription.
        if self.upgrade.level() < FormatLevel::V2 {
            return Ok(Some("a rebuild has to wait until every instance is upgraded".to_owned()));
        }
        if let Some(cause) = self.catalog(|catalog| obstacle(catalog, topology)) {
            return Ok(Some(format!("`{topology}` {cause}")));
        }
        let facts = self.replay_facts(topology).await?;
        Ok(self.catalog(|catalog| {
            let entry = catalog.entry(topology)?;
            let description = catalog.description(entry.layout).map(|description| &**description);
            let running = Version { sized: catalog.running(entry)?, description };
            let verdict = judge(running, running, &facts, Request::Rebuild { force });
            let has_nothing = || verdict.scope.is_none().then(|| format!("`{topology}` has no state to rebuild"));
            verdict.refusal.as_ref().map(|refusal| refusal.message.clone()).or_else(has_nothing)
        }))
    }
}

fn obstacle(catalog: &Catalog, topology: &Name) -> Option<String> {
    let entry = catalog.entry(topology)?;
    if let Some(new_name) = &entry.renamed_to {
        return Some(format!("was renamed to `{new_name}`"));
    }
    let cause = match &entry.rebuild {
        Some(_) => "is being rebuilt already; `anabranch status` shows how far that is",
        None if !entry.is_steady() => "is changing its layout; try again when it runs",
        None if entry.target.is_none() => "has been removed; put its file back first",
        None => return None,
    };
    Some(cause.to_owned())
}
