//! The examples in the manual.

use super::*;

const MANUAL: &str = include_str!("../../../../../docs/topologies.md");

#[test]
fn every_example_is_valid() {
    let examples: Vec<_> = MANUAL.split("```yaml\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
    assert!(examples.len() >= 5);
    for example in examples {
        let file = match example.split_once(':').unwrap() {
            ("name", _) => example.to_owned(),
            ("steps", steps) => with_step(steps.replace('\n', "\n    ").trim_start().trim_start_matches("- ")),
            ("sources", _) => format!("name: t\n{example}flows: {{f: {{from: clicks}}}}"),
            ("flows", _) => format!("name: t\nsources: {{orders: {{topic: orders}}}}\n{example}"),
            _ => format!("name: t\n{example}"),
        };
        assert_eq!(parse(&file).err(), None, "{file}");
    }
}
