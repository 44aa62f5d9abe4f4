//! Single records and messages, which instances of different releases also exchange during an upgrade.

use std::fs;

use super::{samples, v1};
use crate::cluster::{Assignment, Change, Report};
use crate::model::Progress;
use crate::operator::repartition::{Content, Envelope, Packed};
use crate::record::binary;
use crate::runtime::progress;

fn stored(name: &str) -> Vec<u8> {
    fs::read(v1().join("records").join(name)).unwrap()
}

#[test]
fn group_messages_are_read() {
    let report = Report::decode(&stored("group-report")).unwrap();
    let assignment = Assignment::decode(&stored("group-assignment")).unwrap();
    assert_eq!(assignment.answers, Some(report.answered()));
    assert_eq!((report, assignment), (samples::report(), samples::assignment()));
}

#[test]
fn catalog_records_are_read() {
    for (name, key, change) in samples::catalog() {
        assert_eq!(Change::decode(key.as_bytes(), Some(&stored(name))).unwrap(), change);
        assert!(change.key().starts_with(key), "{}", change.key());
    }
}

#[test]
fn progress_is_read() {
    let (held, waiting, timestamps) = Default::default();
    assert_eq!(
        progress::decode(&stored("progress")).unwrap(),
        Progress { held, waiting, timestamps, ..samples::progress() }
    );
}

#[test]
fn repartition_records_and_their_values_are_read() {
    let files = ["clock", "record", "loaded", "retired"].map(|name| stored(&format!("repartition-{name}")));
    let envelopes = files.each_ref().map(|bytes| Envelope::decode(Some(bytes)).unwrap());
    assert!(envelopes.iter().all(|envelope| (envelope.port, envelope.task) == (1, 300)));
    let [
        Content::Clock(samples::CLOCK),
        Content::Record(Packed { time: -5, clock_lead: 6, retraction: true, attachment: b"a", mut value }),
        Content::Loaded,
        Content::Retired { time: 7, attachment: b"b" },
    ] = envelopes.map(|envelope| envelope.content)
    else {
        panic!("one of them is read as something else");
    };
    // `==` would take numbers of different types for the same.
    assert_eq!(format!("{:?}", binary::read(&mut value).unwrap()), format!("{:?}", samples::value()));
    assert_eq!(value, b"");
}

/// An earlier release would misread other bytes under the same version.
#[test]
fn each_is_still_written_as_it_was() {
    for (name, bytes) in samples::encoded() {
        assert_eq!(bytes, stored(&name), "{name}");
    }
}
