//! A run: neighbouring messages of one log, stored as a header row and a row of bodies.

use std::ops::Range;

use bytes::Bytes;
use popq_protocol::{limits, wire};
use prost::Message as _;

use super::log::Arrival;
use crate::store::{
    Family, Rows, StoreError, bodies,
    keys::{self, RunId},
    rows::{self, Labels, Origin, RunHeader, Steering, Tail},
};

/// A run ends at either bound, so that a small pop does not read megabytes.
const MAX_RUN_BYTES: usize = 128 << 10;
const MAX_RUN_MESSAGES: usize = 1024;

/// What a message counts for in `max_bytes`: about its size on disk, before compression.
pub fn size(message: &wire::MessageRef) -> u64 {
    (message.range.len() + message.labels.map_or(0, label_bytes) + 8) as u64
}

fn label_bytes(message: &wire::Message) -> usize {
    let labels = [&message.key, &message.tag, &message.dedup_id].into_iter().flatten();
    let properties = message.properties.iter().flat_map(|(name, value)| [name, value]);
    labels.chain(properties).map(String::len).sum()
}

/// A header row that is there, though perhaps damaged.
type Scanned = (RunId, Result<Run, StoreError>);

/// A run's header, decoded.
#[derive(Debug)]
pub struct Run {
    pub id: RunId,
    entries: Vec<Entry>,
    labels: Bytes,
    /// Its log's [`Tail::bytes`] after it.
    pub log_bytes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Entry {
    /// Grows through a topic, in the order in which its messages became ready.
    pub turn: u64,
    pub ready_at_ms: u64,
    body_end: u32,
    labels_end: u32,
    checksum: u32,
}

impl Run {
    /// Up to `limit` runs, from the first that ends at or after `first` does.
    pub fn scan(rows: &Rows, first: RunId, limit: usize) -> Result<Vec<Scanned>, StoreError> {
        let stored =
            rows.scan(Family::Messages, first.header()..RunId { end: u64::MAX, ..first }.header(), limit)?;
        let decode = |(key, value): (Vec<u8>, Bytes)| {
            let id = RunId { end: keys::last_number(&key).unwrap_or(first.end), ..first };
            (id, Self::decode(id, &key, &value))
        };
        Ok(stored.into_iter().map(decode).collect())
    }

    /// `None` if it is not there.
    pub fn get(rows: &Rows, id: RunId) -> Result<Option<Self>, StoreError> {
        let key = id.header();
        rows.get_bytes(Family::Messages, &key)?.map(|value| Self::decode(id, &key, &value)).transpose()
    }

    fn decode(id: RunId, key: &[u8], value: &Bytes) -> Result<Self, StoreError> {
        let header: RunHeader = rows::decode(Family::Messages, key, rows::verified(key, value)?)?;
        Self::from_header(id, header)
            .ok_or_else(|| rows::damaged(Family::Messages, key, "its columns disagree"))
    }

    /// `None` if the run has been deleted since its header was read.
    pub fn read_bodies(&self, rows: &Rows) -> Result<Option<Bytes>, StoreError> {
        let key = self.id.bodies();
        match rows.get_bytes(Family::Messages, &key)? {
            Some(value) => bodies::unpack(&key, &value, self.bodies_bytes()).map(Some),
            None if rows.get_bytes(Family::Messages, &self.id.header())?.is_none() => Ok(None),
            None => Err(rows::damaged(Family::Messages, &key, "it is missing")),
        }
    }

    pub fn delete(rows: &mut Rows, id: RunId) {
        rows.delete(Family::Messages, id.header());
        rows.delete(Family::Messages, id.bodies());
    }

    fn from_header(id: RunId, header: RunHeader) -> Option<Self> {
        let mut last = Entry::default();
        let mut entries = Vec::with_capacity(header.turn_steps.len());
        for (index, &turn_step) in header.turn_steps.iter().enumerate() {
            last = Entry {
                turn: last.turn.wrapping_add_signed(turn_step),
                ready_at_ms: last.ready_at_ms.wrapping_add_signed(*header.ready_at_steps.get(index)?),
                body_end: last.body_end.checked_add(*header.body_sizes.get(index)?)?,
                labels_end: last.labels_end.checked_add(*header.label_sizes.get(index)?)?,
                checksum: *header.checksums.get(index)?,
            };
            entries.push(last);
        }
        let whole = last.labels_end as usize == header.labels.len()
            && last.body_end as usize <= limits::MAX_FRAME_BYTES
            && (1..=id.end).contains(&(entries.len() as u64));
        whole.then_some(Self { id, entries, labels: header.labels, log_bytes: header.log_bytes })
    }

