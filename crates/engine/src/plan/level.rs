//! A plan for an application that is still at an earlier [`FormatLevel`], because an earlier release shares it.
//!
//! The level decides how keys are made and which operators there are, so each level has its own plan. All have the same
//! layout and revision. A topology is compiled for the latest level, and again for an earlier one when a task asks.
//!
//! An application at level 1 also knows a layout by another id, without the digest of its logic. The instance therefore
//! registers [`Plan::without_logic`] there, and the plan itself once the level has risen.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::planner::Planner;
use super::{Extensions, Plan, Result};
use crate::definition::{Definition, Destination, FileOptions};
use crate::operator::FieldOrder;
use anabranch_types::{FormatLevel, Layout, LayoutId, OnEdit};

/// What a plan was compiled from, and its plans for other levels.
pub struct OtherLevels {
    definition: Definition,
    extensions: Extensions,
    /// By level, and by whether the layout has the digest of its logic.
    plans: Mutex<BTreeMap<(FormatLevel, bool), Arc<Plan>>>,
}

impl OtherLevels {
    pub fn new(definition: &Definition, extensions: &Extensions) -> Self {
        let mut definition = definition.clone();
        // The tests can be far larger than the plan.
        definition.tests = Vec::new();
        Self { definition, extensions: extensions.clone(), plans: Mutex::default() }
    }
}

impl Plan {
    /// The level that this plan's tasks write.
    pub fn level(&self) -> FormatLevel {
        self.level
    }

    /// The plan of the same definition for `level`.
    pub fn at_level(self: &Arc<Self>, level: FormatLevel) -> Result<Arc<Self>> {
        self.variant(level, self.layout.logic.is_some())
    }

    /// The plan of the same definition, with the layout that release 0.1.0 gives it.
    pub fn without_logic(self: &Arc<Self>) -> Result<Arc<Self>> {
        self.variant(self.level, false)
    }

    /// Whether `id` is this plan's layout, with or without the digest of its logic.
    pub fn has_layout(&self, id: LayoutId) -> bool {
        id == self.layout_id || id == Layout { logic: None, ..Layout::clone(&self.layout) }.id()
    }

    fn variant(self: &Arc<Self>, level: FormatLevel, has_logic: bool) -> Result<Arc<Self>> {
        if (level, has_logic) == (self.level, self.layout.logic.is_some()) {
            return Ok(self.clone());
        }
        let OtherLevels { definition, extensions, plans } = &self.other_levels;
        // The lock is held while compiling, so that workers which open tasks together compile only once.
        let mut plans = plans.lock();
        if let Some(plan) = plans.get(&(level, has_logic)) {
            return Ok(plan.clone());
        }
        let plan = Arc::new(Self::compile_for(level, has_logic, definition, extensions)?.0);
        plans.insert((level, has_logic), plan.clone());
        Ok(plan)
    }

    /// The definition, without its tests, and the extensions that this plan was compiled from.
    pub(super) fn compiled_from(&self) -> (&Definition, &Extensions) {
        (&self.other_levels.definition, &self.other_levels.extensions)
    }

    /// A plan with the same name and settings, and no sources or flows.
    pub(super) fn without_steps(&self) -> Result<Self> {
        let OtherLevels { definition, extensions, .. } = &self.other_levels;
        let mut definition = definition.clone();
        (definition.sources, definition.flows) = (Vec::new(), Vec::new());
        Ok(Self::compile_for(self.level, false, &definition, extensions)?.0)
    }

    /// Names an option of the definition that the releases of `level` reject, if it has one.
    pub fn option_unknown_at(&self, level: FormatLevel) -> Option<String> {
        let definition = &self.other_levels.definition;
        let keys =
            [("`on_edit`", definition.on_edit != OnEdit::Auto), ("`renamed_from`", definition.renamed_from.is_some())];
        if let Some((key, _)) = keys.into_iter().find(|(_, is_set)| *is_set && !level.judges_logic()) {
            return Some(key.to_owned());
        }
        if level.has_retention_and_file_options() {
            return None;
        }
        if let Some(table) = definition.sources.iter().find(|table| table.file_options != FileOptions::default()) {
            return Some(format!("the options for reading the file of table `{}`", table.name));
        }
        definition.flows.iter().flat_map(|flow| &flow.to).find_map(|sink| match &sink.destination {
            Destination::Topic { topic, retention: Some(_), .. } => Some(format!("the `retention` of topic `{topic}`")),
            _ => None,
        })
    }
}

impl Planner<'_> {
    /// `order`, if the level sorts the fields of keys at all.
    pub fn field_order(&self, order: FieldOrder) -> FieldOrder {
        if self.level.sorts_key_fields() { order } else { FieldOrder::AsGiven }
    }

    /// The digest under which the plans of this level share a global or file table. Level 1 gives the same rows other
    /// keys, and so needs a copy of its own.
    pub fn replicated_table_digest(&self, digest: u64) -> u64 {
        if self.level == FormatLevel::V1 { !digest } else { digest }
    }
}
