//! Holds futures where they are, for as long as a scenario likes.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

/// While it is closed, it holds the wakers of the futures that wait for it.
#[derive(Default)]
pub struct Gate(Mutex<Option<Vec<Waker>>>);

impl Gate {
    pub fn close(&self) {
        self.0.lock().get_or_insert_default();
    }

    pub fn open(&self) {
        self.0.lock().take().into_iter().flatten().for_each(Waker::wake);
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().is_some()
    }

    /// Polls `future` only while the gate is open.
    pub async fn guard<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|cx| {
            if let Some(waiting) = &mut *self.0.lock() {
                waiting.push(cx.waker().clone());
                return Poll::Pending;
            }
            future.as_mut().poll(cx)
        })
        .await
    }
}
