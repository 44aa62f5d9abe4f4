//! Runs the `tests` of a topology file.

use super::compare::{self, Order};
use super::{Driver, DriverError};
use anabranch_engine::definition::wording::{advice, quote};
use anabranch_engine::definition::{Definition, Diagnostic, Expectation, Payload, TestCase, TestInput};
use anabranch_engine::format::{self, RegistryAccess, Schemas, json};
use anabranch_engine::input::{InputRecord, OutputRecord};
use anabranch_engine::plan::{TopicEncoding, Topology};
use anabranch_engine::record::{Body, ValueError};

/// A test that gives a generator no input runs it, if it has a `count` of at most this.
const MAX_GENERATED_RECORDS: u64 = 100_000;

/// How one test went.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TestOutcome {
    /// The test's `name`.
    pub name: String,
    /// Why it failed, in one or more lines. None if it passed.
    pub failure: Option<String>,
    /// The same reasons, each with its place in the file.
    pub diagnostics: Vec<Diagnostic>,
}

/// Why a test's input was not all processed.
enum Stop {
    Driver(DriverError),
    Mistake(Diagnostic),
}

impl From<DriverError> for Stop {
    fn from(error: DriverError) -> Self {
        Self::Driver(error)
    }
}

impl TestOutcome {
    fn new(name: &str, diagnostics: Vec<Diagnostic>) -> Self {
        let lines = Vec::from_iter(diagnostics.iter().map(ToString::to_string));
        Self { name: name.to_owned(), failure: (!lines.is_empty()).then(|| lines.join("\n")), diagnostics }
    }
}

/// Runs each of the topology's `tests` with a [`Driver`] of its own, in the file's order.
pub fn run_tests(topology: &Topology) -> Vec<TestOutcome> {
    let definition = match topology.definition() {
        Ok(definition) => definition,
        Err(mistake) => return vec![TestOutcome::new(topology.name(), vec![mistake])],
    };
    let outcome = |case: &TestCase| {
        TestOutcome::new(&case.name, run(topology, &definition, case).unwrap_or_else(|mistake| vec![mistake]))
    };
    definition.tests.iter().map(outcome).collect()
}

/// How the output differs from the expected, or why there is none to compare.
fn run(topology: &Topology, definition: &Definition, case: &TestCase) -> Result<Vec<Diagnostic>, Diagnostic> {
    let topology = match &case.variables {
        Some(variables) => topology.with_variables(variables)?,
        None => topology.clone(),
    };
    // The topology may have been compiled without a variable that each test is to supply.
    if case.variables.is_none()
        && let Some((name, _)) = definition.vars.iter().find(|(_, variable)| variable.value.as_str() == "null")
    {
        let message = format!("variable `{name}` has no value; give it one in this test's `vars`, or with `--var`");
        return Err(definition.diagnostic(&case.at, message));
    }
    let at_test = |message: String| definition.diagnostic(&case.at, message);
    let driven = match drive(&topology, definition, case) {
        Err(Stop::Mistake(mistake)) => return Err(mistake),
        Err(Stop::Driver(error)) => Err(error),
        Ok(output) => Ok(output),
    };
    match (driven, &case.expectation) {
        (Err(DriverError::Invalid(message)), _) => Err(at_test(message)),
        (Err(DriverError::Stopped(message)), Expectation::Error(wanted)) if message.contains(wanted) => Ok(Vec::new()),
        (Err(DriverError::Stopped(message)), Expectation::Error(wanted)) => {
            Err(at_test(format!("expected an error with {}, but the task stopped with: {message}", quote(wanted))))
        }
        (Err(DriverError::Stopped(message)), _) => Err(at_test(format!("the task stopped: {message}"))),
        (Ok(_), Expectation::Error(wanted)) => {
            Err(at_test(format!("expected an error with {}, but no task stopped", quote(wanted))))
        }
        (Ok(output), Expectation::Output { topics, any_order, latest_only }) => {
            let plan = topology.plan();
            let written: Vec<_> = plan.layout().stages.keys().flat_map(|stage| plan.outputs(stage)).collect();
            let order = match (latest_only, any_order) {
                (true, _) => Order::LatestOnly,
                (false, true) => Order::Any,
                (false, false) => Order::ByKey,
            };
            let differences = topics.iter().filter_map(|(topic, expected)| {
                let named = written.iter().find(|output| output.topic == topic.value);
                let routed = || plan.routed_encoding(&topic.value).map(Some);
                let Some(encoding) = named.map(|output| output.encoding.as_ref()).or_else(routed) else {
                    let names: std::collections::BTreeSet<_> =
                        written.iter().map(|output| output.topic.as_str()).collect();
                    let message = format!("nothing writes to topic `{topic}`{}", advice(topic.as_str(), names));
                    return Some(definition.diagnostic(&topic.at, message));
                };
                let found = output.iter().filter(|record| record.topic == topic.as_str());
                let (at, message) = compare::difference(expected, found, encoding.map(offline).as_ref(), order)?;
                Some(definition.diagnostic(&at.unwrap_or(topic.at), format!("in topic `{topic}`, {message}")))
            });
            Ok(differences.collect())
        }
    }
}

fn drive(topology: &Topology, definition: &Definition, case: &TestCase) -> Result<Vec<OutputRecord>, Stop> {
    let mut driver = Driver::new(topology)?;
    // A test gives bad and late records on purpose.
    driver.mute_warnings();
    for source in topology.plan().sources() {
        let count = source.generator.as_ref().and_then(|generator| generator.count);
        if count.is_some_and(|count| count <= MAX_GENERATED_RECORDS)
            && case.input.iter().all(|input| input.source != source.name)
        {
            driver.generate(source.name.as_str(), MAX_GENERATED_RECORDS)?;
        }
    }
    for input in &case.input {
        let record = encode(input, &offline(&driver.source(input.source.as_str())?.encoding))
            .map_err(|error| Stop::Mistake(definition.diagnostic(&input.at, error.to_string())))?;
        driver.push(input.source.as_str(), &record)?;
    }
    if case.close_windows {
        driver.finish()?;
    }
    Ok(driver.take_output())
}

/// The formats as a [`Driver`] with no registry has them.
fn offline(encoding: &TopicEncoding) -> TopicEncoding {
    encoding.bound(&Schemas::new(RegistryAccess::Pretend), "")
}

/// The record as a producer would have written it.
fn encode(input: &TestInput, encoding: &TopicEncoding) -> Result<InputRecord, ValueError> {
    let mut buffer = Vec::new();
    let key = match input.key.as_deref().map(str::as_bytes) {
        Some(json) if encoding.key.is_own_json(json) => Some(json.to_vec()),
        text => encoding.key.encode(text, &mut buffer)?.map(Vec::from),
    };
    let value = match &input.value {
        Payload::Null => None,
        Payload::Raw(text) => Some(text.clone().into_bytes()),
        Payload::Value(text) => {
            let value = json::parse(text.as_str().as_bytes())?;
            format::encode(&*encoding.value, &Body::Owned(&value), &mut buffer)?.map(Vec::from)
        }
    };
    let headers = input.headers.iter().map(|(name, text)| (name.clone(), text.clone().map(String::into_bytes)));
    Ok(InputRecord { key, value, time: Some(input.time), headers: headers.collect() })
}
