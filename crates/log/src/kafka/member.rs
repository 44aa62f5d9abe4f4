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
use super::coordinator::{Coordinator, CoordinatorKey};
use super::net::{Api, Pool, RequestOptions, decode, millis, text};
use crate::{Joined, LogError, Member, MemberConfig, MemberId, Membership, Recovery, Result};

const PROTOCOL_TYPE: &str = "consumer";
const PROTOCOL_NAME: &str = "anabranch";
const ENVELOPE_VERSION: i16 = 0;
/// A member hears of a rebalance only by a heartbeat, so this is most of the time that one takes.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
/// How long the leader may take between joining and syncing, if the session is no longer. It makes topics there.
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(120);
const NOT_ON_REDPANDA: &str =
    "topologies cannot run on Redpanda, which takes no heartbeat or commit while a group rebalances; use Apache Kafka";
/// How long a fenced static member waits before it joins again. If another process really has the instance id, another
/// member of this process learns that meanwhile, and this process stops without fencing the other.
const REJOIN_PAUSE: Duration = Duration::from_secs(1);

pub struct KafkaMember {
    config: MemberConfig,
    cluster: Arc<Cluster>,
    pool: Arc<Pool>,
    coordinator: Coordinator,
    id: Option<MemberId>,
    /// The generation that the last join gave, under this id.
    generation: Option<i32>,
    fencing: FencingHistory,
    /// This member is the leader of a rebalance, and has yet to send the assignments.
    is_assigning: bool,
    /// A join or a sync was dropped, and the broker serves nothing else on that connection until the round ends.
    blocked: bool,
    /// The next heartbeat's time and the heartbeat in flight are kept across calls, so that dropping and restarting
    /// `heartbeat` sends no extra requests and misses no answer.
    next_heartbeat: Instant,
    pending_heartbeat: Option<BoxFuture<'static, (Coordinator, Result<HeartbeatResponse>)>>,
}

/// What a static member needs to decide whether a `FENCED_INSTANCE_ID` error really means another process.
///
/// A member can get that error with no rival in two ways. A coordinator that restarts during a rebalance knows only the
/// member's previous id. And a join without a member id that got no reply may be served after its own retry, and so
/// replace the member.
#[derive(Default)]
struct FencingHistory {
    /// The time of the first sync under the current member id. By then, the coordinator has stored that id.
    synced_at: Option<Instant>,
    /// A join without a member id got no reply, and may still be served.
    has_stray_join: bool,
    /// When the member was fenced and allowed to join again, unless it has synced since.
    rejoin_allowed_at: Option<Instant>,
}

impl FencingHistory {
    /// Whether the member may have caused this fencing itself, and so should join again. A second fencing with no sync
    /// in between is never put down to that.
    fn allow_rejoin(&mut self, session_timeout: Duration) -> bool {
        let is_allowed = match self.synced_at {
            None => self.rejoin_allowed_at.is_none(),
            Some(at) => self.has_stray_join && at.elapsed() < session_timeout,
        };
        if is_allowed {
            *self = Self { rejoin_allowed_at: Some(Instant::now()), ..Self::default() };
        }
        is_allowed
    }
}

