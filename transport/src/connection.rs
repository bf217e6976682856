//! A connection, whatever carries it. Only the side that has dialed opens streams.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use popq_certs::Transport;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::{
    limits::CONNECTION_WINDOW_BYTES,
    stream::{self, Reader, Writer},
    tcp,
};

/// Clones share it. One of them must be kept for as long as its streams are in use.
#[derive(Clone)]
pub struct Connection(Kind);

#[derive(Clone)]
enum Kind {
    Quic(quinn::Connection),
    Tcp(Arc<tcp::Connection>),
}

impl From<quinn::Connection> for Connection {
    fn from(connection: quinn::Connection) -> Self {
        Self(Kind::Quic(connection))
    }
}

impl Connection {
    pub(crate) fn of_tcp(connection: tcp::Connection) -> Self {
        Self(Kind::Tcp(connection.into()))
    }

    /// Does the handshakes on a socket that was accepted.
    pub async fn accept_tcp(socket: TcpStream, tls: &TlsAcceptor) -> io::Result<Self> {
        tcp::Connection::accepted(socket, tls).await.map(Self::of_tcp)
    }

    /// It is never [`Transport::Auto`].
    pub fn transport(&self) -> Transport {
        match self.0 {
            Kind::Quic(_) => Transport::Quic,
            Kind::Tcp(_) => Transport::Tcp,
        }
    }

    /// The address of the other side.
    pub fn peer(&self) -> SocketAddr {
        match &self.0 {
            Kind::Quic(quic) => quic.remote_address(),
            Kind::Tcp(tcp) => tcp.peer,
        }
    }

    /// Whether the side that has dialed this one has shown a certificate, as only a node can.
    pub fn is_from_node(&self) -> bool {
        match &self.0 {
            Kind::Quic(quic) => quic.peer_identity().is_some(),
            Kind::Tcp(tcp) => tcp.is_from_node(),
        }
    }

    /// Opens a stream. If the peer allows no more, this or the first write waits.
    pub async fn open(&self) -> io::Result<(Writer, Reader)> {
        match &self.0 {
            Kind::Quic(quic) => Ok(stream::of_quic(quic.open_bi().await?)),
            Kind::Tcp(tcp) => tcp.open().map(stream::of_tcp),
        }
    }

    /// Gives the peer's next stream, or `None` once the connection is closed.
    pub async fn accept(&self) -> Option<(Writer, Reader)> {
        match &self.0 {
            Kind::Quic(quic) => quic.accept_bi().await.ok().map(stream::of_quic),
            Kind::Tcp(tcp) => tcp.accept().await.map(stream::of_tcp),
        }
    }

    /// Gives a peer that has shown who it is its full window.
    pub fn admit(&self) {
        match &self.0 {
            Kind::Quic(quic) => quic.set_receive_window(CONNECTION_WINDOW_BYTES.into()),
            Kind::Tcp(tcp) => tcp.admit(),
        }
    }

    /// Over TCP the limit stays at [`CLIENT_STREAMS`](crate::CLIENT_STREAMS) or [`NODE_STREAMS`](crate::NODE_STREAMS).
    pub fn allow_streams(&self, count: u32) {
        if let Kind::Quic(quic) = &self.0 {
            quic.set_max_concurrent_bi_streams(count.into());
        }
    }

    /// This number grows with all that comes from the peer. A live peer that is sent bulk is not silent.
    pub fn heard(&self) -> u64 {
        match &self.0 {
            Kind::Quic(quic) => quic.stats().udp_rx.datagrams,
            Kind::Tcp(tcp) => tcp.heard(),
        }
    }

    /// Whether either side has closed it, or it has timed out.
    pub fn is_closed(&self) -> bool {
        match &self.0 {
            Kind::Quic(quic) => quic.close_reason().is_some(),
            Kind::Tcp(tcp) => tcp.is_closed(),
        }
    }

    /// Completes when it [is closed](Self::is_closed).
    pub async fn closed(&self) {
        match &self.0 {
            Kind::Quic(quic) => _ = quic.closed().await,
            Kind::Tcp(tcp) => tcp.closed().await,
        }
    }

    /// Closes it with all its streams, and drops what they have not yet sent. Only QUIC tells the peer the reason.
    pub fn close(&self, reason: &str) {
        match &self.0 {
            Kind::Quic(quic) => quic.close(0u8.into(), reason.as_bytes()),
            Kind::Tcp(tcp) => tcp.close(),
        }
    }

    /// Closes it, and waits until the goodbye has left, but not for QUIC's draining period after that.
    pub async fn leave(&self) {
        let Kind::Quic(quic) = &self.0 else {
            self.close("");
            return self.closed().await;
        };
        let sent = || quic.stats().udp_tx.datagrams;
        let (before, was_closed) = (sent(), self.is_closed());
        self.close("");
        for _ in 0..20 {
            tokio::task::yield_now().await;
            if was_closed || sent() > before {
                return;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
