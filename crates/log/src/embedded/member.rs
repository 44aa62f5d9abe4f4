//! One member of a group in the embedded log.
//!
//! There is no heartbeat thread: the member's session is renewed only while one of its calls is being polled.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use rusqlite::Connection;
use tokio::time::{Instant, timeout_at};

use super::database::Database;
use super::db_error::DbResult;
use super::group::{Group, stale_generation};
use super::sql::Sql;
use super::transaction::{Durability, Tx};
use super::wake::WatchKey;
use crate::{Joined, LogError, Member, MemberConfig, MemberId, Membership, Recovery, Result};

const SESSION_TIMEOUTS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(24 * 3600);
const HEARTBEATS_PER_SESSION: u32 = 4;
/// Well within the grace that a session has left once the log can be written again.
const HEARTBEAT_RETRY: Duration = Duration::from_millis(100);

pub struct EmbeddedMember {
    db: Arc<Database>,
    config: MemberConfig,
    /// Issued before the first join, so that a join that is dropped half-way leaves no second member behind.
    id: Option<MemberId>,
    /// The generation that the last join gave, under this id.
    generation: Option<i32>,
    /// Kept across calls, so that dropping and restarting `heartbeat` does not change how often the member writes.
    next_heartbeat: Instant,
}

impl EmbeddedMember {
    pub fn new(db: Arc<Database>, config: MemberConfig) -> Self {
        Self { db, config, id: None, generation: None, next_heartbeat: Instant::now() }
    }

    fn membership(&self) -> Result<Membership> {
        let group = self.config.group.clone();
        match (self.id.clone(), self.generation) {
            (Some(member), Some(generation)) => Ok(Membership { group, member, generation }),
            _ => Err(LogError::new(Recovery::Rejoin, format!("this member has not joined group `{group}`"))),
        }
    }

    fn forget(&mut self) {
        (self.id, self.generation) = (None, None);
    }

    fn forget_if_fenced<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(|error| error.recovery == Recovery::Fenced) {
            self.forget();
        }
        outcome
    }

    /// Changes the group, which also counts as a heartbeat. The write is not synced: a power loss ends every member
    /// anyway, and a commit that relies on a generation syncs all earlier writes with its own.
    async fn update<T: Send + 'static>(
        &mut self,
        change: impl FnOnce(&Tx, &mut Group) -> DbResult<T> + Send + 'static,
    ) -> Result<T> {
        let (name, id) = (self.config.group.clone(), self.id.clone());
        let work = move |tx: &mut Tx| {
            Group::update(tx, &name, |tx, group| {
                id.iter().for_each(|id| group.renew(id));
                change(tx, group)
            })
        };
        let (value, group) = self.db.write(Durability::Unsynced, work).await?;
        let needed_in = group.next_write_in().map_or(Duration::MAX, |wait| Duration::from_millis(wait.max(1) as u64));
        self.next_heartbeat = Instant::now() + needed_in.min(self.config.session_timeout / HEARTBEATS_PER_SESSION);
        Ok(value)
    }

    /// Sends heartbeats until `look`, which runs after each change of the group, returns a value.
    async fn wait_for<T: Send + 'static>(
        &mut self,
        id: &MemberId,
        look: impl FnOnce(&Connection, &Group) -> DbResult<Option<T>> + Clone + Send + 'static,
    ) -> Result<T> {
        let watch = self.db.watch(WatchKey::group(&self.config.group));
        loop {
            if Instant::now() >= self.next_heartbeat {
                match self.update(|_, _| Ok(())).await {
                    // Nobody is expired while the log cannot be written, so there is nothing for the caller to do.
                    Err(error) if error.recovery == Recovery::Retry => {
                        self.next_heartbeat = Instant::now() + HEARTBEAT_RETRY
                    }
                    outcome => outcome?,
                }
            }
            // Subscribe before reading, or a change between the read and the wait would wake nobody.
            let changed = watch.changed();
            let (config, id, look) = (self.config.clone(), id.clone(), look.clone());
            let work = move |db: &Connection| {
                let group = Group::load(db, &config.group)?;
                group.find(&config, &id)?;
                look(db, &group)
            };
            let found = self.db.read(work).await;
            if let Some(value) = self.forget_if_fenced(found)? {
                return Ok(value);
            }
            timeout_at(self.next_heartbeat, changed).await.ok();
        }
    }

    async fn own_id(&mut self) -> Result<MemberId> {
        if let Some(id) = &self.id {
            return Ok(id.clone());
        }
        let client_id = self.config.client_id.clone();
        let id = self.update(move |_, group| Ok(group.issue_id(&client_id))).await?;
        Ok(self.id.insert(id).clone())
    }
}

