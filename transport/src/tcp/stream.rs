//! The two halves of an HTTP/2 stream, made to behave as those of a QUIC stream do.

use std::{
    future::poll_fn,
    io,
    sync::Arc,
    task::{Poll, ready},
};

use bytes::Bytes;
use h2::{Reason, RecvStream, SendStream, client::ResponseFuture};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;

/// Streams take turns in pieces of this size.
pub const PIECE_BYTES: usize = 64 << 10;

/// Dropping it ends the stream after what was written.
pub struct Sending {
    stream: Arc<Mutex<SendStream<Bytes>>>,
    /// A stream that its peer has reset counts for as long as it is served.
    _place: Option<OwnedSemaphorePermit>,
}

pub enum Receiving {
    Asked(ResponseFuture),
    Open(RecvStream),
}

impl Sending {
    pub fn new(stream: SendStream<Bytes>, place: Option<OwnedSemaphorePermit>) -> Self {
        Self { stream: Arc::new(stream.into()), _place: place }
    }

    /// Takes from `bytes` as much as there is room for, once there is any.
    pub async fn write_some(&mut self, bytes: &mut Bytes) -> io::Result<()> {
        poll_fn(|context| {
            let mut stream = self.stream.lock();
            // What one stream reserves of the connection's window, the others wait for.
            stream.reserve_capacity(bytes.len().min(PIECE_BYTES));
            let room = match stream.capacity() {
                0 => ready!(stream.poll_capacity(context))
                    .ok_or(io::ErrorKind::BrokenPipe)?
                    .map_err(io::Error::other)?,
                room => room,
            };
            Poll::Ready(
                stream.send_data(bytes.split_to(room.min(bytes.len())), false).map_err(io::Error::other),
            )
        })
        .await
    }

    pub fn finish(&mut self) {
        let _ = self.stream.lock().send_data(Bytes::new(), true);
    }

    pub fn reset(&mut self) {
        self.stream.lock().send_reset(Reason::CANCEL);
    }

    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let stream = self.stream.clone();
        poll_fn(move |context| stream.lock().poll_reset(context).map(drop))
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        self.finish();
    }
}

impl Receiving {
    /// Gives `None` at the end of the stream.
    pub async fn chunk(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            match self {
                Self::Asked(response) => {
                    *self = Self::Open(response.await.map_err(io::Error::other)?.into_body())
                }
                Self::Open(stream) => {
                    let Some(chunk) = stream.data().await else { return Ok(None) };
                    let chunk = chunk.map_err(io::Error::other)?;
                    stream.flow_control().release_capacity(chunk.len()).map_err(io::Error::other)?;
                    if !chunk.is_empty() {
                        return Ok(Some(chunk));
                    }
                }
            }
        }
    }
}
