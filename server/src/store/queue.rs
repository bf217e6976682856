//! Rows that are taken in key order.

use std::{collections::BTreeMap, ops::Range};

use super::{Family, Key, Rows, StoreError, keys, rows};

/// Small in tests, so that the simulator's short queues spill too.
const HEAD_ROWS: usize = if cfg!(test) { 4 } else { 256 };

/// A row that can wait in a [`RowQueue`].
pub trait Queued: prost::Message + Default {
    const FAMILY: Family;
    /// The keys of one queue share this many first bytes.
    const PREFIX_BYTES: usize;
}

/// A priority queue on disk, of which only the first rows are in memory.
///
/// Taking rows leaves tombstones at the head. Scans start where memory ends, so they never cross
/// those twice.
#[derive(Default)]
pub struct RowQueue<T> {
    head: BTreeMap<Key, T>,
    /// Where the rows are that `head` lacks. All of `head` comes before it.
    rest: Option<Range<Key>>,
}

impl<T: Queued> RowQueue<T> {
    /// The queue of the rows that are stored under `prefix`.
    pub fn stored(prefix: Key) -> Self {
        debug_assert_eq!(prefix.len(), T::PREFIX_BYTES);
        Self { head: BTreeMap::new(), rest: Some(keys::prefixed(prefix)) }
    }

    /// As [`stored`](Self::stored), without the rows before the key `start`.
    pub fn stored_from(start: Key) -> Self {
        Self { head: BTreeMap::new(), rest: Some(Self::rest_from(start)) }
    }

    /// Adds a row, or replaces the one that has this key.
    pub fn push(&mut self, rows: &mut Rows, key: Key, row: T) {
        rows.put(T::FAMILY, key.clone(), &row);
        if self.rest.as_ref().is_some_and(|rest| rest.contains(&key)) {
            return;
        }
        self.head.insert(key, row);
        if self.head.len() > HEAD_ROWS
            && let Some((last, _)) = self.head.pop_last()
        {
            self.rest = Some(Self::rest_from(last));
        }
    }

    /// The first row, read from disk if need be.
    pub fn first(&mut self, rows: &Rows) -> Result<Option<&T>, StoreError> {
        if self.head.is_empty()
            && let Some(rest) = &self.rest
        {
            let page = rows.scan(T::FAMILY, rest.clone(), HEAD_ROWS)?;
            let rest = page.get(HEAD_ROWS - 1).map(|(last, _)| Self::rest_from(keys::after(last)));
            let decoded = page
                .into_iter()
                .map(|(key, value)| rows::decode(T::FAMILY, &key, value).map(|row| (key, row)));
            self.head = decoded.collect::<Result<_, _>>()?;
            self.rest = rest;
        }
        Ok(self.head.values().next())
    }

    /// Removes the row that [`first`](Self::first) has just given.
    pub fn pop_first(&mut self, rows: &mut Rows) -> Option<T> {
        let (key, row) = self.head.pop_first()?;
        rows.delete(T::FAMILY, key);
        Some(row)
    }

    /// Removes a row, wherever it is.
    pub fn remove(&mut self, rows: &mut Rows, key: Key) {
        self.head.remove(&key);
        rows.delete(T::FAMILY, key);
    }

    fn rest_from(start: Key) -> Range<Key> {
        let end = keys::prefixed(start[..T::PREFIX_BYTES].to_vec()).end;
        start..end
    }
}
