//! Decides which read goes into which fetch request to one broker. There is no I/O here.
//!
//! A broker holds a fetch request until records arrive or the request's maximum wait ends. Meanwhile the request cannot
//! be extended or cancelled, and it blocks its connection. With one connection, a new read would have to wait for that.
//!
//! So there are four *lanes*. Each is a connection with one request at a time and its own maximum wait, from 1 s down
//! to 0. A read takes the free lane with the longest wait, and moves to longer lanes as they become free, which leaves
//! the short ones to new reads. Only reads that have long been idle use the longest lane, so thousands of idle reads
//! add nothing to the cost of a busy partition's requests.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::mem;
use std::time::Duration;

use foldhash::HashMap;
use kafka_protocol::messages::fetch_response::PartitionData;
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::{LogError, Result};
use anabranch_types::{Offset, Topic, TopicId};

/// How long each lane lets the broker hold its request.
pub const MAX_WAITS: [Duration; LANES] =
    [Duration::from_secs(1), Duration::from_millis(100), Duration::from_millis(5), Duration::ZERO];
pub const LANES: usize = 4;
/// The lane with the longest wait.
const IDLE: usize = 0;
/// The lane that the broker answers at once.
const NO_WAIT: usize = LANES - 1;
/// After this long with no record, a read is idle, or is dropped if nobody is waiting for it.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// The most that one reply holds, unless its first batch is larger.
pub const REPLY_BYTES: usize = 8 << 20;

/// A request names a partition at most once.
pub type PartitionKey = (TopicId, u32);

/// A position to read from. Reads of the same position share an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchPosition {
    pub topic_id: TopicId,
    pub index: u32,
    pub from: Offset,
    pub leader_epoch: i32,
    /// The epoch of the batch before `from`, if the leader should check that it has it.
    pub last_epoch: Option<i32>,
}

/// One call of `fetch` that waits for its answer.
pub struct Caller {
    pub wait: bool,
    pub reply: oneshot::Sender<FetchAnswer>,
}

#[derive(Clone)]
pub struct FetchAnswer {
    pub data: Result<PartitionData>,
    /// The leader had already answered with no records, so the read spent its time waiting and not failing.
    pub was_waiting: bool,
}

/// A position, and the callers that want the records there.
pub struct PendingRead {
    topic: Topic,
    position: FetchPosition,
    max_bytes: usize,
    /// Empty for a read-ahead: the position from which a reader that has just been served is expected to go on.
    callers: Vec<Caller>,
    since: Instant,
    /// A reply has already shown that there are no records at this position.
    found_empty: bool,
}

/// One partition of a request.
pub struct PartitionFetch {
    pub topic: Topic,
    pub position: FetchPosition,
    pub max_bytes: usize,
}

/// The reads for one broker, each either queued or part of a lane's request.
#[derive(Default)]
pub struct FetchScheduler {
    queue: VecDeque<PendingRead>,
    /// The reads in each lane's request, or `None` if the lane is free.
    in_flight: [Option<HashMap<PartitionKey, PendingRead>>; LANES],
}

impl PendingRead {
    pub fn new(topic: Topic, position: FetchPosition, max_bytes: usize, caller: Caller) -> Self {
        let max_bytes = max_bytes.clamp(1, REPLY_BYTES);
        Self { topic, position, max_bytes, callers: vec![caller], since: Instant::now(), found_empty: false }
    }

    fn key(&self) -> PartitionKey {
        (self.position.topic_id, self.position.index)
    }

    fn waits(&self) -> bool {
        self.callers.iter().all(|caller| caller.wait)
    }

    fn fits_lane(&self, lane: usize, now: Instant) -> bool {
        match lane {
            IDLE => self.waits() && self.found_empty && now - self.since > IDLE_AFTER,
            // A waiting read uses this lane only for its first try. Repeating it here would be a busy loop.
            NO_WAIT => !self.waits() || !(self.found_empty || self.callers.is_empty()),
            _ => self.waits(),
        }
    }

    fn merge(&mut self, other: Self) {
        self.callers.retain(|caller| !caller.reply.is_closed());
        self.callers.extend(other.callers);
        self.max_bytes = self.max_bytes.max(other.max_bytes);
    }

    fn answer(&mut self, data: Result<PartitionData>, to: impl Fn(&Caller) -> bool) {
        let answer = FetchAnswer { data, was_waiting: self.found_empty };
        for caller in self.callers.extract_if(.., |caller| to(caller)) {
            let _ = caller.reply.send(answer.clone());
        }
    }
}

impl FetchScheduler {
    pub fn add(&mut self, pending: PendingRead) {
        // A read that does not wait must see all that was committed before its call, so it cannot join a request that
        // was sent earlier.
        let mut in_flight = self.in_flight.iter_mut().flatten().filter_map(|reads| reads.get_mut(&pending.key()));
        match in_flight.find(|other| other.position == pending.position && pending.waits()) {
            Some(other) => other.merge(pending),
            None => self.queue.push_back(pending),
        }
    }