    pub fn offsets(&self) -> Range<u64> {
        self.id.end - self.entries.len() as u64..self.id.end
    }

    pub fn entry(&self, offset: u64) -> &Entry {
        &self.entries[(offset - self.offsets().start) as usize]
    }

    /// What the message adds to a reply.
    pub fn weight(&self, offset: u64) -> usize {
        let (body, labels) = self.parts(offset);
        limits::weight(body.len(), labels.len())
    }

    pub fn offset_of(&self, turn: u64) -> Option<u64> {
        let index = self.entries.binary_search_by_key(&turn, |entry| entry.turn).ok()?;
        Some(self.offsets().start + index as u64)
    }

    /// The message, given the run's row of bodies, whose length must be [`bodies_bytes`](Self::bodies_bytes).
    pub fn message(&self, offset: u64, bodies: &Bytes) -> Result<(Origin, wire::Message), StoreError> {
        let (origin, labels) = self.wire_labels(offset)?;
        let (body, checksum) = (bodies.slice(self.parts(offset).0), Some(self.entry(offset).checksum));
        Ok((origin, wire::Message { body, checksum, ..labels }))
    }

    /// As [`message`](Self::message), into a batch. After an error that is unchanged.
    pub fn pack<'a>(
        &self,
        offset: u64,
        bodies: &'a Bytes,
        packer: &mut wire::Packer<'a>,
    ) -> Result<Origin, StoreError> {
        let ((body, labels), checksum) = (self.parts(offset), self.entry(offset).checksum);
        if labels.is_empty() && self.id.log.priority == 0 {
            packer.push(bodies, body, checksum);
            return Ok(self.plain_origin(offset));
        }
        let (origin, labels) = self.wire_labels(offset)?;
        packer.push(bodies, body, checksum);
        if labels != wire::NO_LABELS {
            packer.label(labels);
        }
        Ok(origin)
    }

    fn wire_labels(&self, offset: u64) -> Result<(Origin, wire::Message), StoreError> {
        let Labels { key, tag, properties, ttl_ms, dedup_id, origin } = self.labels(offset)?;
        let priority = self.id.log.priority.into();
        let labels = wire::Message { key, tag, properties, priority, ttl_ms, dedup_id, ..Default::default() };
        Ok((origin.unwrap_or(self.plain_origin(offset)), labels))
    }

    pub fn has_labels(&self) -> bool {
        !self.labels.is_empty()
    }

    pub fn steering(&self, offset: u64) -> Result<Steering, StoreError> {
        self.labels(offset)
    }

    pub fn origin(&self, offset: u64) -> Result<Origin, StoreError> {
        Ok(self.steering(offset)?.origin.unwrap_or(self.plain_origin(offset)))
    }

    fn plain_origin(&self, offset: u64) -> Origin {
        let entry = self.entry(offset);
        Origin { id: entry.turn, sent_at_ms: entry.ready_at_ms }
    }

    pub fn labels<T: prost::Message + Default>(&self, offset: u64) -> Result<T, StoreError> {
        match self.parts(offset).1 {
            none if none.is_empty() => Ok(T::default()),
            labels => T::decode(self.labels.slice(labels))
                .map_err(|fault| rows::damaged(Family::Messages, &self.id.header(), fault)),
        }
    }

    pub fn bodies_bytes(&self) -> usize {
        self.entries.last().map_or(0, |last| last.body_end as usize)
    }

    pub fn memory_bytes(&self) -> usize {
        self.entries.capacity() * size_of::<Entry>() + self.labels.len()
    }

