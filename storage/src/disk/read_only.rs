//! A stopped store, read as far as it can be. Nothing in it is changed.

use std::{
    ops::{ControlFlow::Continue, Range},
    path::Path,
    sync::Arc,
};

use bytes::Bytes;
use popq_engine::rows::{Commit, Family, RawKey, Rows, Store, StoreError, whole_family};

use super::recovery::Recovery;
use crate::{
    changes::{Action, Change, Table},
    log::{OsFolder, Segments},
    tables::{Tables, Tuning, values},
};

pub struct ReadOnly {
    /// The rows as the tables store them, with those of the frames that they lack.
    rows: Rows,
    segments: Segments,
    /// Why a broker would refuse it.
    pub fault: Option<StoreError>,
    /// Whether its families are all as of the same commit.
    pub is_consistent: bool,
}

struct Flushed(Tables);

impl ReadOnly {
    pub fn open(path: &Path, tuning: &Tuning) -> Result<Self, StoreError> {
        let (tables, missing) = match Tables::open_read_only(path, tuning) {
            Err(fault @ StoreError::Damaged(_)) => {
                (Tables::open_damaged(path, tuning).map_err(|_| fault.clone())?, Some(fault))
            }
            other => (other?, None),
        };
        let folder = Arc::new(OsFolder(path.to_owned()));
        let segments = Segments::new(folder.clone())?;
        let (frames, fault) = match Recovery::of(&tables, &*folder, &segments) {
            Ok(recovery) => (recovery.frames, recovery.fault),
            // Without the list of segments it is not known where to replay from.
            Err(fault @ StoreError::Damaged(_)) => (Vec::new(), Some(fault)),
            Err(other) => return Err(other),
        };
        let mut replayed = Commit::default();
        for frame in frames {
            Change::decode_all(&frame)?.into_iter().for_each(|change| add(&mut replayed, change));
        }
        let entries = tables.sweep(Table::Entries, &whole_family(), |_, row| {
            values::place_in(row).map(|place| segments.read(place)).transpose().map(|_| Continue(()))
        });
        Ok(Self {
            is_consistent: missing.is_none(),
            fault: missing.or(fault).or(entries.err()),
            rows: Rows::under(Arc::new(Flushed(tables)), replayed),
            segments,
        })
    }

    fn resolve(&self, family: Family, row: Bytes) -> Result<Bytes, StoreError> {
        let value =
            values::resolve(&self.segments, Table::Rows(family), row.clone(), || Ok(Some(row.clone())));
        value.map(Option::unwrap_or_default).map_err(StoreError::into_damage)
    }
}

fn add(commit: &mut Commit, Change { table, key, action }: Change) {
    match (table, action) {
        (Table::Rows(family), Action::Put(row)) => {
            commit.set(family, key.into(), Some(Bytes::copy_from_slice(row)))
        }
        (Table::Rows(family), Action::Delete) => commit.set(family, key.into(), None),
        (Table::Rows(family), Action::DeleteUpTo(end)) => commit.clear(family, key.into()..end.into()),
        _ => {}
    }
}

/// Whatever cannot be read counts as damaged.
impl Store for Flushed {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.0.get(Table::Rows(family), key).map_err(StoreError::into_damage)
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.0.scan(Table::Rows(family), range, limit).map_err(StoreError::into_damage)
    }
}

impl Store for ReadOnly {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.rows.get_raw(family, key)?.map(|row| self.resolve(family, row)).transpose()
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        let rows = self.rows.scan_raw(family, range.clone(), limit)?;
        rows.into_iter().map(|(key, row)| Ok((key, self.resolve(family, row)?))).collect()
    }
}
