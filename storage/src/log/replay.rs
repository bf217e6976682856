//! Reading the frames after a position, and telling a torn end from damage.

use std::sync::Arc;

use bytes::Bytes;
use popq_engine::rows::StoreError;

use super::{
    confirmed::Confirmed,
    files::{File, Folder, Via, cannot, open_existing},
    layout::{BLOCK, FrameHeader, Position, SegmentHeader, segment_name},
    segments,
};

/// The least that is read at a time.
const WINDOW_BYTES: u64 = 2 << 20;

pub struct Frame {
    pub position: Position,
    /// Where in its segment the payload starts.
    pub payload_offset: u64,
    pub payload: Bytes,
}

/// Visits the frames that follow `last`, and gives the position of the log's end. It changes nothing.
///
/// The first frame that cannot be read is the end, unless a later frame or the side file says that it was durable.
pub fn replay(
    folder: &dyn Folder,
    mut last: Position,
    mut visit: impl FnMut(Frame) -> Result<(), StoreError>,
) -> Result<Position, StoreError> {
    let first = last.segment;
    for id in segments::ids(folder)?.into_iter().filter(|&id| id >= first) {
        let mut segment = Reader::open(folder, id)?;
        let Some(follows) = segment.header.follows else { continue };
        let mut offset = if id == first { last.end } else { BLOCK };
        while let Some(frame) =
            segment.frame_at(offset)?.filter(|frame| frame.position.frame == last.frame + 1)
        {
            (last, offset) = (frame.position, frame.position.end);
            visit(frame)?;
        }
        for later in (offset..segment.length).step_by(BLOCK as usize) {
            if let Some(header) = segment.header_at(later)?.filter(|header| header.synced > last.frame) {
                return Err(lost(last, header.synced, if later == BLOCK { follows } else { id }));
            }
        }
    }
    match Confirmed::read(folder)? {
        (confirmed, segment) if confirmed > last.frame => Err(lost(last, confirmed, segment)),
        _ => Ok(last),
    }
}

fn lost(last: Position, confirmed: u64, segment: u64) -> StoreError {
    StoreError::Damaged(format!(
        "commits {} to {confirmed} were confirmed and are missing: its file {} is damaged, cut short or deleted",
        last.frame + 1,
        segment_name(segment)
    ))
}

struct Reader {
    name: String,
    file: Arc<dyn File>,
    length: u64,
    header: SegmentHeader,
    /// What was read last, and its offset.
    window: (u64, Bytes),
}

impl Reader {
    /// What a killed process wrote may not be durable, and after a failed sync the cache may show what the disk
    /// lacks. So the segment is synced, and then read from the device.
    fn open(folder: &dyn Folder, id: u64) -> Result<Self, StoreError> {
        let name = segment_name(id);
        let file = open_existing(folder, &name)?;
        let start =
            file.sync_all().and_then(|()| Ok((file.length()?, file.read(0, BLOCK as usize, Via::Device)?)));
        let (length, block) = start.map_err(cannot("read", &name))?;
        match SegmentHeader::decode(&block).filter(|header| header.id == id) {
            Some(header) => Ok(Self { name, file, length, header, window: (0, block) }),
            None => Err(StoreError::Damaged(format!("the header of its file {name} is damaged"))),
        }
    }

    /// Gives `None` if the file ends before.
    fn bytes(&mut self, offset: u64, length: u64) -> Result<Option<Bytes>, StoreError> {
        if offset.saturating_add(length) > self.length {
            return Ok(None);
        }
        let (start, window) = &mut self.window;
        if offset < *start || offset + length > *start + window.len() as u64 {
            let wanted = length.max(WINDOW_BYTES).min(self.length - offset) as usize;
            *window = self.file.read(offset, wanted, Via::Device).map_err(cannot("read", &self.name))?;
            *start = offset;
        }
        let within = (offset - *start) as usize..(offset + length - *start) as usize;
        Ok((within.end <= window.len()).then(|| window.slice(within)))
    }

    fn header_at(&mut self, offset: u64) -> Result<Option<FrameHeader>, StoreError> {
        let bytes = self.bytes(offset, FrameHeader::BYTES as u64)?;
        Ok(bytes.and_then(|bytes| FrameHeader::decode(&bytes, self.header.digest(offset))))
    }

    /// Gives the frame that starts there, if it is whole.
    fn frame_at(&mut self, offset: u64) -> Result<Option<Frame>, StoreError> {
        let Some(header) = self.header_at(offset)? else { return Ok(None) };
        let length = FrameHeader::frame_bytes(header.payload_bytes);
        let padded = length.next_multiple_of(BLOCK);
        let Some(bytes) = self.bytes(offset, padded)? else { return Ok(None) };
        let (summed, mut digest) = (length as usize - size_of::<u32>(), self.header.digest(offset));
        digest.update(&bytes[..summed]);
        Ok(bytes[summed..].starts_with(&(digest.finalize() as u32).to_be_bytes()).then(|| Frame {
            position: Position { frame: header.number, segment: self.header.id, end: offset + padded },
            payload_offset: offset + FrameHeader::BYTES as u64,
            payload: bytes.slice(FrameHeader::BYTES..summed),
        }))
    }
}
