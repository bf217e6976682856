//! Where a group is in each partition.
//!
//! A cursor has the messages from its offset on, and before them those that came back. Those are kept by
//! reference, as ranges of offsets. So are redriven messages, which have sequences of their own.
//! A group gets a cursor in a partition only when it has something to remember there, so a read makes none.

mod seeking;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use super::look_ahead::LookAhead;
use crate::rows::{
    GroupId, OffsetRange, PartitionId, RowQueue, Rows, StoreError, dead, gaps,
    meta::{self, CursorRow},
    parked::Page,
    waiting::{self, Redrive, Wait, WaitReason},
};

pub struct Cursors {
    group: GroupId,
    by_partition: BTreeMap<PartitionId, Box<Cursor>>,
    unsaved: BTreeSet<PartitionId>,
    /// The partitions whose last seek has rows left to count.
    uncounted: BTreeSet<PartitionId>,
    /// The partitions whose look-ahead has counted something.
    tallied: BTreeSet<PartitionId>,
}

#[derive(Default)]
struct Cursor {
    row: CursorRow,
    returned: RowQueue<OffsetRange>,
    redriven: RowQueue<Redrive>,
    /// No message before this offset has a [`Wait`], so a scan from here crosses few tombstones.
    waits_from: Cell<Option<u64>>,
    look_ahead: LookAhead,
}

impl Cursor {
    /// Rows for offsets before this were passed over by a seek, and say nothing about their messages.
    fn floor(&self) -> u64 {
        self.row.uncounted.as_ref().map_or(0, |seek| seek.to)
    }
}

/// Loading and saving.
impl Cursors {
    /// `has_waits` says whether any of the group's messages is retrying or parked.
    pub fn restore(group: GroupId, rows: Vec<(PartitionId, CursorRow)>, has_waits: bool) -> Self {
        let (by_partition, unsaved, uncounted, tallied) = Default::default();
        let mut cursors = Self { group, by_partition, unsaved, uncounted, tallied };
        for (partition, row) in rows {
            cursors.uncounted.extend(row.uncounted.as_ref().map(|_| partition));
            cursors.tallied.extend(row.tally.map(|_| partition));
            let mut cursor = Cursor { look_ahead: LookAhead::restore(row.tally), row, ..Default::default() };
            cursor.waits_from.set((has_waits || cursor.row.redriven > 0).then(|| cursor.floor()));
            if cursor.row.returned > 0 {
                let from = cursor.floor().min(u64::MAX - 1);
                cursor.returned = RowQueue::stored(waiting::returned_in(group, partition, from..u64::MAX));
            }
            if cursor.row.redriven > 0 {
                cursor.redriven = RowQueue::stored(waiting::redrives_from(group, partition, 0));
            }
            cursors.by_partition.insert(partition, Box::new(cursor));
        }
        cursors
    }

    pub fn save(&mut self, rows: &mut Rows) {
        for partition in std::mem::take(&mut self.unsaved) {
            if let Some(cursor) = self.by_partition.get_mut(&partition) {
                cursor.row.tally = cursor.look_ahead.tally();
                rows.put(meta::cursor(self.group, partition), &cursor.row);
            }
        }
    }

    /// Every change of a cursor's row goes through here.
    fn edit(&mut self, partition: PartitionId) -> &mut Cursor {
        self.unsaved.insert(partition);
        self.by_partition.entry(partition).or_default()
    }
}

/// What is ready.
impl Cursors {
    /// The partitions for which the group has a cursor.
    pub fn partitions(&self) -> impl ExactSizeIterator<Item = PartitionId> {
        self.by_partition.keys().copied()
    }

    pub fn has(&self, partition: PartitionId) -> bool {
        self.by_partition.contains_key(&partition)
    }

    /// The first offset that the group has never examined.
    pub fn offset(&self, partition: PartitionId) -> u64 {
        self.by_partition.get(&partition).map_or(0, |cursor| cursor.row.offset)
    }

