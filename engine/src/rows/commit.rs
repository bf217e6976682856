//! The changes of one atomic write.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;

use super::{family::Family, key::RawKey};

/// A commit applies its range deletes, and then its puts and deletes. Of several changes to one row only the last is kept.
#[derive(Debug, Default)]
pub struct Commit {
    families: [FamilyChanges; Family::ALL.len()],
    bytes: usize,
    /// The number of the commit, which its `State` row also has.
    pub number: u64,
    /// About the size of the messages that it deletes, which tells the store when to reclaim space.
    pub freed_bytes: u64,
}

/// A commit's changes to one column family.
#[derive(Debug, Default)]
pub struct FamilyChanges {
    pub cleared: Vec<Range<RawKey>>,
    /// `None` deletes the row.
    pub rows: BTreeMap<RawKey, Option<Bytes>>,
}

impl Commit {
    pub fn set(&mut self, family: Family, key: RawKey, value: Option<Bytes>) {
        let key_bytes = key.len();
        let size = |value: &Option<Bytes>| key_bytes + value.as_ref().map_or(0, Bytes::len);
        self.bytes += size(&value);
        if let Some(replaced) = self.families[family as usize].rows.insert(key, value) {
            self.bytes -= size(&replaced);
        }
    }

    pub fn clear(&mut self, family: Family, range: Range<RawKey>) {
        let changes = &mut self.families[family as usize];
        changes.rows.extract_if(range.clone(), |_, _| true).for_each(drop);
        self.bytes += range.start.len() + range.end.len();
        changes.cleared.push(range);
    }

    pub fn changes(&self, family: Family) -> &FamilyChanges {
        &self.families[family as usize]
    }

    /// An upper bound on the size of the commit's keys and values.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }
}

impl FamilyChanges {
    /// Gives what a row is after these changes, if they touch it.
    pub fn get(&self, key: &[u8]) -> Option<Option<Bytes>> {
        let cleared = || self.cleared.iter().any(|range| (&range.start[..]..&range.end[..]).contains(&key));
        self.rows.get(key).cloned().or_else(|| cleared().then_some(None))
    }

    /// Applies the changes within `range` to `rows`.
    pub fn apply(&self, range: &Range<RawKey>, rows: &mut BTreeMap<RawKey, Bytes>) {
        for cleared in &self.cleared {
            rows.extract_if(cleared.clone(), |_, _| true).for_each(drop);
        }
        for (key, value) in self.rows.range(range.clone()) {
            match value {
                Some(value) => rows.insert(key.clone(), value.clone()),
                None => rows.remove(key),
            };
        }
    }
}
