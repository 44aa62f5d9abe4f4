//! Plans a `topic_from`.

use std::sync::Arc;

use super::builder::{Builder, Site};
use super::stream::Stream;
use super::{Encoding, Result, order};
use crate::definition::Expression;
use crate::expr::Pattern;
use crate::operator::{Route, RouteSpec};

/// The topics that a `topic_from` may write.
pub struct Routed {
    pub allow: Arc<Pattern>,
    pub encoding: Encoding,
}

impl Builder<'_> {
    pub fn route(
        &mut self,
        input: &Stream,
        topic: &Expression,
        allow: &str,
        encoding: Encoding,
        site: &Site,
    ) -> Result<()> {
        let allow = self.scope.pattern(allow).map_err(|error| self.error(&site.at, format!("`allow`: {error}")))?;
        let spec = RouteSpec {
            topic: self.expr(topic, &self.scope_of(input))?,
            allow: allow.clone(),
            upstream: order::topics_feeding(self.definition, site.flow.as_ref())?,
            codec: encoding.value.clone(),
            key_format: encoding.key.clone(),
        };
        self.routed.push(Routed { allow, encoding });
        self.then(input, site, Route::new(spec)).map(drop)
    }
}
