//! Opens what earlier releases wrote, from `tests/fixtures/`. When a test here fails, mend the code, never the fixture.

mod answers;
mod application;
mod digests;
mod generate;
mod input;
mod rebuilds;
mod records;
mod samples;
mod stopped;

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use anabranch::extension::{Context, Error, Event, Extensions, Processor};
use anabranch::{Document, Topology, Variables};
use anabranch_types::{Millis, ProcessId};

/// The application that the command ran, as a static member.
const SHOP: App = App { name: "shop", folder: "topologies", instance_id: Some("one"), home: "state/shop/id-one" };
/// The one that needs a processor, which the command lacks.
const LIBRARY: App = App { name: "library", folder: "library", instance_id: None, home: "state/library/0" };

#[derive(Clone, Copy)]
struct App {
    name: &'static str,
    /// Where its topologies are among the fixtures.
    folder: &'static str,
    instance_id: Option<&'static str>,
    /// Its state directory, in the data directory.
    home: &'static str,
}

/// What `stop.json` holds.
#[derive(Serialize, Deserialize)]
struct Stop {
    time: Millis,
    shop: ProcessId,
    library: ProcessId,
    /// After the first three rows of the step `items` of `calls`.
    cursor: String,
}

/// The folder of each generation of fixtures, oldest first.
fn generations() -> [PathBuf; 2] {
    ["v1", "v2"].map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name))
}

/// Those in `folder`, in order of file name.
fn topologies(folder: &Path) -> Vec<Topology> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    let (files, others): (Vec<_>, Vec<_>) = paths.iter().partition(|path| path.extension() == Some("yaml".as_ref()));
    let compile = |file: &PathBuf| {
        let document = Document::new(file.file_name().unwrap().to_string_lossy(), fs::read_to_string(file).unwrap());
        let document = others
            .iter()
            .fold(document, |document, other| document.with_file(other.file_name().unwrap(), fs::read(other).unwrap()));
        Topology::compile_with(document, &Variables::default(), &extensions()).unwrap()
    };
    files.into_iter().map(compile).collect()
}

fn extensions() -> Extensions {
    Extensions::new().processor("bundle", |bundle: Bundle| Ok(bundle))
}

/// Holds a key's numbers back, and emits them together.
#[derive(Deserialize)]
struct Bundle {
    wait_ms: Millis,
}

impl Processor for Bundle {
    fn process(&self, event: &Event<'_>, cx: &mut Context<'_>) -> Result<(), Error> {
        let mut held: Vec<i64> = cx.get("held")?.unwrap_or_default();
        if held.is_empty() {
            cx.set_timer(cx.time() + self.wait_ms)?;
        }
        held.push(event.value()?);
        cx.put("held", &held)
    }

    fn on_timer(&self, cx: &mut Context<'_>) -> Result<(), Error> {
        let held: Option<Vec<i64>> = cx.get("held")?;
        cx.delete("held")?;
        cx.emit(&held)
    }
}
