//! Reading RocksDB.

use std::ops::Range;

use bytes::Bytes;
use popq_engine::rows::{Family, RawKey, StoreError};
use rocksdb::{ColumnFamily, DB, ReadOptions};

pub fn failure(error: rocksdb::Error) -> StoreError {
    match error.kind() {
        rocksdb::ErrorKind::Corruption => StoreError::Damaged(error.into_string()),
        _ => StoreError::Failed(error.into_string()),
    }
}

pub fn handle(db: &DB, family: Family) -> &ColumnFamily {
    db.cf_handle(family.name()).expect("every family is opened with the store")
}

pub fn get(db: &DB, family: Family, key: &[u8]) -> Result<Option<Bytes>, rocksdb::Error> {
    Ok(db.get_cf(handle(db, family), key)?.map(Bytes::from))
}

pub fn scan(
    db: &DB,
    family: Family,
    range: &Range<RawKey>,
    limit: usize,
) -> Result<Vec<(RawKey, Bytes)>, rocksdb::Error> {
    let mut options = ReadOptions::default();
    options.set_iterate_upper_bound(range.end.clone());
    let mut cursor = db.raw_iterator_cf_opt(handle(db, family), options);
    let mut rows = Vec::new();
    cursor.seek(&range.start);
    while let Some((key, value)) = cursor.item() {
        rows.push((key.to_vec(), Bytes::copy_from_slice(value)));
        if rows.len() == limit {
            break;
        }
        cursor.next();
    }
    cursor.status().map(|()| rows)
}

pub fn property(db: &DB, family: Family, name: &str) -> u64 {
    db.property_int_value_cf(handle(db, family), name).ok().flatten().unwrap_or(0)
}

pub fn total(db: &DB, name: &str) -> u64 {
    Family::ALL.into_iter().map(|family| property(db, family, name)).sum()
}
