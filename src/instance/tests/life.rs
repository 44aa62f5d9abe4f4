//! Adding, removing and stopping.

use super::*;

#[tokio::test]
async fn the_first_add_rebalances_and_the_second_unparks() {
    let site = Site::new().await;
    let (a, b) = (site.start().await, site.start().await);
    let added = a.add_named_topology(counter("t")).await.unwrap();
    assert_eq!(added, Added::Rebalanced { generation: a.status().generation });
    assert_eq!(states(&a, "t"), [TaskState::Running; 2]);
    assert_eq!(b.add_named_topology(counter("t")).await.unwrap(), Added::Unparked { tasks: 2 });
    assert_eq!(site.result(&b, "t").await, r#"{"n":3}"#);
    assert_eq!(added, Added::Rebalanced { generation: b.status().generation });
}

#[tokio::test]
async fn a_remove_right_after_an_add_returns_once_the_tasks_have_closed() {
    let site = Site::new().await;
    let instance = site.start().await;
    for _ in 0..10 {
        site.feed(100).await;
        let remove = async {
            until(|| instance.topology("t").is_some()).await;
            instance.remove_named_topology("t").await
        };
        let (added, removed) = tokio::join!(instance.add_named_topology(counter("t")), remove);
        assert!(added.is_ok() || added.unwrap_err().to_string() == "`t` was removed before it had started");
        removed.unwrap();
        assert!(instance.core.context.instance.lock().has_closed(&Name::new("t")));
    }
    instance.add_named_topology(counter("t")).await.unwrap();
    assert_eq!(site.result(&instance, "t").await, r#"{"n":1003}"#);
}

#[tokio::test]
async fn a_name_belongs_to_whichever_came_first() {
    let site = Site::new().await;
    let folder = site.dir.path().join("topologies");
    let instance = site.builder().watch(&folder).start().await.unwrap();
    instance.save_file("filed", counter_text("filed")).await.unwrap();
    instance.add_named_topology(counter("called")).await.unwrap();

    for name in ["filed", "called"] {
        assert_eq!(instance.add_named_topology(counter(name)).await.unwrap_err().kind(), ErrorKind::Conflict);
    }
    assert_eq!(instance.remove_named_topology("filed").await.unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(instance.remove_named_topology("other").await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(instance.delete_file("called").await.unwrap_err().kind(), ErrorKind::Conflict);
    std::fs::write(folder.join("late.yaml"), counter_text("called")).unwrap();
    until(|| instance.status().rejected.iter().any(|file| file.error.contains("added by the program"))).await;

    instance.remove_named_topology("called").await.unwrap();
    until(|| instance.file_of("called").is_some()).await;
}

#[tokio::test]
async fn a_refused_add_leaves_nothing_behind() {
    let site = Site::new().await;
    let instance = site.start().await;
    instance.add_named_topology(counter("t")).await.unwrap();
    instance.remove_named_topology("t").await.unwrap();
    let seen = async || (instance.status(), site.client.topics().await.unwrap());
    let before = seen().await;
    let other = counter_text("t").replace("id: count", "id: other").replace("name: t,", "name: t, on_edit: forward,");
    let other = Topology::from_yaml(&other).unwrap();
    assert_eq!(instance.add_named_topology(other).await.unwrap_err().kind(), ErrorKind::Refused);
    assert_eq!((seen().await, instance.topologies().len()), (before, 0));
}

#[tokio::test]
async fn an_add_returns_when_its_topic_is_missing() {
    let site = Site::new().await;
    let instance = site.start().await;
    let waiting = Topology::from_yaml(&counter_text("t").replace("topic: in", "topic: absent")).unwrap();
    instance.add_named_topology(waiting).await.unwrap();
    assert_eq!(instance.status().topology("t").unwrap().state, TopologyState::Waiting);
}

#[tokio::test]
async fn after_a_shutdown_calls_fail_and_the_next_instance_takes_the_same_directory() {
    let site = Site::new().await;
    let first = site.start().await;
    first.add_named_topology(counter("t")).await.unwrap();
    first.shutdown().await.unwrap();
    first.shutdown().await.unwrap();
    assert_eq!(first.add_named_topology(counter("u")).await.unwrap_err().kind(), ErrorKind::Stopped);

    let second = site.start().await;
    assert_eq!((second.status().process, second.topologies().len()), (first.status().process, 0));
    second.add_named_topology(counter("t")).await.unwrap();
    assert_eq!(site.result(&second, "t").await, r#"{"n":3}"#);
}

#[tokio::test]
async fn dropping_the_last_handle_ends_the_instance() {
    let site = Site::new().await;
    let instance = site.start().await;
    instance.add_named_topology(counter("t")).await.unwrap();
    let context = Arc::downgrade(&instance.core.context);
    drop(instance);
    until(|| context.strong_count() == 0).await;
}

#[tokio::test]
async fn wrong_settings_are_named() {
    let site = Site::new().await;
    let cases = [
        (Instance::builder("a/b"), "`a/b` is not a valid name"),
        (site.builder().workers(0), "number of workers"),
        (site.builder().instance_id("../x"), "instance id"),
        (site.builder().session_timeout(Duration::from_millis(10)), "session timeout"),
        (site.builder().memory(1), "memory budget"),
    ];
    for (builder, cause) in cases {
        let error = builder.start().await.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_listener_hears_the_remaining_events_and_ends_once_the_instance_is_dropped() {
    let site = Site::new().await;
    let instance = site.builder().start().await.unwrap();
    let mut events = instance.events();
    instance.add_named_topology(counter("heard")).await.unwrap();
    instance.shutdown().await.unwrap();
    drop(instance);
    let mut kinds = Vec::new();
    while let Some(event) = tokio::time::timeout(Duration::from_secs(30), events.recv()).await.unwrap() {
        kinds.push(event.kind);
    }
    assert!(kinds.contains(&crate::EventKind::Added), "{kinds:?}");
}
