//! A topology's measures as the columns of `status` and `top`.

use anabranch::Measures;
use anabranch::TopologyState;
use anabranch::http::TopologySummary;

/// One column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Lag,
    Behind,
    Trend,
    In,
    Late,
    Misses,
    Dead,
    Disk,
    Cpu,
}

impl Measure {
    pub const ALL: [Self; 9] =
        [Self::Lag, Self::Behind, Self::Trend, Self::In, Self::Late, Self::Misses, Self::Dead, Self::Disk, Self::Cpu];

    pub fn title(self) -> &'static str {
        match self {
            Self::Lag => "LAG",
            Self::Behind => "BEHIND",
            Self::Trend => "TREND",
            Self::In => "IN/S",
            Self::Late => "LATE",
            Self::Misses => "MISSES",
            Self::Dead => "DEAD",
            Self::Disk => "DISK",
            Self::Cpu => "CPU",
        }
    }

    pub fn value(self, of: &Measures) -> f64 {
        match self {
            Self::Lag => of.lag as f64,
            Self::Behind => of.lag_seconds,
            Self::Trend => of.lag_trend,
            Self::In => of.records_per_second,
            Self::Late => of.late as f64,
            Self::Misses => of.misses as f64,
            Self::Dead => of.dead_letters as f64,
            Self::Disk => of.state_bytes as f64,
            Self::Cpu => of.worker_share,
        }
    }

    /// In at most seven characters.
    pub fn text(self, of: &Measures) -> String {
        let value = self.value(of);
        // A total does not tell whether its cause is past.
        let total = |rate: f64| format!("{}{}", if rate > 0.0 { "^" } else { "" }, count(value));
        match self {
            Self::Lag => count(value),
            Self::Behind => duration(value as u64),
            Self::Trend if value.abs() < 0.05 => "0".to_owned(),
            Self::Trend => format!("{}{}/s", if value > 0.0 { '+' } else { '-' }, rate(value.abs())),
            Self::In => rate(value),
            Self::Late => total(of.late_per_second),
            Self::Misses => total(of.misses_per_second),
            Self::Dead => total(of.dead_letters_per_second),
            Self::Disk if value == 0.0 => "0".to_owned(),
            Self::Disk => format!("{}B", scaled(value)),
            Self::Cpu => format!("{:.0}%", value * 100.0),
        }
    }
}

/// Such as `running`, or `failed, paused`.
pub fn state(topology: &TopologySummary) -> String {
    match topology.state {
        state @ (TopologyState::Paused | TopologyState::Removed) => state.to_string(),
        state if topology.paused => format!("{state}, paused"),
        state => state.to_string(),
    }
}

/// Rounded down to one unit, such as `3m`.
pub fn duration(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

fn count(value: f64) -> String {
    if value < 10_000.0 { format!("{value:.0}") } else { scaled(value) }
}

fn rate(value: f64) -> String {
    if (0.05..9.95).contains(&value) { format!("{value:.1}") } else { scaled(value) }
}

/// In at most four characters, such as `999`, `1.2k` or `120M`.
fn scaled(mut value: f64) -> String {
    let mut unit = "";
    for next in ["k", "M", "G", "T", "P", "E"] {
        if value < 999.5 {
            break;
        }
        (value, unit) = (value / 1000.0, next);
    }
    if value < 9.95 && !unit.is_empty() { format!("{value:.1}{unit}") } else { format!("{value:.0}{unit}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_stay_short_and_show_what_is_still_rising() {
        let mut of = Measures::default();
        assert_eq!(Measure::ALL.map(|it| it.text(&of)), ["0", "0s", "0", "0", "0", "0", "0", "0", "0%"]);
        (of.lag, of.lag_seconds, of.lag_trend, of.records_per_second) = (999_999, 7199.9, -1234.0, 0.31);
        (of.late, of.late_per_second, of.misses, of.dead_letters) = (9999, 0.1, u64::MAX, 12_345);
        (of.state_bytes, of.worker_share) = (1_500_000_000, 0.996);
        let expected = ["1.0M", "119m", "-1.2k/s", "0.3", "^9999", "18E", "12k", "1.5GB", "100%"];
        assert_eq!(Measure::ALL.map(|it| it.text(&of)), expected);
    }
}
