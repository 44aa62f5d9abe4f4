//! Topologies that release 0.1.0 stored are edited, and rebuilt from their input.

use std::fs;
use std::path::Path;
use std::time::Duration;

use tokio::time::timeout;

use super::input::{self, Line};
use super::stopped::Stopped;
use super::{SHOP, answers, generations, topologies};
use anabranch::testing::Driver;
use anabranch::{ErrorKind, Instance};

const PATIENCE: Duration = Duration::from_secs(120);
/// The file, and a text in it with its replacement. Each edit changes only rows, so the events too must be those of a
/// fresh run.
const EDITS: [(&str, &str, &str); 3] = [
    ("events.yaml", "by: {}, window: {tumbling: 1h}", "by: {}, window: {tumbling: 5m}"),
    ("rows.yaml", "by: {}", "by: value.shelf"),
    ("windows.yaml", "window: {tumbling: 1m, grace: 10s}", "window: {tumbling: 2m, grace: 10s}"),
];

/// The stopped application `shop`, with a folder of its files.
async fn stopped_shop() -> Stopped {
    let copy = Stopped::since(&generations()[0], 60_000).await;
    fs::create_dir(copy.dir().join(SHOP.folder)).unwrap();
    for file in fs::read_dir(copy.fixtures.join(SHOP.folder)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.dir().join(SHOP.folder).join(file.file_name())).unwrap();
    }
    copy
}

async fn start(copy: &Stopped) -> Instance {
    let builder = Instance::builder(SHOP.name).embedded(copy.dir()).instance_id("one").workers(1);
    builder.watch(copy.dir().join(SHOP.folder)).start().await.unwrap()
}

fn edited(folder: &Path, (file, old, new): (&str, &str, &str)) -> String {
    let text = fs::read_to_string(folder.join(file)).unwrap();
    assert_eq!(text.matches(old).count(), 1, "{file}");
    text.replace(old, new)
}

async fn until_idle(instance: &Instance) {
    timeout(PATIENCE, instance.until_idle()).await.unwrap_or_else(|_| panic!("{:#?}", instance.status())).unwrap();
}

/// Gives the instance the rest of the input, and compares all output since the beginning with a fresh run.
async fn assert_ends_as_a_fresh_run(copy: &Stopped, instance: Instance) {
    until_idle(&instance).await;
    let rest = fs::read_to_string(copy.fixtures.join("rest.jsonl")).unwrap();
    let rest: Vec<Line> = rest.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    input::produce(&copy.client, &rest).await;
    until_idle(&instance).await;
    let rebuilt = instance.status().topologies.into_iter().filter(|topology| topology.last_rebuild.is_some());
    assert_eq!(Vec::from_iter(rebuilt.map(|topology| topology.name)), ["events", "table_rows", "windows"]);
    instance.shutdown().await.unwrap();

    let mut fresh = Vec::new();
    for topology in topologies(&copy.dir().join(SHOP.folder)) {
        let mut driver = Driver::new(&topology).unwrap();
        let sources: Vec<_> = driver.sources().map(String::from).collect();
        for source in &sources {
            driver.generate(source, u64::MAX).unwrap();
        }
        for line in input::all().iter().filter(|line| sources.contains(&line.topic)) {
            driver.push(&line.topic, &line.record()).unwrap();
        }
        fresh.extend(driver.take_output());
    }
    let mut output = copy.output().await;
    // The other application in the fixture has outputs too.
    output.retain(|(topic, ..), _| fresh.iter().any(|record| record.topic == *topic));
    answers::assert_same(&answers::lines(output.values()), &answers::lines(fresh.iter()).join("\n"));
}

#[tokio::test]
async fn b2_what_0_1_0_stored_is_not_assumed_faithful_and_on_edit_rebuild_rebuilds_it() {
    let copy = stopped_shop().await;
    let instance = start(&copy).await;
    until_idle(&instance).await;
    for (edit, name) in EDITS.into_iter().zip(["events", "table_rows", "windows"]) {
        let text = edited(&copy.dir().join(SHOP.folder), edit);
        // Rows follow from a table's present rows, whatever happened to it earlier.
        if name != "table_rows" {
            let refusal = instance.save_file(name, text.clone()).await.unwrap_err();
            assert!(
                refusal.kind() == ErrorKind::Refused && refusal.to_string().contains("on_edit: rebuild"),
                "{refusal}"
            );
        }
        instance.save_file(name, text + "on_edit: rebuild\n").await.unwrap();
    }
    assert_ends_as_a_fresh_run(&copy, instance).await;
}

/// The old files are then only in the state directory, and their repartition topics have unread records.
#[tokio::test]
async fn files_that_were_edited_while_0_1_0_was_stopped_are_rebuilt_at_the_first_start() {
    let copy = stopped_shop().await;
    let folder = copy.dir().join(SHOP.folder);
    for edit in EDITS {
        fs::write(folder.join(edit.0), edited(&folder, edit) + "on_edit: rebuild\n").unwrap();
    }
    assert_ends_as_a_fresh_run(&copy, start(&copy).await).await;
}
