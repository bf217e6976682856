//! A socket for which quinn keeps a smaller buffer.

use std::{
    io::{self, IoSliceMut},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use quinn::{
    AsyncUdpSocket, UdpPoller,
    udp::{RecvMeta, Transmit},
};

/// Large datagrams double the throughput on loopback and on jumbo-frame networks. quinn hands the
/// kernel ten at once, and all ten must fit in 64 KiB.
pub const MAX_DATAGRAM_BYTES: u16 = 6000;

/// quinn makes room for 64 of the largest datagrams in each read, which comes to 12 MB a socket. But the
/// kernel joins no more than 64 KiB of them.
#[derive(Debug)]
pub struct Socket(pub Arc<dyn AsyncUdpSocket>);

impl AsyncUdpSocket for Socket {
    fn max_receive_segments(&self) -> usize {
        self.0.max_receive_segments().min(usize::div_ceil(64 << 10, MAX_DATAGRAM_BYTES.into()))
    }

    fn max_transmit_segments(&self) -> usize {
        self.0.max_transmit_segments()
    }

    fn may_fragment(&self) -> bool {
        self.0.may_fragment()
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.0.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        self.0.try_send(transmit)
    }

    fn poll_recv(
        &self,
        context: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        self.0.poll_recv(context, buffers, meta)
    }
}
