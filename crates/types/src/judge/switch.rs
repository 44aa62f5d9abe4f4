//! B5: finds the results that the switch of a rebuild would lose or repeat.

use std::collections::BTreeSet;

use super::compare::{Comparison, Origin};
use crate::{Closing, Layout, Logic, Millis, Name, RebuildScope, StepTiming, Topic, WindowShape};

/// One version's part of [`RebuildScope::merged_topics`].
pub fn merged_topics(layout: &Layout, logic: &Logic, scope: &RebuildScope) -> BTreeSet<Topic> {
    let merging = layout.stages.values().flat_map(|stage| stage.merging_steps());
    let emptied = merging.filter(|id| scope.affects(id) || scope.drained.contains(*id));
    emptied.filter_map(|id| logic.steps.get(id)).flat_map(|step| &step.topics & &logic.event_topics).collect()
}

impl Comparison<'_> {
    /// Why some results of the rebuilt step `id` would be sent by neither version.
    pub fn lost_results(&self, id: &Name) -> Option<&'static str> {
        let (old, new) = self.timings(id)?;
        let route = self.new_switch?.event_routes.get(id).filter(|_| new.closing.has_final_results())?;
        match (&old.closing, &new.closing) {
            (Closing::Join { .. }, Closing::Join { .. }) if old.placement != new.placement => Some(
                "an event that waits for its match at the switch is never sent if the new keys have matched it by then",
            ),
            (Closing::Join { reach: was, .. }, Closing::Join { reach: is, .. })
                if (is[0] > was[0] || is[1] > was[1]) && (route.passes_state || route.passes_repartition) =>
            {
                Some(
                    "the pairs that only the longer `within` finds before the switch never reach an output that lies \
                     behind another stateful step or a repartition",
                )
            }
            (Closing::Timeout(was), Closing::Timeout(is)) if is < was => {
                Some("the shorter `timeout` is never sent for a pause in a state that is still open at the switch")
            }
            _ => None,
        }
    }

    /// What `plan` must say of the switch to `scope`.
    pub fn switch_warnings(&self, scope: &RebuildScope) -> Vec<String> {
        let mut warnings = Vec::new();
        for id in &scope.rebuilt {
            warnings.extend(self.late_history(id, scope));
            warnings.extend(self.lost_results(id).map(|cause| format!("`{id}` can lose results: {cause}")));
            warnings.extend(self.repeated_results(id, scope));
            warnings.extend(self.missed_events(id));
        }
        warnings.extend(self.repeated_letters(scope));
        warnings
    }

    /// How the step `id` follows its watermark in the old version and in the new one.
    fn timings(&self, id: &Name) -> Option<(&StepTiming, &StepTiming)> {
        let new = self.new_switch?.timed.get(id)?;
        // Release 0.1.0 recorded no timing, and the candidate then takes it to be the same.
        let Some(old) = self.old_switch else {
            return self.old.steps.contains_key(self.old_id(id)).then_some((new, new));
        };
        Some((old.timed.get(self.old_id(id))?, new))
    }

    /// B1: a candidate leaves a new topic unread if anything that it does not run needs the records too. By the time
    /// that they are read, the step has the old version's watermark.
    fn late_history(&self, id: &Name, scope: &RebuildScope) -> Option<String> {
        self.timings(id).filter(|(_, new)| matches!(new.closing, Closing::Windows { .. } | Closing::Join { .. }))?;
        let before_events = &self.new_switch?.topics_before_events;
        let mut added = self.new.steps[id].topics.intersection(&self.new.event_topics);
        let topic = added.find(|topic| {
            let is_for_kept =
                self.steps().any(|(id, step, _)| !scope.rebuilt.contains(id) && step.topics.contains(*topic));
            !self.old_topics.contains(*topic) && (is_for_kept || before_events.contains(*topic))
        })?;
        Some(format!(
            "topic `{topic}` is read only after the switch, since it also leads to an output of events or to a step that \
             is not rebuilt. Its old records can then be late for `{id}`. To count them in its rows, run `anabranch \
             rebuild` once the topic has been read"
        ))
    }

    fn repeated_results(&self, id: &Name, scope: &RebuildScope) -> Option<String> {
        let facts = self.new_switch?;
        let new = facts.timed.get(id).filter(|new| new.closing.has_final_results())?;
        let route = facts.event_routes.get(id)?;
        let is_alike = |old: &StepTiming| std::mem::discriminant(&old.closing) == std::mem::discriminant(&new.closing);
        let Some((old, _)) = self.timings(id).filter(|(old, _)| is_alike(old)) else {
            return (!scope.resumed.contains(id)).then(|| {
                format!("`{id}` sends the final results of its whole history after the switch, since no running step has covered them")
            });
        };
        let waits_longer = waits_of(&new.closing).iter().zip(waits_of(&old.closing)).any(|(is, was)| *is > was);
        let cause = if old.placement != new.placement {
            "its keys change, and the old tasks may not all have reached the same time"
        } else if waits_longer && route.passes_repartition {
            "it now waits longer, and a repartition lies before its output"
        } else {
            return None;
        };
        let warning =
            format!("after the switch, `{id}` can send final results for events that it has covered already: {cause}");
        old.closing.has_final_results().then_some(warning)
    }

    /// A returning step catches up in a candidate, which sends no events. Only final results wait for the switch.
    fn missed_events(&self, id: &Name) -> Option<String> {
        let facts = self.new_switch?;
        let is_returning = self.changes[id].origin == Origin::Retained;
        (is_returning && facts.event_routes.contains_key(id) && !self.new.steps[id].emits_final).then(|| {
            format!("`{id}` catches up on the records read while it was removed, but does not pass them on as events")
        })
    }

    /// The publisher knows an old dead letter by the names of its topology and its flow.
    fn repeated_letters(&self, scope: &RebuildScope) -> Option<String> {
        let topic = scope.dead_letters.as_ref().filter(|_| !scope.rebuilt.is_empty())?;
        let flow = self.old_switch.zip(self.new_switch).and_then(|(old, new)| old.flows.difference(&new.flows).next());
        let name = flow.or(self.new.renamed_from.as_ref())?;
        Some(format!("a record that went to `{topic}` under the name `{name}` goes there again if it still fails"))
    }
}

/// How long after an event's time its final result can be due. A join has one such time for each side.
fn waits_of(closing: &Closing) -> [Millis; 2] {
    match closing {
        Closing::Windows { shape: WindowShape::Session { gap }, grace, .. } => [gap.saturating_add(*grace); 2],
        Closing::Windows { grace, .. } => [*grace; 2],
        Closing::Join { reach, grace, .. } => reach.map(|reach| reach.saturating_add(*grace)),
        Closing::Timeout(timeout) => [*timeout; 2],
        Closing::Lookup | Closing::Other => [0; 2],
    }
}
