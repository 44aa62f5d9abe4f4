//! Judges a series of measurements of one rebuild: whether its phase has finished or is held up, and the time left.
//!
//! The input keeps growing, so a reader never has all of it. It has *caught up* when it reaches a set of goals soon
//! after they were set. If it takes longer, it gets new goals, at the offsets that the input has reached by then.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::measure::{Goal, Measurement, Outstanding};
use anabranch_coordination::{Phase, PhaseReport, PhaseStatus, Rebuild, TopologyEntry};
use anabranch_types::Name;

/// Goals that are reached within this time count as caught up. The output pauses for about as long at the switch.
const CATCH_UP_WITHIN: Duration = Duration::from_millis(400);
/// Each miss allows this much more, so that a rebuild also ends on a slow log or under a backlog.
const SLACK_PER_MISS: Duration = Duration::from_millis(100);
/// The old version waits this long for a switch that makes no progress, or for the park timeout if that is shorter.
const SWITCH_STALLS_AFTER: Duration = Duration::from_secs(5);
/// After a switch that was given up, the old version runs for this long before the next. It doubles each time.
const FIRST_RETRY_AFTER: Duration = Duration::from_secs(5);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// A round that did not end a finished phase is repeated after this long.
const REPEAT_ROUND_AFTER: Duration = Duration::from_secs(2);
/// The rate is measured over at least this long, and at most over `RATE_SAMPLES` times as long.
const SAMPLE_EVERY: Duration = Duration::from_secs(1);
const RATE_SAMPLES: usize = 15;

/// What an instance remembers of one rebuild between measurements.
pub struct PhaseTracker {
    build: Name,
    phase: Phase,
    /// The offsets to reach, and when they were set.
    goals: Option<(Arc<[Goal]>, Instant)>,
    /// How many sets of goals took too long in this phase.
    misses: u32,
    /// The last goals were reached in time.
    has_caught_up: bool,
    /// What was left to do at the last measurement, and since when that has not changed.
    outstanding: (Outstanding, Instant),
    /// Why the last switch was given up, and when.
    given_up: Option<(String, Instant)>,
    retry_after: Duration,
    /// What the leader was last given, and when.
    reported: Option<(PhaseReport, Instant)>,
    /// The share that is done, and its earlier values.
    done: f64,
    samples: VecDeque<(Instant, f64)>,
}

/// How far a phase has come, for status.
#[derive(Clone)]
pub struct Estimate {
    pub build: Name,
    pub phase: Phase,
    pub done: f64,
    pub time_left: Option<Duration>,
}

impl PhaseTracker {
    pub fn new(rebuild: &Rebuild, now: Instant) -> Self {
        Self::of(rebuild.build.clone(), rebuild.phase, now)
    }

    fn of(build: Name, phase: Phase, now: Instant) -> Self {
        Self {
            build,
            phase,
            goals: None,
            misses: 0,
            has_caught_up: false,
            outstanding: (Outstanding::default(), now),
            given_up: None,
            retry_after: FIRST_RETRY_AFTER / 2,
            reported: None,
            done: 0.0,
            samples: VecDeque::new(),
        }
    }

    pub fn is_of(&self, rebuild: &Rebuild) -> bool {
        self.build == rebuild.build && self.phase == rebuild.phase
    }

    /// Begins anew if `rebuild` is another build, or is in another phase.
    pub fn enter(&mut self, rebuild: &Rebuild, now: Instant) {
        if self.build != rebuild.build {
            *self = Self::new(rebuild, now);
        } else if self.phase != rebuild.phase {
            self.change_phase(rebuild.phase, now);
        }
    }

    fn change_phase(&mut self, phase: Phase, now: Instant) {
        let earlier = std::mem::replace(self, Self::of(self.build.clone(), phase, now));
        self.retry_after = earlier.retry_after;
        if phase < earlier.phase
            && let Some((PhaseReport { status: PhaseStatus::HeldUp(why), .. }, _)) = earlier.reported
        {
            (self.given_up, self.retry_after) = (Some((why, now)), MAX_RETRY_AFTER.min(earlier.retry_after * 2));
        }
    }

