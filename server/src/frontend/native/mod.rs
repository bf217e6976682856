//! The native front end, over QUIC: one request and its reply on each stream. `docs/protocol.md` describes it.

mod connection;
mod intake;
mod shared;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use aws_lc_rs::hmac;
use popq_certs::Identity;
use quinn::{Endpoint, EndpointConfig, ServerConfig, crypto::rustls::QuicServerConfig};
use quinn_proto::HashedConnectionIdGenerator;
use shared::{MAX_HELLO_BYTES, Shared};
use tokio::sync::Semaphore;

use crate::{
    admission::{Gate, Limit},
    config::Config,
    error::Error,
    router::Router,
};

/// How many streams all connections together may have beyond their first.
const EXTRA_STREAMS: usize = 131_072;

pub fn bind(addr: SocketAddr, identity: &Identity, peers: bool) -> Result<Endpoint, Error> {
    let failed = |cause: io::Error| Error::Listen { addr, cause };
    let tls = QuicServerConfig::try_from(identity.server_tls(peers)?)
        .map_err(|cause| failed(io::Error::other(cause)))?;
    let mut server = ServerConfig::with_crypto(Arc::new(tls));
    // Room for the token. A connection gets more once it has shown one.
    let mut transport = popq_transport::transport_config(1);
    transport.receive_window((2 * MAX_HELLO_BYTES as u32).into());
    server.transport_config(transport.into());
    server.max_incoming(4096).incoming_buffer_size(16 << 10).incoming_buffer_size_total(8 << 20);

    // With both keys the same as before a restart, the broker can tell old clients to reconnect.
    let key = hmac::Key::new(hmac::HMAC_SHA256, identity.reset_secret());
    let id_key = hmac::sign(&key, b"popq connection ids")
        .as_ref()
        .iter()
        .fold(0, |key, &byte| key << 8 | u64::from(byte));
    let mut config = EndpointConfig::new(Arc::new(key));
    config.cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)));
    // The default would tell 50 clients a second.
    config.min_reset_interval(Duration::from_micros(50));
    popq_transport::endpoint(addr, config, Some(server)).map_err(failed)
}

/// Serves connections until the endpoint is closed.
pub async fn serve(endpoint: Endpoint, router: Arc<Router>, config: Config) {
    let gate = Gate::new(Limit { each: config.max_connections_per_address, all: config.max_connections });
    let shared = Arc::new(Shared { router, endpoint, gate, extra_streams: Semaphore::new(EXTRA_STREAMS) });
    while let Some(incoming) = shared.endpoint.accept().await {
        if shared.gate.wants_proof_of_address() && !incoming.remote_address_validated() {
            let _ = incoming.retry();
        } else if let Some(place) = shared.gate.admit_stranger(incoming.remote_address().ip()) {
            let Ok(connecting) = incoming.accept() else { continue };
            tokio::spawn(connection::serve(connecting, place, shared.clone()));
        } else {
            incoming.refuse();
        }
    }
}
