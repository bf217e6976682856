//! What any damage to the commit log must not be able to do.

use std::sync::Arc;

use popq_engine::rows::StoreError;
use popq_storage::{
    Change, Table,
    log::{Confirmed, Folder, MemoryFolder, Position, Segments, Tail, replay},
};

const FRAMES: u8 = 12;
/// An edit is its kind, a file, a block of that, two offsets in the block, and a byte.
const EDIT_BYTES: usize = 6;

fn payload(number: u8) -> Vec<u8> {
    let mut bytes = Vec::new();
    Change::put(Table::Raft, &[number], &vec![number; 700 * usize::from(number)]).append_to(&mut bytes);
    bytes
}

pub fn samples() -> Vec<Vec<u8>> {
    let edits = (0..6).flat_map(|kind| (0..5).map(move |file| vec![kind, file, kind % 3, 0, 17, 1]));
    edits.chain([payload(0), payload(1)]).collect()
}

/// The input is decoded as changes, and is also a list of edits to a log. That log is then read whole, or up to
/// damage that is reported.
pub fn check(input: &[u8]) {
    if let Ok(changes) = Change::decode_all(input) {
        assert_eq!(changes.iter().map(Change::encoded_bytes).sum::<usize>(), input.len());
    }
    let folder = confirmed_log().expect("memory does not fail");
    input.as_chunks().0.iter().take(16).for_each(|&edit| damage(&folder, edit));
    let mut frames = 0;
    let replayed = replay(&folder, Position::default(), |frame| {
        assert!(
            frames < FRAMES && frame.payload == payload(frames),
            "frame {frames} is not what was written"
        );
        frames += 1;
        Ok(())
    });
    assert!(
        matches!((&replayed, frames), (Ok(_), FRAMES) | (Err(StoreError::Damaged(_)), _)),
        "{replayed:?}"
    );
}

fn confirmed_log() -> Result<MemoryFolder, StoreError> {
    let folder = MemoryFolder::default();
    let confirmed = Arc::new(Confirmed::create(&folder, Position::default())?);
    let segments = Arc::new(Segments::new(Arc::new(folder.clone()))?);
    let mut tail = Tail::new(segments, confirmed, Position::default(), 24 << 10);
    for payload in (0..FRAMES).map(payload) {
        tail.append(payload.len(), true, |frame| frame.write_all(&payload))?;
    }
    Ok(folder)
}

fn damage(folder: &MemoryFolder, [kind, file, block, high, low, byte]: [u8; EDIT_BYTES]) {
    let names = folder.list().unwrap_or_default();
    let name = |number: u8| names.get(usize::from(number) % names.len().max(1));
    let (Some(name), Some(other)) = (name(file), name(byte)) else { return };
    let source = folder.edit(other, |bytes| bytes.clone()).unwrap_or_default();
    let (block, within) =
        (usize::from(block % 8) * 4096, usize::from(u16::from_be_bytes([high, low]) % 4096));
    match kind % 6 {
        0 => drop(folder.remove(name)),
        1 => drop(folder.rename(name, other)),
        kind => drop(folder.edit(name, |bytes| match kind {
            2 => bytes.resize(block + within, byte),
            3 => bytes.iter_mut().skip(block + within).take(1).for_each(|found| *found ^= byte),
            4 => bytes.iter_mut().skip(block).take(within).for_each(|found| *found = byte),
            // A block is written to the wrong place.
            _ => {
                let moved = source.iter().skip(usize::from(low % 8) * 4096).take(4096);
                bytes.iter_mut().skip(block).zip(moved).for_each(|(found, &moved)| *found = moved);
            }
        })),
    }
}
