//! Single records and messages, which instances of different releases also exchange during an upgrade.

use std::fs;
use std::path::Path;

use super::{generations, samples};
use anabranch_coordination::{Assignment, AssignmentTags, CatalogChange, Subscription, SubscriptionTags};
use anabranch_engine::operator::repartition::{Content, Envelope, PackedRecord};
use anabranch_engine::record::binary;
use anabranch_runtime::progress;
use anabranch_types::{FormatLevel, OrderKey, Progress};

fn stored(fixtures: &Path, name: &str) -> Vec<u8> {
    fs::read(fixtures.join("records").join(name)).unwrap()
}

#[test]
fn group_messages_are_read() {
    for fixtures in generations() {
        let report = Subscription::decode(&stored(&fixtures, "group-report")).unwrap();
        let assignment = Assignment::decode(&stored(&fixtures, "group-assignment")).unwrap();
        assert_eq!(assignment.answers, Some(report.summary()));
        assert_eq!((report, assignment), (samples::report(), samples::assignment()));
    }
}

#[test]
fn catalog_records_are_read() {
    for fixtures in generations() {
        for (name, key, change) in samples::catalog() {
            assert_eq!(CatalogChange::decode(key.as_bytes(), Some(&stored(&fixtures, name))).unwrap(), change);
            assert!(change.key().starts_with(key), "{}", change.key());
        }
    }
}

#[test]
fn progress_is_read() {
    let Progress { topic_id, next, watermark, upstream, steps, loaded, table, .. } = samples::progress();
    let first = Progress { topic_id, next, watermark, upstream, steps, loaded, table, ..Progress::default() };
    let expected = [first, samples::progress()];
    assert_eq!(generations().map(|fixtures| progress::decode(&stored(&fixtures, "progress")).unwrap()), expected);
}

#[test]
fn repartition_records_and_their_values_are_read() {
    for (fixtures, order) in generations().into_iter().zip([OrderKey::first_at(1), samples::ORDER]) {
        let files =
            ["clock", "record", "loaded", "retired"].map(|name| stored(&fixtures, &format!("repartition-{name}")));
        let envelopes = files.each_ref().map(|bytes| Envelope::decode(Some(bytes)).unwrap());
        assert!(envelopes.iter().all(|envelope| (envelope.port, envelope.task) == (1, 300)));
        assert_eq!(envelopes.each_ref().map(|envelope| envelope.order), [None, Some(order), None, None]);
        let [
            Content::Watermark(samples::WATERMARK),
            Content::Record(PackedRecord {
                time: -5,
                watermark_lead: 6,
                retraction: true,
                attachment: b"a",
                mut value,
            }),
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
}

/// An earlier release would misread other bytes under the same version.
#[test]
fn each_is_still_written_as_it_was_at_each_format_level() {
    for (fixtures, level) in generations().into_iter().zip([FormatLevel::V1, FormatLevel::V2]) {
        for (name, bytes) in samples::encoded(level) {
            assert_eq!(bytes, stored(&fixtures, &name), "{name} at {level}");
        }
    }
}

#[test]
fn tagged_fields_follow_the_messages_that_the_first_release_reads() {
    let [first, ..] = generations();
    let (report, assignment) = (stored(&first, "group-report"), stored(&first, "group-assignment"));
    let absent = SubscriptionTags { known_level: FormatLevel::V1, expects_older_member: false };
    assert_eq!(Subscription::decode_tagged(&report).unwrap().1, absent);
    assert_eq!(Assignment::decode_tagged(&assignment).unwrap().1, AssignmentTags { oldest_level: FormatLevel::V1 });

    let tags = SubscriptionTags { known_level: FormatLevel::V2, expects_older_member: true };
    let tagged = [&report[..], &[2, 0, 1, 2, 1, 1, 1]].concat();
    assert_eq!(samples::report().encode_tagged(tags), tagged);
    assert_eq!(Subscription::decode_tagged(&tagged).unwrap(), (samples::report(), tags));

    let tags = AssignmentTags { oldest_level: FormatLevel::V2 };
    let tagged = [&assignment[..], &[1, 0, 1, 2]].concat();
    assert_eq!(samples::assignment().encode_tagged(tags), tagged);
    assert_eq!(Assignment::decode_tagged(&tagged).unwrap(), (samples::assignment(), tags));
}

#[test]
fn the_format_level_is_recorded_under_a_version_that_earlier_releases_refuse() {
    let change = CatalogChange::FormatLevel(FormatLevel::V2);
    let bytes = br#"{"version":2,"record":{"format_level":2}}"#;
    assert_eq!((change.key().as_str(), change.encode().as_deref()), ("format_level", Some(&bytes[..])));
    assert_eq!(CatalogChange::decode(b"format_level", Some(bytes)).unwrap(), change);

    let later = CatalogChange::FormatLevel(FormatLevel(FormatLevel::LATEST.0 + 1)).encode();
    let refusal = CatalogChange::decode(b"format_level", later.as_deref()).unwrap_err();
    assert!(refusal.to_string().ends_with("upgrade this instance"), "{refusal}");
}
