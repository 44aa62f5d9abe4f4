//! The API, its guards, and the commands that use it. Everything listens on loopback.

mod commands;
mod diff;
mod guards;
mod history;
mod measures;
mod queries;
mod rebuilds;
mod redrive;
mod roles;
mod routes;
mod saving;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anabranch::{Instance, InstanceBuilder, TaskState};
use serde_json::Value;

use crate::process::until;
use crate::sandbox::{Ended, Sandbox};

/// Counts the records of `in` by key.
const COUNTS: &str = "\
name: t
sources: {s: {topic: in}}
flows:
  counted:
    from: s
    steps:
      - filter: value.n >= 0
      - aggregate: {id: counts, fields: {n: count()}}
    to: out
";

/// An instance in the test's own process.
struct Served {
    instance: Instance,
    url: String,
    runtime: tokio::runtime::Runtime,
}

#[derive(Debug)]
struct Reply {
    status: u16,
    head: String,
    body: String,
}

/// An open stream of server-sent events.
struct Stream(BufReader<TcpStream>);

impl Served {
    /// It watches `folder` in the sandbox, and shares the log that commands there use.
    fn start(sandbox: &Sandbox, folder: &str) -> Self {
        Self::with(sandbox, folder, |builder| builder)
    }

    fn with(sandbox: &Sandbox, folder: &str, settings: impl FnOnce(InstanceBuilder) -> InstanceBuilder) -> Self {
        let (runtime, folder) =
            (tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap(), sandbox.path().join(folder));
        std::fs::create_dir_all(&folder).unwrap();
        let builder = Instance::builder("anabranch").embedded(sandbox.path().join(".anabranch")).watch(folder);
        let builder = builder.workers(1).park_timeout(Duration::from_secs(600)).listen("127.0.0.1:0");
        let instance = runtime.block_on(settings(builder).start()).unwrap();
        until("the instance to join", || instance.is_ready());
        Self { url: instance.status().url.unwrap(), instance, runtime }
    }

    /// Two instances that share the four tasks of each stage of `text`.
    fn pair(sandbox: &Sandbox, text: &str) -> [Self; 2] {
        sandbox.run("topics create in --partitions 4").ok();
        let pair = ["a", "b"].map(|folder| Self::start(sandbox, folder));
        until("both to meet", || pair[0].ask("GET /v1/cluster").ok()["instances"].as_array().unwrap().len() == 2);
        pair[0].send("PUT /v1/topologies/t?all=true", &[], text).ok();
        pair.iter().for_each(|served| served.await_all(TaskState::Running));
        pair
    }

    fn await_all(&self, state: TaskState) {
        until(&format!("tasks that are {state}"), || {
            let tasks = self.instance.status().topology("t").map(|it| it.tasks.clone()).unwrap_or_default();
            !tasks.is_empty() && tasks.iter().all(|task| task.state == state)
        });
    }

    fn settle(&self) {
        self.runtime.block_on(self.instance.until_idle()).unwrap();
    }

    fn stop(&self) {
        self.runtime.block_on(self.instance.shutdown()).unwrap();
    }

    fn command(&self, sandbox: &Sandbox, line: &str) -> Ended {
        sandbox.run(&format!("{line} --url {}", self.url))
    }

    fn ask(&self, route: &str) -> Reply {
        self.send(route, &[], "")
    }

    fn send(&self, route: &str, headers: &[&str], body: &str) -> Reply {
        Reply::read(open(&self.url, route, headers, body))
    }

    fn stream(&self, path: &str) -> Stream {
        let (mut reader, mut line) = (BufReader::new(open(&self.url, &format!("GET {path}"), &[], "")), String::new());
        reader.read_line(&mut line).unwrap();
        assert!(line.contains(" 200 "), "{line}");
        Stream(reader)
    }
}

/// Sends `route`, such as `GET /healthz`, exactly as it is written. HTTP/1.0 keeps the answer in one piece.
fn open(url: &str, route: &str, headers: &[&str], body: &str) -> TcpStream {
    let address = url.split_once("://").unwrap().1;
    let host = headers.iter().all(|header| !header.starts_with("Host:")).then(|| format!("Host: {address}"));
    let lines: String = host.as_deref().iter().chain(headers).map(|header| format!("{header}\r\n")).collect();
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
    stream
        .write_all(format!("{route} HTTP/1.0\r\n{lines}Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .unwrap();
    stream
}

impl Reply {
    fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_owned(), body: body.to_owned() }
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    #[track_caller]
    fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        self.json()
    }

    /// Checks the status and a part of the message, and gives the error.
    #[track_caller]
    fn fails(self, status: u16, message: &str) -> Value {
        let error = self.json()["error"].clone();
        assert!(self.status == status && error["message"].as_str().unwrap().contains(message), "{self:?}");
        error
    }
}

impl Stream {
    /// The next event for which `is_wanted` holds.
    fn find(&mut self, mut is_wanted: impl FnMut(&Value) -> bool) -> Value {
        let mut lines = (&mut self.0).lines().map(Result::unwrap);
        // The stream's keep-alive lines bring each wait to an end.
        crate::process::eventually("an event", || {
            let event = serde_json::from_str(lines.next().unwrap().strip_prefix("data:")?).unwrap();
            Some(event).filter(&mut is_wanted)
        })
    }
}

/// One record for each of `keys`, as JSON Lines.
fn lines(keys: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    keys.into_iter().map(|key| format!("{{\"k\":\"{key}\",\"n\":1}}\n")).collect()
}

const APPEND: &str = "POST /v1/topologies/t/sources/s?key=value.k";
