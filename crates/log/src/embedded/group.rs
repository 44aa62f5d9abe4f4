//! The state machine of a consumer group, by the rules of Kafka's classic protocol.
//!
//! A rebalance has two rounds: every member joins, which forms the next generation, and then every member syncs to get
//! its assignment from the leader.
//!
//! There is no coordinator process. Whoever writes to the group first advances all of its timeouts, so the live members
//! remove the dead ones.

use std::collections::BTreeMap;

use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::db_error::{DbError, DbResult};
use super::policy::SECOND;
use super::sql::Sql;
use super::transaction::Tx;
use super::wake::WatchKey;
use crate::{LogError, MemberConfig, MemberId, Membership, Recovery};
use anabranch_types::Millis;

/// How long members have to join, and then to sync, unless a dynamic member's session timeout is longer.
pub const MIN_REBALANCE_TIMEOUT: Millis = 30 * SECOND;
const MAX_GRACE: Millis = SECOND;
const STEPS_PER_GRACE: Millis = 4;

/// A group as the `groups` table stores it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    /// Rises when the last member has joined.
    pub generation: i32,
    /// Members are joining for the next generation. The current one may still commit.
    pub preparing: bool,
    /// The current generation's leader has synced.
    pub assigned: bool,
    leader: String,
    members: BTreeMap<String, MemberEntry>,
    ids_issued: u64,
    /// The timeout of the current round. It runs only while some member has yet to join or sync.
    round: Countdown,
    updated_at: Millis,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct MemberEntry {
    session: Countdown,
    /// The member has answered the current round: it has joined if the group is preparing, and otherwise it has synced.
    answered: bool,
    /// The instance id of a static member.
    instance: Option<String>,
}

/// A timeout that cannot expire while nobody can write to the database.
///
/// A member's silence proves nothing if the disk was full, the write lock was held or the machine was asleep, and
/// nobody can record such an outage while it lasts. So the last part of a timeout, its *grace*, elapses only in small
/// steps, one for each write to the group. Those writes show that a live member could have written too.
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

    fn advance(&mut self, elapsed: Millis) {
        // However long the gap since the last write, it uses up at most one step of the grace.
        self.left = (self.left - elapsed).max(self.left.min(self.grace()) - elapsed.min(self.step()));
    }

    /// How soon the group must be written again for this timeout to expire on time.
    fn next_write_in(self) -> Millis {
        if self.left > self.grace() { self.left - self.grace() } else { self.left.min(self.step()) }
    }
}

impl Group {
    pub fn load(db: &Connection, name: &str) -> DbResult<Self> {
        let state = db.first("SELECT state FROM groups WHERE name = ?", [name], |row| {
            Ok(postcard::from_bytes(row.get_ref(0)?.as_blob()?))
        })?;
        let damaged = |error| DbError::Unreadable(format!("the state of group `{name}` is damaged: {error}"));
        Ok(state.transpose().map_err(damaged)?.unwrap_or_default())
    }

    /// Advances the timeouts, applies `change`, stores the group, and wakes its members if the change concerns them.
    pub fn update<T>(
        tx: &mut Tx,
        name: &str,
        change: impl FnOnce(&Tx, &mut Self) -> DbResult<T>,
    ) -> DbResult<(T, Self)> {
        let mut group = Self::load(tx, name)?;
        let (generation, visible_state) = (group.generation, group.visible_state());
        group.advance_time(tx.now);
        let value = change(tx, &mut group)?;
        group.try_complete_join();

        let state = postcard::to_stdvec(&group).expect("a group holds only text, numbers and collections");
        tx.run("INSERT INTO groups VALUES (?1, ?2) ON CONFLICT DO UPDATE SET state = ?2", (name, state))?;
        if group.generation != generation {
            group.drop_stale_messages(tx, name)?;
        }
        if group.visible_state() != visible_state {
            tx.announce(WatchKey::group(name));
        }
        Ok((value, group))
    }

    /// What waiting members react to. It leaves out the timeouts, so that a heartbeat wakes nobody.
    fn visible_state(&self) -> (i32, bool, bool, Vec<String>) {
        (self.generation, self.preparing, self.assigned, self.members.keys().cloned().collect())
    }

