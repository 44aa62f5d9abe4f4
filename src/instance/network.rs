//! How an instance is reached, and how it reaches the others. The server plugs in here, and may be left out.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::BoxFuture;

use super::peers::Peers;
use super::{Error, ErrorKind, Instance, Result};
use crate::http::{Credentials, Tokens};

#[derive(Clone, Debug, Default)]
pub struct Network {
    pub listen: Option<Arc<dyn Listen>>,
    pub advertise: Option<String>,
    pub tokens: Option<Tokens>,
    /// The certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub authorities: Option<PathBuf>,
}

/// Where to listen.
#[async_trait]
pub trait Listen: Debug + Send + Sync {
    async fn bind(&self, network: &Network) -> Result<Box<dyn Port>>;
}

/// A port that is bound and not yet served, so that its address can be told to the group first.
pub trait Port: Send + Sync {
    /// Where the other instances reach this one.
    fn url(&self) -> String;

    /// Answers requests until the future is dropped, which also closes every connection.
    fn serve(self: Box<Self>, instance: Instance) -> BoxFuture<'static, ()>;
}

impl Network {
    pub(super) fn peers(&self) -> Result<Peers> {
        let credentials = Credentials::new(self.tokens.as_ref().map(|tokens| tokens.strongest().clone()));
        self.authorities.iter().try_fold(credentials, Credentials::trusting).map(Peers::new)
    }

    /// Returns none if the instance is not to listen.
    pub(super) async fn bind(&self) -> Result<Option<Box<dyn Port>>> {
        match (&self.listen, &self.advertise) {
            (Some(listen), _) => listen.bind(self).await.map(Some),
            (None, None) => Ok(None),
            (None, Some(_)) => Err(Error::new(ErrorKind::Invalid, "an instance that is advertised must listen")),
        }
    }
}
