//! The records that the fixture's applications read: ten minutes of a few shops.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use anabranch::InputRecord;
use anabranch::client::Client;
use anabranch_types::Millis;
use anabranch_types::partition_for;

/// 2025-06-01T08:00:00Z.
pub const START: Millis = 1_748_764_800_000;
pub const PARTITIONS: u32 = 2;
pub const STREAMS: [&str; 2] = ["orders", "payments"];
pub const TABLES: [&str; 7] = ["items", "prices", "regions", "shelves", "shops", "stock", "users"];

/// A source has the name of its topic.
#[derive(Serialize, Deserialize)]
pub struct Line {
    pub topic: String,
    pub time: Millis,
    key: String,
    value: Option<Value>,
}

impl Line {
    pub fn record(&self) -> InputRecord {
        InputRecord {
            key: Some(self.key.clone().into()),
            value: self.value.as_ref().map(|value| value.to_string().into()),
            time: Some(self.time),
            headers: vec![("till".into(), Some(self.key.clone().into()))],
        }
    }
}

pub async fn produce(client: &Client, lines: &[Line]) {
    let mut by_topic = BTreeMap::<&str, Vec<_>>::new();
    lines.iter().for_each(|line| by_topic.entry(&line.topic).or_default().push(line.record()));
    for (topic, records) in by_topic {
        let mut producer = client.producer(topic, PARTITIONS).await.unwrap();
        for record in &records {
            producer.send(record).await.unwrap();
        }
        producer.commit().await.unwrap();
    }
}

/// In order of time, so that none is late. The tables that events see as `latest` are complete before the first event.
pub fn all() -> Vec<Line> {
    let mut lines = Vec::new();
    let mut add = |topic: &str, second: i64, key: String, value: Value| {
        let value = Some(value).filter(|value| !value.is_null());
        lines.push(Line { topic: topic.into(), time: START + second * 1000, key, value });
    };
    for (shop, owner, region) in [("paris", "ana", "north"), ("lyon", "bo", "east"), ("nice", "cy", "south")] {
        add("shops", -100, shop.into(), json!({"owner": owner}));
        add("regions", -100, shop.into(), json!(region));
    }
    for n in 0..12 {
        add("users", n - 100, format!("u{}", n % 8), if n == 10 { Value::Null } else { json!(n) });
        add("prices", n - 100, format!("i{n}"), json!(n));
    }
    for n in 0..120_i64 {
        // `nice` and `early` never come again, so only their stored timers can end them.
        let (user, shop) = match n {
            ..3 => ("early".into(), "nice"),
            _ => (format!("u{}", (n / 7 + n % 2 * 3) % 8), if n % 4 == 0 { "lyon" } else { "paris" }),
        };
        let (item, total) = (format!("i{}", n * 7 % 12), (n * 37 % 101) as f64 + 0.1);
        add("orders", n * 5, user, json!({"id": n, "shop": shop, "item": item, "total": total, "paid": n % 3 > 0}));
        if n % 3 > 0 || n % 10 == 0 {
            add("payments", n * 5 + 41, format!("p{n}"), json!({"order": if n % 3 > 0 { n } else { 1000 + n }}));
        }
    }
    // Orders wait for the prices during the gap, in which the applications stop.
    for n in (0..15).chain(26..30) {
        add("prices", n * 20 + 2, format!("i{}", n * 5 % 12), if n % 7 == 6 { Value::Null } else { json!(100 + n) });
    }
    for n in 0..60 {
        let item = |price: i64| json!({"shelf": price % 3, "price": price});
        add("items", n - 100, format!("i{n}"), item(n * 13 % 97));
        add("items", n * 10 + 3, format!("i{}", n * 7 % 60), if n % 5 == 4 { Value::Null } else { item(n * 29 % 89) });
        if n % 2 == 0 {
            add("stock", n * 10 - 49, format!("i{}", n * 11 % 60), json!(n));
        }
    }
    for (second, shelf) in [(-100, 0), (-100, 1), (-100, 2), (100, 0), (450, 1), (550, 2)] {
        add("shelves", second, shelf.to_string(), json!(format!("since {second}")));
    }
    // A tombstone in each partition takes every clock to ten o'clock.
    for partition in 0..PARTITIONS {
        let key = (0..).map(|n| format!("end{n}")).find(|key| partition_for(key.as_bytes(), PARTITIONS) == partition);
        STREAMS.iter().chain(&TABLES).for_each(|topic| add(topic, 7200, key.clone().unwrap(), Value::Null));
    }
    lines.sort_by_key(|line| line.time);
    lines
}
