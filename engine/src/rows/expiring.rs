//! Markers, and the lists that say when to delete them and the other rows that last for a while.

use prost::Message;

use super::{
    family::Family,
    ids::{CheckpointId, GroupId, TopicId},
    key::{Key, KeyRange, Prefix},
    key_lines,
    queue::Queued,
};

/// A marker notes a done key, a dedup id, a deferred message that was cancelled or dropped, or an ended dashboard pass.
/// It counts for nothing once its time is up.
#[derive(Clone, Copy, Message)]
pub struct Marker {
    #[prost(uint64, tag = "1")]
    pub until_us: u64,
    /// The marker of a dedup id names the message that has it.
    #[prost(uint64, tag = "2")]
    pub id: u64,
}

/// Rows of one commit that are needed only for a while, and when to delete them.
#[derive(Clone, Message)]
pub struct ExpiryList {
    #[prost(uint64, tag = "1")]
    pub due_us: u64,
    /// The checkpoints whose ack records expire.
    #[prost(uint64, repeated, tag = "2")]
    checkpoints: Vec<u64>,
    /// The ids of the requests whose answers expire, joined.
    #[prost(bytes = "vec", tag = "3")]
    requests: Vec<u8>,
    /// The keys of the markers that expire.
    #[prost(bytes = "vec", repeated, tag = "4")]
    markers: Vec<Vec<u8>>,
    /// As `requests`, for ids that may have been used again since.
    #[prost(bytes = "vec", tag = "5")]
    reused_ids: Vec<u8>,
}

impl Queued for ExpiryList {
    const FAMILY: Family = Family::Acks;
    const PREFIX_BYTES: usize = 1;
}

impl ExpiryList {
    pub fn add_checkpoint(&mut self, id: CheckpointId) {
        self.checkpoints.push(id.0);
    }

    pub fn add_request(&mut self, id: u128) {
        self.requests.extend(id.to_be_bytes());
    }

    pub fn add_reused_id(&mut self, id: u128) {
        self.reused_ids.extend(id.to_be_bytes());
    }

    pub fn add_marker(&mut self, key: &Key<Marker>) {
        self.markers.push(key.bytes.clone());
    }

    pub fn checkpoints(&self) -> impl Iterator<Item = CheckpointId> {
        self.checkpoints.iter().copied().map(CheckpointId)
    }

    pub fn requests(&self) -> impl ExactSizeIterator<Item = u128> {
        ids(&self.requests)
    }

    pub fn reused_ids(&self) -> impl ExactSizeIterator<Item = u128> {
        ids(&self.reused_ids)
    }

    pub fn markers(&self) -> impl Iterator<Item = Key<Marker>> {
        self.markers.iter().map(|key| Key::new(Family::Keys, key.clone()))
    }

    pub fn row_count(&self) -> usize {
        self.checkpoints.len() + self.requests().len() + self.reused_ids().len() + self.markers.len()
    }
}

fn ids(joined: &[u8]) -> impl ExactSizeIterator<Item = u128> {
    joined.as_chunks().0.iter().copied().map(u128::from_be_bytes)
}

pub fn list(due_us: u64, commit: u64, number: u64) -> Key<ExpiryList> {
    Prefix::of(Family::Acks).kind(1).number(due_us).number(commit).number(number).key()
}

pub fn lists() -> KeyRange<ExpiryList> {
    Prefix::of(Family::Acks).kind(1).all()
}

pub fn dedup_id(topic: TopicId, dedup_id: &str) -> Key<Marker> {
    key_lines::of_topic(topic).kind(0).bytes(dedup_id.as_bytes()).key()
}

pub fn cancelled(topic: TopicId, id: u64) -> Key<Marker> {
    key_lines::of_topic(topic).kind(1).number(id).key()
}

/// The marker of a deferred message that was removed because every group had dropped it.
pub fn dropped(topic: TopicId, id: u64) -> Key<Marker> {
    key_lines::of_topic(topic).kind(3).number(id).key()
}

pub fn done_key(group: GroupId, key: &[u8]) -> Key<Marker> {
    key_lines::of_group(group).kind(1).bytes(key).key()
}

pub fn done_keys(group: GroupId) -> KeyRange<Marker> {
    key_lines::of_group(group).kind(1).all()
}

/// The marker of a dashboard link that is used, or of a session that is signed out.
pub fn ended_pass(id: u128) -> Key<Marker> {
    Prefix::of(Family::Keys).kind(2).bytes(&id.to_be_bytes()).key()
}
