//! Finding messages. A page ends when it is full, or has read enough.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use popq_engine::{
    Bounds, Target, check_queue, clock_steps, queue_of_key,
    rows::{
        Labels, Message, OffsetRange, PartitionId, Rows, StoreError,
        chunks::{self, Chunk, ChunkId},
        deferred, index, key_index, meta,
    },
    stored,
};
use popq_protocol::wire::{self, Refusal};

/// A page ends with the message that brings it to this size.
const PAGE_BYTES: usize = 512 << 10;
/// About what is read for one row of the index of keys.
const INDEX_ROW_BYTES: usize = 4 << 10;
/// No partition has an offset this great.
const PAST_ALL_OFFSETS: u64 = 1 << 62;

struct Page<'a> {
    rows: &'a Rows,
    find: &'a wire::Find,
    target: &'a Target,
    bounds: &'a Bounds,
    messages: Vec<wire::Stored>,
    bytes: usize,
    read_bytes: usize,
    bodies: BTreeMap<(ChunkId, usize), Option<Bytes>>,
}

pub fn page(
    rows: &Rows,
    mut find: wire::Find,
    target: &Target,
    bounds: &Bounds,
) -> Result<wire::Found, Refusal> {
    // The cursor is the first sequence to look at, or among deferred messages the first id.
    let mut start = find.cursor.last_chunk().copied().map_or(0, u64::from_be_bytes);
    if let Some(queue) = find.queue {
        let partition =
            PartitionId { queue: check_queue(queue, target.queues)?, priority: find.priority() as u8 };
        if let Some(offset) = find.offset {
            find.priority = Some(find.priority());
            start = start.max(sequence_from(rows, target, partition, offset)?);
        }
    }
    if !(find.scheduled || find.held) {
        start = start.max(target.sequences.start);
    }
    let (messages, bodies) = Default::default();
    let mut page = Page { rows, find: &find, target, bounds, messages, bytes: 0, read_bytes: 0, bodies };
    let next = if find.scheduled || find.held { page.fill_from_deferred(start)? } else { page.fill(start)? };
    let cursor = |sequence: u64| Bytes::from(sequence.to_be_bytes().to_vec());
    let next = next.filter(|&next| next < target.sequences.end);
    let resume = if next.is_none() { cursor(target.sequences.end) } else { Bytes::new() };
    Ok(wire::Found { messages: page.messages, next: next.map(cursor), resume })
}

/// Gives the sequence of the partition's first readable message from `offset` on.
fn sequence_from(
    rows: &Rows,
    target: &Target,
    partition: PartitionId,
    offset: u64,
) -> Result<u64, StoreError> {
    let offset = chunks::unreadable_until(
        rows,
        target.topic,
        partition,
        offset.min(PAST_ALL_OFFSETS)..PAST_ALL_OFFSETS + 1,
    )?;
    let chunk = Chunk::first_from(rows, ChunkId::new(target.topic, partition, offset + 1)).ok().flatten();
    Ok(chunk.map_or(u64::MAX, |chunk| chunk.entry(offset.max(chunk.offsets().start)).sequence))
}

