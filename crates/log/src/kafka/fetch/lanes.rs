//! Which read goes in which request to one broker. There is no I/O here.
//!
//! A request that the broker holds cannot be added to or called back, and it blocks its connection. So there are four
//! lanes, each a connection with one request at a time, that wait for different lengths of time. A read takes the
//! longest lane that is free and moves to longer ones as they come back, which leaves the short ones to newcomers.
//! Only reads that have long been idle go in the longest, so thousands of them add nothing to a busy partition's cost.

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
pub const WAITS: [Duration; LANES] =
    [Duration::from_secs(1), Duration::from_millis(100), Duration::from_millis(5), Duration::ZERO];
pub const LANES: usize = 4;
const IDLE: usize = 0;
const PROMPT: usize = LANES - 1;
/// After this long with no record, a read is idle, or is dropped if nobody is waiting for it.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// The most that one reply holds, unless its first batch is larger.
pub const REPLY_BYTES: usize = 8 << 20;

/// A request names a partition at most once.
pub type PartitionKey = (TopicId, u32);

/// A place to read from. Reads of the same one share an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    pub topic_id: TopicId,
    pub index: u32,
    pub from: Offset,
    pub leader_epoch: i32,
    /// The epoch of the batch before `from`, if the leader should check that it has it.
    pub last_epoch: Option<i32>,
}

pub struct Caller {
    pub wait: bool,
    pub reply: oneshot::Sender<Answer>,
}

#[derive(Clone)]
pub struct Answer {
    pub data: Result<PartitionData>,
    /// The leader had answered well before, with no records.
    pub was_waiting: bool,
}

/// A spot, and those who want what is there.
pub struct Slot {
    topic: Topic,
    spot: Spot,
    max_bytes: usize,
    /// None, when the spot is where a reader that has just been served will go on.
    callers: Vec<Caller>,
    since: Instant,
    found_empty: bool,
}

/// One partition of a request.
pub struct Wanted {
    pub topic: Topic,
    pub spot: Spot,
    pub max_bytes: usize,
}

#[derive(Default)]
pub struct Lanes {
    queue: VecDeque<Slot>,
    /// What each request in flight is for.
    flying: [Option<HashMap<PartitionKey, Slot>>; LANES],
}

impl Slot {
    pub fn new(topic: Topic, spot: Spot, max_bytes: usize, caller: Caller) -> Self {
        let max_bytes = max_bytes.clamp(1, REPLY_BYTES);
        Self { topic, spot, max_bytes, callers: vec![caller], since: Instant::now(), found_empty: false }
    }

    fn key(&self) -> PartitionKey {
        (self.spot.topic_id, self.spot.index)
    }

    fn waits(&self) -> bool {
        self.callers.iter().all(|caller| caller.wait)
    }

    fn suits(&self, lane: usize, now: Instant) -> bool {
        match lane {
            IDLE => self.waits() && self.found_empty && now - self.since > IDLE_AFTER,
            PROMPT => !self.waits() || !(self.found_empty || self.callers.is_empty()),
            _ => self.waits(),
        }
    }

    fn absorb(&mut self, other: Self) {
        self.callers.retain(|caller| !caller.reply.is_closed());
        self.callers.extend(other.callers);
        self.max_bytes = self.max_bytes.max(other.max_bytes);
    }

    fn answer(&mut self, data: Result<PartitionData>, to: impl Fn(&Caller) -> bool) {
        let answer = Answer { data, was_waiting: self.found_empty };
        for caller in self.callers.extract_if(.., |caller| to(caller)) {
            let _ = caller.reply.send(answer.clone());
        }
    }
}

impl Lanes {
    pub fn add(&mut self, slot: Slot) {
        // A read that does not wait must see all that was committed before it, so it needs a request of its own time.
        let mut flying = self.flying.iter_mut().flatten().filter_map(|slots| slots.get_mut(&slot.key()));
        match flying.find(|other| other.spot == slot.spot && slot.waits()) {
            Some(other) => other.absorb(slot),
            None => self.queue.push_back(slot),
        }
    }

