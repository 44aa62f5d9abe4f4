//! Schemas outside a registry's default context, as Schema Linking leaves them, and schemas that were soft-deleted.

use serde_json::{Value, json};

use crate::registry::Registry;
use crate::sandbox::{Ended, Sandbox};

/// The id 1, and the `long` 7.
const SEVEN_AS_SCHEMA_1: &str = "AAAAAAEO";
const SEVEN_AS_SCHEMA_2: &str = "AAAAAAIO";

fn record_of(name: &str, field: &str, kind: &str) -> String {
    json!({"type": "record", "name": name, "fields": [{"name": field, "type": kind}]}).to_string()
}

struct Shop {
    sandbox: Sandbox,
    registry: Registry,
}

impl Shop {
    fn new() -> Self {
        Self { sandbox: Sandbox::new(), registry: Registry::start() }
    }

    /// Writes one record, with these bytes as its key and its value.
    fn write(&self, topic: &str, base64: &str) {
        let record = json!({"key": base64, "key_encoding": "base64", "value": base64, "value_encoding": "base64"});
        self.sandbox.feed(&format!("produce {topic} --records"), record.to_string()).ok();
    }

    fn run(&self, topology: &str) -> Ended {
        self.sandbox.write("topologies/t.yaml", format!("name: t\n{topology}"));
        self.command("run --until-idle --listen 127.0.0.1:0")
    }

    fn command(&self, line: &str) -> Ended {
        self.sandbox.run(&format!("{line} --schema-registry {}", self.registry.url))
    }

    fn values(&self, topic: &str) -> Vec<Value> {
        let mut values = self.command(&format!("consume {topic} --values")).json_lines();
        values.sort_by_key(Value::to_string);
        values
    }
}

#[test]
fn one_id_stands_for_another_schema_in_each_topics_context() {
    let shop = Shop::new();
    shop.registry.add("home-value", &record_of("R", "home", "long"));
    shop.registry.add(":.keys:keyed-key", &record_of("R", "id", "long"));
    shop.write("home", SEVEN_AS_SCHEMA_1);
    for topic in ["linked", "keyed", "rows", "everywhere"] {
        shop.registry.add(&format!(":.of-{topic}:{topic}-value"), &record_of("R", topic, "long"));
        shop.write(topic, SEVEN_AS_SCHEMA_1);
    }
    assert_eq!(shop.values("linked"), [json!({"linked": 7})]);

    shop.run(
        "sources:
  both: {topic: [home, linked], format: avro}
  keyed: {topic: keyed, format: avro, key_format: avro}
tables:
  rows: {topic: rows, format: avro}
  everywhere: {topic: everywhere, format: avro, global: true}
flows:
  values: {from: both, to: values}
  keys: {from: keyed, steps: [map: {key: key}], to: keys}
  changes: {from: rows, to: changes}
  found: {from: both, steps: [lookup: {table: everywhere, as: row}, map: value.row], to: found}
",
    )
    .ok();
    assert_eq!(shop.values("values"), [json!({"home": 7}), json!({"linked": 7})]);
    assert_eq!(shop.values("keys"), [json!({"key": r#"{"id":7}"#})]);
    assert_eq!(shop.values("changes"), [json!({"rows": 7})]);
    assert_eq!(shop.values("found"), vec![json!({"everywhere": 7}); 2]);
}

#[test]
fn an_id_of_one_context_is_not_copied_to_a_topic_of_another() {
    let shop = Shop::new();
    shop.registry.add(":.eu:linked-value", &record_of("R", "n", "long"));
    shop.write("linked", SEVEN_AS_SCHEMA_1);
    let copy = "sources: {in: {topic: linked, format: avro}}\nflows: {f: {from: in, to: {topic: copy, format: avro}}}";
    shop.run(copy).fails(1, "waits for the latest schema of subject `copy-value`: the subject has none");

    shop.registry.add("copy-value", &record_of("R", "n", "double"));
    shop.run(copy).ok();
    assert_eq!(shop.values("copy")[0]["n"].as_f64(), Some(7.0));
}

/// Registers `Price` under `prices`, and an order that refers to it. Both subjects get `prefix`.
fn add_order_with_price(shop: &Shop, prefix: &str, is_deleted: bool) {
    let price = json!({"schema": record_of("Price", "cents", "long"), "deleted": is_deleted});
    let references = json!([{"name": "Price", "subject": "prices", "version": 1}]);
    let order =
        json!({"schema": record_of("Order", "price", "Price"), "references": references, "deleted": is_deleted});
    shop.registry
        .state()
        .schemas
        .extend([(format!("{prefix}prices"), price), (format!("{prefix}orders-value"), order)]);
    shop.write("orders", SEVEN_AS_SCHEMA_2);
}

#[test]
fn a_reference_is_looked_up_in_the_context_of_the_schema_that_has_it() {
    let shop = Shop::new();
    shop.registry.add("prices", &record_of("Price", "euros", "long"));
    add_order_with_price(&shop, ":.eu:", false);
    assert_eq!(shop.values("orders"), [json!({"price": {"cents": 7}})]);
}

#[test]
fn an_old_record_is_read_after_its_schema_and_the_references_were_soft_deleted() {
    let shop = Shop::new();
    add_order_with_price(&shop, "", true);
    shop.run("sources: {in: {topic: orders, format: avro}}\nflows: {f: {from: in, to: out}}").ok();
    assert_eq!(shop.values("out"), [json!({"price": {"cents": 7}})]);
}
