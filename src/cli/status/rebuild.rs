//! The lines about rebuilds in `anabranch status`.

use anabranch::{RebuildOutcome, RebuildStatus};

use crate::cli::measures::duration;

/// Such as "`totals` as build 2: building, 40% done, about 3m left".
pub fn progress(rebuild: &RebuildStatus) -> String {
    let steps: Vec<_> = rebuild.steps.iter().map(|step| format!("`{step}`")).collect();
    let what = if steps.is_empty() { "its rows".to_owned() } else { steps.join(", ") };
    let percent = (rebuild.done * 100.0).floor();
    let mut line = format!("{what} as build {}: {}, {percent}% done", rebuild.build, rebuild.phase);
    if let Some(seconds) = rebuild.seconds_left.filter(|seconds| *seconds > 0) {
        line += &format!(", about {} left", duration(seconds));
    }
    if let Some(reason) = &rebuild.reason {
        line += &format!("; {reason}");
    }
    line
}

/// Whether the user has something to look into: rows that were left, or records that now fail.
pub fn needs_attention(outcome: &RebuildOutcome) -> bool {
    outcome.rows_left > 0 || outcome.new_failures > 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rebuild_is_not_shown_as_done_before_it_is() {
        let mut rebuild = RebuildStatus::default();
        (rebuild.build, rebuild.steps, rebuild.done) = (2, vec!["totals".to_owned()], 0.999);
        rebuild.seconds_left = Some(200);
        assert_eq!(progress(&rebuild), "`totals` as build 2: building, 99% done, about 3m left");
    }
}
