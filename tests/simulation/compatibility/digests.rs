//! The same file must give the same layout for ever, or an upgrade would look like an edit that loses state.

use std::fs;
use std::path::Path;

use super::{LIBRARY, SHOP, Topology, Variables, answers, extensions, generations, topologies};
use anabranch_types::{Description, InternalTopics, Name};

/// For each topology, its digests and its internal topics.
pub fn lines(fixtures: &Path) -> Vec<String> {
    let (mut lines, topics) = (Vec::new(), InternalTopics::of(&Name::new("app")));
    for topology in [SHOP.folder, LIBRARY.folder, "layouts"].iter().flat_map(|name| topologies(&fixtures.join(name))) {
        let (plan, name) = (topology.plan(), topology.plan().name());
        lines.push(format!("layout {name} {}", plan.without_logic().unwrap().layout_id()));
        lines.push(format!("revision {name} {}", plan.revision()));
        for stage in plan.layout().stages.values() {
            lines.extend(stage.feeds.iter().map(|id| format!("topic {}", topics.repartition(name, id))));
            lines.extend(stage.state.keys().map(|id| format!("topic {}", topics.changelog(name, id))));
        }
    }
    lines
}

fn assert_unchanged(kind: &str) {
    for fixtures in generations() {
        let found: Vec<_> = lines(&fixtures).into_iter().filter(|line| line.starts_with(kind)).collect();
        let expected = fs::read_to_string(fixtures.join("digests.txt")).unwrap();
        let expected: Vec<_> = expected.lines().filter(|line| line.starts_with(kind)).collect();
        assert!(expected.len() >= 9, "each topology has one at least");
        answers::assert_same(&found, &expected.join("\n"));
    }
}

#[test]
fn layouts_and_internal_topics_keep_their_names() {
    assert_unchanged("layout ");
    assert_unchanged("topic ");
}

/// If this fails after an option was added, leave the option's default out of the canonical form. Any other change
/// needs a new `Description::DIGEST_VERSION`. The revisions in the generations' `digests.txt` are of version 1.
#[test]
fn revisions_keep_their_digests() {
    let [.., latest] = generations();
    let found: Vec<_> = lines(&latest).into_iter().filter(|line| line.starts_with("revision ")).collect();
    let pinned = latest.with_file_name(format!("revisions-{}.txt", Description::DIGEST_VERSION));
    assert_eq!(found, Vec::from_iter(fs::read_to_string(pinned).unwrap().lines()));
}

/// If this fails, an upgrade would look like an edit of what the steps store, and would rebuild them.
#[test]
fn the_logic_of_a_file_keeps_its_digests() {
    let [.., latest] = generations();
    let mut found = Vec::new();
    for topology in [SHOP.folder, "layouts"].iter().flat_map(|name| topologies(&latest.join(name))) {
        // With this key, the layout covers all of the logic.
        let mut document = topology.document().clone();
        document.text += "\non_edit: rebuild\n";
        let whole = Topology::compile_with(document, &Variables::default(), &extensions()).unwrap();
        found.push(format!("{} {} {}", topology.name(), topology.plan().layout_id(), whole.plan().layout_id()));
    }
    let pinned = fs::read_to_string(latest.with_file_name("logic.txt")).unwrap();
    assert_eq!(found, Vec::from_iter(pinned.lines()));
}

#[test]
fn a_plan_for_the_first_format_level_has_the_same_layout_and_revision() {
    for fixtures in generations() {
        for topology in
            [SHOP.folder, LIBRARY.folder, "layouts"].iter().flat_map(|name| topologies(&fixtures.join(name)))
        {
            let (latest, first) =
                (topology.plan(), topology.plan().at_level(anabranch_types::FormatLevel::V1).unwrap());
            assert_eq!((first.layout(), first.revision()), (latest.layout(), latest.revision()));
        }
    }
}
