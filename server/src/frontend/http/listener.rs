//! The TCP socket, and how many connections it lets in.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use popq_certs::Identity;
use rustix::process::{Resource, getrlimit};
use tokio::{
    net::TcpListener,
    task::{AbortHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;

use super::connection;
use crate::{
    admission::{Gate, Limit},
    config::{Config, Http},
    error::Error,
    listen::reachable,
};

const USUAL: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7374);
/// Connections must not take the file descriptors that the stores may need.
const STORE_FILES: u64 = 1200;
const LEAST_CONNECTIONS: u64 = 64;

pub struct Listener {
    socket: TcpListener,
    pub addr: SocketAddr,
    tls: Option<TlsAcceptor>,
}

/// Dropping it closes the socket and all its connections.
pub struct Listening {
    pub addr: SocketAddr,
    task: AbortHandle,
}

impl Listener {
    /// `node` is the UDP address of a node of a cluster, of which one machine may run several.
    pub fn bind(
        config: &Config,
        node: Option<SocketAddr>,
        identity: &Identity,
    ) -> Result<Option<Self>, Error> {
        let wanted = match (config.http, node) {
            (Http::Off, _) => return Ok(None),
            (Http::At(addr), _) => addr,
            (Http::Usual, None) => USUAL,
            (Http::Usual, Some(node)) => SocketAddr::new(
                if node.ip().is_loopback() { node.ip() } else { USUAL.ip() },
                node.port().wrapping_add(1),
            ),
        };
        let socket = match bind(wanted) {
            Err(cause) if config.http == Http::Usual => {
                tracing::warn!("HTTP is on another port than {wanted}: {cause}");
                bind(SocketAddr::new(wanted.ip(), 0))
            }
            socket => socket,
        };
        let failed = |cause| Error::ListenHttp { addr: wanted, cause };
        let socket = socket.map_err(failed)?;
        let tls = config.http_tls.then(|| identity.https_tls()).transpose()?;
        Ok(Some(Self {
            addr: socket.local_addr().map_err(failed)?,
            socket,
            tls: tls.map(|tls| Arc::new(tls).into()),
        }))
    }

    /// The URL by which others reach the socket, as well as that can be told without `http_url`.
    pub fn url(&self, config: &Config) -> String {
        let certified = config.certificate.as_ref().filter(|_| config.http_tls).map(|own| &*own.server_name);
        let advertised = config.advertise.as_ref().and_then(|addr| Some(addr.rsplit_once(':')?.0));
        let scheme = if config.http_tls { "https" } else { "http" };
        match certified.or(advertised.filter(|_| self.addr.ip().is_unspecified())) {
            Some(host) => format!("{scheme}://{host}:{}", self.addr.port()),
            None => format!("{scheme}://{}", reachable(self.addr)),
        }
    }

    pub fn serve(self, routes: axum::Router, config: &Config) -> Listening {
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let all = files.saturating_sub(STORE_FILES).max(LEAST_CONNECTIONS).min(config.max_connections as u64)
            as usize;
        let gate = Gate::new(Limit { each: config.max_connections_per_address, all });
        Listening { addr: self.addr, task: tokio::spawn(self.accept(routes, gate)).abort_handle() }
    }

    async fn accept(self, routes: axum::Router, gate: Gate) {
        let mut connections = JoinSet::new();
        loop {
            let accepted = self.socket.accept().await;
            while connections.try_join_next().is_some() {}
            match accepted {
                Ok((stream, peer)) => {
                    let Some(place) = gate.admit_client(peer.ip()) else { continue };
                    let serving = connection::serve(stream, peer.ip(), self.tls.clone(), routes.clone());
                    connections.spawn(async move {
                        serving.await;
                        drop(place);
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept an HTTP connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

fn bind(addr: SocketAddr) -> io::Result<TcpListener> {
    let socket = std::net::TcpListener::bind(addr)?;
    socket.set_nonblocking(true)?;
    TcpListener::from_std(socket)
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.task.abort();
    }
}