    pub fn goals(&self) -> Option<Arc<[Goal]>> {
        self.goals.as_ref().map(|(goals, _)| goals.clone())
    }

    /// Restarts the wait for progress.
    pub fn excuse(&mut self, now: Instant) {
        self.outstanding.1 = now;
    }

    /// Takes in a measurement of the present phase, and judges the phase.
    pub fn take(&mut self, measured: Measurement, park_timeout: Duration, now: Instant) -> PhaseStatus {
        self.note_done(measured.done, now);
        let is_reached = measured.outstanding.unread.is_empty();
        let is_finished = self.note_goals(measured.goals, is_reached, now) && measured.obstacle.is_none();
        if self.outstanding.0 != measured.outstanding || is_reached && measured.obstacle.is_none() {
            self.outstanding = (measured.outstanding, now);
        }

        // B9: a switch that keeps failing must not keep the old version from running.
        if let Some((why, _)) = self.given_up.as_ref().filter(|(_, at)| now < *at + self.retry_after) {
            return PhaseStatus::HeldUp(why.clone());
        }
        if is_finished {
            return PhaseStatus::Finished;
        }
        let is_switching = matches!(self.phase, Phase::Switching | Phase::Closing | Phase::Retiring);
        let patience = if is_switching { SWITCH_STALLS_AFTER.min(park_timeout) } else { park_timeout };
        if now < self.outstanding.1 + patience {
            return PhaseStatus::Unfinished;
        }
        let unread = self.outstanding.0.unread.first().map(|(partition, _)| format!("{partition} is not being read"));
        let cause = unread.or(measured.obstacle).unwrap_or_default();
        PhaseStatus::HeldUp(match is_switching {
            true => format!("the switch was given up after {patience:?}, and will be tried again: {cause}"),
            false => format!("it has made no progress for {patience:?}: {cause}"),
        })
    }

    /// Returns whether the readers have caught up with `goals`, which are those that were just measured against.
    fn note_goals(&mut self, goals: Arc<[Goal]>, is_reached: bool, now: Instant) -> bool {
        let set_at = self.goals.as_ref().filter(|(known, _)| Arc::ptr_eq(known, &goals)).map_or(now, |(_, at)| *at);
        let is_in_time = now <= set_at + CATCH_UP_WITHIN + SLACK_PER_MISS * self.misses;
        if is_reached {
            self.misses += u32::from(!is_in_time);
            (self.goals, self.has_caught_up) = (None, is_in_time);
        } else {
            self.goals = Some((goals, set_at));
            self.has_caught_up &= is_in_time;
        }
        self.has_caught_up
    }

    fn note_done(&mut self, done: f64, now: Instant) {
        // The input grows too, and a progress bar must not go back for that.
        self.done = self.done.max(done);
        // The time that the tasks take to open says nothing of their rate.
        if self.done > 0.0 && self.samples.back().is_none_or(|(at, _)| now >= *at + SAMPLE_EVERY) {
            self.samples.push_back((now, self.done));
            self.samples.drain(..self.samples.len().saturating_sub(RATE_SAMPLES));
        }
    }

    pub fn estimate(&self) -> Estimate {
        let time_left = self.samples.front().zip(self.samples.back()).and_then(|((began, was), (at, is))| {
            Duration::try_from_secs_f64((*at - *began).as_secs_f64() * (1.0 - self.done) / (is - was)).ok()
        });
        Estimate { build: self.build.clone(), phase: self.phase, done: self.done, time_left }
    }

    pub fn note_reported(&mut self, report: &PhaseReport, now: Instant) {
        self.reported = Some((report.clone(), now));
    }

