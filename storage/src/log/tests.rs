//! The log on a file system that fails, loses power and is damaged.

use std::sync::Arc;

use bytes::Bytes;
use popq_engine::rows::StoreError;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

const SEGMENT_BYTES: u64 = 64 << 10;

struct Log {
    segments: Arc<Segments>,
    confirmed: Arc<Confirmed>,
    tail: Tail,
}

fn new_folder() -> MemoryFolder {
    let folder = MemoryFolder::default();
    Confirmed::create(&folder, Position::default()).unwrap();
    folder
}

fn frames_after(folder: &MemoryFolder, after: Position) -> Result<(Vec<Bytes>, Position), StoreError> {
    let mut payloads = Vec::new();
    let last = replay(folder, after, |frame| {
        payloads.push(frame.payload);
        Ok(())
    })?;
    Ok((payloads, last))
}

impl Log {
    fn after(folder: &MemoryFolder, last: Position) -> Result<Self, StoreError> {
        let segments = Arc::new(Segments::new(Arc::new(folder.clone()))?);
        segments.remove_strays(|id| id <= last.segment)?;
        let confirmed = Arc::new(Confirmed::create(folder, last)?);
        Ok(Self {
            tail: Tail::new(segments.clone(), confirmed.clone(), last, SEGMENT_BYTES),
            segments,
            confirmed,
        })
    }

    fn append(&mut self, payload: &[u8], syncs: bool) -> Result<Position, StoreError> {
        self.tail.append(payload.len(), syncs, |frame| frame.write_all(payload)).map(|_| self.tail.last())
    }
}

fn payload(random: &mut StdRng) -> Bytes {
    let most = [10, 5000, 40_000, 100_000][random.random_range(0..4)];
    vec![random.random(); random.random_range(0..most)].into()
}

/// Each life ends in a fault at a random step. Then the power is cut, or the log is only opened again.
#[test]
fn no_fault_loses_a_confirmed_frame_or_invents_one() {
    let (mut torn, mut reused) = (0, 0);
    for seed in 0..300 {
        let (mut random, mut folder) = (StdRng::seed_from_u64(seed), new_folder());
        // What was appended after `from`, and how much of that was confirmed.
        let (mut from, mut written, mut confirmed) = (Position::default(), Vec::<Bytes>::new(), 0);
        for _ in 0..6 {
            let (found, last) =
                frames_after(&folder, from).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
            assert!(found.len() >= confirmed && written.starts_with(&found), "seed {seed}");
            torn += usize::from(found.len() < written.len());
            // What a start has found, it may answer from.
            (confirmed, written) = (found.len(), found);

            let (fault, syncs) =
                ([Fault::Halt, Fault::Io, Fault::NoSpace][random.random_range(0..3)], seed % 3 > 0);
            folder.fail_after(random.random_range(0..120), fault);
            let mut live = || -> Result<(), StoreError> {
                let mut log = Log::after(&folder, last)?;
                for _ in 0..100 {
                    written.push(payload(&mut random));
                    let end = log.append(&written[written.len() - 1], syncs)?;
                    let chore = random.random_range(0..10);
                    if syncs || chore < 3 {
                        log.confirmed.sync_frames()?;
                        confirmed = written.len();
                    }
                    if chore == 0 {
                        log.confirmed.sync_side_file()?;
                    } else if chore == 1 {
                        // The tables have all frames, so older segments are used again, with their bytes in them.
                        (from, confirmed, written) = (end, 0, Vec::new());
                        for id in segments::ids(&folder)?.into_iter().filter(|&id| id < end.segment) {
                            log.segments.remove(id, true)?;
                            reused += 1;
                        }
                    }
                }
                Ok(())
            };
            drop(live());
            folder.fail_after(u64::MAX / 2, fault);
            if fault == Fault::Halt || random.random() {
                let share = random.random_range(0.0..1.0);
                folder = folder.after_power_cut(|| random.random_bool(share));
            }
        }
    }
    assert!(torn > 100 && reused > 100, "{torn} torn ends, and {reused} segments used again");
}

/// Gives a log of 40 frames in several segments, whose side file was never synced, and where each frame ends.
fn forty_frames() -> (MemoryFolder, Vec<Position>) {
    let folder = new_folder();
    let mut log = Log::after(&folder, Position::default()).unwrap();
    let ends = Vec::from_iter((0..40).map(|number| log.append(&[number; 5000], true).unwrap()));
    (folder, ends)
}

fn damage(folder: &MemoryFolder) -> String {
    match frames_after(folder, Position::default()) {
        Err(StoreError::Damaged(cause)) => cause,
        other => panic!("{:?}", other.map(|(_, last)| last)),
    }
}

