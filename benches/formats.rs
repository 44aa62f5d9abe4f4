//! The same filter on the same records as JSON, Avro and Protobuf, in a real task. Run it with `cargo bench`.
//!
//! The binary records have the registry's framing, and their schemas come from a stand-in for it on loopback. They are
//! fetched before the clock starts.

mod orders;

use std::process::ExitCode;
use std::time::Duration;

use anabranch::testing::Driver;
use anabranch::{InputRecord, RegistryConfig, SchemaRegistry, Topology};
use axum::extract::Path;
use axum::routing::get;
use serde_json::json;

use orders::{Outcome, RECORDS, ROUNDS};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const TARGET_RATIO: f64 = 2.0;

const TOPOLOGY: &str = "
name: bench
sources: {orders: {topic: FORMAT-in, format: FORMAT}}
flows:
  large:
    from: orders
    steps: [filter: value.status == 'paid' && value.quantity > 2]
    to: {topic: FORMAT-out, format: FORMAT}
";

const AVRO: &str = r#"{"type": "record", "name": "Order", "fields": [
    {"name": "id", "type": "long"}, {"name": "customer", "type": "string"}, {"name": "country", "type": "string"},
    {"name": "status", "type": "string"}, {"name": "price", "type": "long"}, {"name": "quantity", "type": "int"},
    {"name": "placed_at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    {"name": "tags", "type": {"type": "array", "items": "string"}},
    {"name": "address", "type": {"type": "record", "name": "Address", "fields": [
        {"name": "street", "type": "string"}, {"name": "city", "type": "string"}, {"name": "zip", "type": "string"}]}},
    {"name": "note", "type": ["null", "string"]}]}"#;

const PROTOBUF: &str = "syntax = 'proto3'; import 'google/protobuf/timestamp.proto';
    message Order {
      int64 id = 1; string customer = 2; string country = 3; string status = 4; int64 price = 5; int32 quantity = 6;
      google.protobuf.Timestamp placed_at = 7; repeated string tags = 8; Address address = 9; optional string note = 10;
    }
    message Address { string street = 1; string city = 2; string zip = 3; }";

/// Gives each subject the schema of the format that its name begins with.
fn start_registry(runtime: &tokio::runtime::Runtime) -> Outcome<SchemaRegistry> {
    let schema = |Path(name): Path<String>| async move {
        axum::Json(match name == "1" || name.starts_with("avro") {
            true => json!({"id": 1, "schema": AVRO}),
            false => json!({"id": 2, "schema": PROTOBUF, "schemaType": "PROTOBUF"}),
        })
    };
    let routes = axum::Router::new()
        .route("/schemas/ids/{id}", get(schema))
        .route("/subjects/{subject}/versions/latest", get(schema));
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))?;
    let config = RegistryConfig::new(format!("http://{}", listener.local_addr()?));
    runtime.spawn(axum::serve(listener, routes).into_future());
    Ok(SchemaRegistry::new(&config)?)
}

struct Side {
    format: &'static str,
    driver: Driver,
    records: Vec<InputRecord>,
    best: Duration,
}

impl Side {
    fn new(format: &'static str, orders: &[InputRecord], registry: &SchemaRegistry) -> Outcome<Self> {
        let topology = Topology::from_yaml(&TOPOLOGY.replace("FORMAT", format))?;
        let driver = Driver::with_schema_registry(&topology, registry.clone())?;
        let (mut converter, mut records) = (driver.input_converter("orders")?, orders.to_vec());
        records.iter_mut().try_for_each(|record| converter.encode(record))?;
        Ok(Self { format, driver, records, best: Duration::MAX })
    }

    /// Returns how many records passed.
    fn run(&mut self) -> Outcome<usize> {
        orders::round(&self.records, &mut self.best, |some| {
            self.driver.push_all("orders", some)?;
            Ok(self.driver.take_output())
        })
    }
}

fn main() -> Outcome<ExitCode> {
    let (runtime, orders) = (tokio::runtime::Runtime::new()?, orders::all());
    let registry = start_registry(&runtime)?;
    let sides = ["json", "avro", "protobuf"].into_iter().map(|format| Side::new(format, &orders, &registry));
    let mut sides = sides.collect::<Outcome<Vec<_>>>()?;

    for _ in 0..ROUNDS {
        let passed = sides.iter_mut().map(Side::run).collect::<Outcome<Vec<_>>>()?;
        assert!(passed.iter().all(|count| *count > 0 && *count == passed[0]), "the formats must agree: {passed:?}");
    }
    let ratio = |side: &Side| side.best.div_duration_f64(sides[0].best);
    println!("filter, per record (target: at most {TARGET_RATIO} times JSON):");
    for side in &sides {
        let bytes = side.records.iter().flat_map(|record| &record.value).map(Vec::len).sum::<usize>() / RECORDS;
        let nanos = side.best.as_nanos() / RECORDS as u128;
        println!("  {:<9} {bytes:>3} bytes {nanos:>5} ns {:>5.2}", side.format, ratio(side));
    }
    Ok(if sides.iter().all(|side| ratio(side) <= TARGET_RATIO) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
