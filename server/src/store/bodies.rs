//! The row of a run's bodies: the bodies, joined and perhaps compressed, a byte that says how, and a checksum.

use bytes::Bytes;
use popq_protocol::wire::Compression;

use super::{Family, StoreError, rows};

const TRAILER_BYTES: usize = 1 + size_of::<u32>();
/// The engine's thread compresses, so speed comes first.
const ZSTD_LEVEL: i32 = 1;

/// Bodies that compression does not make smaller are stored as they are.
pub fn pack<'a>(bodies: impl Iterator<Item = &'a [u8]> + Clone, wanted: Compression) -> Bytes {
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
    rows::with_checksum(payload)
}

/// The bodies, which the header says have `length` bytes.
pub fn unpack(key: &[u8], value: &Bytes, length: usize) -> Result<Bytes, StoreError> {
    let payload = rows::verified(key, value)?;
    let bodies =
        payload.split_last().and_then(|(&how, stored)| match Compression::try_from(i32::from(how)).ok()? {
            Compression::None => Some(payload.slice_ref(stored)),
            Compression::Lz4 => lz4_flex::decompress(stored, length).ok().map(Bytes::from),
            Compression::Zstd => zstd::bulk::decompress(stored, length).ok().map(Bytes::from),
        });
    let bodies = bodies.filter(|bodies| bodies.len() == length);
    bodies.ok_or_else(|| rows::damaged(Family::Messages, key, "it is not what its header says"))
}

/// The bodies of a row that has never left memory, unless they are compressed.
pub fn plain(value: &Bytes) -> Option<Bytes> {
    let length = value.len() - TRAILER_BYTES;
    (value[length] == Compression::None as u8).then(|| value.slice(..length))
}
