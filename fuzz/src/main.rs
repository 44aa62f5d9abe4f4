//! Fuzzes the target that `FUZZ_TARGET` names. With `FUZZ_CORPUS`, it first puts that target's seeds there.

#![no_main]

mod files;
#[path = "../../tests/simulation/fuzzing/mod.rs"]
mod fuzzing;
/// The library checks these settings only on its way to a broker, where no made-up address may lead.
#[allow(dead_code, unused_imports)]
#[path = "../../crates/log/src/kafka/config/mod.rs"]
mod kafka_config;

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, process};

use anabranch::{Document, Topology, Variables, evaluate};
use fuzzing::{Target, files_in, join, parts};
use kafka_config::{KafkaConfig, Settings};

const TARGETS: &[Target] = &[
    Target { name: "topology", check: topology, seeds: topology_seeds },
    Target { name: "expression", check: expression, seeds: expression_seeds },
    Target { name: "files", check: files::check, seeds: files::seeds },
    Target { name: "properties", check: properties, seeds: || files_in("fuzz/seeds", ".properties") },
];

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let (all, name) = (fuzzing::TARGETS.iter().chain(TARGETS), env::var("FUZZ_TARGET").unwrap_or_default());
    all.clone().find(|target| target.name == name).unwrap_or_else(|| {
        println!("The targets are: {}", all.map(|target| target.name).collect::<Vec<_>>().join(" "));
        process::exit(if name.is_empty() { 0 } else { 2 })
    })
});

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| (TARGET.check)(input));

fn prepare() {
    let target = *TARGET;
    let Some(corpus) = env::var_os("FUZZ_CORPUS") else { return };
    fs::create_dir_all(&corpus).expect("the corpus can be written");
    for (number, seed) in (target.seeds)().iter().enumerate() {
        fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).expect("the corpus can be written");
    }
}

fn topology(input: &[u8]) {
    let compiled = Document::from_bytes("fuzz.yaml", input)
        .and_then(|document| Topology::compile(document, &Variables::default()));
    for mistake in compiled.map_or_else(|mistake| vec![mistake], |topology| topology.warnings().to_vec()) {
        assert!(mistake.line > 0 && mistake.column > 0 && !mistake.message.is_empty(), "{mistake:?}");
    }
}

fn topology_seeds() -> Vec<Vec<u8>> {
    let folders = ["examples/jobs", "topologies", "tests/fixtures/v1/layouts", "tests/fixtures/v1/topologies"];
    let files = folders.iter().flat_map(|folder| files_in(folder, ".yaml"));
    files.chain(examples("yaml").into_iter().map(Vec::from)).collect()
}

fn expression(input: &[u8]) {
    let texts: Vec<_> = parts(input).into_iter().map_while(|part| str::from_utf8(part).ok()).collect();
    if let Some(Ok(result)) = texts.first().map(|text| evaluate(text, texts.get(1).copied())) {
        serde_json::from_str::<serde::de::IgnoredAny>(&result).expect("a result is JSON");
    }
}

fn expression_seeds() -> Vec<Vec<u8>> {
    let value = r#"{"id": 228930314431312345, "price": 10.0, "note": null, "user": {"name": "Ada"}, "tags": ["b"]}"#;
    let lines = examples("cel").concat();
    lines.lines().filter_map(|line| Some(join(&[line.split_once(" // ")?.0.trim_end(), value]))).collect()
}

/// The manual's code blocks in one language.
fn examples(language: &str) -> Vec<String> {
    let manual = String::from_utf8(files_in("docs", ".md").concat()).expect("the manual is text");
    manual.split("```").filter_map(|block| Some(block.strip_prefix(language)?.strip_prefix('\n')?.into())).collect()
}

fn properties(input: &[u8]) {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    fs::write(&file, input).expect("a temporary file");
    if let Ok(config) = KafkaConfig::new("").read_properties(&file) {
        drop(Settings::of(config.clone()));
    }
}