    /// What to ask for on `lane` now, if it is free. Call it for the longest lane first.
    pub fn next_request(&mut self, lane: usize, now: Instant) -> Option<Vec<PartitionFetch>> {
        if self.in_flight[lane].is_some() {
            return None;
        }
        let mut candidates = mem::take(&mut self.queue);
        // Take over the reads that are waiting in shorter lanes. Those requests go on, but their answers for these
        // reads are ignored.
        for reads in self.in_flight[..NO_WAIT].iter_mut().skip(lane + 1).flatten() {
            let moving = reads.extract_if(|_, pending| pending.found_empty && pending.fits_lane(lane, now));
            candidates.extend(moving.map(|(_, pending)| pending));
        }
        // A request names a partition only once, so a read of the same partition at another position stays queued.
        let (mut reads, mut order) = (HashMap::<_, PendingRead>::default(), Vec::new());
        for mut pending in candidates {
            pending.callers.retain(|caller| !caller.reply.is_closed());
            if pending.callers.is_empty() && now - pending.since > IDLE_AFTER {
                continue;
            }
            match reads.entry(pending.key()) {
                _ if !pending.fits_lane(lane, now) => self.queue.push_back(pending),
                Entry::Vacant(vacant) => order.push(vacant.insert(pending).key()),
                Entry::Occupied(taken) if taken.get().position == pending.position => taken.into_mut().merge(pending),
                Entry::Occupied(_) => self.queue.push_back(pending),
            }
        }
        let wanted = |pending: &PendingRead| PartitionFetch {
            topic: pending.topic.clone(),
            position: pending.position,
            max_bytes: pending.max_bytes,
        };
        let wanted: Vec<_> = order.iter().map(|key| wanted(&reads[key])).collect();
        self.in_flight[lane] = (!wanted.is_empty()).then_some(reads);
        self.in_flight[lane].as_ref().map(|_| wanted)
    }

    /// Hands a reply to the callers. Reads that the reply leaves out, as a throttled reply does, are queued again.
    pub fn handle_response(&mut self, lane: usize, reply: Vec<(PartitionKey, PartitionData)>, now: Instant) {
        let mut reads = self.in_flight[lane].take().unwrap_or_default();
        let size = |data: &PartitionData| data.records.as_ref().map_or(0, |records| records.len());
        let served: usize = reply.iter().map(|(_, data)| size(data)).sum();
        for (key, data) in reply {
            let Some(mut pending) = reads.remove(&key) else { continue };
            let (size, stable_end) = (size(&data), Offset(data.last_stable_offset));
            if data.error_code != 0 || data.diverging_epoch.end_offset >= 0 {
                pending.answer(Ok(data), |_| true);
            } else if size > 0 {
                // A reader that has caught up will ask for the next records in a moment, but too late for this lane's
                // next request. So read ahead for it.
                let reads_ahead = size < pending.max_bytes && !pending.callers.is_empty() && pending.waits();
                pending.answer(Ok(data), |_| true);
                if reads_ahead {
                    let position = FetchPosition { from: stable_end, last_epoch: None, ..pending.position };
                    self.add(PendingRead { position, since: now, found_empty: false, ..pending });
                }
            } else if served > 0 && pending.position.from < stable_end {
                // There are records, but other partitions took the reply. Only the first partition of a reply may
                // exceed the size limits, so this read goes first next time. If the reply had room, the read's own
                // limit was too small for the next batch.
                if served + pending.max_bytes <= REPLY_BYTES {
                    pending.max_bytes = (pending.max_bytes * 4).min(REPLY_BYTES);
                }
                self.queue.push_front(pending);
            } else {
                // There are no records. Callers that do not wait get the empty answer, and the others go on waiting.
                let waits = pending.waits();
                pending.answer(Ok(data), |caller| !caller.wait);
                pending.found_empty = true;
                if waits || !pending.callers.is_empty() {
                    self.add(pending);
                }
            }
        }
        self.queue.extend(reads.into_values());
    }

    pub fn handle_failure(&mut self, lane: usize, error: &LogError) {
        for mut pending in self.in_flight[lane].take().unwrap_or_default().into_values() {
            pending.answer(Err(error.clone()), |_| true);
        }
    }