    /// How many messages a pop could examine in a partition that ends at `end`.
    pub fn ready(&self, partition: PartitionId, end: u64) -> u64 {
        let ready = |Cursor { row, .. }: &Cursor| {
            (end - row.offset).saturating_sub(row.in_gaps + row.dropped) + row.returned + row.redriven
        };
        self.by_partition.get(&partition).map(Box::as_ref).map_or(end, ready)
    }

    /// Reads the first returned and redriven messages into memory, and moves the cursor past a gap, so that the
    /// first messages of a partition that ends at `end` can be taken.
    pub fn prefetch(&mut self, rows: &Rows, partition: PartitionId, end: u64) -> Result<(), StoreError> {
        let (from, (next, has_more_gaps)) = (self.offset(partition), self.unexamined(rows, partition, end)?);
        let in_gaps = self.by_partition.get(&partition).map_or(0, |cursor| cursor.row.in_gaps);
        // With no gap ahead none is counted, even if a gap's row has been lost.
        if next.start > from || (!has_more_gaps && in_gaps > 0) {
            let in_gaps = if has_more_gaps { in_gaps.saturating_sub(next.start - from) } else { 0 };
            let row = &mut self.edit(partition).row;
            (row.offset, row.in_gaps) = (next.start, in_gaps);
        }
        // Nor is a dropped message counted that was passed over as damaged.
        if next.start >= end && self.dropped(partition) > 0 {
            self.edit(partition).row.dropped = 0;
        }
        if let Some(cursor) = self.by_partition.get_mut(&partition) {
            cursor.redriven.first(rows)?;
            if cursor.row.returned > 0 {
                cursor.returned.first(rows)?;
            }
        }
        Ok(())
    }

    /// Gives the oldest ready messages of a partition that ends at `end`, redriven ones aside.
    pub fn first(
        &self,
        rows: &Rows,
        partition: PartitionId,
        end: u64,
    ) -> Result<Option<OffsetRange>, StoreError> {
        let cursor = self.by_partition.get(&partition);
        if let Some(cursor) = cursor.filter(|cursor| cursor.row.returned > 0) {
            let missing =
                || StoreError::Damaged(format!("{} returned messages have no rows", cursor.row.returned));
            return cursor.returned.peek(rows)?.ok_or_else(missing).map(Some);
        }
        let (Range { start: offset, end }, _) = self.unexamined(rows, partition, end)?;
        let count = u32::try_from(end - offset).unwrap_or(u32::MAX);
        Ok((count > 0).then_some(OffsetRange {
            attempt: 1,
            is_fresh: true,
            ..OffsetRange::new(partition, offset, count)
        }))
    }

    /// Gives the first offsets that the group has not examined, from after any gap up to the next.
    /// It also says whether a gap may follow them.
    fn unexamined(
        &self,
        rows: &Rows,
        partition: PartitionId,
        end: u64,
    ) -> Result<(Range<u64>, bool), StoreError> {
        let offsets = self.offset(partition)..end;
        match self.by_partition.get(&partition).is_some_and(|cursor| cursor.row.in_gaps > 0) {
            true => gaps::first_stretch(rows, self.group.topic, partition, offsets),
            false => Ok((offsets, false)),
        }
    }

    /// Removes the first `count` messages of what [`first`](Self::first) has given since a [prefetch](Self::prefetch).
    pub fn take_first(&mut self, rows: &mut Rows, partition: PartitionId, count: u32) {
        let cursor = self.edit(partition);
        match cursor.returned.pop_first(rows) {
            Some(range) => {
                cursor.row.returned -= u64::from(range.count);
                if count < range.count {
                    self.give_back(rows, range.after(count));
                }
            }
            None => cursor.row.offset += u64::from(count),
        }
    }