/// Each `fill` gives where the next page starts, if there is one.
impl Page<'_> {
    fn fill(&mut self, start: u64) -> Result<Option<u64>, StoreError> {
        let (sequences, next_stretch) = self.sequences(start)?;
        let sequences = sequences.start..sequences.end.min(self.target.sequences.end).max(sequences.start);
        let indexed = |index: &popq_engine::rows::settings::PropertyIndex| {
            Some((index.number, self.find.properties.get(&index.property)?))
        };
        let next = match self.target.indexes.iter().filter_map(indexed).min() {
            _ if let Some(key) = &self.find.key => self.fill_by_key(key, sequences)?,
            Some((number, value)) if number <= sequences.start => {
                self.fill_from_index(number, value, sequences)?
            }
            // The index is younger than these messages.
            Some((number, _)) if number < sequences.end => {
                self.fill_from_chunks(sequences.start..number)?.or(Some(number))
            }
            _ => self.fill_from_chunks(sequences)?,
        };
        Ok(next.or(next_stretch))
    }

    /// Gives the sequences that the times asked for may lie in, up to the next step of the clock, and the sequence of that.
    fn sequences(&self, start: u64) -> Result<(Range<u64>, Option<u64>), StoreError> {
        let (rows, topic) = (self.rows, self.target.topic);
        if self.find.since_ms.is_none() && self.find.until_ms.is_none() {
            return Ok((start..u64::MAX, None));
        }
        let stretch = clock_steps::stretch_from(rows, topic, start)?;
        let first_commit_at = |time_ms| clock_steps::first_commit_at(rows, topic, stretch.clone(), time_ms);
        let mut sequences = stretch.clone();
        if let Some(since_ms) = self.find.since_ms {
            sequences.start = first_commit_at(since_ms)?;
        }
        if let Some(until_ms) = self.find.until_ms {
            let last = index::commit_reaching(rows, topic, first_commit_at(until_ms)?)?;
            sequences.end = last.map_or(u64::MAX, |(last, _)| last + 1).min(stretch.end);
        }
        Ok((sequences, Some(stretch.end).filter(|&end| end < u64::MAX)))
    }

    fn fill_from_deferred(&mut self, start: u64) -> Result<Option<u64>, StoreError> {
        let (rows, find, topic, most) = (self.rows, self.find, self.target.topic, self.most_rows());
        let ids = match &find.key {
            Some(key) => rows.scan_numbers(deferred::with_key_from(topic, key, start), most)?,
            None if find.scheduled => rows.scan_numbers(deferred::states_from(topic, start), most)?,
            None => rows.scan_numbers(deferred::held_from(topic, start), most)?,
        };
        let end = self.target.sequences.end;
        for (seen, id) in ids.into_iter().take_while(|&id| id < end).enumerate() {
            if self.is_full() || seen + 1 == most {
                return Ok(Some(id));
            }
            let state = rows.get(&deferred::state(topic, id))?;
            let state = state.filter(|state| if state.is_held() { find.held } else { find.scheduled });
            let Some((state, found)) = state.zip(deferred::read_message(rows, topic, id)?) else { continue };
            let (weight, priority) = (found.message.weight(), u32::from(found.message.priority));
            self.read_bytes += weight;
            if self.wants(found.sent_at_ms, &found.message.labels)
                && find.priority.is_none_or(|wanted| wanted == priority)
            {
                self.bytes += weight;
                self.messages.push(stored::deferred(id, &state, found));
            }
        }
        Ok(None)
    }

    fn fill_by_key(&mut self, key: &str, sequences: Range<u64>) -> Result<Option<u64>, StoreError> {
        if !self.target.has_had_keys {
            return Ok(None);
        }
        let (rows, topic, mut next) = (self.rows, self.target.topic, sequences.start);
        let indexed_to =
            rows.get(&meta::keys_indexed(topic))?.unwrap_or_default().to_sequence.min(sequences.end);
        let mut chunk = None;
        while next < indexed_to
            && let Some(batch) = key_index::batch_reaching(rows, topic, next)?
        {
            if self.is_full() {
                return Ok(Some(next));
            }
            let (found, rest) = key_index::matches(rows, topic, batch, key, next..indexed_to)?;
            for sequence in found {
                if self.is_full() || !self.consider_sequence(sequence, &mut chunk)? {
                    return Ok(Some(sequence));
                }
            }
            (next, self.read_bytes) = (rest, self.read_bytes + INDEX_ROW_BYTES);
        }
        self.fill_from_chunks(indexed_to.max(sequences.start)..sequences.end)
    }

    /// As [`consider`](Self::consider), for the message with this sequence if it is still kept.
    /// `last` is the chunk of the message before, which often has this one too.
    fn consider_sequence(&mut self, sequence: u64, last: &mut Option<Chunk>) -> Result<bool, StoreError> {
        let (rows, topic) = (self.rows, self.target.topic);
        let listed = || {
            Ok::<_, StoreError>(index::commit_reaching(rows, topic, sequence)?.unwrap_or_default().1.chunks)
        };
        if last.as_ref().is_none_or(|chunk| chunk.offset_of(sequence).is_none()) {
            let candidates =
                listed()?.into_iter().filter(|of| (of.first_sequence..=of.last_sequence).contains(&sequence));
            // A key has one queue.
            let queue = self.find.key.as_ref().map(|key| queue_of_key(key.as_bytes(), self.target.queues));
            for of in candidates.filter(|of| Some(of.range.partition().queue) == queue) {
                let id = ChunkId::new(topic, of.range.partition(), of.range.end());
                *last = Chunk::get(rows, id)
                    .map_err(self.locate(of.range))?
                    .filter(|chunk| chunk.offsets() == of.range.offsets());
                self.read_bytes += last.as_ref().map_or(0, Chunk::memory_bytes);
                match last {
                    Some(chunk) if chunk.offset_of(sequence).is_some() => break,
                    // If the chunk has just been thinned, the next page finds what is left of it.
                    None if !listed()?.iter().any(|now| now.names_the_chunk_of(&of)) => return Ok(false),
                    _ => {}
                }
            }
        }
        self.read_bytes += INDEX_ROW_BYTES / 16;
        let chunk = last.as_ref().filter(|chunk| self.wants_partition(chunk.id.partition));
        let found = chunk.and_then(|chunk| Some((chunk, chunk.offset_of(sequence)?)));
        found.map_or(Ok(true), |(chunk, offset)| self.consider(chunk, offset))
    }

    fn fill_from_index(
        &mut self,
        number: u64,
        value: &str,
        sequences: Range<u64>,
    ) -> Result<Option<u64>, StoreError> {
        let (topic, most, mut chunk) = (self.target.topic, self.most_rows(), None::<Chunk>);
        for (seen, (key, place)) in
            self.rows.scan(index::matches(topic, number, value, sequences), most)?.into_iter().enumerate()
        {
            if self.is_full() || seen + 1 == most {
                return Ok(Some(key.number()));
            }
            let holds = |chunk: &Chunk| {
                chunk.id.partition == place.partition() && chunk.offsets().contains(&place.offset)
            };
            if !chunk.as_ref().is_some_and(holds) {
                let first = Chunk::first_from(self.rows, ChunkId::new(topic, place.partition(), place.end()));
                chunk = first.map_err(self.locate(place))?;
                self.read_bytes += chunk.as_ref().map_or(0, Chunk::memory_bytes);
            }
            // If no chunk holds the message, it has just been trimmed.
            if let Some(chunk) =
                chunk.as_ref().filter(|chunk| holds(chunk) && self.wants_partition(place.partition()))
                && !self.consider(chunk, place.offset)?
            {
                return Ok(Some(key.number()));
            }
        }
        Ok(None)
    }

    fn fill_from_chunks(&mut self, sequences: Range<u64>) -> Result<Option<u64>, StoreError> {
        let (topic, mut next) = (self.target.topic, sequences.start);
        while next < sequences.end
            && let Some((last, commit)) = index::commit_reaching(self.rows, topic, next)?
        {
            if self.is_full() {
                return Ok(Some(next));
            }
            let (mut by_sequence, mut header_bytes) = (BTreeMap::new(), 256);
            for indexed in commit
                .chunks
                .iter()
                .filter(|of| of.last_sequence >= next && self.wants_partition(of.range.partition()))
            {
                let id = ChunkId::new(topic, indexed.range.partition(), indexed.range.end());
                let chunk = Chunk::get(self.rows, id).map_err(self.locate(indexed.range))?.map(Arc::new);
                let Some(chunk) = chunk.filter(|chunk| chunk.offsets() == indexed.range.offsets()) else {
                    // If the chunk has just been thinned, the next page finds what is left of it.
                    let listed = |of: &index::IndexedChunk| of.names_the_chunk_of(indexed);
                    match index::commit_reaching(self.rows, topic, next)? {
                        Some((_, now)) if now.chunks.iter().any(listed) => continue,
                        _ => return Ok(Some(next)),
                    }
                };
                header_bytes += chunk.memory_bytes();
                by_sequence.extend(
                    chunk.offsets().map(|offset| (chunk.entry(offset).sequence, (chunk.clone(), offset))),
                );
            }
            for (&sequence, (chunk, offset)) in by_sequence.range(next..sequences.end) {
                if self.is_full() || !self.consider(chunk, *offset)? {
                    return Ok(Some(sequence));
                }
            }
            (next, self.read_bytes) = (last + 1, self.read_bytes + header_bytes);
        }
        Ok(None)
    }

    /// Adds the message if it is wanted. Gives `false` if its chunk has changed meanwhile, so that it must be read again.
    fn consider(&mut self, chunk: &Chunk, offset: u64) -> Result<bool, StoreError> {
        if !self.wants(chunk.entry(offset).ready_at_ms, &chunk.labels(offset)?) {
            return Ok(true);
        }
        let place = OffsetRange::new(chunk.id.partition, offset, 1);
        if !self.bodies.contains_key(&chunk.bodies_id()) {
            let bodies = chunk.read_bodies(self.rows).map_err(self.locate(place))?;
            self.bodies.insert(chunk.bodies_id(), bodies);
            self.read_bytes += chunk.bodies_bytes();
        }
        let Some(bodies) = &self.bodies[&chunk.bodies_id()] else { return Ok(false) };
        let message = chunk.message(offset, bodies)?;
        self.bytes += message.weight();
        // The body is copied, so that the answer does not hold on to whole chunks.
        let message = Message { body: message.body.to_vec().into(), ..message };
        self.messages.push(stored::enqueued(place, chunk.origin(offset)?, message));
        Ok(true)
    }

    fn is_full(&self) -> bool {
        self.messages.len() == self.find.max as usize
            || self.bytes >= PAGE_BYTES
            || self.read_bytes >= self.bounds.search_read_bytes
    }

    fn most_rows(&self) -> usize {
        self.bounds.search_page_rows.min(self.find.max as usize + 1024)
    }

    fn wants_partition(&self, partition: PartitionId) -> bool {
        self.find.queue.is_none_or(|queue| queue == u32::from(partition.queue.0))
            && self.find.priority.is_none_or(|priority| priority == u32::from(partition.priority))
    }

    fn wants(&self, time_ms: u64, labels: &Labels) -> bool {
        (self.find.since_ms()..self.find.until_ms.unwrap_or(u64::MAX)).contains(&time_ms)
            && (self.find.key.is_none() || self.find.key == labels.key)
            && self.find.properties.iter().all(|(name, value)| labels.properties.get(name) == Some(value))
    }

    fn locate(&self, range: OffsetRange) -> impl Fn(StoreError) -> StoreError {
        move |error| chunks::locate_damage(error, &self.find.topic, range.partition(), range.offsets())
    }
}
