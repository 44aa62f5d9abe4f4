//! A task that waits for a reply from outside has not failed.

use super::*;
use anabranch_engine::record::SchemaRequest;
use anabranch_engine::task::{Reply, Request};
use anabranch_types::Offset;

fn schema(id: u32) -> SchemaRequest {
    SchemaRequest::Id { id, subject: "in-value".into() }
}

/// A task under `errors: skip` that has read a bad record, and then met one that needs schema 7.
fn blocked_task() -> InMemoryTopology {
    let mut runner = start(&topology("format: avro", " f: {from: in, to: out}\nerrors: skip"), 1);
    send(&mut runner, 0, &[("k", 0, "no framing"), ("k", 0, "\0\0\0\0\x07\x02")]);
    runner.settle().unwrap();
    assert_eq!(runner.tasks[0].blocked_on(), Some(&Request::Schema(schema(7))));
    runner
}

/// The task's next offset, and how many records it has skipped.
fn progress(runner: &InMemoryTopology) -> (Offset, u64) {
    (runner.tasks[0].position(0), runner.tasks[0].report().counters.skipped)
}

#[test]
fn a_blocked_task_commits_the_work_before_its_record_and_skips_nothing() {
    let mut runner = blocked_task();
    let task = &mut runner.tasks[0];
    assert_eq!(task.failure(), None);
    assert!(!task.has_unsealed() && !task.is_settled() && !task.can_skip());
    task.skip();
    assert!(task.blocked_on().is_some());
    assert_eq!(progress(&runner), (Offset(1), 1));
}

#[test]
fn only_the_reply_to_its_request_unblocks_a_task() {
    let mut runner = blocked_task();
    for other in [Reply::Schema(schema(8), None), Reply::Topic(Topic::new("in"), None)] {
        runner.tasks[0].unblock(other, runner.now);
        assert_eq!(runner.tasks[0].blocked_on(), Some(&Request::Schema(schema(7))));
    }

    // The registry has no such schema. Only now is the record bad, and the error policy applies.
    runner.tasks[0].unblock(Reply::Schema(schema(7), None), runner.now);
    runner.settle().unwrap();
    assert_eq!((runner.tasks[0].blocked_on(), progress(&runner)), (None, (Offset(2), 2)));
}

#[test]
fn an_edit_withdraws_the_request() {
    let mut runner = blocked_task();
    swap(&mut runner, &topology("format: bytes", " f: {from: in, to: out}\nerrors: skip"));
    assert_eq!(runner.tasks[0].blocked_on(), None);
    runner.settle().unwrap();
    assert_eq!((progress(&runner), values(&runner, "out").len()), ((Offset(2), 1), 1));
}
