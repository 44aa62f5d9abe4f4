//! The reasons not to rebuild (B2, B3, B5), and the ways out of each.

use std::collections::BTreeMap;

use super::compare::{Comparison, Origin};
use super::{Refusal, Request};
use crate::{Mixture, Name, OnEdit, RebuildScope, StepInput, StepLogic};

/// One reason why a rebuild would not be right.
pub struct Objection {
    /// The step, or the step whose rows go to the output.
    pub step: Name,
    pub ground: Ground,
    /// In words for the user.
    pub cause: String,
}

/// The kinds of objection. Each has its own ways out, and the gravest comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ground {
    Generated,
    Unpublishable,
    /// B3.
    Gone,
    /// The edit is of kinds 2 and 4 at once.
    Ambiguous,
    /// B2.
    Unfaithful,
    /// B5.
    LosesResults,
}

impl Comparison<'_> {
    /// Checks `scope`, and notes in it which windowed steps can be computed only in part.
    pub fn objections(&self, scope: &mut RebuildScope, request: Request) -> Vec<Objection> {
        let must_be_faithful = request == Request::Edit && self.new.on_edit != OnEdit::Rebuild;
        let mut objections = Vec::new();
        for id in scope.rebuilt.union(&scope.scratch) {
            let step = &self.new.steps[id];
            let mut object = |ground, cause| objections.push(Objection { step: id.clone(), ground, cause });
            if let Some(generator) = &step.generator {
                object(Ground::Generated, format!("the generator `{generator}` does not keep its records"));
            } else if scope.resumed.contains(id) {
                let gone = self.facts.retained.get(id).and_then(|retained| retained.gone.clone());
                gone.into_iter().for_each(|cause| object(Ground::Gone, cause));
            } else {
                match self.gone_input(step).filter(|_| !scope.is_forced) {
                    Some(_) if self.may_be_partial(id, step) => {
                        scope.partial.insert(id.clone(), self.facts.whole_from[id]);
                    }
                    // The rows of whole windows are whole, and the aggregate answers for the input.
                    Some(_) if self.only_follows_windows(step) => {}
                    Some(cause) => object(Ground::Gone, cause),
                    None => {}
                }
                if let Some((ground, cause)) =
                    self.unfaithfulness(id, step, scope.scratch.contains(id)).filter(|_| must_be_faithful)
                {
                    object(ground, cause);
                }
                if let Some(cause) = self.lost_results(id).filter(|_| must_be_faithful) {
                    object(Ground::LosesResults, cause.to_owned());
                }
            }
        }
        for output in scope.outputs.iter().map(|topic| &self.new.outputs[topic]) {
            if let Some((cause, (holder, _))) = output.obstacle.clone().zip(output.writers.first()) {
                objections.push(Objection { step: holder.clone(), ground: Ground::Unpublishable, cause });
            }
        }
        objections.sort_by_key(|objection| objection.ground);
        objections
    }

    /// B3: what `step` was computed from, and cannot read again.
    fn gone_input(&self, step: &StepLogic) -> Option<String> {
        let compacted = step.history.iter().find(|topic| self.facts.compacted.contains(*topic));
        let compacted = compacted
            .map(|topic| format!("topic `{topic}` is compacted, so it may have only the last record of each key"));
        compacted.or_else(|| step.topics.iter().find_map(|topic| self.facts.gone.get(topic).cloned()))
    }

    /// B3's exception: whether the windows of `id` whose input is whole may be computed again, while older ones stay.
    fn may_be_partial(&self, id: &Name, step: &StepLogic) -> bool {
        let change = &self.changes[id];
        let mut later = self.new.steps.values().filter(|later| later.upstream.contains(id));
        change.origin == Origin::Running
            && !change.loses_state
            && self.facts.whole_from.contains_key(id)
            && step.history.is_disjoint(&self.facts.compacted)
            && later.all(|later| later.open_windows_of.contains(id))
    }

    fn only_follows_windows(&self, step: &StepLogic) -> bool {
        step.input == StepInput::Rows && !step.open_windows_of.is_empty()
    }

    /// B2: why a replay of the old definition might not give the state that `id` has.
    fn unfaithfulness(&self, id: &Name, step: &StepLogic, is_scratch: bool) -> Option<(Ground, String)> {
        let change = &self.changes[id];
        // A table has one right content, and so has each step on its rows. A new step has no state to be true to.
        if step.input != StepInput::Events || change.origin == Origin::New {
            return None;
        }
        if let Some(past) = &change.past {
            return Some((Ground::Ambiguous, format!("{past}, which alone would apply only from now on")));
        }
        // B10: the replay would have the new options, and so would not end at the state that the step keeps.
        if is_scratch && change.differs {
            return Some((
                Ground::Ambiguous,
                "its options change, which alone would apply only from now on".to_owned(),
            ));
        }
        let old_id = self.old_id(id);
        let timing = step.timing.as_ref().or_else(|| self.old.steps.get(old_id)?.timing.as_ref());
        let mixture = self.is_unrecorded.then_some(&Mixture::EarlierRelease).or(self.facts.mixed.get(old_id));
        let cause = timing.map(|timing| format!("its state depends on when it ran, because of {timing}"));
        Some((Ground::Unfaithful, cause.or(mixture.map(ToString::to_string))?))
    }

    /// The refusal for `objections`, of which there is at least one.
    pub fn refusal(&self, objections: &[Objection], scope: &RebuildScope, request: Request) -> Refusal {
        let ground = objections[0].ground;
        let mut steps = BTreeMap::new();
        for objection in objections {
            steps.entry(objection.step.clone()).or_insert_with(|| objection.cause.clone());
        }
        let causes = steps.iter().map(|(id, cause)| format!("for `{id}`, {cause}")).collect::<Vec<_>>().join("; ");
        if request != Request::Edit {
            let way_out = match ground {
                Ground::Gone => "`--force` rebuilds from the input that is left",
                Ground::Generated => "To rebuild from generated records, let another topology write them to a topic",
                _ => "`anabranch reset` computes everything again, and writes it all again",
            };
            return Refusal {
                message: format!("this cannot be rebuilt: {causes}. Nothing was changed. {way_out}"),
                steps,
            };
        }

        let changed = self.steps().filter(|(id, ..)| scope.rebuilt.contains(*id) || scope.rederived.contains(*id));
        let changed: Vec<_> =
            changed.filter_map(|(id, _, change)| Some(format!("`{id}` ({})", change.stores.as_ref()?))).collect();
        let need = match changed.is_empty() {
            true => "this edit needs a rebuild".to_owned(),
            false => format!("this edit needs a rebuild of {}", changed.join(" and ")),
        };
        let problem = match ground {
            Ground::Generated | Ground::Gone => "its input cannot be read again",
            Ground::Unpublishable => "the difference cannot be published",
            Ground::Ambiguous | Ground::Unfaithful => "that would change more of the past than the edit asks for",
            Ground::LosesResults => "some results would be sent by neither version",
        };
        let mut ways_out = Vec::new();
        if ground >= Ground::Ambiguous {
            ways_out.push("To compute it all again with the new file, set `on_edit: rebuild`".to_owned());
        }
        let keeps_state = self.steps().all(|(_, _, change)| !change.loses_state && !change.loses_field);
        if keeps_state {
            ways_out.push("To keep the state and apply the edit from now on, set `on_edit: forward`".to_owned());
        }
        if !changed.is_empty() || ground != Ground::Unpublishable {
            ways_out.push("To start what changes empty, set `on_state_loss: allow`".to_owned());
        }
        if ground == Ground::Gone {
            ways_out.push("After that, `anabranch rebuild --force` reads the input that is left".to_owned());
        }
        Refusal { message: format!("{need}, but {problem}: {causes}. {}", ways_out.join(". ")), steps }
    }
}
