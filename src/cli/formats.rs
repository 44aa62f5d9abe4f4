//! The flags that name a topic's formats.

use anabranch::client::{Converter, TopicFormats};

use super::failure::{Failure, Outcome};
use super::registry::RegistryArgs;

#[derive(clap::Args)]
#[command(next_help_heading = "The topic's formats")]
pub struct FormatArgs {
    /// A `format` as in a topology, or a schema: order.avsc, order.proto[:MESSAGE] [default: what --schema-registry
    /// has for the topic, or else none]
    #[arg(long, env = "ANABRANCH_VALUE_FORMAT", value_name = "FORMAT")]
    value_format: Option<String>,
    /// The same for keys, which may also be `long` or `int`
    #[arg(long, env = "ANABRANCH_KEY_FORMAT", value_name = "FORMAT")]
    key_format: Option<String>,
    #[command(flatten)]
    registry: RegistryArgs,
}

impl FormatArgs {
    pub fn converter(&self, topic: &str) -> Outcome<Converter> {
        let mut formats = TopicFormats::default();
        (formats.key, formats.value) = (self.key_format.clone(), self.value_format.clone());
        formats.registry = self.registry.registry()?;
        Converter::new(topic, &formats).map_err(Failure::usage)
    }
}
