//! Exchanges of one request at a time, before a connection is in use and when it logs in again.

use std::io;

use kafka_protocol::messages::ApiVersionsRequest;
use kafka_protocol::protocol::StrBytes;
use tokio::io::{AsyncRead, AsyncWrite};

use super::Address;
use super::wire::{self, Api, Frame};
use crate::kafka::codes::{refused, retry};
use crate::{LogError, Result};

const MAX_HANDSHAKE_REPLY_BYTES: usize = 1 << 20;
const UNSUPPORTED_VERSION: [u8; 2] = 35_i16.to_be_bytes();

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A stream with nothing in flight, for the exchanges that come before all others.
pub struct Handshake {
    pub stream: Box<dyn Stream>,
    pub address: Address,
    pub client_id: StrBytes,
}

impl Handshake {
    pub async fn exchange<R: Api>(&mut self, request: &R) -> Result<R::Response> {
        let version = *R::SUPPORTED_VERSIONS.end();
        let exchange = async {
            let mut frame = Frame::begin::<R>(version, 0, &self.client_id)?;
            request.encode(&mut frame.tail, version).map_err(io::Error::other)?;
            frame.write(&mut self.stream).await?;
            let reply = wire::read_reply(&mut self.stream, 0, MAX_HANDSHAKE_REPLY_BYTES).await?;
            // A broker that lacks this version of the first request answers in another.
            if R::NAME == ApiVersionsRequest::NAME && reply.get(4..6) == Some(&UNSUPPORTED_VERSION) {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "it is older than Kafka 3.0"));
            }
            wire::decode_reply::<R>(reply, version)
        };
        exchange.await.map_err(|error| cannot_connect(&self.address, &error))
    }
}

/// The error for a failed connection. It is not retried if the peer sent invalid data or refused the TLS handshake,
/// since the peer would do so again.
pub fn cannot_connect(address: &str, error: &io::Error) -> LogError {
    let message = format!("cannot connect to broker {address}: {}", describe(error));
    if error.kind() == io::ErrorKind::InvalidData { refused(message) } else { retry(message) }
}

pub fn describe(error: &io::Error) -> String {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(tls) => super::tls::describe(tls),
        None if matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe) => {
            "it hung up (if it does so every time, check `security.protocol` and the client's certificate)".to_owned()
        }
        None => error.to_string(),
    }
}
