//! The leases of one pop that are still held.
//!
//! Neighbours that have no key and the same terms share an entry, and a lease that has ended takes none. So a pop
//! of thousands takes one entry, and so does its last straggler. How the others ended is in the ack record.

use std::{collections::VecDeque, sync::Arc};

use super::keys::MessageKey;
use crate::{
    rows::{
        GroupId, OffsetRange, PartitionId,
        checkpoints::{CheckpointRow, HeldLeases},
    },
    time::{Now, Tick},
};

/// One lease, or several neighbours that have no key.
#[derive(Clone)]
pub struct Lease {
    /// The number of its first lease within the pop.
    pub index: u16,
    pub range: OffsetRange,
    pub key: Option<MessageKey>,
    pub deadline: Tick,
    /// If the lease runs out, it uses no attempt: its message is a suspect that its worker has yet to start,
    /// or there was no room for the sends of its ack.
    pub is_waived: bool,
}

/// What a checkpoint keeps of its pop.
#[derive(Default)]
pub struct Origin {
    pub client: Arc<str>,
    pub popped_at_ms: u64,
    /// Whether a message that is out of attempts becomes a dead letter only when a later pop reaches it.
    pub defers_death: bool,
}

pub struct Checkpoint {
    origin: Origin,
    /// How many leases the pop gave.
    size: u16,
    /// How many of those are held.
    held: u16,
    /// The entries are in order of index.
    entries: VecDeque<Lease>,
    /// The least offset that is leased in each partition, in order of partition.
    first_offsets: Vec<(PartitionId, u64)>,
    /// How far its offsets reached past the least, in the partition in which that was furthest.
    width: u64,
    /// Whether each partition's entries are in order of offset, as they are unless some were redriven.
    is_in_order: bool,
    /// Whether a receipt has come back since the pop or its last repeat, which shows that its bodies have been read.
    is_delivered: bool,
}

impl Lease {
    pub fn indexes(&self) -> std::ops::Range<u16> {
        self.index..self.index + self.range.count as u16
    }

    fn is_continued_by(&self, next: &Self) -> bool {
        self.key.is_none()
            && next.key.is_none()
            && (self.indexes().end, self.deadline, self.is_waived)
                == (next.index, next.deadline, next.is_waived)
            && self.range.is_continued_by(&next.range)
    }
}

/// Reading.
impl Checkpoint {
    /// The checkpoint of a pop that gave `size` leases. Those that are `held` are in order of index.
    pub fn new(origin: Origin, size: u16, held: Vec<Lease>) -> Self {
        let (mut offsets, mut is_in_order) = (Vec::<(PartitionId, u64, u64)>::new(), true);
        for range in held.iter().map(|lease| lease.range) {
            match offsets.binary_search_by_key(&range.partition(), |of| of.0) {
                Ok(at) => {
                    let (_, least, end) = &mut offsets[at];
                    is_in_order &= *end <= range.offset;
                    (*least, *end) = (range.offset.min(*least), range.end().max(*end));
                }
                Err(at) => offsets.insert(at, (range.partition(), range.offset, range.end())),
            }
        }
        let first_offsets = offsets.iter().map(|&(partition, least, _)| (partition, least)).collect();
        let width = offsets.iter().map(|(_, least, end)| end - least).max().unwrap_or(0);
        let count = held.iter().map(|lease| lease.range.count as u16).sum();
        let (entries, is_delivered) = (held.into(), count < size);
        Self { origin, size, held: count, entries, first_offsets, width, is_in_order, is_delivered }
    }

    /// No offset of it is this far past its least in the same partition.
    pub fn width(&self) -> u64 {
        self.width
    }

    pub fn client(&self) -> &Arc<str> {
        &self.origin.client
    }

    /// How long ago its pop was.
    pub fn held_ms(&self, now: Now) -> u64 {
        now.wall_ms.saturating_sub(self.origin.popped_at_ms)
    }

    pub fn defers_death(&self) -> bool {
        self.origin.defers_death
    }

    pub fn is_delivered(&self) -> bool {
        self.is_delivered
    }

    pub fn note_repeat(&mut self) {
        self.is_delivered = false;
    }

    pub fn size(&self) -> u16 {
        self.size
    }

    pub fn held(&self) -> u16 {
        self.held
    }

    pub fn holds(&self, index: u16) -> bool {
        self.position(index).is_some()
    }

    /// Gives the place of a lease that is held.
    pub fn place(&self, index: u16) -> Option<OffsetRange> {
        let lease = &self.entries[self.position(index)?];
        Some(lease.range.after((index - lease.index).into()).first(1))
    }

    pub fn leases(&self) -> impl Iterator<Item = &Lease> {
        self.entries.iter()
    }

    pub fn first_offsets(&self) -> impl Iterator<Item = (PartitionId, u64)> {
        self.first_offsets.iter().copied()
    }

    pub fn row(&self, group: GroupId) -> CheckpointRow {
        let held = self.leases().map(|lease| HeldLeases {
            first_index: lease.index,
            range: lease.range,
            deadline_us: lease.deadline.as_micros(),
            is_waived: lease.is_waived,
        });
        let mut row = CheckpointRow::new(group, self.size, &Vec::from_iter(held));
        row.has_keys = self.leases().any(|lease| lease.key.is_some());
        let Origin { client, popped_at_ms, defers_death } = &self.origin;
        (row.client, row.popped_at_ms, row.defers_death) = (client.to_string(), *popped_at_ms, *defers_death);
        row
    }

