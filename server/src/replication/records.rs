//! What a node stores for Raft: who it is, its vote, and its entries. They are rows of its store, so one frame of
//! the store's log makes them durable.
//!
//! An entry has a row in the table `raft`. If it carries a commit, that is a row of `entries` under the same key.

use std::ops::Range;

use bytes::Bytes;
use openraft::EntryPayload;
use popq_engine::rows::{RawKey, StoreError, last_number};
use popq_storage::{AllTables, Change, DiskStore, Table};
use prost::Message;

use super::{
    formats::{self, Own},
    proposal::{Proposal, decode, unreadable},
    types::{Entry, LogId, Vote},
};

/// Keys start with the number of the Raft group, so that several can share a store and its log.
const GROUP: u8 = 0;
const OWN: &[u8] = &[GROUP, 0];
const VOTE: &[u8] = &[GROUP, 1];
const PURGED: &[u8] = &[GROUP, 2];
const ENTRY: &[u8] = &[GROUP, 3];

/// How many entries are looked up at a time, and about the size of those that are copied at a time.
const PAGE_ENTRIES: usize = 64;
pub const COPIED_BYTES: usize = 4 << 20;

pub fn key(index: u64) -> RawKey {
    [ENTRY, &index.to_be_bytes()].concat()
}

/// Changes that are stored together.
#[derive(Default)]
pub struct Edits {
    edits: Vec<(Table, RawKey, Edit)>,
    bytes: usize,
}

enum Edit {
    Put(Bytes),
    DeleteUpTo(RawKey),
}

impl Edits {
    fn put(&mut self, key: impl Into<RawKey>, row: &impl Message) -> &mut Self {
        self.put_in(Table::Raft, key.into(), row.encode_to_vec().into())
    }

    fn put_in(&mut self, table: Table, key: RawKey, value: Bytes) -> &mut Self {
        self.bytes += value.len();
        self.edits.push((table, key, Edit::Put(value)));
        self
    }

    fn delete_entries(&mut self, indexes: Range<u64>) -> &mut Self {
        let delete = |table| (table, key(indexes.start), Edit::DeleteUpTo(key(indexes.end)));
        self.edits.extend([Table::Raft, Table::Entries].map(delete));
        self
    }

    pub fn set_own(&mut self, own: &Own) -> &mut Self {
        self.put(OWN, own)
    }

    pub fn set_vote(&mut self, vote: Vote) -> &mut Self {
        self.put(VOTE, &formats::Vote::from(vote))
    }

    pub fn append(&mut self, entry: &Entry) -> &mut Self {
        let key = key(entry.log_id.index);
        let EntryPayload::Normal(Proposal(commit)) = &entry.payload else {
            return self.put(key, &formats::Entry::from(entry));
        };
        self.put_in(Table::Entries, key.clone(), commit.clone());
        let without_commit =
            Entry { log_id: entry.log_id, payload: EntryPayload::Normal(Proposal(Bytes::new())) };
        self.put(key, &formats::Entry::from(&without_commit))
    }

    pub fn truncate_from(&mut self, index: u64) -> &mut Self {
        self.delete_entries(index..u64::MAX)
    }

    pub fn purge_up_to(&mut self, last: LogId) -> &mut Self {
        self.delete_entries(0..last.index + 1).put(PURGED, &formats::LogId::from(last))
    }

    pub fn extend(&mut self, later: Self) {
        self.edits.extend(later.edits);
        self.bytes += later.bytes;
    }

    /// The size of its values.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Stores the changes durably, and forgets them. Gives the room that they take in the log.
    pub fn write(&mut self, store: &DiskStore) -> Result<u64, StoreError> {
        let edits = std::mem::take(self).edits;
        store.write(&Vec::from_iter(edits.iter().map(|(table, key, edit)| match edit {
            Edit::Put(value) => Change::put(*table, key, value),
            Edit::DeleteUpTo(end) => Change::delete_range(*table, key, end),
        })))
    }
}

fn get<T: Message + Default>(store: &DiskStore, key: &[u8]) -> Result<Option<T>, StoreError> {
    store.get_in(Table::Raft, key)?.map(decode).transpose()
}

/// Only the store of a node says who it is.
pub fn own(store: &DiskStore) -> Result<Option<Own>, StoreError> {
    get(store, OWN)
}

pub fn vote(store: &DiskStore) -> Result<Option<Vote>, StoreError> {
    Ok(get::<formats::Vote>(store, VOTE)?.map(Into::into))
}

/// The last entry that was deleted from the start of the log.
pub fn purged(store: &DiskStore) -> Result<Option<LogId>, StoreError> {
    Ok(get::<formats::LogId>(store, PURGED)?.map(Into::into))
}

pub fn last_index(store: &DiskStore) -> Result<Option<u64>, StoreError> {
    Ok(store.last_key(Table::Raft, &(key(0)..key(u64::MAX)))?.and_then(|key| last_number(&key)))
}

/// Gives the entries up to the one that brings them to `most_bytes`, and whether that has cut them short.
pub fn entries(
    store: &dyn AllTables,
    mut indexes: Range<u64>,
    most_bytes: usize,
) -> Result<(Vec<Entry>, bool), StoreError> {
    let (mut entries, mut bytes) = (Vec::new(), 0);
    while !indexes.is_empty() {
        let page = store.scan_in(Table::Raft, &(key(indexes.start)..key(indexes.end)), PAGE_ENTRIES)?;
        let is_last_page = page.len() < PAGE_ENTRIES;
        for (key, row) in page {
            if bytes >= most_bytes {
                return Ok((entries, true));
            }
            bytes += row.len();
            let mut entry = Entry::try_from(decode::<formats::Entry>(row)?)?;
            if let EntryPayload::Normal(Proposal(commit)) = &mut entry.payload {
                match store.get_in(Table::Entries, &key)? {
                    Some(found) => *commit = found,
                    None if store.get_in(Table::Raft, &key)?.is_some() => {
                        return Err(unreadable("it has no commit"));
                    }
                    // It has just been deleted.
                    None => return Ok((entries, true)),
                }
                bytes += commit.len();
            }
            indexes.start = entry.log_id.index + 1;
            entries.push(entry);
        }
        if is_last_page {
            break;
        }
    }
    Ok((entries, false))
}

/// Gives `to` all of these records but the entries up to `applied`, whose rows it has.
pub fn carry(from: &DiskStore, to: &DiskStore, applied: Option<LogId>) -> Result<(), StoreError> {
    let mut edits = Edits::default();
    own(from)?.iter().for_each(|own| _ = edits.set_own(own));
    vote(from)?.into_iter().for_each(|vote| _ = edits.set_vote(vote));
    let purged = purged(from)?.max(applied);
    purged.into_iter().for_each(|last| _ = edits.purge_up_to(last));
    let mut next = purged.map_or(0, |last| last.index + 1);
    loop {
        let (part, has_more) = entries(from, next..u64::MAX, COPIED_BYTES)?;
        part.iter().for_each(|entry| _ = edits.append(entry));
        edits.write(to)?;
        match part.last().filter(|_| has_more) {
            Some(last) => next = last.log_id.index + 1,
            None => return Ok(()),
        }
    }
}
