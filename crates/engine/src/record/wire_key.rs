//! A key as its topic had it.

use smol_str::SmolStr;

use super::binary::{self, WIRE_KEY};

/// Steps see a key as text, which does not tell the JSON key `"7"` from `7`, nor say which schema a key had. So these
/// bytes go along with the text until a step changes the key.
#[derive(Clone, Debug, Default)]
pub struct WireKey {
    /// The name of its [encoding](super::Encoding::name), or `long` or `int`.
    pub format: SmolStr,
    pub bytes: Vec<u8>,
}

impl WireKey {
    /// Whether these bytes can be rebuilt from the key's text, so that a step need not store them.
    pub fn follows_from_text(&self) -> bool {
        matches!(self.format.as_str(), "long" | "int")
    }

    /// Roughly the memory that it takes on the heap.
    pub fn memory_bytes(&self) -> usize {
        size_of::<Self>() + self.bytes.len()
    }

    /// Appends `key`, if there is one, in a form that no [`binary`] value begins with.
    #[inline]
    pub fn write(key: Option<&Self>, out: &mut Vec<u8>) {
        if let Some(key) = key {
            out.push(WIRE_KEY);
            binary::write_bytes(key.format.as_bytes(), out);
            binary::write_bytes(&key.bytes, out);
        }
    }

    /// Takes what [`WireKey::write`] wrote from the front of `input`. The outer `None` means that it is damaged.
    #[inline]
    pub fn read(input: &mut &[u8]) -> Option<Option<Box<Self>>> {
        let [WIRE_KEY, rest @ ..] = *input else { return Some(None) };
        *input = rest;
        Some(Some(Box::new(Self { format: binary::read_text(input)?, bytes: binary::read_bytes(input)?.into() })))
    }
}
