//! Writes a new generation of fixtures. `tests/fixtures/README.md` says how and when.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::input::{self, Line, PARTITIONS, START, STREAMS, TABLES};
use super::{App, LIBRARY, SHOP, Stop, answers, digests, extensions, samples, topologies};
use anabranch::client::Client;
use anabranch::testing::Driver;
use anabranch::{Instance, Location, Query};
use anabranch_log::clock::WallClock;

#[tokio::test]
#[ignore = "it writes new fixtures"]
async fn a_new_generation() {
    let path_in = |variable| fs::canonicalize(std::env::var(variable).expect(variable)).unwrap();
    let (command, fixtures) = (path_in("ANABRANCH"), path_in("FIXTURES"));
    assert!(!fixtures.join("data.tar.gz").exists(), "a generation is written only once");
    let write_lines = |name, lines: Vec<String>| fs::write(fixtures.join(name), lines.join("\n") + "\n").unwrap();

    fs::create_dir_all(fixtures.join("records")).unwrap();
    samples::encoded(anabranch_types::FormatLevel::LATEST)
        .iter()
        .for_each(|(name, bytes)| fs::write(fixtures.join("records").join(name), bytes).unwrap());
    write_lines("digests.txt", digests::lines(&fixtures));

    let lines = input::all();
    let before = |second: i64| lines.partition_point(|line| line.time < START + second * 1000);
    let (first, held, rest) = (&lines[..before(400)], &lines[before(400)..before(500)], &lines[before(500)..]);
    write_lines("rest.jsonl", rest.iter().map(|line| serde_json::to_string(line).unwrap()).collect());
    write_lines("answers.txt", answers_in_memory(&fixtures, &lines));

    let dir = tempfile::tempdir().unwrap();
    let site = Site { command, dir: dir.path(), fixtures: &fixtures };
    let stop = site.run(first, held).await;
    write_lines("stop.json", vec![serde_json::to_string_pretty(&stop).unwrap()]);
    site.pack();
}

/// No stored format has a part in these.
fn answers_in_memory(fixtures: &Path, lines: &[Line]) -> Vec<String> {
    let mut output = Vec::new();
    for topology in [SHOP, LIBRARY].iter().flat_map(|app| topologies(&fixtures.join(app.folder))) {
        let mut driver = Driver::new(&topology).unwrap();
        let sources: Vec<_> = driver.sources().map(String::from).collect();
        for source in &sources {
            driver.generate(source, u64::MAX).unwrap();
        }
        for line in lines.iter().filter(|line| sources.contains(&line.topic)) {
            driver.push(&line.topic, &line.record()).unwrap();
        }
        output.extend(driver.take_output());
    }
    answers::lines(output.iter())
}

struct Site<'a> {
    command: PathBuf,
    dir: &'a Path,
    fixtures: &'a Path,
}

impl Site<'_> {
    /// Runs the applications on `first`, and then on `held` with some tasks failing behind their repartitions.
    async fn run(&self, first: &[Line], held: &[Line]) -> Stop {
        self.execute(Command::new("cp").arg("-R").arg(self.fixtures.join(SHOP.folder)).arg("."), 0);
        for (topics, flag) in [(&STREAMS[..], ""), (&TABLES[..], "--compact")] {
            topics
                .iter()
                .for_each(|name| self.call(&format!("topics create {name} --partitions {PARTITIONS} {flag}"), 0));
        }
        let data = self.dir.join("data");
        let client = Client::connect(&Location::Embedded(data.clone())).await.unwrap();
        let run = "run topologies --app shop --instance-id one --workers 1 --listen 127.0.0.1:0 --until-idle";
        input::produce(&client, first).await;
        self.call(run, 0);
        input::produce(&client, held).await;
        // The first may exit before the tasks that do not fail have finished.
        self.with_unreadable_repartitions(|| {
            (0..2).for_each(|_| self.call(&format!("{run} --var order.held=true"), 1))
        });

        let builder = Instance::builder(LIBRARY.name).embedded(&data).workers(1).extensions(extensions());
        let library = builder.start().await.unwrap();
        for topology in topologies(&self.fixtures.join(LIBRARY.folder)) {
            library.add_named_topology(topology).await.unwrap();
        }
        library.until_idle().await.unwrap();
        let mut query = Query::default();
        query.limit = Some(3);
        let page = library.query("calls", "items", query).await.unwrap();
        library.shutdown().await.unwrap();

        let process = |app: App| {
            let identity = fs::read(data.join(app.home).join("identity.json")).unwrap();
            serde_json::from_value(serde_json::from_slice::<serde_json::Value>(&identity).unwrap()["process"].take())
        };
        let (shop, library) = (process(SHOP).unwrap(), process(LIBRARY).unwrap());
        Stop { time: WallClock::System.now(), shop, library, cursor: page.cursor.unwrap() }
    }

    /// Gives some repartition topics other ids during `run`. Their readers then fail, and their writers go on. A step that
    /// fails on purpose would not do, since changing a step on rows starts a rebuild.
    fn with_unreadable_repartitions(&self, run: impl FnOnce()) {
        let log = rusqlite::Connection::open(self.dir.join("data/log.sqlite")).unwrap();
        let steps = [
            "functions.ever",
            "windows.days",
            "windows.busiest",
            "events.paid",
            "table_rows.all",
            "table_rows.shelves",
        ];
        let topics = steps.map(|step| format!("shop.{step}.repartition%"));
        let select = "SELECT topic_id FROM partitions WHERE topic LIKE ?";
        let ids =
            topics.each_ref().map(|topic| log.query_row(select, [topic], |row| row.get::<_, Vec<u8>>(0)).unwrap());
        let set_ids = |mask: u8| {
            for (topic, id) in topics.iter().zip(&ids) {
                let id = Vec::from_iter(id.iter().map(|byte| byte ^ mask));
                log.execute("UPDATE partitions SET topic_id = ? WHERE topic LIKE ?", (id, topic)).unwrap();
            }
        };
        set_ids(0xff);
        run();
        set_ids(0);
    }

    /// The log goes in without its free pages and side files.
    fn pack(&self) {
        let (log, copy) = (self.dir.join("data/log.sqlite"), self.dir.join("log.sqlite"));
        rusqlite::Connection::open(log).unwrap().execute("VACUUM INTO ?", [copy.to_str()]).unwrap();
        rusqlite::Connection::open(copy).unwrap().pragma_update(None, "journal_mode", "WAL").unwrap();
        let mut tar = Command::new("tar");
        tar.args(["--numeric-owner", "-czf"]).arg(self.fixtures.join("data.tar.gz"));
        self.execute(tar.args(["log.sqlite", "-C", "data", "state"]), 0);
    }

    fn call(&self, arguments: &str, status: i32) {
        self.execute(
            Command::new(&self.command).args(arguments.split_whitespace()).args(["--data-dir", "data"]),
            status,
        );
    }

    fn execute(&self, command: &mut Command, status: i32) {
        let output = command.current_dir(self.dir).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
