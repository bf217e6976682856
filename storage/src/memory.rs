//! A store in memory, for the simulator and for tests.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use parking_lot::Mutex;
use popq_engine::rows::{Commit, Committer, Family, RawKey, Store, StoreError};

#[derive(Default)]
pub struct MemoryStore {
    families: Mutex<[BTreeMap<RawKey, Bytes>; Family::ALL.len()]>,
    rows_read: AtomicUsize,
    is_deposed: AtomicBool,
}

/// A row with this value stands for one in a block that RocksDB cannot read.
pub const UNREADABLE: Bytes = Bytes::from_static(b"a row that cannot be read");

fn read(value: &Bytes) -> Result<Bytes, StoreError> {
    if *value == UNREADABLE {
        Err(StoreError::Damaged("block checksum mismatch".into()))
    } else {
        Ok(value.clone())
    }
}

impl MemoryStore {
    /// Lets a test look at a family's rows, or damage them.
    pub fn with<T>(&self, family: Family, work: impl FnOnce(&mut BTreeMap<RawKey, Bytes>) -> T) -> T {
        work(&mut self.families.lock()[family as usize])
    }

    pub fn count(&self, family: Family) -> usize {
        self.with(family, |rows| rows.len())
    }

    /// The number of rows that chunks and gaps have.
    pub fn chunk_rows(&self) -> usize {
        self.count(Family::Messages) + self.count(Family::Bodies)
    }

    pub fn backup(&self) -> Self {
        Self { families: self.families.lock().clone().into(), ..Self::default() }
    }

    /// How many rows scans have read so far.
    pub fn rows_read(&self) -> usize {
        self.rows_read.load(Relaxed)
    }

    /// While this is set, reads fail as those of a node that no longer leads.
    pub fn set_deposed(&self, is_deposed: bool) {
        self.is_deposed.store(is_deposed, Relaxed);
    }

    fn check_leads(&self) -> Result<(), StoreError> {
        if self.is_deposed.load(Relaxed) { Err(StoreError::NotLeader) } else { Ok(()) }
    }
}

impl Store for MemoryStore {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.check_leads()?;
        self.with(family, |rows| rows.get(key).map(read).transpose())
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.check_leads()?;
        self.with(family, |rows| {
            rows.range(range.clone())
                .take(limit)
                .inspect(|_| _ = self.rows_read.fetch_add(1, Relaxed))
                .map(|(k, v)| Ok((k.clone(), read(v)?)))
                .collect()
        })
    }
}

impl Committer for MemoryStore {
    fn commit(&self, commit: &Commit) -> Result<(), StoreError> {
        for family in Family::ALL {
            self.with(family, |rows| commit.changes(family).apply(&crate::part::whole_table(), rows));
        }
        Ok(())
    }

    fn recover(&self) -> Result<(), StoreError> {
        Ok(())
    }
}
