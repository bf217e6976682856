//! The native front end: popq's own protocol, over QUIC and over TCP. `docs/protocol.md` describes it.

mod connection;
mod intake;
mod overflow;
mod replies;
mod shared;
mod sockets;
mod stream;

use std::{sync::Arc, time::Duration};

use popq_transport::Connection;
use quinn::Endpoint;
use shared::Shared;
pub use sockets::Sockets;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use crate::{
    admission::{Files, Gate, Limit},
    config::Config,
    router::Router,
};

/// Not even connections that are being refused take the last descriptors, so that probes are answered.
const FILES_FOR_HTTP: usize = 16;

/// Dropping it closes the sockets and all their connections.
pub struct Serving {
    endpoint: Endpoint,
    tasks: JoinSet<()>,
}

/// This needs a tokio runtime.
pub fn serve(sockets: Sockets, router: Arc<Router>, files: Files, config: &Config) -> Serving {
    let gate = Gate::new(Limit { each: config.max_connections_per_address, all: config.max_connections });
    let (shared, mut tasks) = (Arc::new(Shared { router, gate, files }), JoinSet::new());
    if let Some(listener) = sockets.tcp {
        tasks.spawn(accept_tcp(listener, sockets.tls, shared.clone()));
    }
    if let Some(clamped) = sockets.clamped {
        tasks.spawn(clamped.watch());
    }
    tokio::spawn(accept_quic(sockets.endpoint.clone(), shared));
    Serving { endpoint: sockets.endpoint, tasks }
}

impl Serving {
    /// Closes all connections, and gives that news up to `patience` to leave.
    pub async fn stop(&mut self, patience: Duration) {
        self.close_quic();
        self.tasks.shutdown().await;
        let _ = tokio::time::timeout(patience, self.endpoint.wait_idle()).await;
    }

    fn close_quic(&self) {
        self.endpoint.close(0u8.into(), b"the broker is stopping");
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.close_quic();
    }
}

async fn accept_quic(endpoint: Endpoint, shared: Arc<Shared>) {
    while let Some(incoming) = endpoint.accept().await {
        let peer = incoming.remote_address();
        if shared.gate.wants_proof_of_address() && !incoming.remote_address_validated() {
            let _ = incoming.retry();
        } else if let Some(place) = shared.gate.admit_stranger(peer.ip()) {
            let Ok(connecting) = incoming.accept() else { continue };
            let handshake = async { Ok(connecting.await?.into()) };
            tokio::spawn(connection::serve(handshake, peer, place, shared.clone()));
        } else {
            incoming.refuse();
        }
    }
}

async fn accept_tcp(listener: TcpListener, tls: TlsAcceptor, shared: Arc<Shared>) {
    let mut connections = JoinSet::new();
    loop {
        let (socket, peer, file) = shared.files.accept(&listener, FILES_FOR_HTTP).await;
        while connections.try_join_next().is_some() {}
        let Some(place) = shared.gate.admit_stranger(peer.ip()) else { continue };
        let tls = tls.clone();
        let handshake = async move { Connection::accept_tcp(socket, &tls).await };
        let serving = connection::serve(handshake, peer, place, shared.clone());
        connections.spawn(async move {
            serving.await;
            drop(file);
        });
    }
}
