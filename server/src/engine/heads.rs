//! Choosing the messages of a pop.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

use popq_protocol::wire::Refusal;

use super::{
    Now, Run,
    catalog::{Group, Topic},
    forget,
    log::Log,
    outlook::Prospect,
    per_key::MessageKey,
    unread::Picks,
};
use crate::store::{
    Family, Rows, StoreError,
    keys::{self, LogId, QueueId},
    rows::{Parked, Pass, Passed, Redrive, Span},
};

/// The most messages that one pop parks, skips and expires. Small in tests, so that the simulator meets it.
pub const SET_ASIDE: u32 = if cfg!(test) { 16 } else { 4096 };

/// This many steps of a filter count as one of those.
pub const FILTER_STEPS: usize = 4096;

const NEVER_ACKED: &str = "it was received as often as its queue allows, and never deleted";

/// The first ready messages of a group's logs.
pub struct Heads<'a> {
    pub rows: &'a mut Rows,
    pub log: &'a mut Log,
    pub topic: &'a Topic,
    pub group: &'a mut Group,
}

/// The first ready messages of one log, as far as they lie together in one run.
pub struct Head {
    span: Span,
    run: Arc<Run>,
    redriven: Option<Redrive>,
    /// The turn of the first redriven message, if that is behind these.
    interrupted_at: u64,
    /// If the group has never examined these: the offset before which they are on its outlook's tally.
    tallied_to: Option<u64>,
}

/// What a pop has taken.
#[derive(Default)]
pub struct Drawn {
    pub picks: Picks,
    /// Of the picks that have one, by index.
    pub keys: Vec<(u16, MessageKey)>,
    pub set_aside: u32,
    /// Whether it has made dead letters.
    pub has_buried: bool,
    reply_is_full: bool,
    last_is_parked: bool,
    freed: Vec<Parked>,
    /// Of the present run, by offset.
    passed: Vec<(u64, Pass)>,
}

enum Verdict {
    Lease,
    Park,
    PassOver(Pass),
    Bury,
}

impl Head {
    /// Within a priority, messages are popped in the order of their turns.
    fn turn(&self, offset: u64) -> u64 {
        self.redriven.map_or_else(|| self.run.entry(offset).turn, |redrive| redrive.order)
    }

    fn ready_at_ms(&self, offset: u64) -> u64 {
        self.redriven.map_or_else(|| self.run.entry(offset).ready_at_ms, |redrive| redrive.at_ms)
    }

    pub fn ready_since_ms(&self) -> u64 {
        self.ready_at_ms(self.span.offset)
    }

    pub fn is_unexamined(&self) -> bool {
        self.tallied_to.is_some()
    }
}

impl Drawn {
    /// Whether the pop stopped to let others have their turn.
    pub fn is_cut_short(&self) -> bool {
        self.set_aside >= SET_ASIDE
    }

    fn has_room(&self, wanted: u32) -> bool {
        self.picks.count() < wanted && !self.reply_is_full && !self.is_cut_short()
    }

    /// Says how many fit.
    fn pick(&mut self, run: &Arc<Run>, span: Span) -> u32 {
        let leased = Span { fresh: false, claims: false, spent: false, ..span };
        let count = self.picks.add(run, leased, self.picks.count() as u16);
        self.reply_is_full = count < span.count;
        count
    }
}

