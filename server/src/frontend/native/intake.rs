//! Reading requests within the budget.
//!
//! What waits unread in the transport's buffers is memory too. So a request that finds no room is dropped,
//! and keeps only its place in line. When its turn comes its client is told to send it again, and
//! the room is kept for it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use popq_protocol::{
    frame::{self, FrameError},
    limits,
    wire::{self, Code, Refusal, request::Call, settlement::Action},
};
use popq_transport::{Header, ReadError, Reader, SMALL_FRAME_BYTES};
use tokio::time::{Instant, sleep, timeout};

use super::shared::STALL;
use crate::admission::{Budget, Claim, FREE_BYTES};

/// Longer than a client pauses between tries.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// A request may take this much beyond its claim while it is decoded, which each thread does for one at a time.
/// Few need more, and only those are decoded again, once they have claimed it.
const DECODING_BYTES: usize = 2 << 20;

/// The intake of one connection.
#[derive(Default)]
pub struct Intake {
    kept: Arc<Mutex<Vec<Kept>>>,
}

pub struct Taken {
    pub request: wire::Request,
    /// It is to be held until the request is answered.
    _memory: Option<Claim>,
}

pub enum Untaken {
    Refused(Refusal),
    NoRoom(NoRoom),
}

pub struct NoRoom {
    /// The frame's length, by which the repeated request is recognised.
    length: usize,
    /// The memory that the request needs.
    bytes: usize,
}

struct Kept {
    length: usize,
    bytes: usize,
    until: Instant,
    claim: Claim,
}

impl From<NoRoom> for Untaken {
    fn from(wanted: NoRoom) -> Self {
        Self::NoRoom(wanted)
    }
}

impl From<FrameError> for Untaken {
    fn from(error: FrameError) -> Self {
        ReadError::from(error).into()
    }
}

impl From<ReadError> for Untaken {
    fn from(error: ReadError) -> Self {
        Self::Refused(refusal(error))
    }
}

impl Intake {
    /// Reads the payload that follows `header`. After the outer error the stream is in the middle of a frame.
    pub async fn read(
        &self,
        reader: &mut Reader,
        Header { length, tag }: Header,
        budget: &Budget,
    ) -> Result<Result<Box<Taken>, Untaken>, Untaken> {
        if tag.is_some() {
            limits::at_most("the size of a tagged request in bytes", length, SMALL_FRAME_BYTES)
                .map_err(Untaken::Refused)?;
        }
        let kept = self.take_kept(length);
        let reading = match length {
            _ if kept.is_some() || length <= FREE_BYTES => None,
            ..=SMALL_FRAME_BYTES => Some(budget.small_requests.claim(length).await),
            _ => Some(budget.requests.try_claim(length).ok_or(NoRoom { length, bytes: length })?),
        };
        Ok(Self::decode(reader.payload(length, STALL).await?, kept, reading, budget))
    }

    /// `reading` is what was claimed for the payload, unless room was `kept` for it.
    fn decode(
        payload: Bytes,
        kept: Option<Kept>,
        reading: Option<Claim>,
        budget: &Budget,
    ) -> Result<Box<Taken>, Untaken> {
        let (length, is_small) = (payload.len(), payload.len() <= SMALL_FRAME_BYTES);
        // The budget has room for a request to double.
        let allowance = 2 * kept.as_ref().map_or(length, |kept| kept.bytes) + DECODING_BYTES;
        let (request, weight) = match frame::decode_request(payload.clone(), allowance) {
            Ok((request, weight)) => (Some(checked(request, length)?), weight),
            Err(FrameError::TooHeavy { bytes }) => (None, bytes),
            Err(error) => return Err(error.into()),
        };
        let bytes = length.max(weight / 2);
        let is_light_settle = || bytes <= 4 * length && request.as_ref().is_some_and(only_settles);
        let memory = match kept {
            Some(kept) if kept.bytes >= bytes => Some(kept.claim),
            _ if is_small && (bytes <= FREE_BYTES || is_light_settle()) => reading,
            None if !is_small && bytes == length => reading,
            less => {
                drop((less, reading));
                Some(budget.requests.try_claim(bytes).ok_or(NoRoom { length, bytes })?)
            }
        };
        let request = match request {
            Some(request) => request,
            None => checked(frame::decode_request(payload, weight)?.0, length)?,
        };
        Ok(Box::new(Taken { request, _memory: memory }))
    }

