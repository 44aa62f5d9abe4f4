//! `topic_from`.

use super::*;
use crate::shuffle::{Inputs, events, run_shuffled, seeds};
use anabranch_engine::task::{Reply, Request};

fn routing(errors: &str) -> Topology {
    topology(
        "",
        &format!("  f: {{from: in, to: {{topic_from: value, allow: 'in|to-.*|anabranch.*'}}}}\nerrors: {errors}"),
    )
}

/// Runs the only task as if no topic but those of the topology existed. Gives the topics that it asked after.
fn settle_with_no_topics(runner: &mut InMemoryTopology) -> Vec<String> {
    let mut asked = Vec::new();
    runner.fetch(0, 0, u32::MAX);
    loop {
        while runner.tasks[0].is_ready(runner.now) {
            runner.tasks[0].work(runner.now);
        }
        runner.tasks[0].seal(runner.now).into_iter().for_each(|sealed| runner.commit(0, sealed).unwrap());
        let Some(Request::Topic(topic)) = runner.tasks[0].blocked_on().cloned() else { return asked };
        assert!(runner.tasks[0].failure().is_none() && !runner.tasks[0].is_settled());
        asked.push(topic.to_string());
        runner.tasks[0].unblock(Reply::Topic(topic, None), runner.now);
    }
}

#[test]
fn each_record_reaches_its_topic_once_whatever_the_restarts() {
    let partition = |first: i64| (first..first + 60).map(|n| record("k", n, &format!("\"to-{}\"", n % 7))).collect();
    let inputs = Inputs::from([("in", vec![partition(0), partition(60)])]);
    for seed in 0..12 {
        let output = run_shuffled(&routing("fail"), &inputs, seed);
        for topic in 0..7 {
            let times: Vec<_> = events(&output, &format!("to-{topic}")).into_iter().map(|event| event.1).collect();
            assert_eq!(times, (topic..120).step_by(7).collect::<Vec<_>>(), "seed {seed}");
        }
    }
}

#[test]
fn items_that_are_split_rekeyed_and_routed_agree_with_their_model() {
    // The second flow writes nothing, and is there to have the topics made.
    let topology = topology(
        "",
        r#"  f:
    from: in
    steps: [set_headers: {of: key}, flat_map: value, key_by: value % 5, map: [value, headers.of]]
    to: {topic_from: "'to-' + string(value[0] % 2)", allow: 'to-.'}
  never: {from: in, steps: [filter: key == 'none'], to: [to-0, to-1]}"#,
    );
    for seed in seeds(4) {
        let (mut random, mut expected) = (fastrand::Rng::with_seed(seed), [Vec::new(), Vec::new()]);
        let mut event = |time: Millis| {
            let items: Vec<_> = (0..random.u8(..4)).map(|_| random.usize(..100)).collect();
            for item in &items {
                expected[item % 2].push(((item % 5).to_string(), time, format!(r#"[{item},"k{time}"]"#)));
            }
            record(&format!("k{time}"), time, &format!("{items:?}"))
        };
        let partitions = (0..3).map(|partition| (partition * 50..partition * 50 + 50).map(&mut event).collect());
        let output = run_shuffled(&topology, &Inputs::from([("in", partitions.collect())]), seed);
        for (topic, mut expected) in ["to-0", "to-1"].into_iter().zip(expected) {
            expected.sort();
            assert_eq!(events(&output, topic), expected, "seed {seed}");
        }
    }
}

#[test]
fn a_topic_that_may_not_be_written_is_the_error_of_its_record() {
    let refusals = [
        ("7", "must give text, not int"),
        (r#""to-a b""#, "not a valid topic name"),
        (r#""into""#, "does not match `allow`"),
        (r#""in""#, "feeds this very flow"),
        (r#""anabranch.progress""#, "internal topics"),
        (r#""anabranch.a_b.c.changelog-3""#, "internal topics"),
    ];
    for (value, cause) in refusals {
        let mut runner = start(&routing("fail"), 1);
        send(&mut runner, 0, &[("k", 0, r#""to-a""#), ("k", 0, value)]);
        let failure = runner.settle().unwrap_err().to_string();
        assert!(failure.contains("offset 1") && failure.contains(cause), "{failure}");
        assert_eq!(runner.output.len(), 1);
    }
}

#[test]
fn a_missing_topic_is_asked_after_once_an_epoch_and_used_as_soon_as_it_exists() {
    let mut runner = start(&routing("{dead_letter: bad}"), 1);
    send(&mut runner, 0, &[("k", 0, r#""to-a""#), ("k", 0, r#""to-b""#), ("k", 0, r#""to-a""#), ("k", 0, r#""to-b""#)]);
    assert_eq!(settle_with_no_topics(&mut runner), ["to-a", "to-b"]);
    send(&mut runner, 0, &[("k", 0, r#""to-a""#)]);
    runner.settle().unwrap();
    assert_eq!((values(&runner, "bad").len(), values(&runner, "to-a").len()), (4, 1));
}
