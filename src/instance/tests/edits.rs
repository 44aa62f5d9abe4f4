//! Edits through the library, and the plan that foretells them.

use super::*;
use anabranch_engine::plan::Fate;

fn edited(from: &str, to: &str) -> Topology {
    Topology::from_yaml(&counter_text("t").replace(from, to)).unwrap()
}

#[tokio::test]
async fn the_plan_tells_what_the_edit_then_does() {
    let site = Site::new().await;
    let instance = site.start().await;
    instance.add_named_topology(counter("t")).await.unwrap();
    instance.until_idle().await.unwrap();
    let fates = |plan: &EditPlan| plan.steps.iter().map(|step| (step.id.clone(), step.fate)).collect::<Vec<_>>();

    assert!(instance.plan(counter("t")).await.unwrap().changes_nothing);
    assert_eq!(instance.update_named_topology(counter("t")).await.unwrap(), Outcome::Unchanged);

    let wider = edited("n: count()", "n: count(), total: sum(value)");
    let plan = instance.plan(wider.clone()).await.unwrap();
    assert_eq!((fates(&plan), plan.rebalances), (vec![("count".into(), Fate::Rebuilt)], true));
    assert_eq!(plan, wider.plan_against(&counter("t")));
    assert!(matches!(instance.update_named_topology(wider).await.unwrap(), Outcome::Added(Added::Rebalanced { .. })));
    site.feed(2).await;
    assert_eq!(site.result(&instance, "t").await, r#"{"n":5,"total":5}"#);

    let renamed = counter_text("t").replace("id: count", "id: tally").replace("name: t", "name: t, on_edit: forward");
    let renamed = Topology::from_yaml(&renamed).unwrap();
    let plan = instance.plan(renamed.clone()).await.unwrap();
    assert_eq!(
        (fates(&plan), plan.rebalances),
        (vec![("count".into(), Fate::Lost), ("tally".into(), Fate::New)], true)
    );
    assert_eq!(Some(instance.update_named_topology(renamed.clone()).await.unwrap_err().to_string()), plan.refusal);

    let allowed =
        Topology::from_yaml(&renamed.document().text.replace("name: t", "name: t, on_state_loss: allow")).unwrap();
    assert!(matches!(instance.update_named_topology(allowed).await.unwrap(), Outcome::Added(Added::Rebalanced { .. })));
    site.feed(1).await;
    instance.until_idle().await.unwrap();
    assert!(site.client.topics().await.unwrap().iter().all(|topic| !topic.name.contains(".count.")));
}

#[tokio::test]
async fn e5_a_recorded_revision_that_is_missing_or_of_another_version_is_not_compared() {
    for rest in ["", r#", "revision": "00000000000000ff", "digest_version": 99"#] {
        let site = Site::new().await;
        let instance = site.start().await;
        instance.add_named_topology(counter("t")).await.unwrap();
        instance.until_idle().await.unwrap();
        instance.shutdown().await.unwrap();
        std::fs::remove_dir_all(site.dir.path().join("state/app/0/definitions")).unwrap();

        let layout = counter("t").plan().layout_id();
        let value = format!(r#"{{"version": 1, "record": {{"description": {{"layout": "{layout}"{rest}}}}}}}"#);
        let (key, value) = (Some(format!("description/{layout}").into()), Some(value.into()));
        let mut producer = site.client.producer("app.catalog", 1).await.unwrap();
        producer.send(&InputRecord { key, value, ..InputRecord::default() }).await.unwrap();
        producer.commit().await.unwrap();

        let instance = site.start().await;
        let plan = instance.plan(counter("t")).await.unwrap();
        assert_eq!((plan.steps[0].fate, plan.warnings, plan.refusal), (Fate::Kept, vec![], None));
        instance.add_named_topology(counter("t")).await.unwrap();
        site.feed(1).await;
        assert_eq!(site.result(&instance, "t").await, r#"{"n":4}"#);
    }
}

#[tokio::test]
async fn requests_say_why_they_cannot_be_met() {
    let site = Site::new().await;
    let instance = site.start().await;
    assert_eq!(instance.pause("t").await.unwrap_err().kind(), ErrorKind::NotFound);
    instance.add_named_topology(counter("t")).await.unwrap();
    assert!(instance.skip("t").await.unwrap_err().to_string().starts_with("nothing was skipped"));
    instance.pause("t").await.unwrap();
    assert_eq!(instance.until_idle().await.unwrap_err().to_string(), "`t` is paused");
    assert_eq!(instance.purge("t").await.unwrap_err().kind(), ErrorKind::Refused);
    instance.remove_named_topology("t").await.unwrap();
    instance.purge("t").await.unwrap();
    assert_eq!(instance.status().topologies, []);

    instance.add_named_topology(edited("topic: in", "topic: absent")).await.unwrap();
    assert_eq!(instance.pause("t").await.unwrap_err().to_string(), "`t` has not run yet");
    assert_eq!(instance.purge("t").await.unwrap_err().kind(), ErrorKind::Refused);
    instance.remove_named_topology("t").await.unwrap();
    instance.purge("t").await.unwrap();
    assert_eq!(instance.purge("t").await.unwrap_err().kind(), ErrorKind::NotFound);
}
