//! The two halves of a stream, whatever carries it.

use std::{
    io,
    pin::pin,
    task::{Context, Waker},
};

use bytes::Bytes;

use crate::tcp;

/// Dropping it ends the stream after what was written.
pub struct Writer(Sink);

/// Dropping it discards the rest of the stream.
pub struct Reader {
    source: Source,
    /// What has come and is not yet taken.
    rest: Bytes,
}

enum Sink {
    Quic(quinn::SendStream),
    Tcp(tcp::Sending),
}

enum Source {
    Quic(quinn::RecvStream),
    Tcp(tcp::Receiving),
}

pub fn of_quic((send, recv): (quinn::SendStream, quinn::RecvStream)) -> (Writer, Reader) {
    (Writer(Sink::Quic(send)), Reader { source: Source::Quic(recv), rest: Bytes::new() })
}

pub fn of_tcp((send, recv): (tcp::Sending, tcp::Receiving)) -> (Writer, Reader) {
    (Writer(Sink::Tcp(send)), Reader { source: Source::Tcp(recv), rest: Bytes::new() })
}

impl Writer {
    /// Takes from `bytes`, which must not be empty, as much as there is room for. It is safe to cancel.
    pub async fn write_some(&mut self, bytes: &mut Bytes) -> io::Result<()> {
        match &mut self.0 {
            Sink::Quic(stream) => Ok(stream.write_chunks(std::slice::from_mut(bytes)).await.map(drop)?),
            Sink::Tcp(stream) => stream.write_some(bytes).await,
        }
    }

    /// If this is cancelled, a part of the bytes may have been written.
    pub async fn write(&mut self, mut bytes: Bytes) -> io::Result<()> {
        while !bytes.is_empty() {
            self.write_some(&mut bytes).await?;
        }
        Ok(())
    }

    /// Ends the stream after what was written.
    pub fn finish(&mut self) {
        match &mut self.0 {
            Sink::Quic(stream) => _ = stream.finish(),
            Sink::Tcp(stream) => stream.finish(),
        }
    }

    /// Abandons the stream with what it has not yet sent.
    pub fn reset(&mut self) {
        match &mut self.0 {
            Sink::Quic(stream) => _ = stream.reset(0u8.into()),
            Sink::Tcp(stream) => stream.reset(),
        }
    }

    /// Streams with a higher priority go first. Over TCP all take turns.
    pub fn set_priority(&mut self, priority: i32) {
        if let Sink::Quic(stream) = &self.0 {
            let _ = stream.set_priority(priority);
        }
    }

    /// Completes when the peer no longer reads. Over TCP it must not run beside a write, since the stream keeps one
    /// waker for both, and it never completes once both sides have ended the stream.
    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let stopped = match &self.0 {
            Sink::Quic(stream) => Ok(stream.stopped()),
            Sink::Tcp(stream) => Err(stream.stopped()),
        };
        async move {
            match stopped {
                Ok(quic) => _ = quic.await,
                Err(tcp) => tcp.await,
            }
        }
    }
}

impl Reader {
    /// Waits until there is something to take, and gives false at the end of the stream. It is safe to cancel.
    pub async fn has_more(&mut self) -> io::Result<bool> {
        if self.rest.is_empty() {
            // Or an idle stream would keep the buffer that its last bytes came in.
            self.rest = Bytes::new();
            let chunk = match &mut self.source {
                Source::Quic(stream) => stream.read_chunk(usize::MAX, true).await?.map(|chunk| chunk.bytes),
                Source::Tcp(stream) => stream.chunk().await?,
            };
            self.rest = chunk.unwrap_or_default();
        }
        Ok(!self.rest.is_empty())
    }

    /// Takes up to `most` of the bytes that [have come](Self::has_more).
    pub fn take(&mut self, most: usize) -> Bytes {
        self.rest.split_to(most.min(self.rest.len()))
    }
}

impl Drop for Reader {
    /// Reading the stream's end first, if that has come, spares the peer a STOP_SENDING.
    fn drop(&mut self) {
        if let Source::Quic(stream) = &mut self.source {
            let _ = pin!(stream.read_chunk(1, true)).poll(&mut Context::from_waker(Waker::noop()));
        }
    }
}
