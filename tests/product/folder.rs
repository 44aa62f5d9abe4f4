//! Which file of a folder runs, and with which variables.
