//! A commit as an entry of Raft's log carries it. Never change or reuse a tag.

use std::fmt;

use bytes::Bytes;
use popq_engine::rows::{Commit, Family, StoreError};
use prost::Message;

/// An encoded [`ProposedCommit`].
#[derive(Clone)]
pub struct Proposal(pub Bytes);

/// One commit of an engine.
#[derive(Message)]
struct ProposedCommit {
    /// The index of the blank entry after which that engine was loaded.
    #[prost(uint64, tag = "1")]
    load: u64,
    #[prost(uint64, tag = "2")]
    number: u64,
    #[prost(uint64, tag = "3")]
    freed_bytes: u64,
    /// Range deletes come before the other changes to their family.
    #[prost(message, repeated, tag = "4")]
    rows: Vec<Change>,
}

#[derive(Message)]
struct Change {
    /// The family's place in [`Family::ALL`].
    #[prost(uint32, tag = "1")]
    family: u32,
    #[prost(bytes = "vec", tag = "2")]
    key: Vec<u8>,
    /// A delete has no value.
    #[prost(bytes = "bytes", optional, tag = "3")]
    value: Option<Bytes>,
    /// A range delete has an end.
    #[prost(bytes = "vec", optional, tag = "4")]
    end: Option<Vec<u8>>,
}

impl Proposal {
    pub fn new(load: u64, commit: &Commit) -> Self {
        let mut rows = Vec::new();
        for (family, changes) in (0..).zip(Family::ALL.map(|family| commit.changes(family))) {
            let change = |key: &[u8], value, end| Change { family, key: key.to_vec(), value, end };
            rows.extend(
                changes.cleared.iter().map(|range| change(&range.start, None, Some(range.end.clone()))),
            );
            rows.extend(changes.rows.iter().map(|(key, value)| change(key, value.clone(), None)));
        }
        Self(
            ProposedCommit { load, number: commit.number, freed_bytes: commit.freed_bytes, rows }
                .encode_to_vec()
                .into(),
        )
    }

    /// Adds it to `commit` if it is the next of the engine `load`, and says whether it is.
    pub fn add_to(&self, commit: &mut Commit, load: u64) -> Result<bool, StoreError> {
        let changes: ProposedCommit = decode(self.0.clone())?;
        if changes.load != load || changes.number != commit.number + 1 {
            return Ok(false);
        }
        (commit.number, commit.freed_bytes) = (changes.number, commit.freed_bytes + changes.freed_bytes);
        for Change { family, key, value, end } in changes.rows {
            let family = *Family::ALL.get(family as usize).ok_or_else(|| newer("a column family"))?;
            match end {
                Some(end) => commit.clear(family, key..end),
                None => commit.set(family, key, value),
            }
        }
        Ok(true)
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a commit of {} bytes", self.0.len())
    }
}

impl fmt::Debug for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub fn decode<T: Message + Default>(bytes: Bytes) -> Result<T, StoreError> {
    T::decode(bytes)
        .map_err(|fault| StoreError::Damaged(format!("a record of the cluster cannot be read: {fault}")))
}

pub fn newer(what: &str) -> StoreError {
    StoreError::Failed(format!("the cluster uses {what} that this popq does not know; upgrade it"))
}
