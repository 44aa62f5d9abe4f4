//! Retention, `reset` and lag, as an operator meets them.
