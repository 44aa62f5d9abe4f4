//! What a build does with the features that it has, and with those that it lacks.

use anabranch::{Instance, Query, Topology};

#[test]
fn a_format_that_was_left_out_is_rejected_by_the_name_of_its_feature() {
    for (format, is_built) in [("avro", cfg!(feature = "avro")), ("protobuf", cfg!(feature = "protobuf"))] {
        for key in ["format", "key_format"] {
            let (plain, formatted) = ("{topic: a}".to_owned(), format!("{{topic: b, {key}: {format}}}"));
            for (from, to) in [(&plain, &formatted), (&formatted, &plain)] {
                let text = format!("{{name: t, sources: {{s: {from}}}, flows: {{f: {{from: s, to: {to}}}}}}}");
                match Topology::from_yaml(&text) {
                    Ok(_) => assert!(is_built, "{text}"),
                    Err(error) => {
                        assert!(!is_built && error.message.contains(&format!("feature `{format}`")), "{error}")
                    }
                }
            }
        }
    }
}

#[tokio::test]
async fn every_build_runs_a_topology_and_answers_for_its_state() {
    let data = tempfile::tempdir().unwrap();
    let instance = Instance::builder("app").embedded(data.path()).workers(1).start().await.unwrap();
    let text = "{name: t, sources: {a: {generate: {every: 1ms, count: 3, key: 7, value: 1}}},
                 flows: {f: {from: a, steps: [aggregate: {id: counts, fields: {n: count()}}]}}}";
    instance.add_named_topology(Topology::from_yaml(text).unwrap()).await.unwrap();
    instance.until_idle().await.unwrap();
    let page = instance.query("t", "counts", Query::key("7")).await.unwrap();
    assert_eq!(page.rows[0].value.get(), r#"{"n":3}"#);
    instance.shutdown().await.unwrap();
}
