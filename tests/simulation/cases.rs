//! Runs the conformance cases in `tests/cases`, as `anabranch test` does.

use std::fs;
use std::path::Path;

use anabranch::Topology;
use anabranch::testing::run_tests;

#[test]
fn every_conformance_case_gives_its_known_answers() {
    let (mut passed, mut failures) = (0, Vec::new());
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases")).unwrap() {
        let path = entry.unwrap().path();
        if path.ends_with("README.md") {
            continue;
        }
        let outcomes = run_tests(&Topology::from_file(&path).unwrap());
        assert!(!outcomes.is_empty(), "{} has no tests", path.display());
        for outcome in outcomes {
            match outcome.failure {
                None => passed += 1,
                Some(failure) => failures.push(format!("{}: {failure}", outcome.name)),
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(passed > 0, "no case was found");
}
