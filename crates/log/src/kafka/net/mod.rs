//! Authenticated connections to brokers.
//!
//! A connection answers its requests in order or fails them all, and never waits without a deadline. Its I/O runs on
//! the runtime that made the [`Dialer`], so it can be used from any other.

mod connection;
mod dialer;
mod handshake;
mod io_task;
mod oauth;
mod pool;
mod sasl;
mod scram;
mod tls;
mod wire;

pub use connection::{Connection, RequestOptions};
pub use dialer::Dialer;
pub use pool::Pool;
pub use wire::{Api, Frame, decode, millis, text};

/// A broker's `host:port`.
pub type Address = smol_str::SmolStr;

pub fn address(host: &str, port: i32) -> Address {
    if host.contains(':') { format!("[{host}]:{port}").into() } else { format!("{host}:{port}").into() }
}
