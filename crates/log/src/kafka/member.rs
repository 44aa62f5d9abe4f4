//! One member of a group, by the classic protocol.
//!
//! The group's type is `consumer` and our messages travel as a consumer's user data, so Kafka's tools can describe it.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::future::BoxFuture;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;
use tokio::time::{Instant, sleep_until};

use super::cluster::Cluster;
use super::codes::refused;
use super::coordinator::{Coordinator, Key};
use super::net::{Api, Pool, Terms, decode, millis, text};
use crate::{Joined, LogError, Member, MemberConfig, MemberId, Membership, Recovery, Result};

const PROTOCOL_TYPE: &str = "consumer";
const PROTOCOL_NAME: &str = "anabranch";
const ENVELOPE_VERSION: i16 = 0;
/// A member hears of a rebalance only by a heartbeat, so this is most of the time that one takes.
const BEAT_INTERVAL: Duration = Duration::from_millis(100);
/// How long the leader may take between joining and syncing, if the session is no longer. It makes topics there.
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(120);
const NOT_ON_REDPANDA: &str =
    "topologies cannot run on Redpanda, which takes no heartbeat or commit while a group rebalances; use Apache Kafka";
/// Before a static member takes its id back. If another process does have it, one of this one's other members hears so
/// meanwhile, and this process stops without fencing that one.
const RETAKE_PAUSE: Duration = Duration::from_secs(1);

pub struct KafkaMember {
    config: MemberConfig,
    cluster: Arc<Cluster>,
    pool: Arc<Pool>,
    coordinator: Coordinator,
    id: Option<MemberId>,
    /// The generation that the last join gave, under this id.
    generation: Option<i32>,
    claim: Claim,
    /// It leads a round, and has yet to send the assignments.
    is_assigning: bool,
    /// A join or a sync was dropped, and the broker serves nothing else on that connection until the round ends.
    blocked: bool,
    /// These two are kept here, so that a caller that keeps dropping `heartbeat` sends no more and misses no answer.
    next_beat: Instant,
    beat: Option<BoxFuture<'static, (Coordinator, Result<HeartbeatResponse>)>>,
}

/// How sure a static member can be that only another process would get its id fenced.
///
/// A coordinator that restarts during a rebalance knows only the id before this one. And a join with no id that was
/// given up may be served after the one that followed it, and so take the member's place.
#[derive(Default)]
struct Claim {
    /// Of the first sync under the present id, by which the coordinator has stored it.
    synced_at: Option<Instant>,
    has_stray_join: bool,
    /// When it was fenced and let that pass, unless it has synced since.
    excused_at: Option<Instant>,
}

impl Claim {
    /// Whether to take this fencing for the member's own doing, and to join again.
    fn excuse(&mut self, session_timeout: Duration) -> bool {
        let is_excused = match self.synced_at {
            None => self.excused_at.is_none(),
            Some(at) => self.has_stray_join && at.elapsed() < session_timeout,
        };
        if is_excused {
            *self = Self { excused_at: Some(Instant::now()), ..Self::default() };
        }
        is_excused
    }
}

impl KafkaMember {
    pub fn new(cluster: &Arc<Cluster>, config: MemberConfig) -> Self {
        let pool = Arc::new(Pool::new(&cluster.dialer).with_client_id(&config.client_id));
        let coordinator = Coordinator::new(cluster, &pool, Key::Group(config.group.clone()));
        let (claim, next_beat) = (Claim::default(), Instant::now());
        Self {
            config,
            cluster: cluster.clone(),
            is_assigning: false,
            pool,
            coordinator,
            id: None,
            generation: None,
            claim,
            blocked: false,
            next_beat,
            beat: None,
        }
    }

    fn joined(&self) -> Result<(&MemberId, i32)> {
        let not_joined =
            || LogError::new(Recovery::Rejoin, format!("this member has not joined {}", self.coordinator.key));
        self.id.as_ref().zip(self.generation).ok_or_else(not_joined)
    }

    fn instance_id(&self) -> Option<StrBytes> {
        self.config.instance_id.as_deref().map(text)
    }

    fn unblock(&mut self) {
        if mem::take(&mut self.blocked) {
            self.pool.clear();
        }
    }

    /// Sends a request that the broker may hold. Sending it again is harmless, so one that is held for longer than a
    /// session is taken for lost.
    async fn call<R: Api>(&mut self, request: &R, code: fn(&R::Response) -> i16) -> Result<R::Response> {
        self.beat = None;
        self.unblock();
        self.blocked = true;
        let terms = Terms { wait: self.config.session_timeout, ..Terms::default() };
        let response = self.coordinator.call(terms, request, |response| (code(response), None)).await;
        self.blocked = false;
        response
    }

    fn judge(&mut self, action: &str, code: i16) -> Result<()> {
        let Err(mut error) = self.coordinator.judge(action, (code, None)) else { return Ok(()) };
        if error.recovery == Recovery::Replaced && self.claim.excuse(self.config.session_timeout) {
            let message = format!("{} knows this instance under another member id", self.coordinator.key);
            error = LogError::new(Recovery::Fenced, message);
        }
        if error.recovery == Recovery::Fenced {
            (self.id, self.generation, self.claim.synced_at) = (None, None, None);
        }
        Err(error)
    }
}

