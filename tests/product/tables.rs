//! Change data, and tables that are looked up.
