//! How much of the data files has been read.

use std::fs::File;
use std::io::{self, Read};

use anabranch::input::Reader;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::logging;

/// Less than this is read before a progress bar could be seen.
const PROGRESS_FROM_BYTES: u64 = 8 << 20;

/// A bar on standard error, if that is a terminal and the files are large.
#[derive(Clone)]
pub struct Progress {
    bar: ProgressBar,
    wanted: bool,
}

impl Progress {
    pub fn new(wanted: bool) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left");
        let bar = ProgressBar::with_draw_target(Some(0), ProgressDrawTarget::hidden());
        Self {
            bar: bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear),
            wanted,
        }
    }

    /// Prints the reader's new warnings above the bar.
    pub fn show_warnings(&self, reader: &mut Reader) {
        for warning in reader.take_warnings() {
            self.bar.suspend(|| logging::warning(warning));
        }
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    /// Adds `file` to the work that the bar stands for.
    pub fn track(&self, file: File) -> io::Result<impl Read + Send + use<>> {
        self.bar.inc_length(file.metadata()?.len());
        if self.wanted && self.bar.length() >= Some(PROGRESS_FROM_BYTES) {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        Ok(self.bar.wrap_read(file))
    }
}