impl KafkaMember {
    pub fn new(cluster: &Arc<Cluster>, config: MemberConfig) -> Self {
        let pool = Arc::new(Pool::new(&cluster.dialer).with_client_id(&config.client_id));
        let coordinator = Coordinator::new(cluster, &pool, CoordinatorKey::Group(config.group.clone()));
        let (fencing, next_heartbeat) = (FencingHistory::default(), Instant::now());
        Self {
            config,
            cluster: cluster.clone(),
            is_assigning: false,
            pool,
            coordinator,
            id: None,
            generation: None,
            fencing,
            blocked: false,
            next_heartbeat,
            pending_heartbeat: None,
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

    /// Sends a request that the broker may hold. Sending it again is harmless, so a request that is held for longer
    /// than a session counts as lost.
    async fn call<R: Api>(&mut self, request: &R, code: fn(&R::Response) -> i16) -> Result<R::Response> {
        self.pending_heartbeat = None;
        self.unblock();
        self.blocked = true;
        let options = RequestOptions { wait: self.config.session_timeout, ..RequestOptions::default() };
        let response = self.coordinator.call(options, request, |response| (code(response), None)).await;
        self.blocked = false;
        response
    }

    /// Turns an error code into an error, and forgets the member id if the member was fenced.
    fn check_status(&mut self, action: &str, code: i16) -> Result<()> {
        let Err(mut error) = self.coordinator.check_status(action, (code, None)) else { return Ok(()) };
        if error.recovery == Recovery::Replaced && self.fencing.allow_rejoin(self.config.session_timeout) {
            let message = format!("{} knows this instance under another member id", self.coordinator.key);
            error = LogError::new(Recovery::Fenced, message);
        }
        if error.recovery == Recovery::Fenced {
            (self.id, self.generation, self.fencing.synced_at) = (None, None, None);
        }
        Err(error)
    }
}

#[async_trait]
impl Member for KafkaMember {
    async fn join(&mut self, subscription: Bytes) -> Result<Joined> {
        if let Some(at) = self.fencing.rejoin_allowed_at {
            sleep_until(at + REJOIN_PAUSE).await;
        }
        let protocol = JoinGroupRequestProtocol::default().with_name(text(PROTOCOL_NAME));
        let mut request = JoinGroupRequest::default()
            .with_group_id(text(&self.config.group))
            .with_group_instance_id(self.instance_id())
            .with_session_timeout_ms(millis(self.config.session_timeout))
            .with_rebalance_timeout_ms(millis(self.config.session_timeout.max(REBALANCE_TIMEOUT)))
            .with_protocol_type(text(PROTOCOL_TYPE))
            .with_protocols(vec![protocol.with_metadata(envelope(&subscription))]);
        // The coordinator may answer a first join with only a member id, and expect the join again with that id.
        let response = loop {
            request.member_id = text(self.id.as_ref().map_or("", |id| &id.0));
            let unanswered = self.coordinator.unanswered;
            let response = self.call(&request, |response| response.error_code).await;
            self.fencing.has_stray_join |= self.id.is_none() && self.coordinator.unanswered > unanswered;
            let response = response?;
            match ResponseError::try_from_code(response.error_code) {
                Some(ResponseError::MemberIdRequired) if self.id.is_none() => {
                    self.id = Some(MemberId(response.member_id.to_string()));
                }
                _ => break response,
            }
        };
        self.check_status("join", response.error_code)?;
        let member = self.id.insert(MemberId(response.member_id.to_string())).clone();
        self.generation = Some(response.generation_id);
        // A member that replaces a static leader has nothing to assign. Before version 9 of the request, such a member
        // is not told that it leads.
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
        self.check_status("get an assignment from", response.error_code)?;
        self.fencing.synced_at.get_or_insert_with(Instant::now);
        self.fencing.rejoin_allowed_at = None;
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
        let options = RequestOptions { limit: Some(self.config.session_timeout / 3), ..RequestOptions::default() };
        let is_redpanda = self.cluster.metadata_client.is_redpanda();
        self.unblock();
        loop {
            sleep_until(self.next_heartbeat).await;
            let pending_heartbeat = self.pending_heartbeat.get_or_insert_with(|| {
                let (mut coordinator, request) = (self.coordinator.clone(), request.clone());
                Box::pin(async move {
                    let response = coordinator.call(options, &request, |response| (response.error_code, None)).await;
                    (coordinator, response)
                })
            });
            let (coordinator, response) = pending_heartbeat.await;
            (self.coordinator, self.pending_heartbeat, self.next_heartbeat) =
                (coordinator, None, Instant::now() + HEARTBEAT_INTERVAL);
            match self.check_status("stay in", response?.error_code) {
                // Redpanda reports a rebalance until the leader has synced, so every round would be interrupted.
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
        match self.check_status("leave", response.error_code) {
            Err(error) if error.recovery != Recovery::Fenced => return Err(error),
            _ => (self.id, self.generation, self.fencing) = (None, None, FencingHistory::default()),
        }
        Ok(())
    }
}

/// Wraps `user_data` as a consumer's subscription to no topic, or its assignment of no partition. In version 0 those
/// are the same bytes.
fn envelope(user_data: &[u8]) -> Bytes {
    let mut bytes = BytesMut::new();
    bytes.put_i16(ENVELOPE_VERSION);
    bytes.put_u32(0);
    bytes.put_u32(user_data.len() as u32);
    bytes.put_slice(user_data);
    bytes.freeze()
}

/// Unwraps an [`envelope`], of any version: later ones only add fields at the end. The result is empty for a member
/// that the leader left out.
fn user_data(mut envelope: Bytes) -> Bytes {
    let opened = envelope.try_get_i16().ok().and_then(|_| decode::<ConsumerProtocolSubscription>(envelope, 0));
    opened.and_then(|opened| opened.user_data).unwrap_or_default()
}
