//! Changing some fields of a message, while the others keep their bytes. So do the fields that the schema lacks.

use super::scan::spans;
use super::{MessageId, Schema, each_index};
use crate::format::Coercion;
use crate::record::{FieldSpan, Provenance, Value, ValueError};

impl Schema {
    /// The spans of the fields of the message `id`. `None` for a well-known type, which is not read as a map.
    pub fn field_spans(&self, id: MessageId, bytes: &[u8]) -> Option<Vec<FieldSpan>> {
        let message = Some(self.message(id)).filter(|message| message.well_known.is_none())?;
        let mut field_spans = Vec::<FieldSpan>::new();
        for (number, span) in spans(bytes) {
            let field = message.position(number).map(|at| &message.fields[at].name);
            match field_spans.last_mut() {
                Some(last) if last.field.as_ref() == field => last.length += span.len(),
                _ => field_spans.push(FieldSpan { field: field.cloned(), length: span.len() }),
            }
        }
        Some(field_spans)
    }

    /// As [`Self::write`], for a `value` that was made from a record of the message `id`.
    pub fn rewrite(
        &self,
        id: MessageId,
        value: &Value,
        from: &Provenance<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), ValueError> {
        let message = self.message(id);
        let original = match from.raw.bytes {
            // No message starts with a zero, so this is the registry's framing.
            [0, _, _, _, _, indexed @ ..] => each_index(indexed, |_| Ok(())).ok(),
            bare => Some(bare),
        };
        let Some(original) = original.filter(|_| message.well_known.is_none()) else {
            return self.write(id, value, Coercion::Strict, out);
        };
        let mut anew = Vec::new();
        self.write(id, value, Coercion::Strict, &mut anew)?;

        // Of the members of a `oneof` the last counts, so an earlier one must not come back when that is removed.
        let is_edited = |number: u32| {
            message.position(number).map(|at| &message.fields[at]).is_some_and(|field| {
                let is_rival = |other: &&super::Field| field.oneof.is_some() && other.oneof == field.oneof;
                let mut group = message.fields.iter().filter(is_rival).chain([field]);
                group.any(|member| from.is_edited(&member.name) || from.is_edited(&member.json_name))
            })
        };
        // New fields go before the first old one with a higher number, and the old ones stay in their order.
        let mut edited = spans(&anew).filter(|(number, _)| is_edited(*number)).peekable();
        for (number, span) in spans(original).filter(|(number, _)| !is_edited(*number)) {
            while let Some((_, new)) = edited.next_if(|(new, _)| *new < number) {
                out.extend_from_slice(new);
            }
            out.extend_from_slice(span);
        }
        edited.for_each(|(_, new)| out.extend_from_slice(new));
        Ok(())
    }
}
