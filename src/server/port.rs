//! The port, and the connections that come to it.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use axum::Router;
use axum::http::{Request, header};
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::connections::{Activity, Connections};
use super::guard::Guard;
use super::routes;
use crate::error::{Error, ErrorKind};
use crate::http::{HANDSHAKE_TIMEOUT, parse_url};
use crate::instance::Instance;
use crate::instance::network::{Listen, Network, Port};
use anabranch_log::tls;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// How long a client may go on sending after its last answer.
const LINGER: Duration = Duration::from_secs(5);

const ACCEPTING: &str = "accept a connection";

/// The addresses to try, in order, or why the name did not resolve.
#[derive(Debug)]
pub struct Addresses(std::io::Result<Vec<SocketAddr>>);

struct Server {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    /// With the address that was bound.
    own_url: String,
    guard: Guard,
}

impl Addresses {
    pub fn resolve(addresses: impl ToSocketAddrs) -> Self {
        Self(addresses.to_socket_addrs().map(Iterator::collect))
    }
}

#[async_trait]
impl Listen for Addresses {
    async fn bind(&self, network: &Network) -> Result<Box<dyn Port>, Error> {
        let invalid = |message: String| Error::new(ErrorKind::Invalid, message);
        let unresolved = |cause| invalid(format!("cannot listen there: {cause}; write HOST:PORT"));
        let addresses = self.0.as_deref().map_err(unresolved)?;
        if let Some(open) = addresses.iter().find(|address| !address.ip().is_loopback() && network.tokens.is_none()) {
            return Err(invalid(format!("listening on {open}, beyond loopback, needs a token: give `--token-file`")));
        }
        let tls = network.identity.as_ref().map(|(chain, key)| acceptor(chain, key)).transpose();
        let tls = tls.map_err(|cause| Error::new(ErrorKind::Io, cause))?;
        let first = addresses.first().map_or("no address".to_owned(), ToString::to_string);
        let failed = |error| Error::io(format_args!("listen on {first}"), error);
        let listener = TcpListener::bind(addresses).await.map_err(failed)?;
        let (address, scheme) = (listener.local_addr().map_err(failed)?, if tls.is_some() { "https" } else { "http" });
        let own_url = format!("{scheme}://{address}");
        let url = network.advertise.clone().unwrap_or_else(|| match address.ip().is_unspecified() {
            true => format!("{scheme}://{}:{}", gethostname::gethostname().to_string_lossy(), address.port()),
            false => own_url.clone(),
        });
        let advertised = parse_url(&url).map_err(|rule| invalid(format!("cannot advertise that: {rule}")))?;
        Ok(Box::new(Server { listener, tls, own_url, guard: Guard { tokens: network.tokens.clone(), advertised } }))
    }
}

impl Port for Server {
    fn url(&self) -> String {
        self.guard.advertised.as_str().trim_end_matches('/').to_owned()
    }

    fn serve(self: Box<Self>, instance: Instance) -> BoxFuture<'static, ()> {
        let Self { listener, tls, own_url, guard } = *self;
        tracing::info!("listening on {own_url}");
        let (event_log, router) = (instance.context().event_log.clone(), routes::router(instance, guard));
        Box::pin(async move {
            let mut connections = Connections::default();
            loop {
                tokio::select! {
                    accepted = listener.accept() => match accepted {
                        Ok((socket, _)) => {
                            event_log.recovered(ACCEPTING);
                            connections.admit(|activity| handshake_and_serve(socket, tls.clone(), router.clone(), activity)).await;
                        }
                        Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                        Err(error) => {
                            event_log.trouble(ACCEPTING, error);
                            // The process may have fewer file descriptors than the limit allows for.
                            if !connections.make_room().await {
                                tokio::time::sleep(ACCEPT_PAUSE).await;
                            }
                        }
                    },
                    () = connections.forget_ended() => {}
                }
            }
        })
    }
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor, String> {
    let (certificates, private) = (tls::certificates(chain)?, tls::private_key(key)?);
    let config = ServerConfig::builder_with_provider(tls::provider()).with_safe_default_protocol_versions();
    let config = config.and_then(|config| config.with_no_client_auth().with_single_cert(certificates, private));
    let misfit = |error| format!("cannot use {} with {}: {error}", key.display(), chain.display());
    Ok(TlsAcceptor::from(Arc::new(config.map_err(misfit)?)))
}

async fn handshake_and_serve(socket: TcpStream, tls: Option<TlsAcceptor>, router: Router, activity: Activity) {
    // If this fails, responses are only slower.
    let _ = socket.set_nodelay(true);
    let Some(tls) = tls else { return serve_http(socket, router, activity).await };
    match tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)).await {
        Ok(Ok(stream)) => serve_http(stream, router, activity).await,
        Ok(Err(error)) => tracing::debug!("a TLS handshake failed: {error}"),
        Err(_) => tracing::debug!("a TLS handshake took too long"),
    }
}

async fn serve_http(mut stream: impl AsyncRead + AsyncWrite + Unpin + Send, router: Router, activity: Activity) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: Request<Incoming>| {
        let activity = activity.clone();
        activity.serve();
        request.extensions_mut().insert(activity.clone());
        let answer = router.call(request);
        async move {
            answer.await.inspect(|response| {
                // Streams have a limit of their own.
                if response.headers().get(header::CONTENT_TYPE).is_none_or(|kind| kind != "text/event-stream") {
                    activity.await_client();
                }
            })
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT);
    if let Err(error) = http.serve_connection(TokioIo::new(&mut stream), service).await {
        return tracing::debug!("an HTTP connection ended: {error}");
    }
    // Closing with a refused body unread would reset the connection, and the client might never see why.
    let linger = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = tokio::time::timeout(LINGER, linger).await;
}
