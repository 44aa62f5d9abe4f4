//! Filter and map on 250-byte JSON: a real task against a typed serde_json loop. Run it with `cargo bench`.
//!
//! Both sides take the same records and give the same records. The task's side also pays for putting them into record
//! batches and taking them out again. A third loop runs the same expressions in the `cel` crate's interpreter, and
//! does not even encode their results.

mod orders;

use std::process::ExitCode;
use std::time::Duration;

use anabranch::testing::Driver;
use anabranch::{InputRecord, OutputRecord, Topology};
use serde::{Deserialize, Serialize};

use orders::{Outcome, RECORDS, ROUNDS};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const TARGET_RATIO: f64 = 1.5;

const TOPOLOGY: &str = "
name: bench
sources: {orders: {topic: orders}}
flows:
  large:
    from: orders
    steps:
      - filter: value.status == 'paid' && value.quantity > 2
      - map: {id: value.id, country: value.country, total: value.price * value.quantity}
    to: large
";

#[derive(Deserialize)]
struct Order<'a> {
    id: i64,
    country: &'a str,
    status: &'a str,
    price: i64,
    quantity: i64,
}

#[derive(Serialize)]
struct Total<'a> {
    id: i64,
    country: &'a str,
    total: i64,
}

fn typed(records: &[InputRecord]) -> Outcome<Vec<OutputRecord>> {
    let mut output = Vec::new();
    for record in records {
        let Order { id, country, status, price, quantity } =
            serde_json::from_slice(record.value.as_deref().unwrap_or_default())?;
        if status == "paid" && quantity > 2 {
            let mut large = OutputRecord::default();
            large.value = Some(serde_json::to_vec(&Total { id, country, total: price * quantity })?);
            (large.topic, large.offset, large.key) = ("large".to_owned(), output.len() as i64, record.key.clone());
            output.push(large);
        }
    }
    Ok(output)
}

struct Interpreter {
    context: cel::Context<'static, 'static>,
    filter: cel::Program,
    map: cel::Program,
}

impl Interpreter {
    fn new() -> Outcome<Self> {
        Ok(Self {
            context: cel::Context::default(),
            filter: cel::Program::compile("value.status == 'paid' && value.quantity > 2")?,
            map: cel::Program::compile(
                "{'id': value.id, 'country': value.country, 'total': value.price * value.quantity}",
            )?,
        })
    }

    fn run(&self, records: &[InputRecord]) -> Outcome<Vec<OutputRecord>> {
        let mut output = Vec::new();
        for record in records {
            let value: serde_json::Value = serde_json::from_slice(record.value.as_deref().unwrap_or_default())?;
            let mut scope = self.context.new_inner_scope();
            scope.add_variable("value", &value)?;
            if self.filter.execute(&scope)? == cel::Value::Bool(true) {
                std::hint::black_box(self.map.execute(&scope)?);
                output.push(OutputRecord::default());
            }
        }
        Ok(output)
    }
}

fn main() -> Outcome<ExitCode> {
    let records = orders::all();
    let mut driver = Driver::new(&Topology::from_yaml(TOPOLOGY)?)?;
    let mut task = |records: &[InputRecord]| {
        driver.push_all("orders", records)?;
        Ok(driver.take_output())
    };
    assert!(task(&records)? == typed(&records)?, "the two sides must give the same records");
    let interpreter = Interpreter::new()?;
    assert_eq!(interpreter.run(&records)?.len(), typed(&records)?.len());

    let [mut task_best, mut typed_best, mut interpreter_best] = [Duration::MAX; 3];
    for _ in 0..ROUNDS {
        orders::round(&records, &mut task_best, &mut task)?;
        orders::round(&records, &mut typed_best, typed)?;
    }
    orders::round(&records, &mut interpreter_best, |records| interpreter.run(records))?;
    let bytes = records.iter().flat_map(|record| &record.value).map(Vec::len).sum::<usize>() / RECORDS;
    let ratio = task_best.div_duration_f64(typed_best);
    println!("filter and map on {bytes}-byte JSON, per record:");
    println!("  task        {:>5} ns", task_best.as_nanos() / RECORDS as u128);
    println!("  typed loop  {:>5} ns", typed_best.as_nanos() / RECORDS as u128);
    println!("  interpreter {:>5} ns", interpreter_best.as_nanos() / RECORDS as u128);
    println!("  ratio       {ratio:>5.2} (target: at most {TARGET_RATIO})");
    Ok(if ratio <= TARGET_RATIO { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
