//! A group's state, and its moves by the rules of Kafka's classic protocol.
//!
//! There is no coordinator. Whoever writes to the group first lets time pass for all of it, so the members that are
//! alive remove those that are not.

use std::collections::BTreeMap;

use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::fault::{Fault, Outcome};
use super::policy::SECOND;
use super::sql::Sql;
use super::transaction::Tx;
use super::wake::Subject;
use crate::{LogError, MemberConfig, MemberId, Membership, Recovery};
use anabranch_types::Millis;

/// How long members have to join, and then to sync, unless a dynamic member's session timeout is longer.
pub const MIN_REBALANCE_TIMEOUT: Millis = 30 * SECOND;
const MAX_GRACE: Millis = SECOND;
const STEPS_PER_GRACE: Millis = 4;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    /// Rises when the last member has joined.
    pub generation: i32,
    /// Members are joining for the next generation. The current one may still commit.
    pub preparing: bool,
    /// The current generation's leader has synced.
    pub assigned: bool,
    leader: String,
    members: BTreeMap<String, Seat>,
    ids_issued: u64,
    /// Runs while a member has yet to answer.
    round: Countdown,
    updated_at: Millis,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Seat {
    session: Countdown,
    /// It has joined if the group is preparing, and otherwise synced.
    answered: bool,
    /// Of a static member.
    instance: Option<String>,
}

/// A timeout that cannot run out while nobody can write.
///
/// Silence proves nothing if the disk was full, the lock was held or the machine was asleep, and nobody can record that
/// it was so. So the last part of a timeout, its *grace*, passes only in small steps, one for each write to the group.
/// Those writes show that a member that is alive could have written too.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Countdown {
    full: Millis,
    left: Millis,
}

impl Countdown {
    fn new(full: Millis) -> Self {
        Self { full, left: full }
    }

    fn grace(self) -> Millis {
        (self.full / 2).min(MAX_GRACE)
    }

    fn step(self) -> Millis {
        self.grace() / STEPS_PER_GRACE
    }

    fn pass(&mut self, elapsed: Millis) {
        self.left = (self.left - elapsed).max(self.left.min(self.grace()) - elapsed.min(self.step()));
    }

    /// How soon the group must be written again for this to run out on time.
    fn next_write_in(self) -> Millis {
        if self.left > self.grace() { self.left - self.grace() } else { self.left.min(self.step()) }
    }
}

impl Group {
    pub fn load(db: &Connection, name: &str) -> Outcome<Self> {
        let state = db.first("SELECT state FROM groups WHERE name = ?", [name], |row| {
            Ok(postcard::from_bytes(row.get_ref(0)?.as_blob()?))
        })?;
        let damaged = |error| Fault::Unreadable(format!("the state of group `{name}` is damaged: {error}"));
        Ok(state.transpose().map_err(damaged)?.unwrap_or_default())
    }

    /// Lets time pass, makes `change`, stores the group, and wakes its members if they have something to see.
    pub fn update<T>(tx: &mut Tx, name: &str, change: impl FnOnce(&Tx, &mut Self) -> Outcome<T>) -> Outcome<(T, Self)> {
        let mut group = Self::load(tx, name)?;
        let (generation, outline) = (group.generation, group.outline());
        group.pass_time(tx.now);
        let value = change(tx, &mut group)?;
        group.end_joining();

        let state = postcard::to_stdvec(&group).expect("a group holds only text, numbers and collections");
        tx.run("INSERT INTO groups VALUES (?1, ?2) ON CONFLICT DO UPDATE SET state = ?2", (name, state))?;
        if group.generation != generation {
            group.drop_stale_messages(tx, name)?;
        }
        if group.outline() != outline {
            tx.announce(Subject::group(name));
        }
        Ok((value, group))
    }

    fn outline(&self) -> (i32, bool, bool, Vec<String>) {
        (self.generation, self.preparing, self.assigned, self.members.keys().cloned().collect())
    }

    /// Leaves only the subscriptions of the generation that has just formed.
    fn drop_stale_messages(&self, tx: &Tx, name: &str) -> Outcome<()> {
        // A static member that missed the round has no newer one.
        tx.run(
            "UPDATE OR IGNORE group_messages SET generation = ?1, assignment = x''
             WHERE group_name = ?2 AND generation < ?1",
            (self.generation, name),
        )?;
        let messages: Vec<(i64, i32, String)> =
            tx.all("SELECT rowid, generation, member FROM group_messages WHERE group_name = ?", [name], |row| {
                row.try_into()
            })?;
        for (row, generation, member) in messages {
            if generation != self.generation || !self.members.contains_key(&member) {
                tx.run("DELETE FROM group_messages WHERE rowid = ?", [row])?;
            }
        }
        Ok(())
    }

    fn has(&self, member: &MemberId) -> bool {
        self.members.contains_key(&member.0)
    }

