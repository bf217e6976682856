//! UDP sockets and QUIC's parameters.

mod socket;

use std::{
    io,
    net::{SocketAddr, UdpSocket},
    sync::Arc,
    time::Duration,
};

use quinn::{
    AckFrequencyConfig, Endpoint, EndpointConfig, MtuDiscoveryConfig, Runtime, ServerConfig, TokioRuntime,
    TransportConfig,
};
use socket::{MAX_DATAGRAM_BYTES, Socket};

use crate::limits::{CONNECTION_WINDOW_BYTES, IDLE_TIMEOUT, STREAM_WINDOW_BYTES};

/// The size of the buffers that a socket asks for.
pub const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// A lost packet with none behind it is sent again only after a round trip and this. QUIC's default is 25 ms.
const MAX_ACK_DELAY: Duration = Duration::from_millis(5);

/// The parameters of a connection on which the peer may have `peer_streams` open.
pub fn parameters(peer_streams: u32) -> TransportConfig {
    let (mut probe, mut acks) = (MtuDiscoveryConfig::default(), AckFrequencyConfig::default());
    probe.upper_bound(MAX_DATAGRAM_BYTES);
    // A gap is reported at once, as it is without these settings.
    acks.max_ack_delay(Some(MAX_ACK_DELAY)).reordering_threshold(1u8.into());
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(peer_streams.into())
        .max_concurrent_uni_streams(0u8.into())
        .datagram_receive_buffer_size(None)
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .receive_window(CONNECTION_WINDOW_BYTES.into())
        .send_window(CONNECTION_WINDOW_BYTES.into())
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok())
        .initial_rtt(Duration::from_millis(100))
        .ack_frequency_config(Some(acks))
        .mtu_discovery_config(Some(probe));
    config
}

/// Binds a socket, and asks for large buffers.
pub fn bind(addr: SocketAddr) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind(addr)?;
    // The system may refuse. That costs speed and nothing else.
    let options = socket2::SockRef::from(&socket);
    let _ = options.set_recv_buffer_size(SOCKET_BUFFER_BYTES);
    let _ = options.set_send_buffer_size(SOCKET_BUFFER_BYTES);
    Ok(socket)
}

/// Makes an endpoint, which accepts connections if `server` is given. Needs a tokio runtime.
pub fn endpoint(
    socket: UdpSocket,
    mut config: EndpointConfig,
    server: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    config.max_udp_payload_size(MAX_DATAGRAM_BYTES).map_err(io::Error::other)?;
    let socket = Arc::new(Socket(TokioRuntime.wrap_udp_socket(socket)?));
    Endpoint::new_with_abstract_socket(config, server, socket, Arc::new(TokioRuntime))
}
