//! The index by which messages are found by their keys. It is written in batches, long after its messages.
//!
//! A batch covers the commits of a stretch of sequences. Its entries are sorted by the hash of the key, and cut into
//! rows. A row for each message would cost more than all else that a send does.

use std::ops::Range;

use prost::Message;

use super::{
    chunks::Chunk,
    error::StoreError,
    ids::TopicId,
    index::{self, hash, table},
    key::{Key, KeyRange, Prefix},
    overlay::Rows,
    settings::TopicSettings,
};

const BATCHES: u8 = 5;
const ENTRIES: u8 = 6;

/// The row that heads a batch. Its key has the batch's last sequence.
#[derive(Clone, Copy, Message)]
pub struct Batch {
    #[prost(uint64, tag = "1")]
    pub first_sequence: u64,
    /// How many of the commits that it covers still have a message. With the last of them it is deleted.
    #[prost(uint64, tag = "2")]
    pub commits: u64,
}

/// Some entries of a batch. The row's key has the hash and the sequence of the last.
#[derive(Clone, Message)]
struct Entries {
    #[prost(fixed32, repeated, tag = "1")]
    hashes: Vec<u32>,
    /// Each is a sequence, less the batch's first.
    #[prost(uint64, repeated, tag = "2")]
    distances: Vec<u64>,
}

/// The messages of a batch that is being made.
#[derive(Default)]
pub struct NewBatch(Vec<(u32, u64)>);

fn entries_of(topic: TopicId, last_sequence: u64) -> Prefix {
    table(topic, ENTRIES).number(last_sequence)
}

fn entries_key(topic: TopicId, last_sequence: u64, (hash, sequence): (u32, u64)) -> Key<Entries> {
    entries_of(topic, last_sequence).bytes(&hash.to_be_bytes()).number(sequence).key()
}

impl NewBatch {
    pub fn add(&mut self, key: &[u8], sequence: u64) {
        self.0.push((hash(key), sequence));
    }

    /// Writes the batch, with up to `row_entries` in a row, unless none of its messages has a key.
    pub fn write(
        mut self,
        rows: &mut Rows,
        topic: TopicId,
        batch: Batch,
        last_sequence: u64,
        row_entries: usize,
    ) {
        self.0.sort_unstable();
        for entries in self.0.chunks(row_entries) {
            let distance =
                |&(hash, sequence): &(u32, u64)| (hash, sequence.wrapping_sub(batch.first_sequence));
            let (hashes, distances) = entries.iter().map(distance).unzip();
            rows.put(
                entries_key(topic, last_sequence, entries[entries.len() - 1]),
                &Entries { hashes, distances },
            );
        }
        if !self.0.is_empty() {
            rows.put(table(topic, BATCHES).number(last_sequence).key(), &batch);
        }
    }
}

/// Gives the first batch that reaches `sequence`, with its last sequence.
pub fn batch_reaching(
    rows: &Rows,
    topic: TopicId,
    sequence: u64,
) -> Result<Option<(u64, Batch)>, StoreError> {
    let batches: KeyRange<Batch> = table(topic, BATCHES).numbered(sequence..u64::MAX);
    Ok(rows.scan(batches, 1)?.pop().map(|(key, batch)| (key.number(), batch)))
}

/// Gives in order those of `sequences` that one row of a batch lists under the key, or under another with the same
/// hash. It also gives the sequence from which the next row, or the next batch, is to be asked.
pub fn matches(
    rows: &Rows,
    topic: TopicId,
    (last_sequence, batch): (u64, Batch),
    key: &str,
    sequences: Range<u64>,
) -> Result<(Vec<u64>, u64), StoreError> {
    let (hash, mut range) = (hash(key.as_bytes()), entries_of(topic, last_sequence).all::<Entries>());
    range.bytes.start = entries_key(topic, last_sequence, (hash, sequences.start)).bytes;
    let row = rows.first(range)?.unwrap_or_default();
    let all = || {
        row.hashes
            .iter()
            .zip(&row.distances)
            .map(|(&hash, &to)| (hash, batch.first_sequence.wrapping_add(to)))
    };
    let found = all().filter(|&(of, sequence)| of == hash && sequences.contains(&sequence));
    let last =
        all().next_back().filter(|&(of, _)| of == hash).map_or(last_sequence, |(_, sequence)| sequence);
    Ok((found.map(|(_, sequence)| sequence).collect(), last.max(sequences.start).saturating_add(1)))
}

/// Deletes the rows that lead to a chunk's messages, in every index, and says about how many rows of work that was.
/// The stretches that are `kept` become chunks of their own, and keep their rows. After an error nothing has changed.
pub fn remove_chunk(
    rows: &mut Rows,
    settings: &TopicSettings,
    has_had_keys: bool,
    chunk: &Chunk,
    kept: &[Range<u64>],
) -> Result<usize, StoreError> {
    let topic = chunk.id.topic;
    let batch =
        match has_had_keys.then(|| batch_reaching(rows, topic, chunk.last_entry().sequence)).transpose() {
            // Look-ups report the damage. It must not stop the trimming.
            Err(StoreError::Damaged(_)) => None,
            read => read?.flatten(),
        };
    let (count, emptied) = index::remove_chunk(rows, settings, chunk, kept)?;
    batch.zip(emptied).into_iter().for_each(|(batch, sequence)| forget_commit(rows, topic, batch, sequence));
    Ok(count)
}

/// The commit whose last message had this sequence has none left. `batch` is the first that reaches the sequence.
fn forget_commit(rows: &mut Rows, topic: TopicId, (last_sequence, batch): (u64, Batch), sequence: u64) {
    let key = table(topic, BATCHES).number(last_sequence).key();
    match batch.commits {
        _ if sequence < batch.first_sequence => {}
        0 | 1 => {
            rows.delete(key);
            rows.delete_range(entries_of(topic, last_sequence).all::<Entries>());
        }
        commits => rows.put(key, &Batch { commits: commits - 1, ..batch }),
    }
}
