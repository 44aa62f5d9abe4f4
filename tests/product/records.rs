//! Keys, values and headers keep their bytes and their meaning.
