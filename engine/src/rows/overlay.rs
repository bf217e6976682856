//! The rows as the engine sees them: the store, under the commits that are not yet confirmed.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use prost::Message;

use super::{
    commit::Commit,
    error::StoreError,
    family::Family,
    key::{Key, KeyRange, RawKey, after, last_number},
    store::Store,
};

pub struct Rows {
    store: Arc<dyn Store>,
    /// The commit that is being written. The store may hold it already, and applying it twice gives the same rows.
    syncing: Option<Arc<Commit>>,
    open: Commit,
    /// How many rows of each [`RowQueue`](super::RowQueue) are kept in memory.
    pub(super) queue_rows: usize,
    is_withdrawn: AtomicBool,
}

/// Typed rows.
impl Rows {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self::with_queue_rows(store, 256)
    }

    /// Shows the store as it is after `commit`.
    pub fn under(store: Arc<dyn Store>, commit: Commit) -> Self {
        Self { open: commit, ..Self::new(store) }
    }

    pub fn with_queue_rows(store: Arc<dyn Store>, queue_rows: usize) -> Self {
        Self { store, syncing: None, open: Commit::default(), queue_rows, is_withdrawn: false.into() }
    }

    /// Whether a read has found that the store is closed, or that this node no longer leads.
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(Relaxed)
    }

    fn note_failure(&self, error: &StoreError) {
        self.is_withdrawn.fetch_or(error.is_withdrawal(), Relaxed);
    }

    pub fn put<T: Message>(&mut self, key: Key<T>, row: &T) {
        self.put_raw(key.family, key.bytes, row.encode_to_vec().into());
    }

    pub fn delete<T>(&mut self, key: Key<T>) {
        self.open.set(key.family, key.bytes, None);
    }

    pub fn delete_range<T>(&mut self, range: KeyRange<T>) {
        self.open.clear(range.family, range.bytes);
    }

    pub fn has<T>(&self, key: &Key<T>) -> Result<bool, StoreError> {
        Ok(self.get_raw(key.family, &key.bytes)?.is_some())
    }

    pub fn get<T: Message + Default>(&self, key: &Key<T>) -> Result<Option<T>, StoreError> {
        self.get_raw(key.family, &key.bytes)?.map(|value| key.decode(value)).transpose()
    }

    /// Gives the first `limit` rows of `range`, in order.
    pub fn scan<T: Message + Default>(
        &self,
        range: KeyRange<T>,
        limit: usize,
    ) -> Result<Vec<(Key<T>, T)>, StoreError> {
        let decode = |(key, value)| {
            let key = Key::new(range.family, key);
            key.decode(value).map(|row| (key, row))
        };
        self.scan_raw(range.family, range.bytes, limit)?.into_iter().map(decode).collect()
    }

    /// Gives the [numbers](Key::number) of the first `limit` keys of `range`, and decodes no row.
    pub fn scan_numbers<T>(&self, range: KeyRange<T>, limit: usize) -> Result<Vec<u64>, StoreError> {
        let rows = self.scan_raw(range.family, range.bytes, limit)?;
        Ok(rows.iter().filter_map(|(key, _)| last_number(key)).collect())
    }

    pub fn first<T: Message + Default>(&self, range: KeyRange<T>) -> Result<Option<T>, StoreError> {
        Ok(self.scan(range, 1)?.pop().map(|(_, row)| row))
    }

    /// Visits every row of `range`, and holds a page of them at a time.
    pub fn for_each<T: Message + Default>(
        &self,
        range: KeyRange<T>,
        mut visit: impl FnMut(Key<T>, T) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        self.for_each_raw(range.family, range.bytes.clone(), |key, value| {
            range.decode(key, value).and_then(|(key, row)| visit(key, row))
        })
    }
}

/// Rows as bytes, for the tables here and for copies of a store.
impl Rows {
    pub fn put_raw(&mut self, family: Family, key: RawKey, value: Bytes) {
        self.open.set(family, key, Some(value));
    }

    pub fn get_raw(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        match self.unconfirmed().rev().find_map(|commit| commit.changes(family).get(key)) {
            Some(value) => Ok(value),
            None => self.store.get(family, key).inspect_err(|error| self.note_failure(error)),
        }
    }

    pub fn scan_raw(
        &self,
        family: Family,
        range: Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        let Range { mut start, end } = range;
        let mut found = Vec::new();
        while found.len() < limit && start < end {
            let mut part = start..end.clone();
            let stored =
                self.store.scan(family, &part, limit).inspect_err(|error| self.note_failure(error))?;
            // Past a full page the store has more to say, so the overlay must wait too.
            if let Some((last, _)) = stored.get(limit - 1) {
                part.end = after(last);
            }
            // Nor is more of the overlay copied than a page.
            for commit in self.unconfirmed() {
                let mut puts =
                    commit.changes(family).rows.range(part.clone()).filter(|(_, value)| value.is_some());
                part.end = puts.nth(limit - 1).map_or(part.end, |(last, _)| after(last));
            }
            let mut merged = BTreeMap::from_iter(stored.into_iter().take_while(|(key, _)| *key < part.end));
            self.unconfirmed().for_each(|commit| commit.changes(family).apply(&part, &mut merged));
            found.extend(merged.into_iter().take(limit - found.len()));
            start = part.end;
        }
        Ok(found)
    }

    pub fn for_each_raw(
        &self,
        family: Family,
        mut range: Range<RawKey>,
        mut visit: impl FnMut(&[u8], Bytes) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        const PAGE_ROWS: usize = 4096;
        loop {
            let page = self.scan_raw(family, range.clone(), PAGE_ROWS)?;
            let next = page.get(PAGE_ROWS - 1).map(|(last, _)| after(last));
            page.into_iter().try_for_each(|(key, value)| visit(&key, value))?;
            let Some(next) = next else { return Ok(()) };
            range.start = next;
        }
    }
}

/// Commits.
impl Rows {
    /// The commit that is being gathered.
    pub fn open(&self) -> &Commit {
        &self.open
    }

    /// Adds to the open commit's [`freed_bytes`](Commit::freed_bytes).
    pub fn note_freed(&mut self, bytes: u64) {
        self.open.freed_bytes += bytes;
    }

    /// Ends the open commit. Reads go on seeing it until it is [confirmed](Self::confirm).
    pub fn seal(&mut self, number: u64) -> Arc<Commit> {
        self.open.number = number;
        assert!(self.syncing.is_none(), "one commit syncs at a time");
        self.syncing.insert(Arc::new(std::mem::take(&mut self.open))).clone()
    }

    pub fn confirm(&mut self) {
        self.syncing = None;
    }

    /// The commits that the store may lack, oldest first.
    fn unconfirmed(&self) -> impl DoubleEndedIterator<Item = &Commit> {
        self.syncing.as_deref().into_iter().chain([&self.open])
    }
}

impl Store for Rows {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.get_raw(family, key)
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.scan_raw(family, range.clone(), limit)
    }
}
