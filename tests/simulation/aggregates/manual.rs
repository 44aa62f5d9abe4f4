//! The examples in the manual.

use anabranch::Topology;
use anabranch::testing::run_tests;

const MANUAL: &str = include_str!("../../../docs/aggregates.md");

#[test]
fn every_example_passes_its_own_tests() {
    let examples: Vec<_> = MANUAL.split("```yaml\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
    assert!(examples.len() > 3);
    for example in examples {
        let outcomes = run_tests(&Topology::from_yaml(example).unwrap());
        assert!(!outcomes.is_empty(), "{example}");
        outcomes.into_iter().for_each(|outcome| assert_eq!(outcome.failure, None, "{}", outcome.name));
    }
}