    /// Drops the reads whose callers have gone, which would pile up behind a broker that does not answer.
    pub fn prune(&mut self) {
        self.queue.retain(|pending| pending.callers.iter().any(|caller| !caller.reply.is_closed()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(scheduler: &mut FetchScheduler, index: u32, from: i64, wait: bool) -> oneshot::Receiver<FetchAnswer> {
        let position = FetchPosition {
            topic_id: TopicId::default(),
            index,
            from: Offset(from),
            leader_epoch: 0,
            last_epoch: None,
        };
        let (reply, replied) = oneshot::channel();
        scheduler.add(PendingRead::new(Topic::new("t"), position, 100, Caller { wait, reply }));
        replied
    }

    /// Each new request, as its lane and its partitions.
    fn next_request(scheduler: &mut FetchScheduler, now: Instant) -> Vec<(usize, Vec<u32>)> {
        let request = |lane| {
            Some((lane, scheduler.next_request(lane, now)?.iter().map(|wanted| wanted.position.index).collect()))
        };
        (0..LANES).filter_map(request).collect()
    }

    fn data(index: u32, bytes: usize, stable_end: i64) -> (PartitionKey, PartitionData) {
        let data = PartitionData::default().with_records(Some(vec![0; bytes].into()));
        ((TopicId::default(), index), data.with_last_stable_offset(stable_end))
    }

    #[test]
    fn idle_reads_end_up_in_one_request_that_a_busy_partition_does_not_disturb() {
        let (mut scheduler, start) = (FetchScheduler::default(), Instant::now());
        let _idle: Vec<_> = (1..=2000).map(|index| read(&mut scheduler, index, 0, true)).collect();
        assert_eq!(next_request(&mut scheduler, start).len(), 1);
        let now = start + 2 * IDLE_AFTER;
        scheduler.handle_response(1, (1..=2000).map(|index| data(index, 0, 0)).collect(), now);
        assert_eq!(next_request(&mut scheduler, now), [(IDLE, (1..=2000).collect())]);

        let mut busy = read(&mut scheduler, 0, 0, true);
        assert_eq!(next_request(&mut scheduler, now), [(1, vec![0])]);
        for end in 1..10 {
            scheduler.handle_response(1, vec![data(0, 10, end)], now);
            assert!(busy.try_recv().is_ok());
            assert_eq!(next_request(&mut scheduler, now), [(1, vec![0])], "the reader's return is foreseen");
            busy = read(&mut scheduler, 0, end, true);
            assert_eq!(next_request(&mut scheduler, now), []);
        }
    }

    #[test]
    fn a_newcomer_is_asked_for_at_once_while_the_long_lanes_are_held() {
        let (mut scheduler, now) = (FetchScheduler::default(), Instant::now());
        let mut callers = Vec::new();
        for lane in 1..LANES {
            callers.push(read(&mut scheduler, lane as u32, 0, true));
            assert_eq!(next_request(&mut scheduler, now), [(lane, vec![lane as u32])]);
        }
        scheduler.handle_response(NO_WAIT, vec![data(3, 0, 0)], now);
        assert_eq!(next_request(&mut scheduler, now), [], "it does not spin");
        scheduler.handle_response(2, vec![data(2, 0, 0)], now);
        assert_eq!(next_request(&mut scheduler, now), [(2, vec![3, 2])]);
        scheduler.handle_response(1, vec![data(1, 0, 0)], now);
        assert_eq!(next_request(&mut scheduler, now)[0].1.len(), 3);
    }

    #[test]
    fn a_read_that_does_not_wait_gets_an_answer_from_after_its_call() {
        let (mut scheduler, now) = (FetchScheduler::default(), Instant::now());
        let mut first = read(&mut scheduler, 0, 0, false);
        next_request(&mut scheduler, now);
        let mut second = read(&mut scheduler, 0, 0, false);
        scheduler.handle_response(NO_WAIT, vec![data(0, 0, 0)], now);
        assert!(first.try_recv().is_ok() && second.try_recv().is_err());
        assert_eq!(next_request(&mut scheduler, now), [(NO_WAIT, vec![0])]);
    }

    #[test]
    fn a_partition_that_was_crowded_out_goes_first() {
        let (mut scheduler, now) = (FetchScheduler::default(), Instant::now());
        let [_served, mut crowded_out] = [0, 1].map(|index| read(&mut scheduler, index, 0, false));
        next_request(&mut scheduler, now);
        let _next = read(&mut scheduler, 0, 1, false);
        scheduler.handle_response(NO_WAIT, vec![data(0, 100, 9), data(1, 0, 9)], now);
        assert!(crowded_out.try_recv().is_err());
        assert_eq!(next_request(&mut scheduler, now), [(NO_WAIT, vec![1, 0])]);
    }

    #[test]
    fn a_read_that_nobody_waits_for_is_dropped() {
        let (mut scheduler, start) = (FetchScheduler::default(), Instant::now());
        let caller = read(&mut scheduler, 0, 0, true);
        next_request(&mut scheduler, start);
        drop(caller);
        scheduler.handle_response(1, vec![data(0, 0, 0)], start);
        assert_eq!(next_request(&mut scheduler, start + 2 * IDLE_AFTER), []);
        assert!(scheduler.queue.is_empty());
    }
}
