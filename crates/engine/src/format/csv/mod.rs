//! The `csv` format: each record is one row, with no header.

mod reader;

use std::sync::Arc;

use smol_str::SmolStr;

use super::coercion::plain;
use super::plain::utf8;
use super::{Codec, Coercion, LineEnds, Schemas};
use crate::record::{Body, Decoded, Encoding, Map, Value, ValueError, excerpt};
pub use reader::{RowError, RowReader};

/// A value is a map of text cells, quoted as in RFC 4180.
#[derive(Clone, Debug)]
pub struct Csv {
    name: String,
    columns: Vec<SmolStr>,
    delimiter: u8,
    coercion: Coercion,
}

impl Csv {
    /// `delimiter` is ASCII, and neither a quote nor a line end.
    pub fn new(columns: &[String], delimiter: u8) -> Self {
        Self {
            name: format!("csv {} {columns:?}", char::from(delimiter)),
            columns: columns.iter().map(SmolStr::new).collect(),
            delimiter,
            coercion: Coercion::Strict,
        }
    }

    /// Refuses a row from a data file whose field names do not match the columns. It would be written as empty cells.
    fn check_names(&self, row: &Map) -> Result<(), ValueError> {
        let lacks = |column: &SmolStr| row.get(column).is_none();
        let is_misnamed = match self.coercion {
            Coercion::Cells(_) => self.columns.iter().any(lacks),
            Coercion::Loose(_) => self.columns.iter().all(lacks),
            Coercion::Strict | Coercion::Evolved => false,
        };
        if !is_misnamed {
            return Ok(());
        }
        let (columns, fields) = (self.columns.join(","), Vec::from_iter(row.fields().iter().map(|field| &*field.0)));
        let advice = match self.coercion {
            Coercion::Cells(_) => format!("; if the file has no header, give `--columns {columns}`"),
            _ => String::new(),
        };
        let fields = excerpt(&fields.join(","));
        Err(ValueError::new(format!("the CSV format has the columns `{columns}`, but this has {fields}{advice}")))
    }

    /// Visits each column with its cell.
    fn each_cell(&self, bytes: &[u8], mut visit: impl FnMut(&SmolStr, &str)) -> Result<(), ValueError> {
        let text = utf8(bytes)?.trim_end_matches(['\r', '\n']);
        let reader =
            RowReader { text, delimiter: self.delimiter, line_ends: LineEnds::Feed, is_last: true, is_lenient: false };
        let (mut count, mut ends_in_quote) = (0, false);
        let outcome = reader.read(|cell| {
            if let Some(column) = self.columns.get(count) {
                visit(column, &cell.text);
            }
            (count, ends_in_quote) = (count + 1, cell.is_quoted);
        });

        const AFTER_QUOTE: &str = "there is text after its closing quote";
        let invalid = |cell: usize, cause: &str| Err(ValueError::new(format!("invalid CSV in cell {cell}: {cause}")));
        match outcome {
            Ok(length) if length == text.len() => {}
            Ok(_) if ends_in_quote => return invalid(count, AFTER_QUOTE),
            Ok(_) => return invalid(count, "a record holds one row, and this one has a second line"),
            Err(RowError::TextAfterQuote(_)) => return invalid(count + 1, AFTER_QUOTE),
            Err(RowError::UnclosedQuote(_) | RowError::Incomplete) => {
                return invalid(count + 1, "its quote is never closed");
            }
        }
        if count == self.columns.len() {
            return Ok(());
        }
        let hint = if count == 1 { "; check its `delimiter`" } else { "" };
        Err(ValueError::new(format!(
            "invalid CSV: the format has {} columns, and the row {count}{hint}",
            self.columns.len()
        )))
    }
}

impl Encoding for Csv {
    fn name(&self) -> &str {
        &self.name
    }

    fn to_value(&self, bytes: &[u8]) -> Result<Value, ValueError> {
        let mut fields = Vec::with_capacity(self.columns.len());
        self.each_cell(bytes, |column, cell| fields.push((column.clone(), Value::text(cell))))?;
        Ok(Value::Map(fields.into()))
    }
}

impl Codec for Csv {
    fn project(&self, bytes: &[u8], decoded: &mut Decoded, _: &mut Vec<u8>) -> Result<(), ValueError> {
        self.each_cell(bytes, |column, cell| {
            if let Some(slot) = decoded.slots.iter_mut().find(|slot| slot.0 == *column) {
                slot.1 = Some(Value::text(cell));
            }
        })
    }

    fn bind(&self, schemas: &Schemas, _: &str) -> Option<Arc<dyn Codec>> {
        (schemas.coercion != self.coercion).then(|| Arc::new(Self { coercion: schemas.coercion, ..self.clone() }) as _)
    }

    /// The columns pick the fields. One that is missing or null is an empty cell, and a list or map is its JSON.
    fn write(&self, body: &Body<'_>, out: &mut Vec<u8>) -> Result<(), ValueError> {
        let map = match body.to_value()? {
            Value::Map(map) => map,
            other => return Err(ValueError::new(format!("a CSV row is made from a map, not {}", other.type_name()))),
        };
        let map = self.coercion.renamed(&map, self.columns.iter().map(SmolStr::as_str)).unwrap_or(map);
        self.check_names(&map)?;
        let delimiter = self.delimiter;
        for (at, column) in self.columns.iter().enumerate() {
            out.extend((at > 0).then_some(delimiter));
            let start = out.len();
            if let Some(value) = map.get(column).map(plain).filter(|value| !value.is_null()) {
                value.write_text(out).map_err(|error| error.within(&format!("field `{column}`")))?;
            }
            // Without quotes, a reader would take it for the row's byte-order mark.
            let is_marked = at == 0 && out[start..].starts_with("\u{feff}".as_bytes());
            if is_marked || out[start..].iter().any(|byte| *byte == delimiter || b"\"\r\n".contains(byte)) {
                let cell = out.split_off(start);
                out.push(b'"');
                out.extend(cell.iter().flat_map(|byte| std::iter::repeat_n(*byte, 1 + usize::from(*byte == b'"'))));
                out.push(b'"');
            }
        }
        Ok(())
    }
}
