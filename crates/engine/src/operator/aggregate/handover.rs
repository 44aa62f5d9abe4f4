//! An aggregate's part in a handover: takes a group out of the state, and merges it into the group of another key.

use serde::{Deserialize, Serialize};

use super::codec::{GROUPS, WindowPhase, WindowedKey};
use super::group::Group;
use super::summary::{Pages, Summary};
use super::{Aggregate, WindowKind};
use crate::operator::handover::{MovableState, damaged, encode};
use crate::operator::{OperatorContext, OperatorError};
use crate::state::State;

/// Some of what one stored group held.
#[derive(Serialize, Deserialize)]
struct GroupPart {
    /// The stored key without the group's key: the tag, and any window and phase.
    prefix: Vec<u8>,
    is_carried: bool,
    since: Vec<(u32, u64)>,
    summary: Vec<u8>,
}

impl Aggregate {
    fn windowed_key_of<'k>(&self, stored: &'k [u8]) -> WindowedKey<'k> {
        match self.kind {
            WindowKind::Unwindowed(_) => WindowedKey { window: 0, phase: WindowPhase::Group, key: &stored[1..] },
            _ => WindowedKey::read(stored),
        }
    }
}

impl MovableState for Aggregate {
    fn tags(&self) -> [u8; 2] {
        [GROUPS; 2]
    }

    fn key_of(&mut self, stored: &[u8], _: &mut State) -> Result<Vec<u8>, OperatorError> {
        Ok(self.windowed_key_of(stored).key.to_vec())
    }

    fn extract(&mut self, stored: &[u8], cx: &mut OperatorContext<'_>) -> Result<Vec<Vec<u8>>, OperatorError> {
        let (windowed, groups, state) = (self.windowed_key_of(stored), &mut self.groups, cx.state_mut());
        let slot = groups.find_stored(stored, state)?;
        let Some(group) = state.get_mut::<Group>(slot) else { return Ok(Vec::new()) };
        let (own, carried, since) = (group.summary.clone(), group.carried.take(), group.since.clone());

        let (prefix, mut parts) = (&stored[..stored.len() - windowed.key.len()], Vec::new());
        let summaries = [(false, Some(&own).filter(|own| own.records > 0)), (true, carried.as_deref())];
        for (is_carried, summary) in summaries {
            let Some(summary) = summary else { continue };
            for piece in summary.split(&groups.spec.calls, &mut Pages::Stored(state))? {
                let mut summary = Vec::new();
                piece.encode(&groups.spec.calls, &mut summary);
                parts.push(encode(&GroupPart { prefix: prefix.to_vec(), is_carried, since: since.clone(), summary }));
            }
        }
        carried.map_or(Ok(()), |carried| carried.discard(&mut Pages::Stored(state)))?;
        self.kind.strategy().remove(groups, slot, own.time, cx)?;
        Ok(parts)
    }

    fn merge_part(&mut self, key: &[u8], part: &[u8], cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        let part: GroupPart = postcard::from_bytes(part).map_err(|_| damaged(cx))?;
        let summary = Summary::decoded(&self.groups.spec.calls, &mut &part.summary[..]).ok_or_else(|| damaged(cx))?;
        let stored = [&part.prefix, key].concat();
        let moved = MovedGroup {
            windowed: self.windowed_key_of(&stored),
            summary,
            is_carried: part.is_carried,
            since: part.since,
        };
        self.kind.strategy().merge_in(&mut self.groups, &moved, cx)
    }
}

/// A part of a group, with its new key.
pub struct MovedGroup<'a> {
    pub windowed: WindowedKey<'a>,
    pub summary: Summary,
    /// Whether the part belongs to the sum that one hopping window hands on to the next.
    pub is_carried: bool,
    pub since: Vec<(u32, u64)>,
}