    /// Where the message's body and labels are.
    fn parts(&self, offset: u64) -> (Range<usize>, Range<usize>) {
        let before = if offset == self.offsets().start { &Entry::default() } else { self.entry(offset - 1) };
        let entry = self.entry(offset);
        (
            before.body_end as usize..entry.body_end as usize,
            before.labels_end as usize..entry.labels_end as usize,
        )
    }
}

/// A run that the sends of the open commit are still adding to.
pub struct OpenRun {
    first: u64,
    compression: wire::Compression,
    header: RunHeader,
    labels: Vec<u8>,
    /// Stretches of the requests' bodies. They are joined on closing, when their total size is known.
    bodies: Vec<(Bytes, Range<usize>)>,
    bytes: usize,
    last_turn: u64,
    last_ready_at_ms: u64,
    ttls_end: u64,
}

impl OpenRun {
    pub fn starting_at(
        Tail { offset: first, bytes, ttls_end, .. }: Tail,
        compression: wire::Compression,
    ) -> Self {
        let header = RunHeader { log_bytes: bytes, ..Default::default() };
        Self {
            first,
            compression,
            header,
            labels: Vec::new(),
            bodies: Vec::new(),
            bytes: 0,
            last_turn: 0,
            last_ready_at_ms: 0,
            ttls_end: ttls_end.unwrap_or(first),
        }
    }

    pub fn first(&self) -> u64 {
        self.first
    }

    /// About the size of its rows.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Its log's, as far as it goes.
    pub fn tail(&self) -> Tail {
        Tail {
            offset: self.first + self.header.body_sizes.len() as u64,
            bytes: self.header.log_bytes,
            last_ms: self.last_ready_at_ms,
            ttls_end: Some(self.ttls_end),
        }
    }

    pub fn has_room_for(&self, message: &wire::MessageRef) -> bool {
        self.header.body_sizes.len() < MAX_RUN_MESSAGES && self.bytes + message.range.len() <= MAX_RUN_BYTES
    }

    pub fn push(&mut self, Arrival { turn, ready_at_ms, origin }: Arrival, message: &wire::MessageRef) {
        self.header.checksums.push(message.checksum.unwrap_or_else(|| message.body_checksum()));
        self.header.log_bytes += size(message);
        let (body, labels_before) = (message.range.clone(), self.labels.len());
        if message.labels.is_some() || origin.is_some() {
            let wire::Message { key, tag, properties, ttl_ms, dedup_id, .. } = message.labels();
            if ttl_ms.is_some() {
                self.ttls_end = self.tail().offset + 1;
            }
            let (key, tag, properties, dedup_id) =
                (key.clone(), tag.clone(), properties.clone(), dedup_id.clone());
            Labels { key, tag, properties, ttl_ms: *ttl_ms, dedup_id, origin }.encode_raw(&mut self.labels);
        }
        let label_bytes = self.labels.len() - labels_before;

        self.header.turn_steps.push(turn.wrapping_sub(self.last_turn).cast_signed());
        self.header.ready_at_steps.push(ready_at_ms.wrapping_sub(self.last_ready_at_ms).cast_signed());
        self.header.body_sizes.push(body.len() as u32);
        self.header.label_sizes.push(label_bytes as u32);
        (self.last_turn, self.last_ready_at_ms) = (turn, ready_at_ms);
        self.bytes += body.len() + label_bytes + 8;
        match self.bodies.last_mut() {
            Some((last, stretch))
                if std::ptr::eq(&last[..], &message.bodies[..]) && stretch.end == body.start =>
            {
                stretch.end = body.end
            }
            _ => self.bodies.push((message.bodies.clone(), body)),
        }
    }

    /// Writes its two rows. The end of `id` is its own.
    pub fn close(mut self, id: RunId, rows: &mut Rows) -> Run {
        let id = RunId { end: self.tail().offset, ..id };
        self.header.labels = self.labels.into_boxed_slice().into();
        rows.put_bytes(Family::Messages, id.header(), rows::with_checksum(self.header.encode_to_vec()));
        let stretches = self.bodies.iter().map(|(bodies, stretch)| &bodies[stretch.clone()]);
        rows.put_bytes(Family::Messages, id.bodies(), bodies::pack(stretches, self.compression));
        Run::from_header(id, self.header).expect("`push` fills every column")
    }
}
