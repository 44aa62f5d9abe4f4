//! The HTTP API as its callers see it: its bodies, its token, and a client.
//!
//! An instance serves the API once it is told to [`listen`](crate::InstanceBuilder::listen). Beyond loopback it needs a
//! [`Token`].

mod bodies;
mod error;
mod remote;
mod token;

pub use bodies::{Change, Cluster, InstanceOutcome, Member};
pub use error::ApiError;
pub(crate) use error::{Code, Failure};
pub use remote::{Credentials, Events, Remote};
pub(crate) use remote::{HANDSHAKE_TIMEOUT, PROCESS_HEADER, parse_url};
pub use token::Token;
