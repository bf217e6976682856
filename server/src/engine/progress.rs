//! What one group has still to pop from one log.

use std::ops::Range;

use super::outlook::{Outlook, Prospect};
use crate::store::{
    Family, Key, RowQueue, Rows, StoreError,
    keys::{self, GroupId, LogId, Meta},
    rows::{self, Aside, Cursor, Jump, Leftovers, Redrive, Span, Waits},
};

/// Look-ups can explain this many of the latest jumps.
const JUMPS_KEPT: usize = 8;

/// The messages from the cursor on, and before them those that came back. Those are kept by
/// reference: a span of offsets, with no body. So are redriven messages, which have turns of their own.
pub struct Progress {
    group: GroupId,
    log: LogId,
    cursor: Cursor,
    returned: RowQueue<Span>,
    redriven: RowQueue<Redrive>,
    /// No message before this is set aside, so a scan from here crosses few tombstones.
    aside_from: u64,
    outlook: Outlook,
}

/// What a seek must know of one log before it changes anything.
pub struct Plan {
    /// The offset of the first message that is not finished.
    pub unfinished: u64,
    pub head: u64,
    pub to: u64,
    /// The unfinished messages before `to` that have no row among the [`Leftovers`].
    pub passed: [Range<u64>; 2],
}

impl Progress {
    pub fn new(group: GroupId, log: LogId) -> Self {
        Self {
            group,
            log,
            cursor: Cursor::default(),
            returned: RowQueue::default(),
            redriven: RowQueue::default(),
            aside_from: 0,
            outlook: Outlook::default(),
        }
    }

    pub fn restore(&mut self, cursor: Cursor) {
        self.cursor = cursor;
        (self.aside_from, self.outlook) = (self.floor(), Outlook::restore(self.cursor.tally));
        if self.cursor.returned > 0 {
            self.returned = RowQueue::stored_from(self.returned_from(self.floor()).start);
        }
        if self.cursor.redriven > 0 {
            self.redriven = RowQueue::stored(keys::redrives(self.group, self.log));
        }
    }

    /// The first offset that the group has never examined.
    pub fn cursor(&self) -> u64 {
        self.cursor.offset
    }

    pub fn outlook(&self) -> &Outlook {
        &self.outlook
    }

    /// Lends it to a scan, with the offset that it looks ahead from.
    pub fn take_outlook(&mut self) -> (Outlook, u64) {
        (std::mem::take(&mut self.outlook), self.cursor.offset)
    }

    pub fn put_outlook(&mut self, rows: &mut Rows, outlook: Outlook) {
        self.outlook = outlook;
        if self.outlook.tally() != self.cursor.tally {
            self.save(rows);
        }
    }

    /// The group has another filter.
    pub fn filter_anew(&mut self, rows: &mut Rows) {
        self.outlook.filter_anew();
        self.save(rows);
    }

    /// Takes a message off the outlook's tally. The caller then [takes](Self::take) it.
    pub fn examine(&mut self, offset: u64, prospect: Prospect) {
        self.outlook.remove(offset, prospect);
    }

    /// The first `most` spans of each kind that are ready again: returned and redriven ones.
    pub fn ready_again(&self, rows: &Rows, most: usize) -> Result<Vec<Span>, StoreError> {
        let mut spans = Vec::new();
        let most_of = |count: u64| most.min(count as usize);
        for (key, value) in
            rows.scan(Family::Retries, self.returned_from(self.floor()), most_of(self.cursor.returned))?
        {
            spans.push(rows::decode(Family::Retries, &key, value)?);
        }
        let redrives = keys::prefixed(keys::redrives(self.group, self.log));
        for (key, value) in rows.scan(Family::Retries, redrives, most_of(self.cursor.redriven))? {
            spans.push(rows::decode::<Redrive>(Family::Retries, &key, value)?.span);
        }
        Ok(spans)
    }

    pub fn ready(&self, tail: u64) -> u64 {
        tail - self.cursor.offset + self.cursor.returned + self.cursor.redriven
    }

    /// The oldest ready messages, redriven ones aside.
    pub fn head(&mut self, rows: &Rows, tail: u64) -> Result<Option<Span>, StoreError> {
        if self.cursor.returned > 0 {
            let missing =
                || StoreError::Damaged(format!("{} returned messages have no rows", self.cursor.returned));
            return self.returned.first(rows)?.copied().ok_or_else(missing).map(Some);
        }
        let count = u32::try_from(tail - self.cursor.offset).unwrap_or(u32::MAX);
        Ok((count > 0).then_some(Span {
            attempt: 1,
            fresh: true,
            ..Span::new(self.log, self.cursor.offset, count)
        }))
    }

