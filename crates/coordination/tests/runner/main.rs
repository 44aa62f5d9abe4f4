//! Runs the scripts in `tests/scripts` against the real leader and real members.
//!
//! `tests/scripts/README.md` describes the format and the commands. Only the I/O is simulated: `cluster.rs` stands in
//! for the group coordinator and the catalog topic, and `instance.rs` for the workers.

#![allow(clippy::unwrap_used, reason = "a test's helpers fail by panicking too")]

mod cluster;
mod commands;
mod files;
mod instance;
mod random;
mod stored;

use std::fs;
use std::path::{Path, PathBuf};

use cluster::Cluster;

/// Makes a test of each script, so that `cargo test p4_` runs the scripts of P4.
macro_rules! scripts {
    ($($name:ident)*) => {
        const SCRIPTS: &[&str] = &[$(stringify!($name)),*];
        $(
            #[test]
            fn $name() {
                run(stringify!($name));
            }
        )*
    };
}

scripts! {
    p1_subscription
    p2_placement
    p3_park
    p4_unpark
    p5_one_rebalance
    p6_park_timeout
    p7_remove
    p8_neighbours
    p9_file_during_rebalance
    e1_rejected_file
    e2_same_revision
    e3_new_revision
    e4_settings
    e5_unknown_revision
    e6_new_layout
    e6_fallback
    e7_drain
    e8_signature
    e9_state_loss
    e10_requests
    e9_removed_step
    b2_unfaithful
    b3_input_gone
    b4_old_runs_on
    b4_standbys
    b5_switch
    b6_publishing
    b7_witness
    b8_outdated
    b8_restarts
    b8_old_definition_lost
    b8_new_definition_lost
    b8_requests
    b9_cancel_and_replace
    b9_held_up
    b9_after_the_switch
    b10_kept_step
    b11_rename
    a1_one_owner
    a2_once_per_process
    a3_static_restart
    a3_new_process
    a3_departed_target
    a4_even_and_sticky
    a4_near_state
    a5_warm_up
    a5_warm_up_limit
    a5_owners
    a5_standbys
    a5_standby_slots
    a6_unknown_lag
    a6_missed_round
    a7_standby_runs_orphan
    f1_migrated
    f2_close
    f3_corrupted
    f4_own_trouble
    f5_atomic_commit
    f6_growing_source
    f7_lost_disk
}

#[test]
fn every_script_is_run_and_every_rule_has_one() {
    let paths = fs::read_dir(directory()).expect("the scripts' directory").map(|entry| entry.expect("an entry").path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "txt")) {
        assert!(SCRIPTS.iter().any(|name| path == path_of(name)), "add {} to `scripts!`", path.display());
    }
    // B1 is about the records in a table, and no records flow here.
    for (letter, numbers) in [('p', 1..=9), ('e', 1..=10), ('b', 2..=11), ('a', 1..=7), ('f', 1..=7)] {
        for rule in numbers.map(|number| format!("{letter}{number}_")) {
            assert!(SCRIPTS.iter().any(|name| name.starts_with(&rule)), "no script's name starts with {rule}");
        }
    }
}

fn directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/scripts")
}

fn path_of(name: &str) -> PathBuf {
    directory().join(name).with_extension("txt")
}

/// Runs one script, and compares what each block prints with the lines after its `---`. With `UPDATE_SCRIPTS` set, it
/// writes the output into the script instead.
fn run(name: &str) {
    let (path, updates) = (path_of(name), std::env::var_os("UPDATE_SCRIPTS").is_some());
    let script = fs::read_to_string(&path).expect("the script");
    let (mut cluster, mut updated, mut is_checked) = (Cluster::new(), String::new(), false);
    let mut lines = (1..).zip(script.lines()).peekable();
    while let Some((number, line)) = lines.next() {
        updated.extend([line, "\n"]);
        if line == "---" {
            let expected = std::iter::from_fn(|| lines.next_if(|(_, line)| !line.is_empty()));
            let expected: String = expected.flat_map(|(_, line)| [line, "\n"]).collect();
            let printed = cluster.end_block();
            assert!(
                updates || printed == expected,
                "{}:{number}: the script expects\n\n{expected}\nbut the commands printed\n\n{printed}",
                path.display()
            );
            updated.push_str(&printed);
            is_checked = !printed.is_empty();
        } else if !line.is_empty() && !line.starts_with('#') {
            commands::run(&mut cluster, line).unwrap_or_else(|error| panic!("{}:{number}: {error}", path.display()));
            is_checked = false;
        }
    }
    assert!(is_checked, "{}: the last commands have no expected output", path.display());
    if updates {
        fs::write(&path, updated).expect("a writable script");
    }
}
