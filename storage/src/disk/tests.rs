//! The store with its log on a file system that fails, and cleaning.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use popq_engine::rows::{Commit, Committer, Family, Store, StoreError, whole_family};
use tempfile::TempDir;

use super::{cleaning::Need, *};
use crate::{
    changes::{Change, Table},
    log::{Fault, Folder, MemoryFolder},
    tables::Tuning,
};

const ROOMY: Disk = Disk { total: 1 << 40, free: 1 << 39 };
const BODY_BYTES: usize = 24_000;

type Bodies = BTreeMap<Vec<u8>, Bytes>;

fn body(number: u16, bytes: usize) -> Bytes {
    number.to_be_bytes().repeat(bytes / 2).into()
}

fn commit(puts: impl IntoIterator<Item = (u16, Option<Bytes>)>) -> Commit {
    let mut commit = Commit::default();
    for (number, value) in puts {
        commit.freed_bytes += if value.is_none() { BODY_BYTES as u64 } else { 0 };
        commit.set(Family::Bodies, number.to_be_bytes().into(), value);
    }
    commit
}

fn bodies(store: &dyn Store) -> Bodies {
    store.scan(Family::Bodies, &whole_family(), usize::MAX).unwrap().into_iter().collect()
}

fn open(dir: &Path, folder: &MemoryFolder, sync: bool) -> Result<DiskStore, StoreError> {
    DiskStore::open_with(dir, Arc::new(folder.clone()), Tuning { sync, ..Tuning::SMALL })
}

fn create() -> (TempDir, MemoryFolder) {
    let (dir, folder) = (tempfile::tempdir().unwrap(), MemoryFolder::default());
    DiskStore::create_with(dir.path(), &folder).unwrap();
    (dir, folder)
}

/// Cleans as the next minutes would, and gives the time after them.
fn clean(store: &DiskStore, mut now: Instant, disk: &Disk) -> Result<Instant, StoreError> {
    for _ in 0..5 {
        now += Duration::from_secs(60);
        store.clean_at(now, disk)?;
    }
    Ok(now)
}

/// Writes two segments of bodies, and deletes all but one in ten. Gives those.
fn leave_stragglers(store: &DiskStore) -> Bodies {
    for first in (0..100).step_by(10) {
        store
            .commit(&commit((first..first + 10).map(|number| (number, Some(body(number, BODY_BYTES))))))
            .unwrap();
    }
    store.commit(&commit((0..100).filter(|number| number % 10 > 0).map(|number| (number, None)))).unwrap();
    bodies(store)
}

#[test]
fn a_fault_at_any_step_of_copying_forward_loses_nothing() {
    // Says whether the fault was met.
    let run = |step, fault, flushes: bool| {
        let (dir, folder) = create();
        let store = open(dir.path(), &folder, true).unwrap();
        let (kept, before) = (leave_stragglers(&store), folder.steps());
        folder.fail_after(step, fault);
        let _ = clean(&store, Instant::now(), &ROOMY);
        assert!(kept.len() == 10 && bodies(&store) == kept, "{fault:?} at step {step}");
        if flushes {
            store.with(|store| store.tables.begin_flush().and_then(|()| store.await_flush())).unwrap();
        }
        drop(store);

        let (steps, folder) = (folder.steps() - before, folder.after_power_cut(|| step % 2 == 0));
        let store = open(dir.path(), &folder, true)
            .unwrap_or_else(|error| panic!("{fault:?} at step {step}: {error}"));
        store.commit(&Commit::default()).unwrap();
        clean(&store, Instant::now(), &ROOMY).unwrap();
        assert!(bodies(&store) == kept, "{fault:?} at step {step}");
        let log_bytes = store.readings().unwrap().log_bytes;
        assert!(log_bytes < 3 * 10 * BODY_BYTES as u64, "{log_bytes} bytes after {fault:?} at step {step}");
        assert!(folder.bytes() as u64 <= log_bytes + (1 << 20) + 100);
        steps > step
    };
    for (fault, flushes) in
        [(Fault::Halt, false), (Fault::Halt, true), (Fault::Io, false), (Fault::NoSpace, true)]
    {
        let steps = (0..).take_while(|&step| run(step, fault, flushes)).count();
        assert!(steps > 15, "copying forward took only {steps} steps");
    }
}

