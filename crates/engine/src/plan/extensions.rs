//! The Rust code that a program offers to its topologies.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::expr::HostFunction;
use crate::operator::call::{Error, Processor};

/// Makes a processor from a step's `with`, as JSON.
pub(super) type Factory = dyn Fn(Option<&str>) -> Result<Arc<dyn Processor>, Error> + Send + Sync;

/// Expression functions and processors, by name. Clones are cheap.
///
/// A topology that names one loads only where it is given: in [`Topology::from_yaml_with`],
/// `TopologyBuilder::extensions` or, for the files of a watched folder, `InstanceBuilder::extensions`. A revision
/// does not cover Rust code, so give every instance the same.
///
/// [`Topology::from_yaml_with`]: super::Topology::from_yaml_with
#[derive(Clone, Default)]
#[must_use]
pub struct Extensions {
    pub(super) functions: Arc<BTreeMap<String, HostFunction>>,
    pub(super) processors: Arc<BTreeMap<String, Arc<Factory>>>,
}

impl Extensions {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a function that expressions call as `name(..)`. It hides a built-in one of that name.
    ///
    /// It must give the same result whenever it has the same arguments, and must not block. An error, a panic or an
    /// argument of the wrong type is an error of the record.
    pub fn function<Arguments, F: Function<Arguments>>(mut self, name: &str, function: F) -> Self {
        let run =
            Arc::new(move |arguments: &[u8]| function.call_with_json(arguments).map_err(|error| error.to_string()));
        Arc::make_mut(&mut self.functions).insert(name.into(), HostFunction { arity: F::ARITY, run });
        self
    }

    /// Adds a [`Processor`] that a step runs with `call: {processor: NAME}`.
    ///
    /// `make` gets the step's `with` each time that a topology is compiled, and its error rejects the topology. A
    /// processor with no settings takes `()`.
    pub fn processor<With, P>(
        mut self,
        name: &str,
        make: impl Fn(With) -> Result<P, Error> + Send + Sync + 'static,
    ) -> Self
    where
        With: DeserializeOwned,
        P: Processor,
    {
        let factory = move |with: Option<&str>| {
            let with = match with {
                Some(json) => serde_json::from_str(json),
                // `null` suits `()` and `Option`. `{}` suits a struct whose fields all have defaults.
                None => serde_json::from_str("null").or_else(|_| serde_json::from_str("{}")),
            };
            let with = with.map_err(|error| format!("in `with`: {}", without_position(&error)))?;
            Ok(Arc::new(make(with)?) as Arc<dyn Processor>)
        };
        Arc::make_mut(&mut self.processors).insert(name.into(), Arc::new(factory));
        self
    }
}

impl fmt::Debug for Extensions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (functions, processors) = (self.functions.keys(), self.processors.keys());
        f.debug_struct("Extensions").field("functions", &functions).field("processors", &processors).finish()
    }
}

/// The error without its line and column, which refer to JSON that the user never saw.
fn without_position(error: &serde_json::Error) -> String {
    let place = format!(" at line {} column {}", error.line(), error.column());
    error.to_string().trim_end_matches(&place).to_owned()
}

/// Any `Fn` of one to six arguments that serde can read, which gives a `Result` of something that serde can write.
///
/// Values cross as their JSON, so a timestamp arrives as RFC 3339 text. The trait cannot be implemented by hand.
pub trait Function<Arguments>: sealed::Callable<Arguments> {}

impl<Arguments, F: sealed::Callable<Arguments>> Function<Arguments> for F {}

mod sealed {
    pub trait Callable<Arguments>: Send + Sync + 'static {
        const ARITY: usize;

        fn call_with_json(&self, arguments: &[u8]) -> Result<Vec<u8>, super::Error>;
    }
}

macro_rules! callable {
    ($arity:literal: $($argument:ident $at:tt),+) => {
        impl<Run, Output: Serialize, $($argument: DeserializeOwned),+> sealed::Callable<($($argument,)+)> for Run
        where
            Run: Fn($($argument),+) -> Result<Output, Error> + Send + Sync + 'static,
        {
            const ARITY: usize = $arity;

            fn call_with_json(&self, arguments: &[u8]) -> Result<Vec<u8>, Error> {
                let arguments: ($($argument,)+) = serde_json::from_slice(arguments).map_err(|error| without_position(&error))?;
                Ok(serde_json::to_vec(&self($(arguments.$at),+)?)?)
            }
        }
    };
}

callable!(1: A 0);
callable!(2: A 0, B 1);
callable!(3: A 0, B 1, C 2);
callable!(4: A 0, B 1, C 2, D 3);
callable!(5: A 0, B 1, C 2, D 3, E 4);
callable!(6: A 0, B 1, C 2, D 3, E 4, F 5);
