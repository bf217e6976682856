//! The socket under TLS. It counts what passes, and reads ahead.

use std::{
    io::{self, IoSlice},
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::Notify,
};

/// rustls asks for 4 KiB at a time, each of which would be a system call.
const READ_BYTES: usize = 64 << 10;
/// The kernel would otherwise queue megabytes of a large frame, and a small one would wait behind them.
#[cfg(target_os = "linux")]
const MOST_UNSENT_BYTES: u32 = 128 << 10;

pub struct Socket {
    stream: TcpStream,
    /// What was read and not yet asked for. An idle connection has no buffer.
    ahead: BytesMut,
    pub traffic: Arc<Traffic>,
}

#[derive(Default)]
pub struct Traffic {
    pub received_bytes: AtomicU64,
    /// What has been received since the last write.
    pub unanswered_bytes: AtomicU64,
    pub has_received: Notify,
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        // A sandbox may not know the option.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(MOST_UNSENT_BYTES);
        Ok(Self { stream, ahead: BytesMut::new(), traffic: Arc::default() })
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, to: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            self.ahead = BytesMut::new();
            ready!(self.stream.poll_read_ready(context))?;
            let mut ahead = BytesMut::with_capacity(READ_BYTES);
            let count = ready!(pin!(self.stream.read_buf(&mut ahead)).poll(context))? as u64;
            self.ahead = ahead;
            self.traffic.received_bytes.fetch_add(count, Relaxed);
            self.traffic.unanswered_bytes.fetch_add(count, Relaxed);
            self.traffic.has_received.notify_one();
        }
        let count = to.remaining().min(self.ahead.len());
        to.put_slice(&self.ahead[..count]);
        self.ahead.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.traffic.unanswered_bytes.store(0, Relaxed);
        match parts {
            // This call passes fewer layers of the kernel.
            [one] => Pin::new(&mut self.stream).poll_write(context, one),
            _ => Pin::new(&mut self.stream).poll_write_vectored(context, parts),
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
