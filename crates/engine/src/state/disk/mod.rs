//! The ordered bytes beneath all state. Each state is a stack of sorted files, called runs, that never change.
//!
//! The changelog is already a journal and the layers above are already a write buffer, so there is neither here: a
//! write is one new run, and never waits for a sync or a merge. Each run ends with the changelog offset that it
//! reflects. After a crash, a state is its runs up to the first that is incomplete. Only large merges are synced, so
//! a power loss may leave none.

mod cursor;
mod files;
mod lane;
mod merge;
mod page;
mod run;
mod stack;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

pub use files::{FORMAT_VERSION, Files, is_damage};
use lane::Lanes;
pub use run::Checkpoint;
use run::Run;
pub use stack::{Remains, Stack};

use super::StateId;

pub struct Disk {
    files: Arc<Files>,
    lanes: Lanes,
    stacks: Mutex<BTreeMap<StateId, Arc<Stack>>>,
}

impl Disk {
    /// Finds the states in `files`, and deletes whatever belongs to none.
    pub fn open(files: Files) -> io::Result<Self> {
        let (files, mut found) = (Arc::new(files), BTreeMap::<StateId, Vec<Run>>::new());
        for file in files.list()? {
            match Run::open(&files, file) {
                Ok(run) => found.entry(run.label.state.clone()).or_default().push(run),
                Err(error) if is_damage(&error) => {
                    tracing::debug!(target: "anabranch::state::disk", "state file {error}, as after a stop in mid-write, and is deleted");
                    files.remove(file)?;
                }
                Err(error) => return Err(error),
            }
        }
        let recover = |(id, runs): (StateId, _)| Ok((id.clone(), Arc::new(Stack::recover(&files, id, runs)?)));
        let stacks: BTreeMap<_, _> = found.into_iter().map(recover).collect::<io::Result<_>>()?;
        let lanes = Lanes::threads()?;
        stacks.values().for_each(|stack| lanes.tidy(stack));
        Ok(Self { lanes, stacks: Mutex::new(stacks), files })
    }

    /// Its merges are done by whoever writes, so it needs no thread.
    pub fn in_memory() -> Self {
        Self { files: Arc::new(Files::in_memory()), lanes: Lanes::default(), stacks: Mutex::default() }
    }

    /// An empty one, unless it has been written.
    pub fn stack(&self, id: &StateId) -> Arc<Stack> {
        let new = || Arc::new(Stack::empty(&self.files, id.clone()));
        self.stacks.lock().entry(id.clone()).or_insert_with(new).clone()
    }

    /// The stacks that are not empty, in order.
    pub fn stacks(&self) -> Vec<Arc<Stack>> {
        let mut stacks = self.stacks.lock();
        stacks.retain(|_, stack| Arc::strong_count(stack) > 1 || stack.checkpoint().is_some());
        stacks.values().filter(|stack| stack.checkpoint().is_some()).cloned().collect()
    }

    /// To be called after each write.
    pub fn tidy(&self, stack: &Arc<Stack>) {
        self.lanes.tidy(stack);
    }

    /// Lets go of the directory. Every later use fails.
    pub fn close(&self) {
        self.files.refuse_use();
        self.lanes.join();
        self.files.unlock();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.close();
    }
}
