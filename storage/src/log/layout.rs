//! How a segment and its frames are laid out. Numbers are big-endian, and checksums are CRC-32C.

use bytes::{Buf, BufMut};
use crc_fast::{CrcAlgorithm, Digest};

/// Every write starts and ends at a multiple of this, so none touches a sector that holds an earlier one.
pub const BLOCK: u64 = 4096;

const MAGIC: [u8; 8] = *b"popq log";
const ENDING: &str = ".seg";

/// Where a frame ends. The default is the start of an empty log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// Frames are numbered from 1, without gaps.
    pub frame: u64,
    pub segment: u64,
    pub end: u64,
}

/// Where a value lies, and its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub segment: u64,
    pub offset: u32,
    pub length: u32,
    pub checksum: u32,
}

pub fn segment_name(id: u64) -> String {
    format!("{id:010}{ENDING}")
}

pub fn segment_id(name: &str) -> Option<u64> {
    name.strip_suffix(ENDING)?.parse().ok().filter(|&id| segment_name(id) == name)
}

/// The first block of a segment.
#[derive(Clone, Copy)]
pub struct SegmentHeader {
    pub id: u64,
    /// A random number that goes into the checksums of its frames. So neither what the file held before, nor
    /// a body that looks like a frame, can pass for one.
    pub salt: u64,
    /// The segment that has the frame before its first. A segment that only keeps values has no frames.
    pub follows: Option<u64>,
}

impl SegmentHeader {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        [self.id, self.salt, self.follows.unwrap_or(u64::MAX)].into_iter().for_each(|n| bytes.put_u64(n));
        bytes.put_u32(crc_fast::crc32_iscsi(&bytes));
        bytes
    }

    pub fn decode(block: &[u8]) -> Option<Self> {
        let mut rest = block.strip_prefix(&MAGIC)?;
        let [id, salt, follows] = [(); 3].map(|()| rest.try_get_u64().ok());
        let header = Self { id: id?, salt: salt?, follows: follows.filter(|&id| id != u64::MAX) };
        block.starts_with(&header.encode()).then_some(header)
    }

    /// Starts a checksum that holds only for this offset of this segment.
    pub fn digest(&self, offset: u64) -> Digest {
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update([self.salt, offset].map(u64::to_be_bytes).as_flattened());
        digest
    }
}

/// A frame is this header, a payload, a checksum of both, and zeros up to the next block.
#[derive(Clone, Copy)]
pub struct FrameHeader {
    pub number: u64,
    /// The last frame that was durable when this one was written.
    pub synced: u64,
    pub payload_bytes: u32,
}

impl FrameHeader {
    pub const BYTES: usize = 24;
    const FIELD_BYTES: usize = Self::BYTES - size_of::<u32>();

    /// The size of the header, the payload and the checksum.
    pub fn frame_bytes(payload_bytes: u32) -> u64 {
        (Self::BYTES + size_of::<u32>()) as u64 + u64::from(payload_bytes)
    }

    pub fn encode(&self, mut digest: Digest) -> [u8; Self::BYTES] {
        let mut bytes = [0; Self::BYTES];
        let mut fields = &mut bytes[..];
        fields.put_u64(self.number);
        fields.put_u64(self.synced);
        fields.put_u32(self.payload_bytes);
        digest.update(&bytes[..Self::FIELD_BYTES]);
        (&mut bytes[Self::FIELD_BYTES..]).put_u32(digest.finalize() as u32);
        bytes
    }

    pub fn decode(bytes: &[u8], digest: Digest) -> Option<Self> {
        let mut fields = bytes.get(..Self::BYTES)?;
        let header =
            Self { number: fields.get_u64(), synced: fields.get_u64(), payload_bytes: fields.get_u32() };
        // Zeros are the usual content of a segment, so they must not pass even by chance.
        (header.synced < header.number && bytes.starts_with(&header.encode(digest))).then_some(header)
    }
}