    /// What to ask for on `lane` now, if it is free. Call it for the longest lane first.
    pub fn depart(&mut self, lane: usize, now: Instant) -> Option<Vec<Wanted>> {
        if self.flying[lane].is_some() {
            return None;
        }
        let mut boarding = mem::take(&mut self.queue);
        // The shorter lane's request goes on, and its answer for these is ignored.
        for slots in self.flying[..PROMPT].iter_mut().skip(lane + 1).flatten() {
            let moving = slots.extract_if(|_, slot| slot.found_empty && slot.suits(lane, now));
            boarding.extend(moving.map(|(_, slot)| slot));
        }
        let (mut slots, mut order) = (HashMap::<_, Slot>::default(), Vec::new());
        for mut slot in boarding {
            slot.callers.retain(|caller| !caller.reply.is_closed());
            if slot.callers.is_empty() && now - slot.since > IDLE_AFTER {
                continue;
            }
            match slots.entry(slot.key()) {
                _ if !slot.suits(lane, now) => self.queue.push_back(slot),
                Entry::Vacant(seat) => order.push(seat.insert(slot).key()),
                Entry::Occupied(taken) if taken.get().spot == slot.spot => taken.into_mut().absorb(slot),
                Entry::Occupied(_) => self.queue.push_back(slot),
            }
        }
        let wanted = |slot: &Slot| Wanted { topic: slot.topic.clone(), spot: slot.spot, max_bytes: slot.max_bytes };
        let wanted: Vec<_> = order.iter().map(|key| wanted(&slots[key])).collect();
        self.flying[lane] = (!wanted.is_empty()).then_some(slots);
        self.flying[lane].as_ref().map(|_| wanted)
    }

    /// Hands out a reply. Whatever it leaves out, as a throttled one does, is asked for again.
    pub fn arrive(&mut self, lane: usize, reply: Vec<(PartitionKey, PartitionData)>, now: Instant) {
        let mut slots = self.flying[lane].take().unwrap_or_default();
        let size = |data: &PartitionData| data.records.as_ref().map_or(0, |records| records.len());
        let served: usize = reply.iter().map(|(_, data)| size(data)).sum();
        for (key, data) in reply {
            let Some(mut slot) = slots.remove(&key) else { continue };
            let (size, stable_end) = (size(&data), Offset(data.last_stable_offset));
            if data.error_code != 0 || data.diverging_epoch.end_offset >= 0 {
                slot.answer(Ok(data), |_| true);
            } else if size > 0 {
                // A reader that has caught up will be back in a moment, too late for this lane's next request.
                let returns = size < slot.max_bytes && !slot.callers.is_empty() && slot.waits();
                slot.answer(Ok(data), |_| true);
                if returns {
                    let spot = Spot { from: stable_end, last_epoch: None, ..slot.spot };
                    self.add(Slot { spot, since: now, found_empty: false, ..slot });
                }
            } else if served > 0 && slot.spot.from < stable_end {
                // Only the first partition of a reply may go beyond the limits. If there was room, its batch is larger.
                if served + slot.max_bytes <= REPLY_BYTES {
                    slot.max_bytes = (slot.max_bytes * 4).min(REPLY_BYTES);
                }
                self.queue.push_front(slot);
            } else {
                let waits = slot.waits();
                slot.answer(Ok(data), |caller| !caller.wait);
                slot.found_empty = true;
                if waits || !slot.callers.is_empty() {
                    self.add(slot);
                }
            }
        }
        self.queue.extend(slots.into_values());
    }

    pub fn fail(&mut self, lane: usize, error: &LogError) {
        for mut slot in self.flying[lane].take().unwrap_or_default().into_values() {
            slot.answer(Err(error.clone()), |_| true);
        }
    }

