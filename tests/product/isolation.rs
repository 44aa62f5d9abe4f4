//! No record, file or connection takes an instance down.
