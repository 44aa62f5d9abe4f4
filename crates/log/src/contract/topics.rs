//! Creating, describing and deleting topics.

use super::*;
use crate::Recovery::{MissingTopic, Refused};
use crate::TopicKind::{Changelog, Control, Events, Repartition, Rows};
use crate::TopicSpec;
use anabranch_types::{Offset, Retention, TopicId};

pub async fn are_created_once_and_listed_in_order(f: Fixture) {
    let kinds = [("e", Events), ("d", Rows), ("c", Changelog), ("b", Control), ("a", Repartition)];
    let specs: Vec<_> = kinds.into_iter().zip(1..).map(|((name, kind), count)| f.spec(name, count, kind)).collect();
    let topics: Vec<_> = specs.iter().map(|spec| spec.topic.clone()).collect();
    let infos = |answers: Vec<crate::Result<_>>| answers.into_iter().map(Result::unwrap).collect::<Vec<_>>();

    let created = infos(f.log.ensure_topics(&specs).await.unwrap());
    assert_eq!(created.iter().map(|info| info.partitions).collect::<Vec<_>>(), [1, 2, 3, 4, 5]);
    assert_eq!(infos(f.log.ensure_topics(&specs).await.unwrap()), created);
    assert_eq!(infos(f.log.describe_topics(&topics).await.unwrap()), created);

    eventually(async || {
        let listed = f.log.list_topics().await.unwrap();
        assert!(listed.is_sorted(), "{listed:?}");
        topics.iter().all(|topic| listed.contains(topic))
    })
    .await;
}

pub async fn a_missing_one_is_named_and_spoils_no_other_answer(f: Fixture) {
    let [present] = f.create("present", Events).await;
    let answers = f.log.describe_topics(&[f.topic("absent"), present.topic]).await.unwrap();
    let [Err(error), Ok(_)] = &answers[..] else { panic!("{answers:?}") };
    assert_eq!((error.recovery, &error.topic), (MissingTopic, &Some(f.topic("absent"))));
    assert!(error.message.contains(&f.name("absent")), "{error}");
}

pub async fn a_users_topic_is_taken_as_it_is(f: Fixture) {
    let info = f.ensure("t", 2, Events).await.unwrap();
    assert_eq!(f.ensure("t", 5, Rows).await.unwrap(), info);
}

pub async fn a_retention_is_set_at_creation_or_later_but_not_on_an_internal_topic(f: Fixture) {
    let [hour, day] = [3_600_000, 86_400_000].map(|age| Retention::from_millis(Some(age)));
    for (name, kind, first) in [("a", Events, hour), ("b", Rows, hour), ("c", Rows, Retention::Forever)] {
        let spec = TopicSpec { retention: Some(first), ..f.spec(name, 1, kind) };
        let info = f.log.ensure_topics(&[spec]).await.unwrap().remove(0).unwrap();
        assert_eq!(info.retention, Some(first), "{name}");
        for retention in [day, Retention::Forever] {
            f.log.set_retention(&f.topic(name), retention).await.unwrap();
            let info = f.describe(&f.topic(name)).await.unwrap();
            assert_eq!((info.retention, info.rules.needs_key), (Some(retention), kind == Rows), "{name}");
        }
    }
    assert_eq!(recovery(f.log.set_retention(&f.topic("absent"), day).await), MissingTopic);
    for (name, kind) in
        [("app.progress", Control), ("app.t.s.changelog", Changelog), ("app.t.s.repartition", Repartition)]
    {
        f.ensure(name, 1, kind).await.unwrap();
        assert_eq!(recovery(f.log.set_retention(&f.topic(name), day).await), Refused, "{name}");
    }
}

pub async fn an_internal_topic_that_does_not_fit_is_refused(f: Fixture) {
    f.ensure("expiring", 1, Events).await.unwrap();
    f.ensure("compacted", 1, Changelog).await.unwrap();
    let misfits = [
        ("expiring", 1, Changelog),
        ("expiring", 1, Control),
        ("compacted", 1, Repartition),
        ("compacted", 2, Changelog),
    ];
    for (name, partitions, kind) in misfits {
        let error = f.ensure(name, partitions, kind).await.unwrap_err();
        assert_eq!((error.recovery, error.topic), (Refused, Some(f.topic(name))), "{name} as {kind:?}");
    }
}

pub async fn a_dot_and_an_underscore_collide(f: Fixture) {
    f.ensure("a.b", 1, Events).await.unwrap();
    let answers = f.log.ensure_topics(&[f.spec("a_b", 1, Events), f.spec("a-b", 1, Events)]).await.unwrap();
    assert!(matches!(&answers[..], [Err(error), Ok(_)] if error.recovery == Refused), "{answers:?}");
}

pub async fn racing_creators_get_the_same_topic(f: Fixture) {
    let (one, other) = tokio::join!(f.ensure("t", 3, Changelog), f.ensure("t", 3, Changelog));
    assert_eq!(one.unwrap(), other.unwrap());
}

pub async fn one_made_again_is_empty_and_has_another_id(f: Fixture) {
    let [partition] = f.create("t", Events).await;
    let old = f.describe(&partition.topic).await.unwrap();
    write(&mut f.writer("w").await, &partition, "old").await.unwrap();
    assert_eq!(f.read(&partition).await, "old");

    f.log.delete_topics(&[(f.topic("never-made"), TopicId([7; 16])), (partition.topic.clone(), old.id)]).await.unwrap();
    eventually(async || f.describe(&partition.topic).await.is_err_and(|error| error.recovery == MissingTopic)).await;

    let new = f.ensure("t", 1, Events).await.unwrap();
    assert_ne!(new.id, old.id);
    let chunk = f.fetch(&partition, Offset(0), false).await.unwrap();
    assert_eq!((chunk.topic_id, chunk.end), (new.id, Offset(0)));
}

pub async fn a_late_deletion_spares_the_one_made_anew(f: Fixture) {
    let doomed = [(f.topic("t"), f.ensure("t", 1, Changelog).await.unwrap().id)];
    f.log.delete_topics(&doomed).await.unwrap();
    let [partition] = f.create("t", Changelog).await;
    write(&mut f.writer("w").await, &partition, "key=new").await.unwrap();

    f.log.delete_topics(&doomed).await.unwrap();
    assert_eq!(f.read(&partition).await, "key=new");
}