    /// Forgets callers that have left, who would pile up behind a broker that does not answer.
    pub fn prune(&mut self) {
        self.queue.retain(|slot| slot.callers.iter().any(|caller| !caller.reply.is_closed()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lanes: &mut Lanes, index: u32, from: i64, wait: bool) -> oneshot::Receiver<Answer> {
        let spot = Spot { topic_id: TopicId::default(), index, from: Offset(from), leader_epoch: 0, last_epoch: None };
        let (reply, replied) = oneshot::channel();
        lanes.add(Slot::new(Topic::new("t"), spot, 100, Caller { wait, reply }));
        replied
    }

    /// Each new request, as its lane and its partitions.
    fn depart(lanes: &mut Lanes, now: Instant) -> Vec<(usize, Vec<u32>)> {
        let request = |lane| Some((lane, lanes.depart(lane, now)?.iter().map(|wanted| wanted.spot.index).collect()));
        (0..LANES).filter_map(request).collect()
    }

    fn data(index: u32, bytes: usize, stable_end: i64) -> (PartitionKey, PartitionData) {
        let data = PartitionData::default().with_records(Some(vec![0; bytes].into()));
        ((TopicId::default(), index), data.with_last_stable_offset(stable_end))
    }

    #[test]
    fn idle_reads_end_up_in_one_request_that_a_busy_partition_does_not_disturb() {
        let (mut lanes, start) = (Lanes::default(), Instant::now());
        let _idle: Vec<_> = (1..=2000).map(|index| read(&mut lanes, index, 0, true)).collect();
        assert_eq!(depart(&mut lanes, start).len(), 1);
        let now = start + 2 * IDLE_AFTER;
        lanes.arrive(1, (1..=2000).map(|index| data(index, 0, 0)).collect(), now);
        assert_eq!(depart(&mut lanes, now), [(IDLE, (1..=2000).collect())]);

        let mut busy = read(&mut lanes, 0, 0, true);
        assert_eq!(depart(&mut lanes, now), [(1, vec![0])]);
        for end in 1..10 {
            lanes.arrive(1, vec![data(0, 10, end)], now);
            assert!(busy.try_recv().is_ok());
            assert_eq!(depart(&mut lanes, now), [(1, vec![0])], "the reader's return is foreseen");
            busy = read(&mut lanes, 0, end, true);
            assert_eq!(depart(&mut lanes, now), []);
        }
    }

    #[test]
    fn a_newcomer_is_asked_for_at_once_while_the_long_lanes_are_held() {
        let (mut lanes, now) = (Lanes::default(), Instant::now());
        let mut callers = Vec::new();
        for lane in 1..LANES {
            callers.push(read(&mut lanes, lane as u32, 0, true));
            assert_eq!(depart(&mut lanes, now), [(lane, vec![lane as u32])]);
        }
        lanes.arrive(PROMPT, vec![data(3, 0, 0)], now);
        assert_eq!(depart(&mut lanes, now), [], "it does not spin");
        lanes.arrive(2, vec![data(2, 0, 0)], now);
        assert_eq!(depart(&mut lanes, now), [(2, vec![3, 2])]);
        lanes.arrive(1, vec![data(1, 0, 0)], now);
        assert_eq!(depart(&mut lanes, now)[0].1.len(), 3);
    }

    #[test]
    fn a_read_that_does_not_wait_gets_an_answer_from_after_its_call() {
        let (mut lanes, now) = (Lanes::default(), Instant::now());
        let mut first = read(&mut lanes, 0, 0, false);
        depart(&mut lanes, now);
        let mut second = read(&mut lanes, 0, 0, false);
        lanes.arrive(PROMPT, vec![data(0, 0, 0)], now);
        assert!(first.try_recv().is_ok() && second.try_recv().is_err());
        assert_eq!(depart(&mut lanes, now), [(PROMPT, vec![0])]);
    }

    #[test]
    fn a_partition_that_was_crowded_out_goes_first() {
        let (mut lanes, now) = (Lanes::default(), Instant::now());
        let [_served, mut crowded_out] = [0, 1].map(|index| read(&mut lanes, index, 0, false));
        depart(&mut lanes, now);
        let _next = read(&mut lanes, 0, 1, false);
        lanes.arrive(PROMPT, vec![data(0, 100, 9), data(1, 0, 9)], now);
        assert!(crowded_out.try_recv().is_err());
        assert_eq!(depart(&mut lanes, now), [(PROMPT, vec![1, 0])]);
    }

    #[test]
    fn a_read_that_nobody_waits_for_is_dropped() {
        let (mut lanes, start) = (Lanes::default(), Instant::now());
        let caller = read(&mut lanes, 0, 0, true);
        depart(&mut lanes, start);
        drop(caller);
        lanes.arrive(1, vec![data(0, 0, 0)], start);
        assert_eq!(depart(&mut lanes, start + 2 * IDLE_AFTER), []);
        assert!(lanes.queue.is_empty());
    }
}