    /// Waits for room, and gives the answer that asks for the request again.
    pub async fn keep_room(&self, NoRoom { length, bytes }: NoRoom, budget: &Budget) -> Refusal {
        let claim = budget.requests.claim(bytes).await;
        let kept = self.kept.clone();
        kept.lock().push(Kept { length, bytes, until: Instant::now() + KEPT_FOR, claim });
        tokio::spawn(async move {
            sleep(KEPT_FOR).await;
            kept.lock().retain(|kept| kept.until > Instant::now());
        });
        Refusal::new(Code::Unavailable, "the broker gets requests faster than it can write them")
    }

    fn take_kept(&self, length: usize) -> Option<Kept> {
        let mut kept = self.kept.lock();
        let index = kept.iter().position(|kept| kept.length == length)?;
        Some(kept.remove(index))
    }
}

/// A request from a connection that has no budget yet.
pub async fn read_first(reader: &mut Reader, limit: usize) -> Result<wire::Request, Refusal> {
    let Header { length, tag: None } = in_time(reader.header(limit)).await? else {
        return Err(Refusal::new(Code::Invalid, "a connection's first request must have no tag"));
    };
    let payload = reader.payload(length, STALL).await.map_err(refusal)?;
    frame::decode_request(payload, DECODING_BYTES)
        .map(|(request, _)| request)
        .map_err(|error| refusal(error.into()))
}

/// A stream may be idle between its frames, but not before the first.
pub async fn await_first_frame(reader: &mut Reader) -> Result<(), Refusal> {
    in_time(async { Ok(reader.has_more().await?.then_some(()).ok_or(FrameError::CutShort)?) }).await
}

/// Reads a header that has begun to come.
pub async fn read_header(reader: &mut Reader) -> Result<Header, Refusal> {
    in_time(reader.header(limits::MAX_FRAME_BYTES)).await
}

async fn in_time<T>(read: impl Future<Output = Result<T, ReadError>>) -> Result<T, Refusal> {
    timeout(STALL, read).await.unwrap_or(Err(ReadError::Stalled)).map_err(refusal)
}

/// A pop or a wait would hold its memory for as long as it waits. A pop with acks does not wait.
fn checked(request: wire::Request, length: usize) -> Result<wire::Request, Untaken> {
    if let Some(Call::Pop(pop)) = &request.call {
        limits::at_most("the size of a pop in bytes, beside its acks", length - pop.acks.len(), FREE_BYTES)
            .map_err(Untaken::Refused)?;
    }
    if let Some(Call::Wait(_)) = &request.call {
        limits::at_most("the size of a wait in bytes", length, FREE_BYTES).map_err(Untaken::Refused)?;
    }
    Ok(request)
}

fn only_settles(request: &wire::Request) -> bool {
    let sends = |settlement: &wire::Settlement| matches!(&settlement.action, Some(Action::Ack(ack)) if *ack != wire::Ack::default());
    match &request.call {
        Some(Call::Settle(settle)) => !settle.settlements.iter().any(sends),
        Some(Call::Pop(pop)) => !pop.acks.is_empty(),
        _ => false,
    }
}

fn refusal(error: ReadError) -> Refusal {
    let code = match error {
        ReadError::Frame(FrameError::TooLarge { .. } | FrameError::TooMany { .. }) => Code::Limit,
        ReadError::Frame(_) => Code::Invalid,
        ReadError::Stalled | ReadError::Stream(_) => Code::Unavailable,
    };
    Refusal::new(code, error.to_string())
}
