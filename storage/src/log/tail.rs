//! Appending frames.

use std::{
    io::{self, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use popq_engine::rows::StoreError;

use super::{
    blocks::{Aligned, BlockWriter},
    confirmed::Confirmed,
    files::{Via, cannot},
    layout::{BLOCK, FrameHeader, Position, segment_name},
    segments::{NewSegment, Segments},
};

/// Segments start at this size and grow with the load, so that an idle broker takes little room.
pub const LEAST_SEGMENT_BYTES: u64 = 1 << 20;
/// A segment that fills sooner is followed by a larger one, and one that takes ten times as long by a smaller.
const FILLS_IN: Duration = Duration::from_secs(4);
/// The first write to a block also changes the file's extents, which makes its sync slower. So a frame of up to
/// this size that meets such blocks brings zeros for the next ones. For larger frames that would cost more than it saves.
const SMALL_FRAME_BYTES: u64 = 16 << 10;
const ZEROS_BYTES: u64 = 256 << 10;
/// A place has 32 bits for its offset.
const MAX_PAYLOAD_BYTES: u32 = 1 << 31;

/// The end of the log. It never writes to a segment from before it was made.
pub struct Tail {
    segments: Arc<Segments>,
    confirmed: Arc<Confirmed>,
    most_segment_bytes: u64,
    next_segment_bytes: u64,
    active: Option<Active>,
    last: Position,
    buffer: Aligned,
    /// A write has failed, so the segment may hold a part of a frame, or all of it.
    failure: Option<StoreError>,
}

struct Active {
    segment: NewSegment,
    end: u64,
    since: Instant,
}

impl Tail {
    /// Goes on after the frame `last`.
    pub fn new(
        segments: Arc<Segments>,
        confirmed: Arc<Confirmed>,
        last: Position,
        most_segment_bytes: u64,
    ) -> Self {
        Self {
            segments,
            confirmed,
            most_segment_bytes,
            next_segment_bytes: LEAST_SEGMENT_BYTES.min(most_segment_bytes),
            active: None,
            last,
            buffer: Aligned::for_writing(),
            failure: None,
        }
    }

    pub fn last(&self) -> Position {
        self.last
    }

    /// The length of the segment that is being filled.
    pub fn active_bytes(&self) -> u64 {
        self.active.as_ref().map_or(0, |active| active.segment.length)
    }

    /// Appends a frame whose payload `fill` writes. Gives where in [its segment](Self::last) the payload starts.
    /// After an error the frame is stored whole or not at all, and no other is taken.
    pub fn append(
        &mut self,
        payload_bytes: usize,
        syncs: bool,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<u64, StoreError> {
        self.failure.clone().map_or_else(|| self.confirmed.check(), Err)?;
        let payload_bytes = u32::try_from(payload_bytes).ok().filter(|&bytes| bytes <= MAX_PAYLOAD_BYTES);
        let payload_bytes =
            payload_bytes.ok_or_else(|| StoreError::Failed("a commit is over 2 GiB".into()))?;
        let appended = self.write(payload_bytes, syncs, fill);
        appended.inspect_err(|error| self.fail(error))
    }

    /// Takes no more frames, as when the last has not reached the tables.
    pub fn fail(&mut self, error: &StoreError) {
        self.failure = Some(error.clone());
    }

    fn write(
        &mut self,
        payload_bytes: u32,
        syncs: bool,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<u64, StoreError> {
        let bytes = FrameHeader::frame_bytes(payload_bytes).next_multiple_of(BLOCK);
        let active = self.segment_for(bytes)?;
        let Active { segment, end, .. } = self.active.insert(active);
        let start = std::mem::replace(end, *end + bytes);
        let needs_zeros = syncs && bytes <= SMALL_FRAME_BYTES && *end > segment.used_blocks_end;
        let written_end = if needs_zeros { segment.length.min(start + ZEROS_BYTES) } else { *end };
        segment.used_blocks_end = segment.used_blocks_end.max(written_end);

        let frame = Position { frame: self.last.frame + 1, segment: segment.header.id, end: *end };
        let header = FrameHeader { number: frame.frame, synced: self.confirmed.synced(), payload_bytes };
        let (digest, via) = (segment.header.digest(start), if syncs { Via::Device } else { Via::Cache });
        let mut writer = BlockWriter::new(&*segment.file, via, &mut self.buffer, start, digest);
        writer
            .write_all(&header.encode(digest))
            .and_then(|()| fill(&mut writer))
            .and_then(|()| writer.finish(written_end))
            .map_err(|error| cannot("write", &segment_name(frame.segment))(error))?;
        self.confirmed.note_written(&segment.file, frame);
        if syncs {
            self.confirmed.sync_frames()?;
        }
        self.last = frame;
        Ok(start + FrameHeader::BYTES as u64)
    }

    /// Takes the active segment if it has room, or else begins the next.
    fn segment_for(&mut self, frame_bytes: u64) -> Result<Active, StoreError> {
        match self.active.take() {
            Some(active) if active.end + frame_bytes <= active.segment.length => return Ok(active),
            Some(full) => {
                let bytes = match full.since.elapsed() {
                    time if time < FILLS_IN => 4 * self.next_segment_bytes,
                    time if time > 10 * FILLS_IN => self.next_segment_bytes / 4,
                    _ => self.next_segment_bytes,
                };
                self.resize(bytes);
                self.leave(full)?;
            }
            None => {}
        }
        let segment = self.segments.begin(self.last.segment, BLOCK + frame_bytes, self.next_segment_bytes)?;
        Ok(Active { segment, end: BLOCK, since: Instant::now() })
    }

    fn resize(&mut self, bytes: u64) {
        self.next_segment_bytes =
            bytes.max(LEAST_SEGMENT_BYTES).min(self.most_segment_bytes).next_multiple_of(BLOCK);
    }

    /// Makes all frames durable, and ends the active segment. The next one is small.
    pub fn seal(&mut self) -> Result<(), StoreError> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.resize(0);
        let sealed = self.active.take().map_or(Ok(()), |active| self.leave(active));
        sealed.inspect_err(|error| self.fail(error))
    }

    /// A segment is durable before the next is written, so a frame there vouches for all of this one.
    fn leave(&self, Active { segment, end, .. }: Active) -> Result<(), StoreError> {
        self.confirmed.sync_frames()?;
        if end < segment.length {
            segment.file.truncate(end).map_err(cannot("trim", &segment_name(segment.header.id)))?;
        }
        Ok(())
    }
}