    /// Makes examined messages ready again, in their old place.
    pub fn give_back(&mut self, rows: &mut Rows, range: OffsetRange) {
        let (key, cursor) = (waiting::returned(self.group, range), self.edit(range.partition()));
        debug_assert!(range.end() <= cursor.row.offset);
        cursor.returned.push(rows, key, range);
        cursor.row.returned += u64::from(range.count);
    }

    /// Gives the range in which the message has come back.
    pub fn returned_with(&self, rows: &Rows, place: OffsetRange) -> Result<Option<OffsetRange>, StoreError> {
        let partition = place.partition();
        let Some(cursor) = self.by_partition.get(&partition).filter(|cursor| cursor.row.returned > 0) else {
            return Ok(None);
        };
        let returned = rows.first(waiting::returned_in(
            self.group,
            partition,
            place.offset.max(cursor.floor())..u64::MAX,
        ))?;
        Ok(returned.filter(|range| range.offset <= place.offset))
    }

    /// Takes one message out of the range that [`returned_with`](Self::returned_with) has just given.
    pub fn take_returned(&mut self, rows: &mut Rows, range: OffsetRange, offset: u64) {
        let (key, cursor) = (waiting::returned(self.group, range), self.edit(range.partition()));
        cursor.returned.remove(rows, key);
        cursor.row.returned -= u64::from(range.count);
        let before = range.first((offset - range.offset) as u32);
        for rest in [before, range.after(before.count + 1)].into_iter().filter(|rest| rest.count > 0) {
            self.give_back(rows, rest);
        }
    }

    /// Gives the attempt that comes next, if the message is still to be examined or has come back.
    pub fn next_attempt(&self, rows: &Rows, place: OffsetRange) -> Result<Option<u32>, StoreError> {
        if place.offset >= self.offset(place.partition()) {
            return Ok(Some(1));
        }
        Ok(self.returned_with(rows, place)?.map(|range| range.attempt))
    }

    /// Gives the first `most` ranges of each kind that are ready again: returned and redriven ones.
    pub fn ready_again(
        &self,
        rows: &Rows,
        partition: PartitionId,
        most: usize,
    ) -> Result<Vec<OffsetRange>, StoreError> {
        let Some(cursor) = self.by_partition.get(&partition) else { return Ok(Vec::new()) };
        let returned = waiting::returned_in(self.group, partition, cursor.floor()..u64::MAX);
        let returned = rows.scan(returned, most.min(cursor.row.returned as usize))?;
        let redriven = rows
            .scan(waiting::redrives_from(self.group, partition, 0), most.min(cursor.row.redriven as usize))?;
        let redriven = redriven.into_iter().map(|(_, redrive)| redrive.place);
        Ok(returned.into_iter().map(|(_, range)| range).chain(redriven).collect())
    }
}

/// A message that is dropped before the group has examined it is marked on a page, until the cursor has passed it.
impl Cursors {
    /// How many messages ahead of the cursor are dropped.
    pub fn dropped(&self, partition: PartitionId) -> u64 {
        self.by_partition.get(&partition).map_or(0, |cursor| cursor.row.dropped)
    }

    /// Whether any partition has such a message.
    pub fn has_dropped(&self) -> bool {
        self.by_partition.values().any(|cursor| cursor.row.dropped > 0)
    }

    /// Gives the page of marks that has this offset. Those before the cursor say nothing.
    pub fn drop_marks(&self, rows: &Rows, partition: PartitionId, offset: u64) -> Result<Page, StoreError> {
        let stored = (self.dropped(partition) > 0)
            .then(|| rows.get(&dead::dropped_ahead(self.group, partition, offset)));
        Ok(stored.transpose()?.flatten().unwrap_or_default())
    }

    /// Marks offsets that are all on the page `marks`, and are not marked yet.
    pub fn mark_dropped(
        &mut self,
        rows: &mut Rows,
        partition: PartitionId,
        mut marks: Page,
        offsets: &[u64],
    ) {
        let Some(&first) = offsets.first() else { return };
        offsets.iter().for_each(|&offset| _ = marks.set(offset, true));
        rows.put(dead::dropped_ahead(self.group, partition, first), &marks);
        self.edit(partition).row.dropped += offsets.len() as u64;
    }

