//! The HTTP API as its callers see it: its bodies, its tokens, and a client.
//!
//! An instance serves the API once it is told to [`listen`](crate::InstanceBuilder::listen). Beyond loopback it needs
//! [`Tokens`].

mod access;
mod bodies;
mod cluster;
mod error;
mod remote;
mod save;
mod token;

pub(crate) use access::Caller;
pub use access::{Access, Role, Tokens};
pub use bodies::{Change, InstanceOutcome};
pub use cluster::{Cluster, Member, TopologySummary};
pub use error::ApiError;
pub(crate) use error::{Code, Failure};
pub use remote::{Credentials, Events, Remote};
pub(crate) use remote::{HANDSHAKE_TIMEOUT, PROCESS_HEADER, parse_url};
pub(crate) use save::{Bundle, FileTexts, MAX_BUNDLE_BYTES, etag_of, may_go_along, text_of};
pub use save::{FileText, Replaces, Save};
pub use token::Token;
