//! Unix, Windows and old Mac line ends, also where a block of the file ends inside one.

/// Turns every kind of line end into `\n`.
#[derive(Default)]
pub(super) struct LineEnds {
    /// Whether a `\r` by itself ends a line, as on old Macs. Elsewhere it is data. Decided by the first lines.
    bare_return_ends_line: Option<bool>,
    /// The last block ended in `\r`, whose meaning depends on the next one.
    pending_return: bool,
}

impl LineEnds {
    pub fn append(&mut self, block: &str, text: &mut String) {
        if self.bare_return_ends_line.is_none() {
            self.bare_return_ends_line = block.find(['\r', '\n']).map(|first| {
                let is_bare = !block[first..].trim_start_matches('\r').starts_with('\n');
                is_bare && block.matches('\r').count() > block.matches('\n').count()
            });
        }
        for (index, piece) in block.split('\r').enumerate() {
            self.pending_return |= index > 0;
            if piece.is_empty() {
                continue;
            }
            if std::mem::take(&mut self.pending_return) && !piece.starts_with('\n') {
                text.push(if self.bare_return_ends_line == Some(true) { '\n' } else { '\r' });
            }
            text.push_str(piece);
        }
    }
}