    /// Removes the first `count` messages of the span that [`head`](Self::head) has just given.
    pub fn take(&mut self, rows: &mut Rows, count: u32) {
        match self.returned.pop_first(rows) {
            Some(span) => {
                self.cursor.returned -= u64::from(span.count);
                if count < span.count {
                    self.give_back(rows, span.after(count));
                }
            }
            None => self.cursor.offset += u64::from(count),
        }
        self.save(rows);
    }

    pub fn give_back(&mut self, rows: &mut Rows, span: Span) {
        debug_assert!(span.end() <= self.cursor.offset);
        self.returned.push(rows, keys::returned_span(self.group, self.log, span.end()), span);
        self.cursor.returned += u64::from(span.count);
        self.save(rows);
    }

    pub fn first_redriven(&mut self, rows: &Rows) -> Result<Option<Redrive>, StoreError> {
        Ok(self.redriven.first(rows)?.copied())
    }

    /// Removes what [`first_redriven`](Self::first_redriven) has just given.
    pub fn take_redriven(&mut self, rows: &mut Rows, stays_aside: bool) {
        if let Some(redrive) = self.redriven.pop_first(rows) {
            self.cursor.redriven -= 1;
            if !stays_aside {
                self.take_from_aside(rows, redrive.span.offset);
            }
        }
        self.save(rows);
    }

    /// The message that was redriven with this turn.
    pub fn redriven_at(&self, rows: &Rows, turn: u64) -> Result<Option<Span>, StoreError> {
        let redrive: Option<Redrive> =
            rows.get(Family::Retries, &keys::redrive(self.group, self.log, turn))?;
        Ok(redrive.map(|redrive| redrive.span))
    }

    /// Removes what [`redriven_at`](Self::redriven_at) has just given.
    pub fn remove_redriven(&mut self, rows: &mut Rows, turn: u64, offset: u64) {
        self.redriven.remove(rows, keys::redrive(self.group, self.log, turn));
        self.cursor.redriven -= 1;
        self.take_from_aside(rows, offset);
        self.save(rows);
    }

    pub fn redrive(&mut self, rows: &mut Rows, redrive: Redrive) {
        self.redriven.push(rows, keys::redrive(self.group, self.log, redrive.order), redrive);
        self.cursor.redriven += 1;
        self.set_aside(rows, redrive.span.offset, Waits::AsRedriven.into());
        self.save(rows);
    }

    /// Notes by its place that a message waits elsewhere.
    pub fn set_aside(&mut self, rows: &mut Rows, offset: u64, aside: Aside) {
        rows.put(Family::Retries, keys::aside(self.group, self.log, offset), &aside);
        self.aside_from = self.aside_from.min(offset);
    }

    pub fn take_from_aside(&self, rows: &mut Rows, offset: u64) {
        rows.delete(Family::Retries, keys::aside(self.group, self.log, offset));
    }

    pub fn aside(&self, rows: &Rows, offset: u64) -> Result<Option<Aside>, StoreError> {
        if offset < self.floor() {
            return Ok(None);
        }
        rows.get(Family::Retries, &keys::aside(self.group, self.log, offset))
    }

    /// The attempt that comes next, if the message is still to be examined or has come back.
    pub fn next_attempt(&self, rows: &Rows, offset: u64) -> Result<Option<u32>, StoreError> {
        if offset >= self.cursor.offset {
            return Ok(Some(1));
        }
        Ok(self.returned_with(rows, offset)?.map(|span| span.attempt))
    }

    /// The span in which the message has come back.
    pub fn returned_with(&self, rows: &Rows, offset: u64) -> Result<Option<Span>, StoreError> {
        let returned: Option<Span> =
            rows.first(Family::Retries, self.returned_from(offset.max(self.floor())))?;
        Ok(returned.filter(|span| span.offset <= offset))
    }

    /// Takes one message out of the span that [`returned_with`](Self::returned_with) has just given.
    pub fn take_returned(&mut self, rows: &mut Rows, span: Span, offset: u64) {
        self.returned.remove(rows, keys::returned_span(self.group, self.log, span.end()));
        self.cursor.returned -= u64::from(span.count);
        let before = Span { count: (offset - span.offset) as u32, ..span };
        for rest in [before, span.after(before.count + 1)].into_iter().filter(|rest| rest.count > 0) {
            self.give_back(rows, rest);
        }
        self.save(rows);
    }

    /// The offset of the first message that is not finished, leases aside.
    pub fn first_unfinished(&mut self, rows: &Rows) -> Result<u64, StoreError> {
        let aside = rows.scan(Family::Retries, self.aside_before(u64::MAX), 1)?;
        self.aside_from = aside.first().and_then(|(key, _)| keys::last_number(key)).unwrap_or(u64::MAX);
        let returned = self.returned.first(rows)?.map_or(u64::MAX, |span| span.offset);
        Ok(self.cursor.offset.min(returned).min(self.aside_from))
    }

