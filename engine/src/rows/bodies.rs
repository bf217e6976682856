//! The row that holds a chunk's bodies: those, joined and perhaps compressed, and a byte that says how.
//!
//! It has no checksum, which would be made on the engine's thread. The store checks each value that it reads, and
//! the chunk's header has each body's checksum from its producer.

use bytes::Bytes;

use super::{error::StoreError, family::Family, settings::Compression};

/// The engine's thread compresses, so speed comes first.
const ZSTD_LEVEL: i32 = 1;

/// Bodies that compression does not make smaller are stored as they are.
pub(super) fn pack<'a>(bodies: impl Iterator<Item = &'a [u8]> + Clone, wanted: Compression) -> Bytes {
    let mut plain = Vec::with_capacity(bodies.clone().map(<[u8]>::len).sum::<usize>() + 1);
    bodies.for_each(|body| plain.extend_from_slice(body));
    let compressed = match wanted {
        Compression::None => None,
        Compression::Lz4 => Some(lz4_flex::compress(&plain)),
        Compression::Zstd => zstd::bulk::compress(&plain, ZSTD_LEVEL).ok(),
    };
    let (mut row, how) = match compressed {
        Some(compressed) if compressed.len() < plain.len() => (compressed, wanted),
        _ => (plain, Compression::None),
    };
    row.reserve_exact(1);
    row.push(how as u8);
    row.into()
}

/// Gives the bodies, which the chunk's header says have `length` bytes.
pub(super) fn unpack(key: &[u8], row: &Bytes, length: usize) -> Result<Bytes, StoreError> {
    let bodies =
        row.split_last().and_then(|(&how, stored)| match Compression::try_from(i32::from(how)).ok()? {
            Compression::None => Some(row.slice_ref(stored)),
            Compression::Lz4 => lz4_flex::decompress(stored, length).ok().map(Bytes::from),
            Compression::Zstd => zstd::bulk::decompress(stored, length).ok().map(Bytes::from),
        });
    let bodies = bodies.filter(|bodies| bodies.len() == length);
    bodies.ok_or_else(|| StoreError::in_row(Family::Bodies, key, "it is not what its header says"))
}

/// Gives the bodies of a row, unless they are compressed.
pub(super) fn plain(row: &Bytes) -> Option<Bytes> {
    row.strip_suffix(&[Compression::None as u8]).map(|bodies| row.slice_ref(bodies))
}
