//! The `index` family: the rows by which messages are found, which come and go with them.

use std::ops::Range;

use prost::Message;

use super::{
    chunks::Chunk,
    error::StoreError,
    family::Family,
    ids::TopicId,
    key::{Key, KeyRange, Prefix},
    message::Labels,
    offset_range::OffsetRange,
    overlay::Rows,
    settings::TopicSettings,
};

/// Format 1 had a row for each message with a key, in the index with this number.
pub const FORMER_KEYS: u64 = 0;

/// Writing this many entries of a commit's row again is about as much work as deleting a row.
const ENTRIES_PER_ROW: usize = 16;

/// The chunks that one commit added to a topic.
#[derive(Clone, Message)]
pub struct CommitChunks {
    #[prost(message, repeated, tag = "1")]
    pub chunks: Vec<IndexedChunk>,
    /// When the last of their messages became ready.
    #[prost(uint64, tag = "2")]
    pub last_ms: u64,
}

#[derive(Clone, Copy, Message)]
pub struct IndexedChunk {
    #[prost(message, required, tag = "1")]
    pub range: OffsetRange,
    #[prost(uint64, tag = "2")]
    pub first_sequence: u64,
    #[prost(uint64, tag = "3")]
    pub last_sequence: u64,
}

/// A message that was deferred, and is now in a partition.
#[derive(Clone, Copy, Message)]
pub struct Enqueued {
    #[prost(uint64, tag = "1")]
    pub sequence: u64,
    #[prost(bool, tag = "2")]
    pub committed: bool,
}

/// A block of ids that belong to one topic.
#[derive(Clone, Copy, Message)]
pub struct IdBlock {
    #[prost(uint64, tag = "1")]
    pub topic: u64,
    #[prost(uint64, tag = "2")]
    pub first_id: u64,
}

pub(super) fn hash(value: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(value)
}

pub(super) fn table(topic: TopicId, kind: u8) -> Prefix {
    Prefix::of(Family::Index).topic(topic).kind(kind)
}

pub fn commit_chunks(topic: TopicId, last_sequence: u64) -> Key<CommitChunks> {
    table(topic, 0).number(last_sequence).key()
}

pub fn commits_from(topic: TopicId, sequence: u64) -> KeyRange<CommitChunks> {
    table(topic, 0).numbered(sequence..u64::MAX)
}

/// Gives the chunks of the first commit that reaches `sequence`, with the last sequence among them.
pub fn commit_reaching(
    rows: &Rows,
    topic: TopicId,
    sequence: u64,
) -> Result<Option<(u64, CommitChunks)>, StoreError> {
    let first = rows.scan(commits_from(topic, sequence), 1)?.pop();
    Ok(first.map(|(key, chunks)| (key.number(), chunks)))
}

pub fn enqueued(topic: TopicId, id: u64) -> Key<Enqueued> {
    table(topic, 1).number(id).key()
}

/// A block has two rows. This one finds the topic of an id, and no topic's number starts as its key does.
pub fn block(last_id: u64) -> Key<IdBlock> {
    Prefix::of(Family::Index).kind(0xfe).number(last_id).key()
}

/// The other row of a block finds it when its topic is deleted.
pub fn block_of_topic(topic: TopicId, last_id: u64) -> Key<IdBlock> {
    table(topic, 2).number(last_id).key()
}

pub fn blocks_of_topic(topic: TopicId) -> KeyRange<IdBlock> {
    table(topic, 2).all()
}

/// Gives the topic that would have a message with this id.
pub fn topic_of(rows: &Rows, id: u64) -> Result<Option<TopicId>, StoreError> {
    let block: Option<IdBlock> = rows.first(Prefix::of(Family::Index).kind(0xfe).numbered(id..u64::MAX))?;
    Ok(block.filter(|block| block.first_id <= id).map(|block| TopicId(block.topic)))
}

pub fn whole_index(topic: TopicId, number: u64) -> KeyRange<OffsetRange> {
    table(topic, 3).number(number).all()
}

fn with_value(topic: TopicId, number: u64, value: &str) -> Prefix {
    table(topic, 3).number(number).bytes(&hash(value.as_bytes()).to_be_bytes())
}

