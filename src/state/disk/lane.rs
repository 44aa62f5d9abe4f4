//! The threads that merge. There are two, so that small merges never wait behind a large one.

use std::io;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use parking_lot::Mutex;

type Job = Box<dyn FnOnce() + Send>;

/// With no threads, each job is done at once by whoever brings it.
#[derive(Default)]
pub struct Lanes(Mutex<Vec<(Sender<Job>, JoinHandle<()>)>>);

impl Lanes {
    pub fn threads() -> io::Result<Self> {
        let start = |name: &str| {
            let (sender, jobs) = channel::<Job>();
            Ok((
                sender,
                std::thread::Builder::new().name(name.into()).spawn(|| jobs.into_iter().for_each(|job| job()))?,
            ))
        };
        Ok(Self(Mutex::new(["small-merges", "large-merges"].into_iter().map(start).collect::<io::Result<_>>()?)))
    }

    pub fn run(&self, is_large: bool, job: impl FnOnce() + Send + 'static) {
        let lane = self.0.lock().get(usize::from(is_large)).map(|(sender, _)| sender.clone());
        match lane {
            Some(lane) => lane.send(Box::new(job)).unwrap_or_else(|unsent| unsent.0()),
            None => job(),
        }
    }

    /// Returns once the jobs are done and the threads have ended.
    pub fn join(&self) {
        let lanes = std::mem::take(&mut *self.0.lock());
        for (sender, thread) in lanes {
            drop(sender);
            // A panic there has been logged.
            let _ = thread.join();
        }
    }
}
