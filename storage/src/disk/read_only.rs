//! A stopped store, read as far as it can be. Nothing in it is changed.

use std::{
    collections::HashMap,
    ops::{ControlFlow::Continue, Range},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use popq_engine::rows::{Commit, Family, RawKey, Rows, Store, StoreError, whole_family};

use super::recovery::Recovery;
use crate::{
    changes::{AllTables, Change, Table},
    log::{OsFolder, Segments},
    tables::{Tables, Tuning, values},
};

/// Each table is shown as a store of its own, which has this one family.
const ONLY: Family = Family::Meta;

pub struct ReadOnly {
    /// The rows as each table stores them, with those of the frames that it lacks.
    tables: HashMap<Table, Rows>,
    segments: Segments,
    /// Why a broker would refuse it.
    pub fault: Option<StoreError>,
    /// Whether its families are all as of the same commit.
    pub is_consistent: bool,
}

struct Flushed(Arc<Tables>, Table);

impl ReadOnly {
    pub fn open(path: &Path, tuning: &Tuning) -> Result<Self, StoreError> {
        let (tables, missing) = match Tables::open_read_only(path, tuning) {
            Err(fault @ StoreError::Damaged(_)) => {
                (Tables::open_damaged(path, tuning).map_err(|_| fault.clone())?, Some(fault))
            }
            other => (other?, None),
        };
        let (tables, folder) = (Arc::new(tables), Arc::new(OsFolder(path.to_owned())));
        let segments = Segments::new(folder.clone())?;
        let (frames, fault) = match Recovery::of(&tables, &*folder, &segments) {
            Ok(recovery) => (recovery.frames, recovery.fault),
            // Without the list of segments it is not known where to replay from.
            Err(fault @ StoreError::Damaged(_)) => (Vec::new(), Some(fault)),
            Err(other) => return Err(other),
        };
        let mut replayed = HashMap::<Table, Commit>::new();
        for frame in frames {
            for change in Change::decode_all(&frame)? {
                change.add_to(replayed.entry(change.table).or_default(), ONLY);
            }
        }
        let entries = tables.sweep(Table::Entries, &whole_family(), |_, row| {
            values::place_in(row).map(|place| segments.read(place)).transpose().map(|_| Continue(()))
        });
        let rows = |table| {
            let flushed = Arc::new(Flushed(tables.clone(), table));
            (table, Rows::under(flushed, replayed.remove(&table).unwrap_or_default()))
        };
        Ok(Self {
            is_consistent: missing.is_none(),
            fault: missing.or(fault).or(entries.err()),
            tables: Table::all().map(rows).collect(),
            segments,
        })
    }

    fn resolve(&self, table: Table, row: Bytes) -> Result<Bytes, StoreError> {
        let value = values::resolve(&self.segments, table, row.clone(), || Ok(Some(row.clone())));
        value.map(Option::unwrap_or_default).map_err(StoreError::into_damage)
    }
}

/// Whatever cannot be read counts as damaged.
impl Store for Flushed {
    fn get(&self, _: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.0.get(self.1, key).map_err(StoreError::into_damage)
    }

    fn scan(
        &self,
        _: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.0.scan(self.1, range, limit).map_err(StoreError::into_damage)
    }
}

impl AllTables for ReadOnly {
    fn get_in(&self, table: Table, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.tables[&table].get_raw(ONLY, key)?.map(|row| self.resolve(table, row)).transpose()
    }

    fn scan_in(
        &self,
        table: Table,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        let rows = self.tables[&table].scan_raw(ONLY, range.clone(), limit)?;
        rows.into_iter().map(|(key, row)| Ok((key, self.resolve(table, row)?))).collect()
    }
}

impl Store for ReadOnly {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.get_in(Table::Rows(family), key)
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.scan_in(Table::Rows(family), range, limit)
    }
}