/// The places of the messages that have this value in an index, or another with the same hash.
pub fn matches(topic: TopicId, number: u64, value: &str, sequences: Range<u64>) -> KeyRange<OffsetRange> {
    with_value(topic, number, value).numbered(sequences)
}

/// The keys of a message's rows in the indexes of properties.
pub fn entries<'a>(
    topic: TopicId,
    settings: &'a TopicSettings,
    labels: &'a Labels,
    sequence: u64,
) -> impl Iterator<Item = Key<OffsetRange>> + 'a {
    let values = settings
        .indexes
        .iter()
        .filter_map(|index| Some((index.number, labels.properties.get(&index.property)?)));
    values.map(move |(number, value)| with_value(topic, number, value).number(sequence).key())
}

/// This row says that the message with this sequence became ready earlier, on the wall clock, than the one before it.
pub fn clock_step(topic: TopicId, sequence: u64) -> Key<()> {
    table(topic, 4).number(sequence).key()
}

pub fn clock_steps_from(topic: TopicId, sequence: u64) -> KeyRange<()> {
    table(topic, 4).numbered(sequence..u64::MAX)
}

impl IndexedChunk {
    pub fn names_the_chunk_of(&self, other: &Self) -> bool {
        (self.range.partition(), self.range.offsets()) == (other.range.partition(), other.range.offsets())
    }

    /// The entry for some or all of the offsets of a chunk.
    pub fn of(chunk: &Chunk, offsets: Range<u64>) -> Self {
        Self {
            range: OffsetRange::new(chunk.id.partition, offsets.start, (offsets.end - offsets.start) as u32),
            first_sequence: chunk.entry(offsets.start).sequence,
            last_sequence: chunk.entry(offsets.end - 1).sequence,
        }
    }
}

/// Deletes the rows that lead to the chunk's messages, and says about how many rows of work that was. The stretches that are `kept`
/// become chunks of their own, and keep their rows. It also gives the last sequence of the chunk's commit, if that
/// has no message left.
pub(super) fn remove_chunk(
    rows: &mut Rows,
    settings: &TopicSettings,
    chunk: &Chunk,
    kept: &[Range<u64>],
) -> Result<(usize, Option<u64>), StoreError> {
    let (topic, mut indexed, mut origins) = (chunk.id.topic, Vec::new(), Vec::new());
    let is_kept =
        |offset| kept.get(kept.partition_point(|of| of.end <= offset)).is_some_and(|of| of.contains(&offset));
    for offset in chunk.offsets().filter(|&offset| chunk.has_labels() && !is_kept(offset)) {
        if !settings.indexes.is_empty() {
            indexed.extend(entries(topic, settings, &chunk.labels(offset)?, chunk.entry(offset).sequence));
        }
        origins.extend(chunk.delivery_labels(offset)?.origin.map(|origin| enqueued(topic, origin.id)));
    }
    let commit = match commit_reaching(rows, topic, chunk.last_entry().sequence) {
        // Look-ups report the damage. It must not stop the trimming.
        Err(StoreError::Damaged(_)) => None,
        read => read?,
    };
    let rewritten = commit.as_ref().map_or(0, |(_, commit)| commit.chunks.len() / ENTRIES_PER_ROW);
    let mut emptied = None;
    if let Some((last_sequence, mut commit)) = commit {
        let id = (chunk.id.partition, chunk.id.end);
        commit.chunks.retain(|other| (other.range.partition(), other.range.end()) != id);
        commit.chunks.extend(kept.iter().map(|offsets| IndexedChunk::of(chunk, offsets.clone())));
        match commit.chunks.len() {
            0 => rows.delete(commit_chunks(topic, last_sequence)),
            _ => rows.put(commit_chunks(topic, last_sequence), &commit),
        }
        emptied = commit.chunks.is_empty().then_some(last_sequence);
    }
    let count = 1 + rewritten + indexed.len() + origins.len();
    indexed.into_iter().for_each(|key| rows.delete(key));
    origins.into_iter().for_each(|key| rows.delete(key));
    Ok((count, emptied))
}
