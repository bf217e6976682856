//! Reading frames from a stream.

use std::{io, time::Duration};

use bytes::Bytes;
use popq_protocol::frame::{self, FrameError, Tag};
use tokio::time::{Instant, timeout_at};

use crate::{limits::LEAST_BYTES_PER_SECOND, stream::Reader};

/// What comes before a frame's payload.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// The length of the payload.
    pub length: usize,
    /// A frame without a tag is the last of its stream.
    pub tag: Option<Tag>,
}

/// Why no frame was read. After any of these the stream is of no more use.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The peer wrote something else.
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// The rest of the frame did not come.
    #[error("the frame did not arrive in time")]
    Stalled,
    /// The stream or its connection broke.
    #[error(transparent)]
    Stream(#[from] io::Error),
}

impl Reader {
    /// Waits for the next frame, whose payload may have up to `limit` bytes.
    pub async fn header(&mut self, limit: usize) -> Result<Header, ReadError> {
        let (length, has_tag) = frame::parse_prefix(self.array().await?, limit)?;
        let tag = if has_tag { Some(Tag::from_be_bytes(self.array().await?)) } else { None };
        Ok(Header { length, tag })
    }

    /// Reads the `length` bytes that follow a header. It gives up if none comes for `patience`, or if
    /// they fall that far behind [`LEAST_BYTES_PER_SECOND`].
    pub async fn payload(&mut self, length: usize, patience: Duration) -> Result<Bytes, ReadError> {
        let (mut payload, mut began) = (Vec::with_capacity(length), None);
        loop {
            payload.extend_from_slice(&self.take(length - payload.len()));
            if payload.len() == length {
                return Ok(payload.into());
            }
            let (now, seconds) = (Instant::now(), 1 + (payload.len() / LEAST_BYTES_PER_SECOND) as u64);
            let on_pace_until = *began.get_or_insert(now) + Duration::from_secs(seconds);
            let more = timeout_at(on_pace_until.min(now) + patience, self.has_more()).await;
            more.map_err(|_| ReadError::Stalled)??.then_some(()).ok_or(FrameError::CutShort)?;
        }
    }

    async fn array<const N: usize>(&mut self) -> Result<[u8; N], ReadError> {
        let (mut array, mut filled) = ([0; N], 0);
        while filled < N {
            self.has_more().await?.then_some(()).ok_or(FrameError::CutShort)?;
            let part = self.take(N - filled);
            array[filled..filled + part.len()].copy_from_slice(&part);
            filled += part.len();
        }
        Ok(array)
    }
}
