//! The way from one process to the log, where the faults are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::gate::Gate;
use anabranch_log::embedded::Embedded;
use anabranch_log::{Fence, Fetch, Joined, Log, LogError, Member, MemberConfig, MemberId, Position, Recovery, Result};
use anabranch_log::{TopicSpec, Writer};
use anabranch_types::batch::{Batch, Chunk};
use anabranch_types::{Offset, Partition, Retention, Topic, TopicId, TopicInfo};

const MAX_WORKERS: usize = 4;

/// The conditions that all links share.
pub struct Network(pub Mutex<Conditions>);

pub struct Conditions {
    random: fastrand::Rng,
    /// Each request and each reply takes up to this long.
    pub max_delay_ms: u64,
    /// Writes to these are refused.
    pub forbidden: BTreeSet<Topic>,
    /// Reads of these are never answered.
    pub unreadable: BTreeSet<Topic>,
    /// These seem to have only so many partitions, so that they can be seen to grow.
    pub shrunk: BTreeMap<Topic, u32>,
    /// Takes the fence out of every commit, to show what it is for.
    pub drops_fences: bool,
    /// Counts the commits that named an old generation.
    pub refused_fences: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum CommitFault {
    /// It never arrives, and the writer cannot know that.
    Lost,
    /// It happens, and the writer cannot know that.
    ReplyLost,
    /// The log says that it did not happen.
    Failed,
}

pub struct Link {
    log: Arc<Embedded>,
    network: Arc<Network>,
    cut: Gate,
    /// By worker: its own thread, and its member's joins.
    pub workers: [Gate; MAX_WORKERS],
    pub joins: [Gate; MAX_WORKERS],
    /// Keeps a copy from learning how far it is.
    pub changelog_ends: Gate,
    pub syncs: Gate,
    pub commits: Gate,
    /// The group's coordinator restarted before it had stored this generation, and so gives its number again.
    pub lost_generation: Mutex<Option<i32>>,
    /// For the next commits.
    pub commit_faults: Mutex<Vec<CommitFault>>,
    /// Its members report in a format that no leader knows.
    pub is_newer: AtomicBool,
    this: Weak<Self>,
}

impl Network {
    pub fn new(seed: u64) -> Self {
        let (forbidden, unreadable, shrunk) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Self(Mutex::new(Conditions {
            random,
            max_delay_ms: 2,
            forbidden,
            unreadable,
            shrunk,
            drops_fences: false,
            refused_fences: 0,
        }))
    }

    async fn delay(&self) {
        let millis = {
            let mut conditions = self.0.lock();
            let most = conditions.max_delay_ms;
            conditions.random.u64(0..=most)
        };
        tokio::time::sleep(Duration::from_millis(millis)).await;
    }
}

impl Link {
    pub fn new(log: &Arc<Embedded>, network: &Arc<Network>) -> Arc<Self> {
        let (log, network) = (log.clone(), network.clone());
        let (cut, workers, joins, changelog_ends, commit_faults, is_newer) = Default::default();
        Arc::new_cyclic(|this| Self {
            log,
            network,
            cut,
            workers,
            joins,
            changelog_ends,
            syncs: Gate::default(),
            commits: Gate::default(),
            lost_generation: Mutex::default(),
            commit_faults,
            is_newer,
            this: this.clone(),
        })
    }

    /// Holds every request and reply where it is, heartbeats too, as a stalled process would.
    pub fn cut(&self) {
        self.cut.close();
    }

    pub fn mend(&self) {
        self.cut.open();
    }

    pub fn is_cut(&self) -> bool {
        self.cut.is_closed()
    }

    async fn carry<T>(&self, request: impl Future<Output = T>) -> T {
        let delayed = async {
            self.network.delay().await;
            let reply = request.await;
            self.network.delay().await;
            reply
        };
        self.cut.guard(delayed).await
    }

    fn as_seen<'a>(
        &self,
        topics: impl Iterator<Item = &'a Topic>,
        mut infos: Vec<Result<TopicInfo>>,
    ) -> Vec<Result<TopicInfo>> {
        for (topic, info) in topics.zip(&mut infos) {
            if let (Some(count), Ok(info)) = (self.network.0.lock().shrunk.get(topic), info) {
                info.partitions = *count;
            }
        }
        infos
    }
}

#[async_trait]
impl Log for Link {
    async fn list_topics(&self) -> Result<Vec<Topic>> {
        self.carry(self.log.list_topics()).await
    }

    async fn describe_topics(&self, topics: &[Topic]) -> Result<Vec<Result<TopicInfo>>> {
        Ok(self.as_seen(topics.iter(), self.carry(self.log.describe_topics(topics)).await?))
    }

    async fn ensure_topics(&self, specs: &[TopicSpec]) -> Result<Vec<Result<TopicInfo>>> {
        self.carry(self.log.ensure_topics(specs)).await
    }

    async fn set_retention(&self, topic: &Topic, retention: Retention) -> Result<()> {
        self.carry(self.log.set_retention(topic, retention)).await
    }

    async fn delete_topics(&self, topics: &[(Topic, TopicId)]) -> Result<()> {
        self.carry(self.log.delete_topics(topics)).await
    }