#[async_trait]
impl Member for KafkaMember {
    async fn join(&mut self, subscription: Bytes) -> Result<Joined> {
        if let Some(at) = self.claim.excused_at {
            sleep_until(at + RETAKE_PAUSE).await;
        }
        let protocol = JoinGroupRequestProtocol::default().with_name(text(PROTOCOL_NAME));
        let mut request = JoinGroupRequest::default()
            .with_group_id(text(&self.config.group))
            .with_group_instance_id(self.instance_id())
            .with_session_timeout_ms(millis(self.config.session_timeout))
            .with_rebalance_timeout_ms(millis(self.config.session_timeout.max(REBALANCE_TIMEOUT)))
            .with_protocol_type(text(PROTOCOL_TYPE))
            .with_protocols(vec![protocol.with_metadata(envelope(&subscription))]);
        let response = loop {
            request.member_id = text(self.id.as_ref().map_or("", |id| &id.0));
            let unanswered = self.coordinator.unanswered;
            let response = self.call(&request, |response| response.error_code).await;
            self.claim.has_stray_join |= self.id.is_none() && self.coordinator.unanswered > unanswered;
            let response = response?;
            match ResponseError::try_from_code(response.error_code) {
                Some(ResponseError::MemberIdRequired) if self.id.is_none() => {
                    self.id = Some(MemberId(response.member_id.to_string()));
                }
                _ => break response,
            }
        };
        self.judge("join", response.error_code)?;
        let member = self.id.insert(MemberId(response.member_id.to_string())).clone();
        self.generation = Some(response.generation_id);
        // One that takes a static leader's place finds the work done. Before version 9 it is named no leader at all.
        let subscriptions = (response.leader == response.member_id && !response.skip_assignment).then(|| {
            let members = response.members.into_iter();
            let mut all: Vec<_> = members.map(|m| (MemberId(m.member_id.to_string()), user_data(m.metadata))).collect();
            all.sort();
            all
        });
        self.is_assigning = subscriptions.is_some();
        let membership = Membership { group: self.config.group.clone(), member, generation: response.generation_id };
        Ok(Joined { membership, subscriptions })
    }

    async fn sync(&mut self, assignments: Vec<(MemberId, Bytes)>) -> Result<Bytes> {
        self.is_assigning = false;
        let (id, generation) = self.joined()?;
        let assignment = |(member, bytes): (MemberId, Bytes)| {
            SyncGroupRequestAssignment::default().with_member_id(text(&member.0)).with_assignment(envelope(&bytes))
        };
        let request = SyncGroupRequest::default()
            .with_group_id(text(&self.config.group))
            .with_generation_id(generation)
            .with_member_id(text(&id.0))
            .with_group_instance_id(self.instance_id())
            .with_protocol_type(Some(text(PROTOCOL_TYPE)))
            .with_protocol_name(Some(text(PROTOCOL_NAME)))
            .with_assignments(assignments.into_iter().map(assignment).collect());
        let response = self.call(&request, |response| response.error_code).await?;
        self.judge("get an assignment from", response.error_code)?;
        self.claim.synced_at.get_or_insert_with(Instant::now);
        self.claim.excused_at = None;
        Ok(user_data(response.assignment))
    }

    async fn heartbeat(&mut self) -> Result<()> {
        let (id, generation) = self.joined()?;
        let request = HeartbeatRequest::default()
            .with_group_id(text(&self.config.group))
            .with_generation_id(generation)
            .with_member_id(text(&id.0))
            .with_group_instance_id(self.instance_id());
        // A lost reply must leave time for another heartbeat.
        let terms = Terms { limit: Some(self.config.session_timeout / 3), ..Terms::default() };
        let is_redpanda = self.cluster.directory.is_redpanda();
        self.unblock();
        loop {
            sleep_until(self.next_beat).await;
            let beat = self.beat.get_or_insert_with(|| {
                let (mut coordinator, request) = (self.coordinator.clone(), request.clone());
                Box::pin(async move {
                    let response = coordinator.call(terms, &request, |response| (response.error_code, None)).await;
                    (coordinator, response)
                })
            });
            let (coordinator, response) = beat.await;
            (self.coordinator, self.beat, self.next_beat) = (coordinator, None, Instant::now() + BEAT_INTERVAL);
            match self.judge("stay in", response?.error_code) {
                // Redpanda says so until the leader has synced, so the same would happen in every round.
                Err(error) if error.recovery == Recovery::Rejoin && self.is_assigning && is_redpanda => {
                    return Err(refused(format!("cannot lead {}: {NOT_ON_REDPANDA}", self.coordinator.key)));
                }
                Err(error) if error.recovery == Recovery::Rejoin => return Ok(()),
                outcome => outcome?,
            }
        }
    }

    async fn leave(&mut self) -> Result<()> {
        let Some(id) = &self.id else { return Ok(()) };
        let request = LeaveGroupRequest::default()
            .with_group_id(text(&self.config.group))
            .with_members(vec![MemberIdentity::default().with_member_id(text(&id.0))]);
        let response = self.call(&request, |response| response.error_code).await?;
        match self.judge("leave", response.error_code) {
            Err(error) if error.recovery != Recovery::Fenced => return Err(error),
            _ => (self.id, self.generation, self.claim) = (None, None, Claim::default()),
        }
        Ok(())
    }
}

/// A consumer's subscription to no topic, or its assignment of no partition. In version 0 they are the same bytes.
fn envelope(user_data: &[u8]) -> Bytes {
    let mut bytes = BytesMut::new();
    bytes.put_i16(ENVELOPE_VERSION);
    bytes.put_u32(0);
    bytes.put_u32(user_data.len() as u32);
    bytes.put_slice(user_data);
    bytes.freeze()
}

/// Empty for a member that the leader left out. Later versions only add fields at the end.
fn user_data(mut envelope: Bytes) -> Bytes {
    let opened = envelope.try_get_i16().ok().and_then(|_| decode::<ConsumerProtocolSubscription>(envelope, 0));
    opened.and_then(|opened| opened.user_data).unwrap_or_default()
}
