//! The example jobs, the examples of the manual, and an instance that runs a program's own code.

use std::path::Path;
use std::time::Duration;

use anabranch::client::{Client, ConsumeOptions};
use anabranch::extension::{Context, Error, Event, Extensions, Processor};
use anabranch::testing::run_tests;
use anabranch::{Document, InputRecord, Instance, Location, Topology, Variables};

const DEADLINE: Duration = Duration::from_secs(60);

fn assert_passes(topology: &Topology) {
    let outcomes = run_tests(topology);
    assert!(!outcomes.is_empty(), "`{}` has no tests", topology.name());
    for outcome in outcomes {
        assert!(outcome.failure.is_none(), "{}: {}", outcome.name, outcome.failure.unwrap_or_default());
    }
    assert_eq!(topology.warnings(), []);
}

#[test]
fn every_example_job_passes_its_tests() {
    let files: Vec<_> = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/jobs").read_dir().unwrap().collect();
    assert!(!files.is_empty());
    files.into_iter().for_each(|file| assert_passes(&Topology::from_file(file.unwrap().path()).unwrap()));
}

#[test]
fn every_example_in_the_pages_on_joins_and_tables_passes_its_tests() {
    let pages = concat!(
        include_str!("../../docs/joins.md"),
        include_str!("../../docs/tables.md"),
        include_str!("../../docs/time.md")
    );
    let examples: Vec<_> = pages.split("```yaml\n").skip(1).collect();
    assert!(examples.len() >= 6);
    for example in examples {
        assert_passes(&Topology::from_yaml(example.split_once("```").unwrap().0).unwrap());
    }
}

#[test]
fn every_recipe_in_the_cookbook_passes_its_tests() {
    let page = include_str!("../../docs/cookbook.md");
    let recipes: Vec<_> = page.split("```yaml\n").skip(1).collect();
    assert!(!recipes.is_empty());
    assert_eq!(recipes.len(), page.matches("\n## ").count(), "each section has one recipe");

    // As under `anabranch test`, a recipe's tests may supply a secret that has no default.
    let mut variables = Variables::default();
    variables.leave_to_tests();
    for recipe in recipes {
        let document = Document::new("cookbook.md", recipe.split_once("```").unwrap().0);
        assert_passes(&Topology::compile(document, &variables).unwrap());
    }
}

/// Numbers a key's events, and panics at the value that it is told to.
struct Count(Option<String>);

impl Processor for Count {
    fn process(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
        assert_ne!(Some(event.value()?), self.0, "told to");
        let count = cx.get::<u32>("count")?.unwrap_or(0) + 1;
        cx.put("count", &count)?;
        cx.emit(&count)
    }
}

async fn produce(client: &Client, words: &[&str]) {
    let mut producer = client.producer("in", 1).await.unwrap();
    for word in words {
        let value = Some(format!("{word:?}").into());
        producer.send(&InputRecord { key: Some("k".into()), value, ..InputRecord::default() }).await.unwrap();
    }
    producer.commit().await.unwrap();
}

async fn values(client: &Client, topic: &str) -> Vec<String> {
    let (mut consumer, mut values) = (client.consumer(topic, &ConsumeOptions::default()).await.unwrap(), Vec::new());
    while let Some(records) = consumer.next().await.unwrap() {
        values.extend(records.into_iter().map(|record| String::from_utf8(record.value.unwrap()).unwrap()));
    }
    values
}

async fn until_idle(instance: &Instance) -> Result<(), anabranch::Error> {
    tokio::time::timeout(DEADLINE, instance.until_idle()).await.unwrap()
}

#[tokio::test]
async fn watched_files_use_extensions_across_a_restart_and_a_panic_spares_the_neighbour() {
    let (data, folder) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for (name, with) in [("sturdy", ""), ("fragile", ", with: boom")] {
        let steps = format!("[call: {{processor: count, id: n{with}}}, map: twice(value)]");
        let flows = format!("{{f: {{from: in, steps: {steps}, to: {name}}}}}");
        let file = format!("{{name: {name}, sources: {{in: {{topic: in}}}}, flows: {flows}}}");
        std::fs::write(folder.path().join(format!("{name}.yaml")), file).unwrap();
    }
    let extensions = Extensions::new().processor("count", |at| Ok(Count(at))).function("twice", |n: i64| Ok(2 * n));
    let builder = Instance::builder("app").embedded(data.path()).watch(folder.path()).workers(1).extensions(extensions);
    let client = Client::connect(&Location::Embedded(data.path().into())).await.unwrap();

    produce(&client, &["a"]).await;
    let instance = builder.clone().start().await.unwrap();
    until_idle(&instance).await.unwrap();
    instance.shutdown().await.unwrap();

    produce(&client, &["b", "boom", "c"]).await;
    let instance = builder.start().await.unwrap();
    let stuck = until_idle(&instance).await.unwrap_err().to_string();
    assert!(stuck.contains("fragile") && stuck.contains("the processor `count` panicked"), "{stuck}");
    assert_eq!(values(&client, "fragile").await, ["2", "4"]);
    assert_eq!(values(&client, "sturdy").await, ["2", "4", "6", "8"]);
    instance.shutdown().await.unwrap();
}

#[tokio::test]
async fn topic_from_writes_only_to_topics_that_exist_and_finds_a_new_one() {
    let data = tempfile::tempdir().unwrap();
    let client = Client::connect(&Location::Embedded(data.path().into())).await.unwrap();
    client.create_topic("to-a", 3, false).await.unwrap();
    produce(&client, &["to-a", "to-b", "to-a"]).await;
    let instance = Instance::builder("app").embedded(data.path()).workers(1).start().await.unwrap();
    let file = "{name: t, sources: {in: {topic: in}}, errors: {dead_letter: bad},
                 flows: {f: {from: in, to: {topic_from: value, allow: 'to-.*'}}}}";
    instance.add_named_topology(Topology::from_yaml(file).unwrap()).await.unwrap();
    until_idle(&instance).await.unwrap();

    assert!(client.create_topic("to-b", 1, false).await.unwrap(), "a record must not make its topic");
    produce(&client, &["to-b"]).await;
    until_idle(&instance).await.unwrap();
    for (topic, count) in [("to-a", 2), ("to-b", 1), ("bad", 1)] {
        assert_eq!(values(&client, topic).await.len(), count, "{topic}");
    }
    instance.shutdown().await.unwrap();
}
