//! Takes a group out of the state, and merges it into the group of another key.

use serde::{Deserialize, Serialize};

use super::codec::{GROUPS, Phase, Place};
use super::group::Group;
use super::summary::{Pages, Summary};
use super::{Aggregate, Kind};
use crate::operator::handover::{Movable, damaged, encode};
use crate::operator::{Context, Fault};
use crate::state::State;

/// Some of what one stored group held.
#[derive(Serialize, Deserialize)]
struct Part {
    /// Its stored key, up to the group's own.
    prefix: Vec<u8>,
    is_carried: bool,
    since: Vec<(u32, u64)>,
    summary: Vec<u8>,
}

impl Aggregate {
    fn place_of<'k>(&self, stored: &'k [u8]) -> Place<'k> {
        match self.kind {
            Kind::Unwindowed(_) => Place { window: 0, phase: Phase::Group, key: &stored[1..] },
            _ => Place::read(stored),
        }
    }
}

impl Movable for Aggregate {
    fn tags(&self) -> [u8; 2] {
        [GROUPS; 2]
    }

    fn key_of(&mut self, stored: &[u8], _: &mut State) -> Result<Vec<u8>, Fault> {
        Ok(self.place_of(stored).key.to_vec())
    }

    fn take_out(&mut self, stored: &[u8], cx: &mut Context<'_>) -> Result<Vec<Vec<u8>>, Fault> {
        let (place, groups, state) = (self.place_of(stored), &mut self.groups, cx.state_mut());
        let slot = groups.find_stored(stored, state)?;
        let Some(group) = state.get_mut::<Group>(slot) else { return Ok(Vec::new()) };
        let (own, carried, since) = (group.summary.clone(), group.carried.take(), group.since.clone());

        let (prefix, mut parts) = (&stored[..stored.len() - place.key.len()], Vec::new());
        let summaries = [(false, Some(&own).filter(|own| own.records > 0)), (true, carried.as_deref())];
        for (is_carried, summary) in summaries {
            let Some(summary) = summary else { continue };
            for piece in summary.split(&groups.spec.calls, &mut Pages::Stored(state))? {
                let mut summary = Vec::new();
                piece.encode(&groups.spec.calls, &mut summary);
                parts.push(encode(&Part { prefix: prefix.to_vec(), is_carried, since: since.clone(), summary }));
            }
        }
        carried.map_or(Ok(()), |carried| carried.discard(&mut Pages::Stored(state)))?;
        self.kind.keeper().remove(groups, slot, own.time, cx)?;
        Ok(parts)
    }

    fn take_in(&mut self, key: &[u8], part: &[u8], cx: &mut Context<'_>) -> Result<(), Fault> {
        let part: Part = postcard::from_bytes(part).map_err(|_| damaged(cx))?;
        let summary = Summary::decoded(&self.groups.spec.calls, &mut &part.summary[..]).ok_or_else(|| damaged(cx))?;
        let stored = [&part.prefix, key].concat();
        let moved = Moved { place: self.place_of(&stored), summary, is_carried: part.is_carried, since: part.since };
        self.kind.keeper().merge_in(&mut self.groups, &moved, cx)
    }
}

/// A part of a group, in its new place.
pub struct Moved<'a> {
    pub place: Place<'a>,
    pub summary: Summary,
    /// It is of the sum that hopping windows hand on.
    pub is_carried: bool,
    pub since: Vec<(u32, u64)>,
}
