//! What `consume --group` must do on either log.

use std::io::{BufRead, BufReader, Read};

use rustix::process::{Pid, Signal, kill_process};

use crate::process::eventually;
use crate::sandbox::{Running, Sandbox};

/// A topic of one test, on the log that `flags` select.
struct Topic {
    sandbox: Sandbox,
    name: String,
    flags: String,
}

impl Topic {
    fn new(flags: &str, partitions: u32) -> Self {
        let topic =
            Self { sandbox: Sandbox::new(), name: format!("groups-{}", fastrand::u32(..)), flags: flags.into() };
        topic.sandbox.run(&format!("topics create {} --partitions {partitions} {flags}", topic.name)).ok();
        topic
    }

    fn produce(&self, numbers: std::ops::Range<u32>) {
        let lines: String = numbers.map(|number| format!("{number}\n")).collect();
        self.sandbox.feed(&format!("produce {} --key value {}", self.name, self.flags), lines).ok();
    }

    fn line(&self, options: &str) -> String {
        format!("consume {} --values {options} {}", self.name, self.flags)
    }

    fn consume(&self, options: &str) -> Vec<u32> {
        numbers(self.sandbox.run(&self.line(options)).ok().lines())
    }

    fn follow(&self, group: &str) -> Running {
        self.sandbox.spawn(&self.line(&format!("--follow --group {group}")))
    }
}

fn numbers(lines: impl Iterator<Item = impl AsRef<str>>) -> Vec<u32> {
    let mut numbers = Vec::from_iter(lines.filter_map(|line| line.as_ref().parse().ok()));
    numbers.sort_unstable();
    numbers
}

/// The next `count` records, which must be all that the reader has to print.
fn read(reader: &mut Running, count: usize) -> Vec<u32> {
    numbers(BufReader::new(reader.0.stdout.as_mut().unwrap()).lines().take(count).map(Result::unwrap))
}

fn ended(mut reader: Running) -> (Option<i32>, String) {
    let (status, mut stderr) = (eventually("the reader to end", || reader.0.try_wait().unwrap()), String::new());
    reader.0.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
    (status.code(), stderr)
}

fn check_that_each_record_is_printed_once(topic: &Topic) {
    topic.produce(0..10);
    let first = topic.consume("--group a --max 4");
    assert_eq!(first.len(), 4);
    assert_eq!(
        numbers([first, topic.consume("--group a --csv")].concat().iter().map(u32::to_string)),
        Vec::from_iter(0..10)
    );
    assert_eq!(topic.consume("--group a --from earliest"), [0; 0]);
    assert_eq!(topic.consume("--group b --from latest"), [0; 0]);

    topic.produce(10..13);
    let mut reader = topic.follow("a");
    assert_eq!(read(&mut reader, 3), [10, 11, 12]);
    kill_process(Pid::from_child(&reader.0), Signal::INT).unwrap();
    assert_eq!(ended(reader), (Some(0), String::new()));
    topic.produce(13..14);
    assert_eq!(topic.consume("--group a"), [13]);
    assert_eq!(topic.consume("--group b --from latest"), [10, 11, 12, 13]);
}

fn check_that_nothing_unprinted_is_lost(topic: &Topic) {
    let mut reader = topic.follow("a");
    drop(reader.0.stdout.take());
    topic.produce(0..5);
    assert_eq!(ended(reader).0, Some(0));
    assert_eq!(topic.consume("--group a"), [0, 1, 2, 3, 4]);

    // This is more than a pipe holds, so the reader is killed in the middle of a write.
    topic.produce(1_000_000..1_050_000);
    let mut reader = topic.follow("a");
    let mut stdout = BufReader::new(reader.0.stdout.take().unwrap());
    stdout.fill_buf().unwrap();
    drop(reader);
    let mut printed = numbers(stdout.lines().map(Result::unwrap));
    assert!(printed.len() < 50_000);
    printed.extend(topic.consume("--group a"));
    let printed = std::collections::BTreeSet::from_iter(printed);
    assert!((1_000_000..1_050_000).all(|number| printed.contains(&number)));
}

fn check_that_a_second_reader_takes_the_place_of_the_first(topic: &Topic) {
    topic.produce(0..1);
    let mut first = topic.follow("a");
    assert_eq!(read(&mut first, 1), [0]);
    // It repeats the first record if the first reader has not stored its position yet.
    assert!(topic.consume("--group a").len() <= 1);
    topic.produce(1..2);
    let (status, stderr) = ended(first);
    assert!(status == Some(1) && stderr.contains("another reader"), "{stderr}");
    assert_eq!(topic.consume("--group a"), [1]);
}

pub fn check_all(flags: &str) {
    check_that_each_record_is_printed_once(&Topic::new(flags, 3));
    check_that_nothing_unprinted_is_lost(&Topic::new(flags, 2));
    check_that_a_second_reader_takes_the_place_of_the_first(&Topic::new(flags, 1));
}
