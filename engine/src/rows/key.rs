//! Keys that know the type of their row. Numbers are big-endian, so keys sort as their parts do.

use std::{fmt::Display, marker::PhantomData, ops::Range};

use bytes::{BufMut, Bytes};

use super::{
    error::StoreError,
    family::Family,
    ids::{GroupId, PartitionId, QueueId, TopicId},
};

pub type RawKey = Vec<u8>;

/// The key of a row of type `T`.
#[derive(Clone)]
pub struct Key<T> {
    pub(super) family: Family,
    pub(super) bytes: RawKey,
    row: PhantomData<fn() -> T>,
}

/// A range of keys whose rows all have the type `T`.
#[derive(Clone)]
pub struct KeyRange<T> {
    pub(super) family: Family,
    pub(super) bytes: Range<RawKey>,
    row: PhantomData<fn() -> T>,
}

impl<T> Key<T> {
    pub(super) fn new(family: Family, bytes: RawKey) -> Self {
        Self { family, bytes, row: PhantomData }
    }

    /// The error that says what is wrong with this key's row.
    pub fn damaged(&self, fault: impl Display) -> StoreError {
        StoreError::in_row(self.family, &self.bytes, fault)
    }

    /// The number that the key ends with, which is what a range of such keys runs over.
    pub fn number(&self) -> u64 {
        last_number(&self.bytes).unwrap_or(0)
    }
}

impl<T: prost::Message + Default> Key<T> {
    pub(super) fn decode(&self, value: Bytes) -> Result<T, StoreError> {
        T::decode(value).map_err(|fault| self.damaged(fault))
    }
}

impl<T> KeyRange<T> {
    pub(super) fn new(family: Family, bytes: Range<RawKey>) -> Self {
        Self { family, bytes, row: PhantomData }
    }

    /// The range as bytes, for a copy that must not decode its rows.
    pub fn into_raw(self) -> (Family, Range<RawKey>) {
        (self.family, self.bytes)
    }

    /// Decodes a row that was read from the [raw](Self::into_raw) range.
    pub fn decode(&self, key: &[u8], value: Bytes) -> Result<(Key<T>, T), StoreError>
    where
        T: prost::Message + Default,
    {
        let key = Key::new(self.family, key.to_vec());
        key.decode(value).map(|row| (key, row))
    }
}

/// Every key that starts with `prefix`.
pub(super) fn prefixed(prefix: RawKey) -> Range<RawKey> {
    let last = prefix.iter().rposition(|&byte| byte < u8::MAX).expect("no prefix is all ones");
    let mut end = prefix[..=last].to_vec();
    end[last] += 1;
    prefix..end
}

/// Every key of a family.
pub fn whole_family() -> Range<RawKey> {
    Vec::new()..vec![u8::MAX]
}

/// The least key that is greater than `key`.
pub fn after(key: &[u8]) -> RawKey {
    [key, &[0]].concat()
}

/// The number at the end of a key.
pub fn last_number(key: &[u8]) -> Option<u64> {
    key.last_chunk().copied().map(u64::from_be_bytes)
}

pub(super) fn parse_partition([high, low, priority]: [u8; 3]) -> PartitionId {
    PartitionId { queue: QueueId(u16::from_be_bytes([high, low])), priority }
}

/// The start of a key. All rows of a topic or group share one in each family, so a range delete removes them.
#[derive(Clone)]
pub(super) struct Prefix(Family, RawKey);

impl Prefix {
    pub fn of(family: Family) -> Self {
        Self(family, Vec::with_capacity(32))
    }

    pub fn kind(mut self, kind: u8) -> Self {
        self.1.put_u8(kind);
        self
    }

    pub fn number(mut self, number: u64) -> Self {
        self.1.put_u64(number);
        self
    }

    pub fn topic(self, topic: TopicId) -> Self {
        self.number(topic.0)
    }

    pub fn group(self, group: GroupId) -> Self {
        self.topic(group.topic).number(group.number)
    }

    pub fn partition(mut self, partition: PartitionId) -> Self {
        self.1.put_u16(partition.queue.0);
        self.kind(partition.priority)
    }

    /// Adds a text with its length, so that no text's rows lie among another's.
    pub fn text(mut self, text: &[u8]) -> Self {
        self.1.put_u16(text.len() as u16);
        self.bytes(text)
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.1.put_slice(bytes);
        self
    }

    pub fn len(&self) -> usize {
        self.1.len()
    }

    pub fn key<T>(self) -> Key<T> {
        Key::new(self.0, self.1)
    }

    /// Every key that starts so.
    pub fn all<T>(self) -> KeyRange<T> {
        KeyRange::new(self.0, prefixed(self.1))
    }

    /// The keys that go on with one of these numbers.
    pub fn numbered<T>(self, numbers: Range<u64>) -> KeyRange<T> {
        KeyRange::new(self.0, self.clone().number(numbers.start).1..self.number(numbers.end).1)
    }
}
