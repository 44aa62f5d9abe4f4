//! Output in a form that does not depend on partitions, commits or restarts.

use std::collections::BTreeMap;

use anabranch::OutputRecord;

/// Sorted lines: one for each event, and one for each row that is left of a topic called `*-rows`.
pub fn lines<'a>(output: impl Iterator<Item = &'a OutputRecord>) -> Vec<String> {
    let text = |bytes: &Option<Vec<u8>>| bytes.clone().map(|bytes| String::from_utf8(bytes).unwrap());
    let (mut lines, mut rows) = (Vec::new(), BTreeMap::new());
    for record in output {
        let (place, value) = (format!("{} {}", record.topic, text(&record.key).unwrap()), text(&record.value));
        if record.topic.ends_with("-rows") {
            rows.insert(place, value);
        } else {
            lines.push(format!("{place} {} {}", record.time, value.unwrap_or_default()));
        }
    }
    lines.extend(rows.into_iter().filter_map(|(place, value)| Some(format!("{place} {}", value?))));
    lines.sort();
    lines
}

/// Fails with the lines that differ.
pub fn assert_same(found: &[String], expected: &str) {
    let mut surplus = BTreeMap::<&str, i32>::new();
    found.iter().for_each(|line| *surplus.entry(line).or_default() += 1);
    expected.lines().for_each(|line| *surplus.entry(line).or_default() -= 1);
    let differences: Vec<_> =
        surplus.iter().filter(|(_, count)| **count != 0).map(|(line, count)| format!("{count:+} {line}")).collect();
    assert!(differences.is_empty(), "these are too many (+) or missing (-):\n{}", differences.join("\n"));
}