#[test]
fn after_a_fault_a_commit_is_stored_whole_or_not_at_all_and_the_store_recovers() {
    let pair = |number| commit([(number, Some(body(number, 300_000))), (number + 1, Some(body(number, 10)))]);
    for fault in [Fault::Io, Fault::NoSpace] {
        let (dir, folder) = create();
        let (store, mut expected, mut next) = (open(dir.path(), &folder, true).unwrap(), Bodies::new(), 0);
        for step in 0..12 {
            folder.fail_after(step, fault);
            // A segment that cannot be made in one size is made in a smaller one, so a fault may pass unseen.
            let failed = (0..5).find_map(|_| {
                next += 2;
                let (commit, all) = (pair(next), whole_family());
                let stored =
                    store.commit(&commit).map(|()| commit.changes(Family::Bodies).apply(&all, &mut expected));
                stored.err().map(|_| commit)
            });
            folder.fail_after(u64::MAX / 2, fault);
            store.recover().unwrap();
            let found = bodies(&store);
            if let Some(failed) = failed.filter(|_| found != expected) {
                failed.changes(Family::Bodies).apply(&whole_family(), &mut expected);
            }
            assert!(found == expected, "{fault:?} at step {step}");
        }
        drop(store);
        assert!(bodies(&open(dir.path(), &folder.after_power_cut(|| false), true).unwrap()) == expected);
    }
}

#[test]
fn without_sync_a_power_cut_leaves_no_row_without_its_body() {
    let (dir, folder) = create();
    let store = open(dir.path(), &folder, false).unwrap();
    // The tables are flushed after 16 MiB of log, and the rest is lost.
    (0..170).for_each(|number| store.commit(&commit([(number, Some(body(number, 100_000)))])).unwrap());
    store.with(|store| store.await_flush()).unwrap();
    drop(store);
    let found = bodies(&open(dir.path(), &folder.after_power_cut(|| false), false).unwrap());
    assert!((150..170).contains(&found.len()), "{} bodies", found.len());
    assert!((0..).zip(found.values()).all(|(number, found)| *found == body(number, 100_000)));
}

#[test]
fn a_little_room_is_copied_for_only_when_it_is_needed_and_then_with_little_to_spare() {
    let (dir, folder) = create();
    let store = open(dir.path(), &folder, true).unwrap();
    (0..100).for_each(|number| store.commit(&commit([(number, Some(body(number, 100_000)))])).unwrap());
    store.commit(&commit((0..100).step_by(5).map(|number| (number, None)))).unwrap();
    let (kept, log_bytes) = (bodies(&store), || store.readings().unwrap().log_bytes);

    let now = clean(&store, Instant::now(), &ROOMY).unwrap();
    assert!(log_bytes() > 10_000_000);
    *store.need.lock() = Need::Pressing;
    clean(&store, now, &Disk { free: 9_000_000, ..ROOMY }).unwrap();
    assert!(log_bytes() < 8_100_000 && bodies(&store) == kept, "{} bytes", log_bytes());
}

#[test]
fn small_segments_are_merged_with_the_bodies_of_both_tables() {
    let (dir, folder) = create();
    let store = open(dir.path(), &folder, true).unwrap();
    let family = |number: u16| [Family::Bodies, Family::Deferred][usize::from(number % 2)];
    for number in 0..40_u16 {
        let mut commit = Commit::default();
        commit.set(family(number), number.to_be_bytes().into(), Some(body(number, BODY_BYTES)));
        store.commit(&commit).unwrap();
        store.with(|store| store.tail.lock().seal()).unwrap();
    }
    clean(&store, Instant::now(), &ROOMY).unwrap();
    assert_eq!(folder.list().unwrap().iter().filter(|name| name.ends_with(".seg")).count(), 2);
    for number in 0..40_u16 {
        assert_eq!(store.get(family(number), &number.to_be_bytes()).unwrap(), Some(body(number, BODY_BYTES)));
    }
}