    /// Moves the cursor past its first messages, which are all marked on the page `marks`.
    pub fn pass_dropped(&mut self, rows: &mut Rows, range: OffsetRange, mut marks: Page) {
        let key = dead::dropped_ahead(self.group, range.partition(), range.offset);
        range.offsets().for_each(|offset| _ = marks.set(offset, false));
        if marks.is_empty() {
            rows.delete(key)
        } else {
            rows.put(key, &marks)
        }
        let row = &mut self.edit(range.partition()).row;
        (row.offset, row.dropped) = (range.end(), row.dropped.saturating_sub(range.count.into()));
    }
}

/// Redriven messages.
impl Cursors {
    pub fn redrive(&mut self, rows: &mut Rows, redrive: Redrive) {
        let partition = redrive.place.partition();
        let (key, cursor) = (waiting::redrive(self.group, partition, redrive.sequence), self.edit(partition));
        cursor.redriven.push(rows, key, redrive);
        cursor.row.redriven += 1;
        self.set_wait(
            rows,
            redrive.place,
            Wait { sequence: Some(redrive.sequence), ..WaitReason::Redriven.into() },
        );
    }

    /// Gives the row of the redriven message at `place`. Format 1 did not note its sequence. Unless that is
    /// `sequence`, the rows are then searched from the first, which is about the order of their offsets.
    pub fn redriven_at(
        &self,
        rows: &Rows,
        place: OffsetRange,
        wait: Wait,
        sequence: u64,
    ) -> Result<Option<Redrive>, StoreError> {
        const PAGE_ROWS: usize = 16;
        let (partition, is_it) =
            (place.partition(), |redrive: &Redrive| redrive.place.offset == place.offset);
        let known = rows
            .get(&waiting::redrive(self.group, partition, wait.sequence.unwrap_or(sequence)))?
            .filter(is_it);
        let (mut found, mut from) = (known, Some(0).filter(|_| wait.sequence.is_none()));
        while let (None, Some(sequence)) = (found, from) {
            let page = rows.scan(waiting::redrives_from(self.group, partition, sequence), PAGE_ROWS)?;
            from = page.get(PAGE_ROWS - 1).map(|(_, last)| last.sequence + 1);
            found = page.into_iter().map(|(_, redrive)| redrive).find(is_it);
        }
        Ok(found)
    }

    pub fn first_redriven(&self, rows: &Rows, partition: PartitionId) -> Result<Option<Redrive>, StoreError> {
        self.by_partition.get(&partition).map_or(Ok(None), |cursor| cursor.redriven.peek(rows))
    }

    /// Removes a redriven message. It keeps its [`Wait`], which may by now say that it is parked.
    pub fn take_redriven(&mut self, rows: &mut Rows, redrive: Redrive) {
        let partition = redrive.place.partition();
        let (key, cursor) = (waiting::redrive(self.group, partition, redrive.sequence), self.edit(partition));
        cursor.redriven.remove(rows, key);
        cursor.row.redriven -= 1;
    }
}

/// Messages that wait elsewhere.
impl Cursors {
    pub fn set_wait(&mut self, rows: &mut Rows, place: OffsetRange, wait: Wait) {
        rows.put(waiting::wait(self.group, place), &wait);
        let from = self.by_partition.entry(place.partition()).or_default().waits_from.get_mut();
        *from = Some(from.map_or(place.offset, |from| from.min(place.offset)));
    }

    pub fn clear_wait(&self, rows: &mut Rows, place: OffsetRange) {
        rows.delete(waiting::wait(self.group, place));
    }

    pub fn wait(&self, rows: &Rows, place: OffsetRange) -> Result<Option<Wait>, StoreError> {
        match self.by_partition.get(&place.partition()) {
            Some(cursor) if place.offset >= cursor.floor() => rows.get(&waiting::wait(self.group, place)),
            _ => Ok(None),
        }
    }