#[test]
fn a_flipped_bit_in_any_frame_is_named() {
    let (whole, ends) = forty_frames();
    for (index, end) in ends.iter().enumerate() {
        // Only the side file tells of the last frame, and a power cut takes its news.
        let folder = whole.after_power_cut(|| index + 1 == ends.len());
        for within in [0, 23, 24, 5027] {
            let (name, at) = (segment_name(end.segment), (end.end - 2 * BLOCK) as usize + within);
            folder.edit(&name, |bytes| bytes[at] ^= 1);
            let cause = damage(&folder);
            assert!(cause.contains(&name) && cause.contains(&format!("commits {} to", end.frame)), "{cause}");
            folder.edit(&name, |bytes| bytes[at] ^= 1);
        }
    }
}

#[test]
fn a_segment_that_is_missing_short_or_without_its_header_is_named() {
    let (whole, ends) = forty_frames();
    assert!(ends[39].segment > 3);
    for id in 1..=ends[39].segment {
        let (name, end) = (segment_name(id), ends.iter().rfind(|end| end.segment == id).unwrap().end);
        let [missing, short, headless] = [(); 3].map(|()| whole.after_power_cut(|| true));
        missing.remove(&name).unwrap();
        short.edit(&name, |bytes| bytes.truncate(end as usize - 1));
        headless.edit(&name, |bytes| bytes[20] ^= 1);
        for folder in [missing, short, headless] {
            assert!(damage(&folder).contains(&name), "{}", damage(&folder));
        }
    }
}

#[test]
fn a_frame_that_lies_in_a_body_is_not_taken_for_one() {
    // Another log has the frame that this one would write next, at the same offset of a segment with the same id.
    let (other, folder) = (new_folder(), new_folder());
    let mut log = Log::after(&other, Position::default()).unwrap();
    let end = ["first", "forged"].map(|payload| log.append(payload.as_bytes(), true).unwrap())[1];
    let forged =
        other.edit(&segment_name(1), |bytes| bytes[(end.end - BLOCK) as usize..end.end as usize].to_vec());

    Log::after(&folder, Position::default()).unwrap().append(b"first", true).unwrap();
    folder.edit(&segment_name(1), |bytes| drop(bytes.splice((end.end - BLOCK) as usize.., forged.unwrap())));
    assert_eq!(frames_after(&folder, Position::default()).unwrap().0, ["first"]);
}

#[test]
fn a_frame_costs_one_write_and_one_sync_and_none_follows_a_failed_one() {
    let folder = new_folder();
    let mut log = Log::after(&folder, Position::default()).unwrap();
    log.append(b"first", true).unwrap();
    let before = folder.steps();
    log.append(b"second", true).unwrap();
    // The third step is the side file's write.
    assert_eq!(folder.steps() - before, 3);

    folder.fail_after(1, Fault::Io);
    assert!(log.append(b"unsynced", true).is_err() && log.append(b"later", true).is_err());
    assert!(log.confirmed.check().is_err());
    assert_eq!(frames_after(&folder, Position::default()).unwrap().0, ["first", "second"]);
}

#[test]
fn a_frame_larger_than_the_buffer_reads_back_from_a_real_folder() {
    let dir = tempfile::tempdir().unwrap();
    let folder = Arc::new(OsFolder(dir.path().into()));
    let segments = Arc::new(Segments::new(folder.clone()).unwrap());
    let confirmed = Arc::new(Confirmed::create(&*folder, Position::default()).unwrap());
    let mut tail = Tail::new(segments.clone(), confirmed, Position::default(), SEGMENT_BYTES);
    // Around the size at which the checksum no longer fits the buffer.
    let sizes = (2 << 20) - 30..(2 << 20) - 22;
    let payloads = Vec::from_iter(
        sizes.chain([1, 5 << 20]).map(|size| Vec::from_iter((0..size).map(|n| (n % 251) as u8))),
    );
    for payload in &payloads {
        let offset = tail.append(payload.len(), true, |frame| frame.write_all(payload)).unwrap() as u32;
        let (length, checksum) = (payload.len() as u32, crc_fast::crc32_iscsi(payload));
        assert!(
            segments.read(Place { segment: tail.last().segment, offset, length, checksum }).unwrap()
                == *payload
        );
    }
    let mut found = Vec::new();
    let last = replay(&*folder, Position::default(), |frame| {
        found.push(frame.payload);
        Ok(())
    });
    assert!(last.unwrap() == tail.last() && found == payloads);
}