    /// Passes a member that is in the group, and tells one that is not whether its place was taken.
    pub fn find(&self, config: &MemberConfig, member: &MemberId) -> Result<(), LogError> {
        match config.instance_id.as_deref().filter(|instance| self.holder_of(instance).is_some()) {
            _ if self.has(member) => Ok(()),
            Some(instance) => {
                let message = format!("another member has joined group `{}` as `{instance}`", config.group);
                Err(LogError::new(Recovery::Replaced, message))
            }
            None => Err(removed(&config.group, member)),
        }
    }

    fn holder_of(&self, instance: &str) -> Option<&String> {
        self.members.iter().find(|(_, seat)| seat.instance.as_deref() == Some(instance)).map(|(member, _)| member)
    }

    pub fn is_led_by(&self, member: &MemberId) -> bool {
        self.leader == member.0
    }

    /// Passes a member of the current generation, whether or not the next one is being prepared.
    pub fn check(&self, membership: &Membership) -> Result<(), LogError> {
        if !self.has(&membership.member) {
            return Err(removed(&membership.group, &membership.member));
        }
        if membership.generation != self.generation {
            return Err(overtaken(membership));
        }
        Ok(())
    }

    /// How soon the group must be written again for its timeouts to run out on time.
    pub fn next_write_in(&self) -> Option<Millis> {
        let round = self.awaits_answers().then_some(self.round);
        self.members.values().map(|seat| seat.session).chain(round).map(Countdown::next_write_in).min()
    }

    pub fn issue_id(&mut self, client_id: &str) -> MemberId {
        self.ids_issued += 1;
        MemberId(format!("{client_id}-{}", self.ids_issued))
    }

    /// Returns the static member whose place in the current generation this one takes, if it starts no round.
    pub fn join(&mut self, member: &MemberId, config: &MemberConfig) -> Option<MemberId> {
        let instance = config.instance_id.clone();
        let holder = instance.as_deref().and_then(|instance| self.holder_of(instance));
        let earlier = holder.filter(|holder| **holder != member.0).cloned();
        if let Some(earlier) = &earlier {
            self.members.remove(earlier);
            if self.leader == *earlier {
                self.leader.clone_from(&member.0);
            }
        }
        let succeeded = earlier.filter(|_| self.assigned && !self.preparing);
        if succeeded.is_none() {
            self.begin_joining();
        }
        let session = Countdown::new(config.session_timeout.as_millis() as Millis);
        self.members.insert(member.0.clone(), Seat { session, answered: true, instance });
        succeeded.map(MemberId)
    }

    pub fn sync(&mut self, member: &MemberId) {
        self.assigned |= self.is_led_by(member);
        if let Some(seat) = self.members.get_mut(&member.0) {
            seat.answered = true;
        }
    }

    pub fn renew(&mut self, member: &MemberId) {
        if let Some(seat) = self.members.get_mut(&member.0) {
            seat.session = Countdown::new(seat.session.full);
        }
    }

    pub fn leave(&mut self, member: &MemberId) {
        if self.members.remove(&member.0).is_some() {
            self.begin_joining();
        }
    }

    fn pass_time(&mut self, now: Millis) {
        let elapsed = (now - self.updated_at).max(0);
        self.updated_at = now;
        if self.awaits_answers() {
            self.round.pass(elapsed);
        }
        let before = self.members.len();
        self.members.retain(|_, seat| {
            seat.session.pass(elapsed);
            let may_miss = self.preparing && seat.instance.is_some();
            seat.session.left > 0 && (seat.answered || self.round.left > 0 || may_miss)
        });
        if self.members.len() < before {
            self.begin_joining();
        }
    }

    fn awaits_answers(&self) -> bool {
        self.members.values().any(|seat| !seat.answered)
    }

    fn begin_joining(&mut self) {
        if !self.preparing {
            self.preparing = true;
            self.begin_round();
        }
    }

    /// Forms the next generation if every member has joined, or the time is up for static ones that have not. The
    /// leader stays for as long as it takes part.
    fn end_joining(&mut self) {
        let (joined, absent): (Vec<_>, Vec<_>) =
            self.members.keys().cloned().partition(|member| self.members[member].answered);
        if !self.preparing || !absent.is_empty() && (self.round.left > 0 || joined.is_empty()) {
            return;
        }
        self.generation += 1;
        self.preparing = false;
        self.assigned = false;
        if !joined.contains(&self.leader) {
            self.leader = joined.into_iter().next().unwrap_or_default();
        }
        self.begin_round();
        // Nobody waits for these to sync.
        self.members.iter_mut().for_each(|(member, seat)| seat.answered = absent.contains(member));
    }

    fn begin_round(&mut self) {
        self.members.values_mut().for_each(|seat| seat.answered = false);
        let sessions = self.members.values().filter(|seat| seat.instance.is_none()).map(|seat| seat.session.full);
        self.round = Countdown::new(sessions.fold(MIN_REBALANCE_TIMEOUT, Millis::max));
    }
}

fn removed(group: &str, member: &MemberId) -> LogError {
    LogError::new(Recovery::Fenced, format!("member `{}` is no longer in group `{group}`", member.0))
}

pub fn overtaken(membership: &Membership) -> LogError {
    let Membership { group, generation, .. } = membership;
    LogError::new(Recovery::Rejoin, format!("group `{group}` has moved on from generation {generation}"))
}