    /// `unfinished` is what [`first_unfinished`](Self::first_unfinished) has just given, or a lease before that.
    pub fn plan_seek(&self, rows: &Rows, unfinished: u64, head: u64, to: u64) -> Result<Plan, StoreError> {
        let straddling = if self.cursor.returned > 0 { self.returned_with(rows, to)? } else { None };
        let passed = [self.cursor.offset.min(to)..to, straddling.map_or(to, |span| span.offset)..to];
        Ok(Plan { unfinished, head, to, passed })
    }

    /// Deletes the rows of the returned and set-aside messages from the new cursor on. There may be
    /// millions before it, so those are left to [`count_leftovers`](Self::count_leftovers).
    pub fn seek(&mut self, rows: &mut Rows, Plan { unfinished, head, to, .. }: Plan) {
        let has_rows = self.cursor.returned > 0 || self.aside_from < u64::MAX;
        if has_rows {
            rows.delete_range(Family::Retries, self.returned_from(to));
            let aside = |offset| keys::aside(self.group, self.log, offset);
            rows.delete_range(Family::Retries, aside(to)..aside(u64::MAX));
        }
        self.jump(rows, unfinished, to);
        if has_rows && unfinished < to {
            (self.cursor.leftovers, self.aside_from) =
                (Some(Leftovers { head, end: to, counted_to: Vec::new() }), to);
            self.save(rows);
        }
    }

    pub fn has_leftovers(&self) -> bool {
        self.cursor.leftovers.is_some()
    }

    /// Gives the messages of up to `most` rows that a seek has left, and the log's head at that seek.
    /// With the last of the rows, all are deleted.
    pub fn count_leftovers(
        &mut self,
        rows: &mut Rows,
        most: usize,
    ) -> Result<(Vec<Range<u64>>, u64), StoreError> {
        let Some(mut left) = self.cursor.leftovers.clone() else { return Ok(Default::default()) };
        let returned = self.returned_from(0).start..self.returned_from(left.end).start;
        let aside = keys::aside(self.group, self.log, 0)..keys::aside(self.group, self.log, left.end);
        let rest = |range: &Range<Key>| range.start.clone().max(left.counted_to.clone())..range.end.clone();
        let spans = rows.scan(Family::Retries, rest(&returned), most)?;
        let singles = rows.scan(Family::Retries, rest(&aside), most - spans.len())?;

        let mut passed = Vec::new();
        for (key, value) in &spans {
            let span: Span = rows::decode(Family::Retries, key, value.clone())?;
            passed.push(span.offset..span.end());
        }
        passed.extend(
            singles.iter().filter_map(|(key, _)| keys::last_number(key)).map(|offset| offset..offset + 1),
        );
        let head = left.head;
        self.cursor.leftovers = match singles.last().or(spans.last()).filter(|_| passed.len() == most) {
            Some((last, _)) => {
                left.counted_to = keys::after(last);
                Some(left)
            }
            None => {
                [returned, aside].into_iter().for_each(|range| rows.delete_range(Family::Retries, range));
                None
            }
        };
        self.save(rows);
        Ok((passed, head))
    }

    /// Rows for offsets before this are leftovers, and say nothing about their messages.
    fn floor(&self) -> u64 {
        self.cursor.leftovers.as_ref().map_or(0, |left| left.end)
    }

    /// Puts the cursor at `to`, with nothing returned or set aside.
    pub fn jump(&mut self, rows: &mut Rows, unfinished: u64, to: u64) {
        let mut jumps = std::mem::take(&mut self.cursor.jumps);
        jumps.push(Jump { unfinished, from: self.cursor.offset, to });
        jumps.iter_mut().for_each(|jump| jump.to = jump.to.min(to));
        jumps.retain(|jump| jump.unfinished < jump.to);
        jumps.drain(..jumps.len().saturating_sub(JUMPS_KEPT));
        *self = Self {
            cursor: Cursor { offset: to, jumps, ..Default::default() },
            ..Self::new(self.group, self.log)
        };
        self.save(rows);
    }

    pub fn jump_over(&self, offset: u64) -> Option<&Jump> {
        self.cursor.jumps.iter().find(|jump| (jump.unfinished..jump.to).contains(&offset))
    }

    fn aside_before(&self, end: u64) -> Range<Key> {
        keys::aside(self.group, self.log, self.aside_from)..keys::aside(self.group, self.log, end)
    }

    fn returned_from(&self, offset: u64) -> Range<Key> {
        keys::returned_span(self.group, self.log, offset + 1)
            ..keys::returned_span(self.group, self.log, u64::MAX)
    }

    fn save(&mut self, rows: &mut Rows) {
        self.cursor.tally = self.outlook.tally();
        rows.put(Family::Meta, Meta::Cursor(self.group, self.log).key(), &self.cursor);
    }
}
