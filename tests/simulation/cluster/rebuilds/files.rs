//! The shop's topology files, and edits of them.

use super::super::pipeline::compiled;
use super::Topology;

/// Revenue by country, through a repartition.
pub const REVENUE: &str = "
  revenue: {from: orders, to: revenue, steps: [aggregate: {id: totals, by: value.country, fields: {total: sum(value.net)}}]}";

/// The same, of the orders that pass a filter.
pub const LARGE_REVENUE: &str = "
  revenue:
    from: orders
    steps:
      - filter: value.net >= 10
      - aggregate: {id: totals, by: value.country, fields: {total: sum(value.net)}}
    to: revenue";

/// A row for each country and window.
pub const WINDOWS: &str = "
  windows:
    from: orders
    steps:
      - aggregate: {id: recent, by: value.country, window: {tumbling: 10s, grace: 2s}, fields: {total: sum(value.net)}}
    to: windows";

/// An event for each country and window, which lists the orders that it covers.
pub const FINALS: &str = "
  finals:
    from: orders
    steps:
      - aggregate:
          id: closed
          by: value.country
          window: {tumbling: 20s, grace: 2s}
          emit: final
          fields: {orders: 'collect(value.n, 1000)'}
    to: finals";

/// The rows of a table, filtered and mapped.
pub const CREDITS: &str = "
  credits: {from: customers, to: credits, steps: [filter: value.credit >= 20, map: {credit: value.credit}]}";

/// The topology `shop` with `flows`, and with the inputs that they name. It also copies each order to `copies`, marked
/// with a version, so that every scenario shows whether events come out once.
pub fn shop_text(flows: &str) -> String {
    // Idleness follows the wall clock, so with it a fresh run could rightly differ.
    let input = |name: &str| format!("  {name}: {{topic: {name}, idle_after: 1d}}\n");
    let mut text = format!("name: shop\nsources:\n{}", input("orders"));
    if flows.contains("payments") {
        text += &input("payments");
    }
    if flows.contains("customers") {
        text += &format!("tables:\n{}", input("customers"));
    }
    text + "flows:\n  copies: {from: orders, to: copies, steps: [map: {n: value.n, version: 0}]}" + flows + "\n"
}

pub fn shop_file(flows: &str) -> Topology {
    compiled(shop_text(flows))
}

pub trait Edit {
    /// Replaces the text `old`, which must be there.
    fn replacing(&self, old: &str, new: &str) -> Topology;

    /// Adds a line at the top level, such as `on_edit: rebuild`.
    fn with(&self, line: &str) -> Topology;

    /// The commonest edit of the scenarios, which changes what a step stores.
    fn summing_gross(&self) -> Topology {
        self.replacing("sum(value.net)", "sum(value.gross)")
    }
}

impl Edit for Topology {
    fn replacing(&self, old: &str, new: &str) -> Topology {
        let text = &self.document().text;
        assert!(text.contains(old), "`{old}` is not in\n{text}");
        compiled(text.replace(old, new))
    }

    fn with(&self, line: &str) -> Topology {
        compiled(format!("{line}\n{}", self.document().text))
    }
}