impl Heads<'_> {
    pub fn of(&mut self, log: LogId) -> Result<Option<Head>, StoreError> {
        let progress = self.group.progress(log);
        let redriven = progress.first_redriven(self.rows)?;
        let interrupted_at = redriven.map_or(u64::MAX, |redrive| redrive.order);
        if let Some(span) = progress.head(self.rows, self.topic.tail(log))? {
            let tallied_to = (span.offset >= progress.cursor()).then(|| progress.outlook().end());
            let run = self.log.run_for(self.rows, self.topic, self.group.id, span)?;
            if run.entry(span.offset).turn < interrupted_at {
                let count = (span.end().min(run.id.end) - span.offset) as u32;
                return Ok(Some(Head {
                    span: Span { count, ..span },
                    run,
                    redriven: None,
                    interrupted_at,
                    tallied_to,
                }));
            }
        }
        let Some(Redrive { span, .. }) = redriven else { return Ok(None) };
        let run = self.log.run_for(self.rows, self.topic, self.group.id, span)?;
        Ok(Some(Head { span, run, redriven, interrupted_at: u64::MAX, tallied_to: None }))
    }

    /// Takes up to `wanted` messages, by priority and then oldest first, as long as they fit a reply.
    /// A log that cannot be read is an error only if no other has anything.
    pub fn draw(&mut self, only: Option<QueueId>, wanted: u32, now: Now) -> Result<Drawn, Refusal> {
        let (mut drawn, mut fault) = (Drawn::default(), None);
        let mut unread: Vec<LogId> = self.topic.logs(only).map(|(log, _)| log).collect();
        let mut heads = BTreeMap::new();
        while drawn.has_room(wanted) {
            for log in unread.drain(..) {
                match self.of(log) {
                    Ok(Some(head)) => {
                        _ = heads.insert((Reverse(log.priority), head.turn(head.span.offset)), head)
                    }
                    Ok(None) => {}
                    Err(StoreError::Damaged(_)) if self.pass_damage(log).unwrap_or(false) => {
                        drawn.set_aside += SET_ASIDE
                    }
                    Err(error) => fault = Some(error),
                }
            }
            let Some(((priority, _), head)) = heads.pop_first().filter(|_| !drawn.is_cut_short()) else {
                break;
            };
            let rival =
                heads.keys().next().filter(|rival| rival.0 == priority).map_or(u64::MAX, |rival| rival.1);
            match self.draw_from(&head, rival.min(head.interrupted_at), wanted, &mut drawn, now) {
                Ok(()) => unread.push(head.span.log()),
                Err(error) => fault = Some(error),
            }
            if !drawn.freed.is_empty() {
                unread.extend(drawn.freed.iter().map(|freed| freed.span.log()));
                heads.retain(|_, head| !unread.contains(&head.span.log()));
                self.group.ready_freed(self.rows, std::mem::take(&mut drawn.freed));
            }
        }
        if drawn.set_aside > 0 {
            self.group.save_counts(self.rows);
        }
        match fault.map(Refusal::from) {
            Some(refusal) if drawn.picks.count() == 0 && !drawn.is_cut_short() => Err(refusal),
            _ => Ok(drawn),
        }
    }

    /// Passes over the first ready messages of each log with no pop, as far as they are past their ttl or
    /// the group's `max_age`, or with `unmatched_too` fail its filter. Says how many it looked at.
    pub fn pass_over_first(&mut self, unmatched_too: bool, now: Now) -> Result<u32, StoreError> {
        let mut drawn = Drawn::default();
        for (log, _) in self.topic.logs(None) {
            while !drawn.is_cut_short()
                && let Some(mut head) = self.of(log)?
            {
                let filter = self.group.filter.as_ref().filter(|_| unmatched_too);
                let is_unwanted = |span: &Span| {
                    self.has_expired(&head, span.offset, now)
                        || filter.is_some_and(|filter| {
                            head.run.labels(span.offset).is_ok_and(|labels| !filter.accepts(&labels))
                        })
                };
                let count @ 1.. = head.span.singles().take_while(is_unwanted).count() as u32 else { break };
                head.span.count = count;
                let outcome = self.draw_from(&head, head.interrupted_at, u32::MAX, &mut drawn, now);
                self.group.ready_freed(self.rows, std::mem::take(&mut drawn.freed));
                self.group.save_counts(self.rows);
                outcome?;
            }
        }
        Ok(drawn.set_aside)
    }

    fn has_expired(&self, head: &Head, offset: u64, now: Now) -> bool {
        let ttl_ms = || head.run.steering(offset).ok()?.ttl_ms.filter(|_| head.span.fresh);
        self.is_too_old(head, offset, now)
            || Prospect::unfiltered(head.ready_at_ms(offset), ttl_ms()).has_expired(now.wall_ms)
    }

    fn is_too_old(&self, head: &Head, offset: u64, now: Now) -> bool {
        let max_age_ms = self.group.settings.max_age_ms;
        max_age_ms > 0 && head.ready_at_ms(offset).saturating_add(max_age_ms) < now.wall_ms
    }

    /// Takes the head's messages whose turns come before `rival`, until one frees another.
    fn draw_from(
        &mut self,
        head: &Head,
        rival: u64,
        wanted: u32,
        drawn: &mut Drawn,
        now: Now,
    ) -> Result<(), StoreError> {
        let spans = head.span.singles().take_while(|span| head.turn(span.offset) < rival);
        let (mut taken, mut outcome) = (0, Ok(()));
        drawn.last_is_parked = false;
        if head.run.has_labels()
            || self.group.filter.is_some()
            || head.span.spent
            || self.is_too_old(head, head.span.offset, now)
        {
            for span in spans {
                outcome = self.step(head, span, drawn, now);
                taken += u32::from(outcome.is_ok() && !drawn.reply_is_full);
                if outcome.is_err() || !drawn.has_room(wanted) || !drawn.freed.is_empty() {
                    break;
                }
            }
        } else {
            let count = spans.take((wanted - drawn.picks.count()) as usize).count() as u32;
            taken = drawn.pick(&head.run, Span { count, ..head.span });
        }
        self.note_passed(&head.run, Span { count: taken, ..head.span }, std::mem::take(&mut drawn.passed));
        let progress = self.group.progress(head.span.log());
        match taken {
            0 => {}
            _ if head.redriven.is_some() => progress.take_redriven(self.rows, drawn.last_is_parked),
            count => progress.take(self.rows, count),
        }
        outcome
    }

    /// Notes for look-ups which of the `taken` messages were `passed` over. A replay also undoes what
    /// was noted the time before.
    pub fn note_passed(&mut self, run: &Run, taken: Span, passed: Vec<(u64, Pass)>) {
        let may_replay = self.group.counts.seek_fence > 0 && self.group.has_passed_any();
        if run.id.keeper.is_some() || (passed.is_empty() && !may_replay) {
            return;
        }
        let (key, offsets) = (keys::passed(self.group.id, run.id.log, run.id.end), run.offsets());
        let row: Option<Passed> = match self.rows.get(Family::Dead, &key) {
            Ok(row) => row,
            Err(error) => return tracing::error!(%error, "cannot note what a group has passed over"),
        };
        let Some(mut row) = row.or_else(|| passed.first().map(|_| Passed::default())) else { return };
        row.passes.resize(offsets.clone().count(), Pass::None.into());
        let all = taken.singles().map(|span| (span.offset, Pass::None));
        all.chain(passed)
            .for_each(|(offset, pass)| row.passes[(offset - offsets.start) as usize] = pass.into());
        self.rows.put(Family::Dead, key, &row);
    }

    /// Every message with labels passes through here. If it does not fit the reply, nothing changes.
    fn step(&mut self, head: &Head, span: Span, drawn: &mut Drawn, now: Now) -> Result<(), StoreError> {
        let is_too_old = self.is_too_old(head, span.offset, now);
        let (group, steering) = (&mut *self.group, head.run.steering(span.offset)?);
        let key = steering.key.as_deref();
        let mut state = key.map(|key| group.key_state(self.rows, key)).transpose()?;
        let (ready_at_ms, ttl_ms) = (head.ready_at_ms(span.offset), steering.ttl_ms.filter(|_| span.fresh));
        let (prospect, steps) =
            Prospect::of(&head.run, span.offset, ready_at_ms, ttl_ms, group.filter.as_ref())?;
        drawn.set_aside += (steps / FILTER_STEPS) as u32;
        let last_attempt =
            Span { attempt: span.attempt.saturating_sub(1), claims: false, spent: false, ..span };
        let verdict = if is_too_old || prospect.has_expired(now.wall_ms) {
            Verdict::PassOver(Pass::Expired)
        } else if prospect.is_filtered {
            Verdict::PassOver(Pass::Filtered)
        } else if span.spent && last_attempt.is_last_attempt(group.settings.max_attempts) {
            Verdict::Bury
        } else if let Some(key) = key.filter(|_| group.settings.marks_keys_done())
            && forget::mark(self.rows, &keys::done_mark(group.id, key), now.tick)?.is_some()
        {
            Verdict::PassOver(Pass::KeyDone)
        } else if state.as_ref().is_some_and(|state| group.must_wait(state, span, head.turn(span.offset))) {
            Verdict::Park
        } else {
            Verdict::Lease
        };

        match verdict {
            Verdict::Lease if drawn.pick(&head.run, span) == 0 => return Ok(()),
            Verdict::Lease => {
                drawn.keys.extend(key.map(|key| (drawn.picks.count() as u16 - 1, group.leased.add(key))))
            }
            Verdict::Park => {
                let redriven_at_ms = head.redriven.map(|redrive| redrive.at_ms);
                let parked = Parked { span, turn: head.turn(span.offset), redriven_at_ms };
                state.iter_mut().for_each(|state| group.park(self.rows, state, parked));
            }
            Verdict::PassOver(pass) => {
                *if pass == Pass::Expired { &mut group.counts.expired } else { &mut group.counts.skipped } +=
                    1;
                group.drop_copy(self.rows, self.topic, span);
                drawn.passed.push((span.offset, pass));
            }
            Verdict::Bury => {
                group.bury(self.rows, &head.run, last_attempt, NEVER_ACKED, now)?;
                drawn.has_buried = true;
            }
        }
        if head.tallied_to.is_some_and(|end| span.offset < end) {
            group.progress(span.log()).examine(span.offset, prospect);
        }
        match (prospect.expires_at_ms, &verdict) {
            (Some(at_ms), Verdict::Park) => group.expire_at(self.rows, span, head.turn(span.offset), at_ms),
            (Some(at_ms), _) if !head.is_unexamined() => group.cancel_expiry(self.rows, span, at_ms),
            _ => {}
        }
        drawn.last_is_parked = matches!(verdict, Verdict::Park);
        drawn.set_aside += u32::from(!matches!(verdict, Verdict::Lease));
        if let Some(mut state) = state {
            state.end_claim(span);
            group.store_key(self.rows, state, &mut drawn.freed);
        }
        Ok(())
    }
}
