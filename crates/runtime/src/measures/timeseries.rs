//! A value over time, of which only the changes are kept. So a value that stays the same takes one entry.

use std::collections::VecDeque;

use anabranch_types::Millis;

#[derive(Default)]
pub struct Timeseries<T>(VecDeque<(Millis, T)>);

impl<T: PartialEq> Timeseries<T> {
    /// Sets the value from `time` on.
    pub fn set(&mut self, time: Millis, value: T) {
        self.0.truncate(self.0.partition_point(|(at, _)| *at < time));
        if self.last() != Some(&value) {
            self.0.push_back((time, value));
        }
    }

    /// `None` before the first value.
    pub fn at(&self, time: Millis) -> Option<&T> {
        let after = self.0.partition_point(|(at, _)| *at <= time);
        Some(&self.0[after.checked_sub(1)?].1)
    }

    pub fn last(&self) -> Option<&T> {
        self.0.back().map(|(_, value)| value)
    }

    /// Keeps only what is needed to answer for `time` and later.
    pub fn forget_before(&mut self, time: Millis) {
        self.0.drain(..self.0.partition_point(|(at, _)| *at <= time).saturating_sub(1));
        if self.0.len() == 1 {
            self.0.shrink_to_fit();
        }
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.len()
    }
}
