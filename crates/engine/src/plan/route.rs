//! Plans a `topic_from`: an output whose topic is computed from each record.

use std::sync::Arc;

use super::planner::{Planner, StepSite};
use super::stream::Stream;
use super::{Result, TopicEncoding, dependencies};
use crate::definition::Expression;
use crate::expr::Pattern;
use crate::operator::{Route, RouteSpec};

/// The topics that one `topic_from` may write, and how it encodes their records.
pub struct DynamicOutput {
    pub allow: Arc<Pattern>,
    pub encoding: TopicEncoding,
}

impl Planner<'_> {
    pub fn route(
        &mut self,
        input: &Stream,
        topic: &Expression,
        allow: &str,
        encoding: TopicEncoding,
        site: &StepSite,
    ) -> Result<()> {
        let allow = self.scope.pattern(allow).map_err(|error| self.error(&site.at, format!("`allow`: {error}")))?;
        let spec = RouteSpec {
            topic: self.expr(topic, &self.scope_of(input))?,
            allow: allow.clone(),
            upstream: dependencies::topics_feeding(self.definition, site.flow.as_ref())?,
            codec: encoding.value.clone(),
            key_format: encoding.key.clone(),
        };
        self.dynamic_outputs.push(DynamicOutput { allow, encoding });
        self.append(input, site, Route::new(spec)).map(drop)
    }
}
