//! The task behind a connection, which writes its requests and reads their replies in order.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::handshake::{Handshake, describe};
use super::wire::{self, Frame};
use super::{Address, Dialer, Terms};
use crate::LogError;
use crate::kafka::codes::retry;

/// Above what a broker accepts in one request by default, and so above the largest batch.
const MAX_REPLY_BYTES: usize = 128 << 20;

/// What a connection shares with its task.
pub struct Line {
    pub address: Address,
    /// The end of the broker's throttling, during which it reads nothing from this connection.
    pub quiet_until: Mutex<Instant>,
    pub failure: OnceLock<LogError>,
}

/// A request whose reply has yet to be read.
pub struct Awaited {
    pub correlation_id: i32,
    pub terms: Terms,
    pub reply: oneshot::Sender<Bytes>,
}

impl Line {
    pub fn to(address: Address) -> Self {
        Self { address, quiet_until: Mutex::new(Instant::now()), failure: OnceLock::new() }
    }

    /// Runs until the connection fails, or nobody has it any more. To log in again, it first lets the line run empty.
    pub async fn serve(
        self: Arc<Self>,
        dialer: Arc<Dialer>,
        mut handshake: Handshake,
        mut login_due: Option<Instant>,
        mut queue: mpsc::UnboundedReceiver<(Frame, Awaited)>,
    ) {
        let lost = |reason| retry(format!("lost the connection to broker {}: {reason}", self.address));
        // The queues outlive the loop, so that nobody sees a request dropped before the reason is known.
        let (sent, mut in_flight) = mpsc::unbounded_channel();
        let mut held = None;
        let mut oldest = None;
        let failure = loop {
            let (reader, mut writer) = tokio::io::split(&mut handshake.stream);
            let writing = async {
                while let Some((frame, awaited)) = match held.take() {
                    Some(job) => Some(job),
                    None => queue.recv().await,
                } {
                    self.wait_out_throttling().await;
                    if login_due.is_some_and(|due| due <= Instant::now()) {
                        held = Some((frame, awaited));
                        break;
                    }
                    let _ = sent.send(Some(awaited));
                    frame.write(&mut writer).await?;
                }
                let _ = sent.send(None);
                Ok(())
            };
            let reading =
                self.read_replies(BufReader::new(reader), &mut in_flight, &mut oldest, dialer.request_timeout);
            if let Err(error) = tokio::try_join!(writing, reading) {
                break lost(describe(&error));
            }
            if held.is_none() {
                return;
            }
            match timeout(dialer.connect_timeout, dialer.log_in(&mut handshake)).await {
                Ok(Ok(due)) => login_due = due,
                Ok(Err(error)) => break error,
                Err(_) => break lost("logging in again took too long".to_owned()),
            }
        };
        tracing::debug!(target: "anabranch::log::kafka::net::line", "{failure}");
        let _ = self.failure.set(failure);
    }

    /// Hands each reply to its request, until `in_flight` gives `None`.
    async fn read_replies(
        &self,
        mut reader: BufReader<impl AsyncRead + Unpin>,
        in_flight: &mut mpsc::UnboundedReceiver<Option<Awaited>>,
        oldest: &mut Option<Awaited>,
        request_timeout: Duration,
    ) -> io::Result<()> {
        loop {
            *oldest = tokio::select! {
                biased;
                awaited = in_flight.recv() => awaited.flatten(),
                // Reading while idle notices a broker's farewell before a request is lost to it.
                unasked = reader.fill_buf() => return Err(match unasked? {
                    [] => io::ErrorKind::UnexpectedEof.into(),
                    _ => io::Error::other("it sent what nobody asked for"),
                }),
            };
            let Some(Awaited { correlation_id, terms, .. }) = *oldest else { return Ok(()) };
            let allowed = terms.wait + terms.limit.map_or(request_timeout, |limit| limit.min(request_timeout));
            let mut deadline = Instant::now() + allowed;
            let mut reading = std::pin::pin!(wire::read_reply(&mut reader, correlation_id, MAX_REPLY_BYTES));
            let reply = loop {
                if let Ok(reply) = timeout_at(deadline, &mut reading).await {
                    break reply?;
                }
                deadline = *self.quiet_until.lock() + allowed;
                if deadline <= Instant::now() {
                    return Err(io::Error::other(format!("no answer in {allowed:?}")));
                }
            };
            if let Some(awaited) = oldest.take() {
                let _ = awaited.reply.send(reply);
            }
        }
    }

    async fn wait_out_throttling(&self) {
        let quiet_until = *self.quiet_until.lock();
        if quiet_until > Instant::now() {
            sleep_until(quiet_until).await;
        }
    }
}