    /// Whether the leader would act on `report`, and nothing else is sure to start a round.
    pub fn needs_round(&self, report: &PhaseReport, entry: &TopologyEntry) -> bool {
        let Some(rebuild) = entry.rebuild.as_ref().filter(|rebuild| rebuild.phase == report.phase) else {
            return false;
        };
        let is_known = self.reported.as_ref().is_some_and(|(reported, _)| reported.status == report.status);
        let is_overdue = self.reported.as_ref().is_none_or(|(_, at)| at.elapsed() >= REPEAT_ROUND_AFTER);
        match &report.status {
            // The members rejoin by themselves when their copies have caught up, and for a resume.
            PhaseStatus::Finished => !is_known || is_overdue && !rebuild.awaits_copies && !entry.controls.paused,
            PhaseStatus::HeldUp(_) => !is_known && (is_overdue || rebuild.held_up.is_none()),
            PhaseStatus::Unfinished => {
                is_overdue
                    && (rebuild.held_up.is_some() || rebuild.lacks_publisher() || rebuild.phase == Phase::Closing)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use anabranch_types::{Offset, Partition, PublishCounts, Topic};

    const PARK_TIMEOUT: Duration = Duration::from_secs(30);

    /// A tracker, and the time at which its phase began.
    struct Scene(PhaseTracker, Instant);

    impl Scene {
        fn new(phase: Phase) -> Self {
            let start = Instant::now();
            Self(PhaseTracker::of(Name::new("t@2"), phase, start), start)
        }

        /// A measurement that finds the reader at `behind_at`, or else at its goals.
        fn measure(&mut self, millis: u64, behind_at: Option<i64>, obstacle: Option<&str>) -> PhaseStatus {
            let unread = behind_at.map(|next| (Partition::new(&Topic::new("in"), 0), Offset(next)));
            let measured = Measurement {
                goals: self.0.goals().unwrap_or_else(|| Vec::new().into()),
                outstanding: Outstanding { unread: Vec::from_iter(unread), ..Outstanding::default() },
                obstacle: obstacle.map(str::to_owned),
                done: behind_at.map_or(1.0, |next| next as f64 / 100.0),
                counts: PublishCounts::default(),
            };
            self.0.take(measured, PARK_TIMEOUT, self.1 + Duration::from_millis(millis))
        }
    }

    #[test]
    fn b4_a_build_ends_only_when_it_reaches_fresh_goals_quickly() {
        let mut scene = Scene::new(Phase::Building);
        assert_eq!(scene.measure(0, Some(0), None), PhaseStatus::Unfinished);
        assert_eq!(scene.measure(4_000, Some(25), None), PhaseStatus::Unfinished);
        assert_eq!(scene.measure(5_000, Some(50), None), PhaseStatus::Unfinished);
        assert_eq!(scene.0.estimate().time_left, Some(Duration::from_secs(2)));
        assert_eq!(scene.measure(8_000, None, None), PhaseStatus::Unfinished, "those goals are 8 s old");
        assert_eq!(scene.measure(8_050, Some(99), None), PhaseStatus::Unfinished);
        assert_eq!(scene.measure(8_300, None, None), PhaseStatus::Finished);
    }

    #[test]
    fn b9_a_build_that_stands_still_is_held_up_however_little_it_lacks() {
        let mut scene = Scene::new(Phase::Building);
        assert_eq!(scene.measure(0, Some(99), None), PhaseStatus::Unfinished);
        assert_eq!(scene.measure(29_000, Some(99), None), PhaseStatus::Unfinished);
        let why = "it has made no progress for 30s: topic `in` partition 0 is not being read";
        assert_eq!(scene.measure(30_000, Some(99), None), PhaseStatus::HeldUp(why.to_owned()));
    }

    #[test]
    fn b9_the_old_version_runs_for_a_while_after_a_switch_is_given_up() {
        let mut scene = Scene::new(Phase::Switching);
        assert_eq!(scene.measure(0, None, Some("not aligned")), PhaseStatus::Unfinished);
        let status = scene.measure(5_000, None, Some("not aligned"));
        assert!(matches!(status, PhaseStatus::HeldUp(_)));

        let (build, now) = (scene.0.build.clone(), scene.1 + Duration::from_secs(5));
        let report = PhaseReport { build, phase: Phase::Switching, status, counts: PublishCounts::default() };
        scene.0.note_reported(&report, now);
        scene.0.change_phase(Phase::Building, now);
        assert_eq!(scene.measure(9_000, None, None), report.status);
        assert_eq!(scene.measure(10_000, None, None), PhaseStatus::Finished);
    }
}
