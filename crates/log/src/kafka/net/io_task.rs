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
use super::{Address, Dialer, RequestOptions};
use crate::LogError;
use crate::kafka::codes::retry;

/// Above what a broker accepts in one request by default, and so above the largest batch.
const MAX_REPLY_BYTES: usize = 128 << 20;

/// The state that a connection shares with its I/O task.
pub struct IoTask {
    pub address: Address,
    /// The end of the broker's throttling, during which it reads nothing from this connection.
    pub throttled_until: Mutex<Instant>,
    pub failure: OnceLock<LogError>,
}

/// A request whose reply has yet to be read.
pub struct InFlightRequest {
    pub correlation_id: i32,
    pub options: RequestOptions,
    pub reply: oneshot::Sender<Bytes>,
}

impl IoTask {
    pub fn to(address: Address) -> Self {
        Self { address, throttled_until: Mutex::new(Instant::now()), failure: OnceLock::new() }
    }

    /// Runs until the connection fails, or its last handle is dropped. When it is time to log in again, the task stops
    /// sending, reads the outstanding replies, logs in, and goes on.
    pub async fn serve(
        self: Arc<Self>,
        dialer: Arc<Dialer>,
        mut handshake: Handshake,
        mut login_due: Option<Instant>,
        mut queue: mpsc::UnboundedReceiver<(Frame, InFlightRequest)>,
    ) {
        let lost = |reason| retry(format!("lost the connection to broker {}: {reason}", self.address));
        // The queues outlive the loop, so that nobody sees a request dropped before the reason is known.
        let (sent, mut in_flight) = mpsc::unbounded_channel();
        // A request that is held back until the new login is done.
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
                // Tell the reading half to stop after the replies that are outstanding.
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
        in_flight: &mut mpsc::UnboundedReceiver<Option<InFlightRequest>>,
        oldest: &mut Option<InFlightRequest>,
        request_timeout: Duration,
    ) -> io::Result<()> {
        loop {
            *oldest = tokio::select! {
                biased;
                awaited = in_flight.recv() => awaited.flatten(),
                // Reading while idle notices that the broker has hung up, before a request is lost on the dead socket.
                unasked = reader.fill_buf() => return Err(match unasked? {
                    [] => io::ErrorKind::UnexpectedEof.into(),
                    _ => io::Error::other("it sent what nobody asked for"),
                }),
            };
            let Some(InFlightRequest { correlation_id, options, .. }) = *oldest else { return Ok(()) };
            let allowed = options.wait + options.limit.map_or(request_timeout, |limit| limit.min(request_timeout));
            let mut deadline = Instant::now() + allowed;
            let mut reading = std::pin::pin!(wire::read_reply(&mut reader, correlation_id, MAX_REPLY_BYTES));
            let reply = loop {
                if let Ok(reply) = timeout_at(deadline, &mut reading).await {
                    break reply?;
                }
                // Time for which the broker throttles this connection does not count against the timeout.
                deadline = *self.throttled_until.lock() + allowed;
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
        let throttled_until = *self.throttled_until.lock();
        if throttled_until > Instant::now() {
            sleep_until(throttled_until).await;
        }
    }
}