    async fn offsets(&self, partitions: &[Partition], at: Position) -> Result<Vec<Result<Offset>>> {
        if partitions.iter().any(|partition| partition.topic.as_str().ends_with(".changelog")) {
            self.changelog_ends.guard(async {}).await;
        }
        self.carry(self.log.offsets(partitions, at)).await
    }

    async fn fetch(&self, request: Fetch) -> Result<Chunk> {
        if self.network.0.lock().unreadable.contains(&request.partition.topic) {
            return std::future::pending().await;
        }
        self.carry(self.log.fetch(request)).await
    }

    async fn trim(&self, before: &[(Partition, Offset)]) -> Result<()> {
        self.carry(self.log.trim(before)).await
    }

    async fn mirror_offsets(&self, group: &str, offsets: &[(Partition, Offset)]) -> Result<()> {
        self.carry(self.log.mirror_offsets(group, offsets)).await
    }

    async fn writer(&self, id: &str, timeout: Duration) -> Result<Box<dyn Writer>> {
        // Without the fence, nothing else may stop a stalled writer either.
        let unique = self.network.0.lock().drops_fences.then(|| format!("{id}-{:p}", self));
        let inner = self.carry(self.log.writer(unique.as_deref().unwrap_or(id), timeout)).await?;
        Ok(Box::new(Linked { link: self.this.upgrade().unwrap(), inner, worker: 0 }))
    }

    fn member(self: Arc<Self>, config: MemberConfig) -> Box<dyn Member> {
        let worker = config.client_id.rsplit('-').next().unwrap().parse().unwrap();
        Box::new(Linked { inner: self.log.clone().member(config), link: self, worker })
    }
}

struct Linked<T> {
    link: Arc<Link>,
    inner: T,
    /// Of a member.
    worker: usize,
}

#[async_trait]
impl Writer for Linked<Box<dyn Writer>> {
    async fn append(&mut self, batches: &[(Partition, Batch)]) -> Result<()> {
        let forbidden =
            batches.iter().map(|(to, _)| &to.topic).find(|topic| self.link.network.0.lock().forbidden.contains(*topic));
        let Some(topic) = forbidden else { return self.link.carry(self.inner.append(batches)).await };
        self.abort().await?;
        Err(LogError::new(Recovery::Refused, format!("writing to topic `{topic}` is not allowed")).in_topic(topic))
    }

    async fn commit(&mut self, fence: Option<&Fence>) -> Result<Vec<(Partition, Offset)>> {
        self.link.commits.guard(async {}).await;
        let mut fence = fence.filter(|_| !self.link.network.0.lock().drops_fences).cloned();
        if let (Some(Fence { membership, .. }), Some(lost)) = (&mut fence, *self.link.lost_generation.lock()) {
            membership.generation += i32::from(membership.generation >= lost);
        }
        let fence = fence.as_ref();
        let fault = self.link.commit_faults.lock().pop();
        let recovery = match fault {
            None => {
                let outcome = self.link.carry(self.inner.commit(fence)).await;
                let is_refused = outcome.as_ref().is_err_and(|error| error.recovery == Recovery::Rejoin);
                self.link.network.0.lock().refused_fences += u32::from(is_refused);
                return outcome;
            }
            Some(CommitFault::ReplyLost) => {
                self.link.carry(self.inner.commit(fence)).await.map(|_| Recovery::Unknown)?
            }
            Some(CommitFault::Lost) => Recovery::Unknown,
            Some(CommitFault::Failed) => self.abort().await.map(|()| Recovery::Retry)?,
        };
        Err(LogError::new(recovery, format!("a commit met the fault {fault:?}")))
    }

    async fn abort(&mut self) -> Result<()> {
        self.link.carry(self.inner.abort()).await
    }
}

#[async_trait]
impl Member for Linked<Box<dyn Member>> {
    async fn join(&mut self, subscription: Bytes) -> Result<Joined> {
        let is_newer = self.link.is_newer.load(Ordering::Relaxed);
        let subscription = if is_newer { Bytes::from_static(&[u8::MAX]) } else { subscription };
        let mut joined = self.link.joins[self.worker].guard(self.link.carry(self.inner.join(subscription))).await?;
        if let Some(lost) = *self.link.lost_generation.lock() {
            joined.membership.generation -= i32::from(joined.membership.generation > lost);
        }
        Ok(joined)
    }

    async fn sync(&mut self, assignments: Vec<(MemberId, Bytes)>) -> Result<Bytes> {
        let lost_before = *self.link.lost_generation.lock();
        self.link.syncs.guard(async {}).await;
        if *self.link.lost_generation.lock() != lost_before {
            return Err(LogError::new(Recovery::Rejoin, "the coordinator does not know this generation"));
        }
        self.link.carry(self.inner.sync(assignments)).await
    }

    /// Not delayed: a caller may drop it at any time, and a member says only once that it was removed.
    async fn heartbeat(&mut self) -> Result<()> {
        self.link.cut.guard(self.inner.heartbeat()).await
    }

    async fn leave(&mut self) -> Result<()> {
        self.link.carry(self.inner.leave()).await
    }
}