    /// Gives the places of the first `most` messages that have a [`Wait`], each with it.
    pub fn first_waits(
        &self,
        rows: &Rows,
        partition: PartitionId,
        most: usize,
    ) -> Result<Vec<(OffsetRange, Wait)>, StoreError> {
        let cursor = self.by_partition.get(&partition);
        let Some((cursor, from)) = cursor.and_then(|cursor| Some((cursor, cursor.waits_from.get()?))) else {
            return Ok(Vec::new());
        };
        let waits = rows.scan(waiting::waits_in(self.group, partition, from..u64::MAX), most)?;
        cursor.waits_from.set(waits.first().map(|(key, _)| key.number()));
        Ok(waits
            .into_iter()
            .map(|(key, wait)| (OffsetRange::new(partition, key.number(), 1), wait))
            .collect())
    }

    /// Gives those of the examined `offsets` that are returned, retrying, singles or redriven.
    pub fn waiting_in(
        &self,
        rows: &Rows,
        partition: PartitionId,
        offsets: Range<u64>,
    ) -> Result<Vec<u64>, StoreError> {
        let (Some(cursor), mut found) = (self.by_partition.get(&partition), Vec::new()) else {
            return Ok(Vec::new());
        };
        if let Some(from) = cursor.waits_from.get().filter(|&from| from < offsets.end) {
            rows.for_each(
                waiting::waits_in(self.group, partition, from.max(offsets.start)..offsets.end),
                |key, _| {
                    found.push(key.number());
                    Ok(())
                },
            )?;
        }
        if cursor.row.returned > 0 {
            let clipped = |range: OffsetRange| range.offset.max(offsets.start)..range.end().min(offsets.end);
            rows.for_each(waiting::returned_in(self.group, partition, offsets.clone()), |_, range| {
                found.extend(clipped(range));
                Ok(())
            })?;
            let straddling =
                rows.first(waiting::returned_in(self.group, partition, offsets.end..u64::MAX))?;
            found.extend(straddling.into_iter().flat_map(clipped));
        }
        Ok(found)
    }

    /// Gives the offset of the partition's first message that is not finished, but for leases, windows and runs.
    pub fn first_unfinished(&self, rows: &Rows, partition: PartitionId) -> Result<u64, StoreError> {
        let Some(cursor) = self.by_partition.get(&partition) else { return Ok(0) };
        if let Some(from) = cursor.waits_from.get() {
            cursor
                .waits_from
                .set(rows.scan_numbers(waiting::waits_in(self.group, partition, from..u64::MAX), 1)?.pop());
        }
        let returned = if cursor.row.returned > 0 { cursor.returned.peek(rows)? } else { None };
        let earlier = returned.map(|range| range.offset).into_iter().chain(cursor.waits_from.get());
        Ok(earlier.fold(cursor.row.offset, u64::min))
    }
}

/// Looking ahead.
impl Cursors {
    /// The partitions whose look-ahead has counted something.
    pub fn tallied(&self) -> &BTreeSet<PartitionId> {
        &self.tallied
    }

    pub fn look_ahead(&self, partition: PartitionId) -> Option<&LookAhead> {
        self.by_partition.get(&partition).map(|cursor| &cursor.look_ahead)
    }

    /// Lends a partition's look-ahead to `change`, and saves its tally if that has changed.
    pub fn edit_look_ahead<T>(
        &mut self,
        partition: PartitionId,
        change: impl FnOnce(&mut LookAhead) -> T,
    ) -> T {
        let look_ahead = &mut self.by_partition.entry(partition).or_default().look_ahead;
        let (before, outcome) = (look_ahead.tally(), change(look_ahead));
        if look_ahead.tally() != before {
            self.unsaved.insert(partition);
            match look_ahead.tally() {
                Some(_) => self.tallied.insert(partition),
                None => self.tallied.remove(&partition),
            };
        }
        outcome
    }
}