    /// Finds the entry that has a lease. Most leases are settled in their order, so the first is tried first.
    fn position(&self, index: u16) -> Option<usize> {
        let is_before = |lease: &Lease| lease.indexes().end <= index;
        let at = if is_before(self.entries.front()?) { self.entries.partition_point(is_before) } else { 0 };
        (self.entries.get(at)?.index <= index).then_some(at)
    }
}

/// Changing.
impl Checkpoint {
    /// Changes the terms of one lease, and says whether it is held.
    pub fn amend(&mut self, index: u16, change: impl FnOnce(&mut Lease)) -> bool {
        let Some(at) = self.isolate(index) else { return false };
        change(&mut self.entries[at]);
        self.join(at + 1);
        self.join(at);
        true
    }

    /// Ends one lease, if it is held. [`Self::pass_offset`] must follow.
    pub fn end(&mut self, index: u16) -> Option<Lease> {
        let at = self.isolate(index)?;
        self.held -= 1;
        self.entries.remove(at)
    }

    /// If the lease that has `ended` was the first of its partition, gives the offset that is first now, if any.
    pub fn pass_offset(&mut self, ended: OffsetRange) -> Option<Option<u64>> {
        let partition = ended.partition();
        let at = self.first_offsets.binary_search(&(partition, ended.offset)).ok()?;
        let ranges = self.entries.iter().map(|lease| lease.range);
        let mut offsets = ranges.filter(|range| range.partition() == partition).map(|range| range.offset);
        let first = if self.is_in_order { offsets.next() } else { offsets.min() };
        match first {
            Some(offset) => self.first_offsets[at].1 = offset,
            None => _ = self.first_offsets.remove(at),
        }
        Some(first)
    }

    /// Gives back the memory of leases that have ended.
    pub fn shrink(&mut self) {
        if self.entries.capacity() > 4 * self.entries.len() {
            self.entries.shrink_to_fit();
            self.first_offsets.shrink_to_fit();
        }
    }

    /// Gives a lease an entry of its own, and says which.
    fn isolate(&mut self, index: u16) -> Option<usize> {
        let mut at = self.position(index)?;
        self.is_delivered = true;
        if let before @ 1.. = index - self.entries[at].index {
            self.split(at, before);
            at += 1;
        }
        if self.entries[at].range.count > 1 {
            self.split(at, 1);
        }
        Some(at)
    }

    /// Makes two entries of one, the first with `count` leases.
    fn split(&mut self, at: usize, count: u16) {
        let rest = &mut self.entries[at];
        let first = Lease { range: rest.range.first(count.into()), ..rest.clone() };
        (rest.index, rest.range) = (rest.index + count, rest.range.after(count.into()));
        self.entries.insert(at, first);
    }

    /// Joins an entry to the one before it, if it continues that one.
    fn join(&mut self, at: usize) {
        if (1..self.entries.len()).contains(&at) && self.entries[at - 1].is_continued_by(&self.entries[at]) {
            self.entries[at - 1].range.count += self.entries[at].range.count;
            self.entries.remove(at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(ranges: &[(u64, u32)]) -> Checkpoint {
        let mut next = 0;
        let lease = |&(offset, count): &(u64, u32)| {
            let (index, range) = (next, OffsetRange { offset, count, attempt: 1, ..Default::default() });
            next += count as u16;
            Lease { index, range, key: None, deadline: Tick::ZERO, is_waived: false }
        };
        let held = ranges.iter().map(lease).collect();
        Checkpoint::new(Origin::default(), next, held)
    }

    fn entries(checkpoint: &Checkpoint) -> Vec<(u16, u64, u32)> {
        checkpoint.leases().map(|lease| (lease.index, lease.range.offset, lease.range.count)).collect()
    }

    #[test]
    fn a_pop_that_is_renewed_in_any_order_is_one_entry_again() {
        let mut checkpoint = of(&[(100, 5)]);
        for index in [2, 0, 4, 3, 1] {
            assert!(checkpoint.amend(index, |lease| lease.deadline = Tick::from_micros(1)));
        }
        assert_eq!(entries(&checkpoint), [(0, 100, 5)]);
    }

    #[test]
    fn a_straggler_keeps_only_its_own_entry() {
        let mut checkpoint = of(&Vec::from_iter((0..4096).map(|offset| (2 * offset, 1))));
        assert!((0..4096).filter(|&index| index != 7).all(|index| checkpoint.end(index).is_some()));
        checkpoint.shrink();
        assert_eq!((entries(&checkpoint), checkpoint.entries.capacity()), (vec![(7, 14, 1)], 1));
        assert!(checkpoint.end(8).is_none());
    }

    #[test]
    fn the_first_offset_is_the_least_though_redriven_messages_come_in_any_order() {
        let mut checkpoint = of(&[(50, 1), (10, 2), (30, 1)]);
        let mut end = |index| checkpoint.end(index).map(|lease| checkpoint.pass_offset(lease.range)).unwrap();
        assert_eq!([1, 2, 0, 3].map(&mut end), [Some(Some(11)), Some(Some(30)), None, Some(None)]);
    }
}