#[test]
fn a_damaged_body_is_named_and_stays_damaged_when_it_is_copied() {
    let (dir, folder) = create();
    let store = open(dir.path(), &folder, true).unwrap();
    let kept = leave_stragglers(&store);
    let first = folder.list().unwrap().remove(0);
    folder.edit(&first, |bytes| bytes[5000] ^= 1);
    let read = || store.get(Family::Bodies, &[0, 0]).unwrap_err().to_string();
    assert!(read().contains(&first) && read().contains("checksum"), "{}", read());

    clean(&store, Instant::now(), &ROOMY).unwrap();
    assert!(!folder.list().unwrap().contains(&first) && read().contains("checksum"));
    assert!(
        kept.into_iter().skip(1).all(|(key, body)| store.get(Family::Bodies, &key).unwrap() == Some(body))
    );
}

#[test]
fn an_entry_keeps_its_segment_and_its_bodies_outlive_it() {
    let (dir, folder) = create();
    let (store, mut value) = (open(dir.path(), &folder, true).unwrap(), b"start".to_vec());
    let proposed = commit([(1, Some(body(1, BODY_BYTES))), (2, Some(body(2, 10)))]);
    Change::all_of(&proposed).iter().for_each(|change| change.append_to(&mut value));
    store.write(&[Change::put(Table::Entries, b"1", &value)]).unwrap();
    let (filler, first) = (vec![0; 2 << 20], folder.list().unwrap().remove(0));
    store.write(&[Change::put(Table::Entries, b"2", &filler)]).unwrap();
    let now = clean(&store, Instant::now(), &ROOMY).unwrap();

    let entry = |key: &str| LoggedCommit {
        key: key.into(),
        value: value.clone().into(),
        changes_at: 5,
        freed_bytes: 0,
    };
    assert!(store.apply(&[entry("2")], &[]).is_err());
    let steps = folder.steps();
    store.apply(&[entry("1")], &[]).unwrap();
    assert_eq!(folder.steps(), steps, "a body was written again");
    store.flush().unwrap();
    store.write(&[Change::delete_range(Table::Entries, b"0", b"9")]).unwrap();
    clean(&store, now, &ROOMY).unwrap();
    assert!(store.readings().unwrap().log_bytes < 100_000 && folder.list().unwrap().contains(&first));
    assert!(bodies(&store).into_values().eq([body(1, BODY_BYTES), body(2, 10)]));
}

#[test]
fn a_copy_keeps_its_bodies_while_the_original_uses_its_segments_again() {
    let dir = tempfile::tempdir().unwrap();
    let [original, copy] = ["original", "copy"].map(|name| dir.path().join(name));
    DiskStore::create(&original).unwrap();
    let store = DiskStore::open(&original, Tuning::SMALL).unwrap();
    let (kept, mut now) = (leave_stragglers(&store), Instant::now());
    store.copy(&copy).unwrap().close().unwrap();
    for round in 0..10 {
        store.commit(&commit((0..100).map(|number| (number, None)))).unwrap();
        (0..8).for_each(|number| store.commit(&commit([(number, Some(body(round, 100_000)))])).unwrap());
        now += Duration::from_secs(60);
        store.clean_at(now, &ROOMY).unwrap();
    }
    let copy = ReadOnly::open(&copy, &Tuning::SMALL).unwrap();
    assert!(copy.fault.is_none() && bodies(&copy) == kept);
}

