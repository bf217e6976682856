//! The values of a chunk's two rows: their checksums, and the row that holds its bodies.
//!
//! That row has the bodies, joined and perhaps compressed, a byte that says how, and a checksum.

use bytes::{BufMut, Bytes};

use super::{error::StoreError, family::Family, settings::Compression};

const TRAILER_BYTES: usize = 1 + size_of::<u32>();
/// The engine's thread compresses, so speed comes first.
const ZSTD_LEVEL: i32 = 1;

/// Makes a value of either row: the payload, and then its CRC-32C.
pub fn with_checksum(mut payload: Vec<u8>) -> Bytes {
    let checksum = crc_fast::crc32_iscsi(&payload);
    payload.reserve_exact(size_of::<u32>());
    payload.put_u32(checksum);
    payload.into()
}

/// Gives the payload of a value of either row.
pub fn verified(family: Family, key: &[u8], value: &Bytes) -> Result<Bytes, StoreError> {
    match value.split_last_chunk() {
        Some((payload, &checksum)) if crc_fast::crc32_iscsi(payload) == u32::from_be_bytes(checksum) => {
            Ok(value.slice(..payload.len()))
        }
        _ => Err(StoreError::in_row(family, key, "its checksum does not match")),
    }
}

/// Bodies that compression does not make smaller are stored as they are.
pub(super) fn pack<'a>(bodies: impl Iterator<Item = &'a [u8]> + Clone, wanted: Compression) -> Bytes {
    let mut plain = Vec::with_capacity(bodies.clone().map(<[u8]>::len).sum::<usize>() + TRAILER_BYTES);
    bodies.for_each(|body| plain.extend_from_slice(body));
    let compressed = match wanted {
        Compression::None => None,
        Compression::Lz4 => Some(lz4_flex::compress(&plain)),
        Compression::Zstd => zstd::bulk::compress(&plain, ZSTD_LEVEL).ok(),
    };
    let (mut payload, how) = match compressed {
        Some(compressed) if compressed.len() < plain.len() => (compressed, wanted),
        _ => (plain, Compression::None),
    };
    payload.push(how as u8);
    with_checksum(payload)
}

/// Gives the bodies, which the chunk's header says have `length` bytes.
pub(super) fn unpack(key: &[u8], value: &Bytes, length: usize) -> Result<Bytes, StoreError> {
    let payload = verified(Family::Bodies, key, value)?;
    let bodies =
        payload.split_last().and_then(|(&how, stored)| match Compression::try_from(i32::from(how)).ok()? {
            Compression::None => Some(payload.slice_ref(stored)),
            Compression::Lz4 => lz4_flex::decompress(stored, length).ok().map(Bytes::from),
            Compression::Zstd => zstd::bulk::decompress(stored, length).ok().map(Bytes::from),
        });
    let bodies = bodies.filter(|bodies| bodies.len() == length);
    bodies.ok_or_else(|| StoreError::in_row(Family::Bodies, key, "it is not what its header says"))
}

/// Gives the bodies of a row that has never left memory, unless they are compressed.
pub(super) fn plain(value: &Bytes) -> Option<Bytes> {
    let length = value.len() - TRAILER_BYTES;
    (value[length] == Compression::None as u8).then(|| value.slice(..length))
}
