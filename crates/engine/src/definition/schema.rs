//! The JSON Schema of a topology file, for editors.

/// The JSON Schema of a topology file. It knows every key, and leaves what they mean together to the compiler.
///
/// ```
/// # use anabranch_engine::definition as anabranch;
/// assert!(anabranch::json_schema().contains("\"dead_letter\""));
/// ```
pub fn json_schema() -> String {
    let mut schema: serde_yaml::Value = serde_yaml::from_str(include_str!("schema.yaml")).expect("a test reads it");
    // Each pass applies one level of `<<`.
    let mut before = serde_yaml::Value::Null;
    while before != schema {
        before = schema.clone();
        schema.apply_merge().expect("a test reads it");
    }
    serde_json::to_string_pretty(&schema).expect("it has only text keys")
}