#[test]
fn no_room_is_spent_on_copying_what_a_backup_shares() {
    let dir = tempfile::tempdir().unwrap();
    let [original, copy] = ["original", "copy"].map(|name| dir.path().join(name));
    DiskStore::create(&original).unwrap();
    let store = DiskStore::open(&original, Tuning::SMALL).unwrap();
    leave_stragglers(&store);
    store.copy(&copy).unwrap().close().unwrap();
    store.commit(&Commit::default()).unwrap();
    let (now, log_bytes) =
        (clean(&store, Instant::now(), &ROOMY).unwrap(), || store.readings().unwrap().log_bytes);
    assert!(log_bytes() > 100 * BODY_BYTES as u64);
    std::fs::remove_dir_all(copy).unwrap();
    clean(&store, now, &ROOMY).unwrap();
    assert!(log_bytes() < 20 * BODY_BYTES as u64);
}

#[test]
fn writes_wait_while_the_tables_cannot_be_flushed_and_then_go_on() {
    let (dir, folder) = create();
    let tuning = Tuning { is_patient: true, ..Tuning::SMALL };
    let store = DiskStore::open_with(dir.path(), Arc::new(folder), tuning).unwrap();
    // No file can be made where a folder has its name.
    let obstacles = || (0..200).map(|number| dir.path().join(format!("{number:06}.sst")));
    obstacles().for_each(|path| std::fs::create_dir(path).unwrap());
    store.commit(&commit([(1, Some(body(1, 10)))])).unwrap();
    assert!(store.with(|store| store.flush()).is_err() && store.cannot_flush());

    std::thread::scope(|scope| {
        let writer = scope.spawn(|| store.commit(&commit([(2, Some(body(2, 10)))])));
        assert!(store.mend_flushes().is_err() && !writer.is_finished());
        obstacles().for_each(|path| _ = std::fs::remove_dir(path));
        writer.join().unwrap().unwrap();
    });
    assert!(!store.cannot_flush() && bodies(&store).len() == 2);
    store.close().unwrap();
}

#[test]
fn a_small_segment_is_not_copied_for_a_merge_with_those_that_a_backup_shares() {
    let dir = tempfile::tempdir().unwrap();
    let [original, copy] = ["original", "copy"].map(|name| dir.path().join(name));
    DiskStore::create(&original).unwrap();
    let store = DiskStore::open(&original, Tuning::SMALL).unwrap();
    for number in 0..22 {
        store.commit(&commit([(number, Some(body(number, BODY_BYTES)))])).unwrap();
        store.with(|store| store.tail.lock().seal()).unwrap();
        if number == 19 {
            store.copy(&copy).unwrap().close().unwrap();
        }
    }
    let ids = || store.with(|store| Ok(Vec::from_iter(store.usage.lock().iter().map(|(id, _)| id)))).unwrap();
    let before = ids();
    clean(&store, Instant::now(), &ROOMY).unwrap();
    assert_eq!(ids(), before);
}

#[test]
fn readers_and_writers_go_on_while_bodies_are_moved() {
    let (dir, folder) = create();
    let store = open(dir.path(), &folder, true).unwrap();
    *store.need.lock() = Need::Pressing;
    let read = |number: u16| store.get(Family::Bodies, &number.to_be_bytes()).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            // One body in eight stays, and the others are replaced again and again.
            for round in 0..1500_u16 {
                let number = if round.is_multiple_of(8) { 1000 + round } else { round % 61 };
                store.commit(&commit([(number, Some(body(round, BODY_BYTES))), (500, None)])).unwrap();
                assert_eq!(read(number), Some(body(round, BODY_BYTES)));
                let earlier = round / 16 * 8;
                assert_eq!(read(1000 + earlier), Some(body(earlier, BODY_BYTES)));
            }
        });
        while !writer.is_finished() {
            store.clean_at(Instant::now(), &ROOMY).unwrap();
        }
    });
    for number in 0..61 {
        let last = (0..1500_u16).rfind(|round| !round.is_multiple_of(8) && round % 61 == number).unwrap();
        assert_eq!(read(number), Some(body(last, BODY_BYTES)));
    }
}
