//! Labels each record that a `to` writes with where it came from, so that `diff` can pair the outputs of two versions.
//! Only the plans that `diff` runs have this operator.

use std::io::Write;

use super::{Needs, Operator, OperatorContext, OperatorError, Port, Record};
use crate::input::OutputRecord;
use anabranch_types::batch::HeadersBuf;

const HEADER: &str = "anabranch.diff";
const ROW: &[u8] = b"row";

/// What the label of an output record says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Label {
    /// The record changes a row.
    Row,
    /// An event that was made from one input record, which is named as `TOPIC/PARTITION@OFFSET`.
    Input(String),
    /// An event whose input is unknown, because it is a step's result or has crossed a repartition.
    Derived,
}

impl Label {
    /// Removes the label from `record`, which is then as the topology would have written it.
    pub fn take(record: &mut OutputRecord) -> Self {
        match record.headers.pop_if(|(name, _)| name == HEADER).and_then(|(_, label)| label) {
            Some(label) if label == ROW => Self::Row,
            Some(label) => String::from_utf8(label).map_or(Self::Derived, Self::Input),
            None => Self::Derived,
        }
    }
}

/// The operator of a `to`, which gets each record with its [`Label`] as the last header.
pub struct Labelled {
    sink: Box<dyn Operator>,
    headers: HeadersBuf,
    label: Vec<u8>,
}

impl Labelled {
    pub fn new(sink: &dyn Operator) -> Self {
        Self { sink: sink.fork(), headers: HeadersBuf::default(), label: Vec::new() }
    }
}

impl Clone for Labelled {
    fn clone(&self) -> Self {
        Self::new(&*self.sink)
    }
}

impl Operator for Labelled {
    fn prepare(&mut self, after: Needs) -> Needs {
        self.sink.prepare(after)
    }

    fn open(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.sink.open(cx)
    }

    fn push(&mut self, port: Port, record: &Record<'_>, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.headers.clear();
        record.headers.iter().for_each(|(name, value)| self.headers.push(name, value));
        let label = match record.original {
            _ if record.row.is_some() => Some(ROW),
            Some(read) => {
                let partition = &cx.shared.position.partition;
                self.label.clear();
                let _cannot_fail = write!(self.label, "{}/{}@{}", partition.topic, partition.index, read.offset);
                Some(&self.label[..])
            }
            None => None,
        };
        self.headers.push(HEADER.as_bytes(), label);
        self.sink.push(port, &Record { headers: self.headers.as_wire(), ..*record }, cx)
    }

    fn flush(&mut self, cx: &mut OperatorContext<'_>) -> Result<(), OperatorError> {
        self.sink.flush(cx)
    }
}