#[async_trait]
impl Member for EmbeddedMember {
    async fn join(&mut self, subscription: Bytes) -> Result<Joined> {
        let timeout = self.config.session_timeout;
        if !SESSION_TIMEOUTS.contains(&timeout) {
            let message = format!("the embedded log takes session timeouts from 1s to 24h, not {timeout:?}");
            return Err(LogError::new(Recovery::Refused, message));
        }
        let id = self.own_id().await?;
        let (config, member, is_new) = (self.config.clone(), id.clone(), self.generation.is_none());
        // First enter the round and store the subscription. A refusal is returned inside `Ok`, so that the transaction
        // still commits the advanced timeouts.
        let enter = move |tx: &Tx, group: &mut Group| {
            if !is_new && let Err(error) = group.find(&config, &member) {
                return Ok(Err(error));
            }
            let (earlier, name) = (group.join(&member, &config), config.group);
            if let Some(earlier) = earlier {
                tx.run(
                    "UPDATE group_messages SET member = ?, subscription = ? WHERE group_name = ? AND member = ?",
                    (&member.0, &subscription[..], &name, &earlier.0),
                )?;
                return Ok(Ok(Membership { group: name, member, generation: group.generation }));
            }
            let generation = group.generation + 1;
            tx.run(
                "INSERT OR REPLACE INTO group_messages (group_name, generation, member, subscription) VALUES (?, ?, ?, ?)",
                (&name, generation, &member.0, &subscription[..]),
            )?;
            Ok(Ok(Membership { group: name, member, generation }))
        };
        let entered = self.update(enter).await?;
        let membership = self.forget_if_fenced(entered)?;

        // Then wait until the generation has formed.
        let formed = move |db: &Connection, group: &Group| {
            if group.generation < membership.generation {
                return Ok(None);
            }
            // A member that replaces a static leader has nothing to assign: the assignments are already stored.
            let leads = group.is_led_by(&membership.member) && !group.assigned;
            let subscriptions = leads.then(|| subscriptions(db, &membership)).transpose()?;
            Ok(Some(Joined { membership, subscriptions }))
        };
        let joined = self.wait_for(&id, formed).await?;
        self.generation = Some(joined.membership.generation);
        Ok(joined)
    }

    async fn sync(&mut self, assignments: Vec<(MemberId, Bytes)>) -> Result<Bytes> {
        let membership = self.membership()?;
        let (id, own, config) = (membership.member.clone(), membership.clone(), self.config.clone());
        let answer = move |tx: &Tx, group: &mut Group| {
            let outcome = group.find(&config, &own.member).and_then(|()| group.check(&own));
            let outcome = outcome.and_then(|()| if group.preparing { Err(stale_generation(&own)) } else { Ok(()) });
            if outcome.is_ok() {
                if group.is_led_by(&own.member) && !group.assigned {
                    store_assignments(tx, &own, &assignments)?;
                }
                group.sync(&own.member);
            }
            Ok(outcome)
        };
        let outcome = self.update(answer).await?;
        self.forget_if_fenced(outcome)?;

        // A member that was waiting when the leader synced gets its assignment, even if the next round has begun since.
        let assigned = move |db: &Connection, group: &Group| {
            group.check(&membership)?;
            match group {
                Group { assigned: true, .. } => assignment(db, &membership).map(Some),
                Group { preparing: true, .. } => Err(stale_generation(&membership).into()),
                _ => Ok(None),
            }
        };
        self.wait_for(&id, assigned).await
    }

    async fn heartbeat(&mut self) -> Result<()> {
        let Membership { member, generation, .. } = self.membership()?;
        self.wait_for(&member, move |_, group| Ok((group.preparing || group.generation != generation).then_some(())))
            .await
    }

    async fn leave(&mut self) -> Result<()> {
        if let Some(id) = self.id.clone() {
            self.update(move |_, group| {
                group.leave(&id);
                Ok(())
            })
            .await?;
        }
        self.forget();
        Ok(())
    }
}

fn subscriptions(db: &Connection, of: &Membership) -> DbResult<Vec<(MemberId, Bytes)>> {
    Ok(db.all(
        "SELECT member, subscription FROM group_messages WHERE group_name = ? AND generation = ? ORDER BY member",
        (&of.group, of.generation),
        |row| Ok((MemberId(row.get(0)?), row.get::<_, Vec<u8>>(1)?.into())),
    )?)
}

fn store_assignments(tx: &Tx, leader: &Membership, assignments: &[(MemberId, Bytes)]) -> DbResult<()> {
    for (member, assignment) in assignments {
        tx.run(
            "UPDATE group_messages SET assignment = ? WHERE group_name = ? AND generation = ? AND member = ?",
            (&assignment[..], &leader.group, leader.generation, &member.0),
        )?;
    }
    Ok(())
}

fn assignment(db: &Connection, of: &Membership) -> DbResult<Bytes> {
    let assignment = db.first(
        "SELECT assignment FROM group_messages WHERE group_name = ? AND generation = ? AND member = ?",
        (&of.group, of.generation, &of.member.0),
        |row| row.get::<_, Vec<u8>>(0),
    )?;
    Ok(assignment.unwrap_or_default().into())
}