    /// Leaves only the subscriptions of the generation that has just formed.
    fn drop_stale_messages(&self, tx: &Tx, name: &str) -> DbResult<()> {
        // A static member that missed the round sent no new subscription, so its last one is carried over.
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

    /// Succeeds if `member` is in the group. Otherwise the error says whether it was replaced or removed.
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
        self.members.iter().find(|(_, entry)| entry.instance.as_deref() == Some(instance)).map(|(member, _)| member)
    }

    pub fn is_led_by(&self, member: &MemberId) -> bool {
        self.leader == member.0
    }

    /// Succeeds for a member of the current generation, even while the next generation is being prepared.
    pub fn check(&self, membership: &Membership) -> Result<(), LogError> {
        if !self.has(&membership.member) {
            return Err(removed(&membership.group, &membership.member));
        }
        if membership.generation != self.generation {
            return Err(stale_generation(membership));
        }
        Ok(())
    }

    /// How soon the group must be written again for its timeouts to run out on time.
    pub fn next_write_in(&self) -> Option<Millis> {
        let round = self.awaits_answers().then_some(self.round);
        self.members.values().map(|entry| entry.session).chain(round).map(Countdown::next_write_in).min()
    }

    pub fn issue_id(&mut self, client_id: &str) -> MemberId {
        self.ids_issued += 1;
        MemberId(format!("{client_id}-{}", self.ids_issued))
    }

    /// Adds `member` and starts a rebalance, unless it replaces a static member of a stable group. In that case the
    /// generation stays, and the replaced member is returned.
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
        let replaced = earlier.filter(|_| self.assigned && !self.preparing);
        if replaced.is_none() {
            self.prepare_rebalance();
        }
        let session = Countdown::new(config.session_timeout.as_millis() as Millis);
        self.members.insert(member.0.clone(), MemberEntry { session, answered: true, instance });
        replaced.map(MemberId)
    }

    pub fn sync(&mut self, member: &MemberId) {
        self.assigned |= self.is_led_by(member);
        if let Some(entry) = self.members.get_mut(&member.0) {
            entry.answered = true;
        }
    }

    pub fn renew(&mut self, member: &MemberId) {
        if let Some(entry) = self.members.get_mut(&member.0) {
            entry.session = Countdown::new(entry.session.full);
        }
    }

    pub fn leave(&mut self, member: &MemberId) {
        if self.members.remove(&member.0).is_some() {
            self.prepare_rebalance();
        }
    }

    /// Advances every timeout to `now`, and removes the members whose session or round has timed out.
    fn advance_time(&mut self, now: Millis) {
        let elapsed = (now - self.updated_at).max(0);
        self.updated_at = now;
        if self.awaits_answers() {
            self.round.advance(elapsed);
        }
        let before = self.members.len();
        self.members.retain(|_, entry| {
            entry.session.advance(elapsed);
            let may_miss = self.preparing && entry.instance.is_some();
            entry.session.left > 0 && (entry.answered || self.round.left > 0 || may_miss)
        });
        if self.members.len() < before {
            self.prepare_rebalance();
        }
    }

    fn awaits_answers(&self) -> bool {
        self.members.values().any(|entry| !entry.answered)
    }

    fn prepare_rebalance(&mut self) {
        if !self.preparing {
            self.preparing = true;
            self.begin_round();
        }
    }

    /// Forms the next generation once every member has joined, or the round has timed out for the static members that
    /// have not. The leader stays the same if it has joined.
    fn try_complete_join(&mut self) {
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
        // Absent static members count as synced, so that nobody waits for them.
        self.members.iter_mut().for_each(|(member, entry)| entry.answered = absent.contains(member));
    }

    fn begin_round(&mut self) {
        self.members.values_mut().for_each(|entry| entry.answered = false);
        let sessions = self.members.values().filter(|entry| entry.instance.is_none()).map(|entry| entry.session.full);
        self.round = Countdown::new(sessions.fold(MIN_REBALANCE_TIMEOUT, Millis::max));
    }
}

fn removed(group: &str, member: &MemberId) -> LogError {
    LogError::new(Recovery::Fenced, format!("member `{}` is no longer in group `{group}`", member.0))
}

pub fn stale_generation(membership: &Membership) -> LogError {
    let Membership { group, generation, .. } = membership;
    LogError::new(Recovery::Rejoin, format!("group `{group}` has moved on from generation {generation}"))
}
