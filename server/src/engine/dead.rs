//! Dead letters: making, listing, redriving and purging them.

use std::collections::{BTreeMap, BTreeSet};

use popq_protocol::{
    limits,
    wire::{self, Code, DeadAction, DeadCursor, Refusal, reply::Answer},
};

use super::{
    Engine, Now, Response, Run, Unread,
    catalog::{Group, Topic},
    look_ahead::LOOK_WITHIN,
    unread::{Form, Picks},
};
use crate::store::{
    Family, Rows, StoreError,
    keys::{self, GroupId, RequestId},
    rows::{self, DeadLetter, Redrive, RemovedLetter, Span},
};

/// The most letters that one page looks at. Small in tests, so that the simulator meets pages.
const PAGE_ROWS: usize = if cfg!(test) { 8 } else { 1024 };

/// The letters that a page has chosen, by id, and the ids that it has not looked at.
struct Page {
    letters: Vec<(u64, DeadLetter)>,
    rest: DeadCursor,
    as_of: u64,
}

impl Group {
    /// The caller saves the counts.
    pub fn bury(
        &mut self,
        rows: &mut Rows,
        run: &Run,
        span: Span,
        error: &str,
        now: Now,
    ) -> Result<(), StoreError> {
        let (origin, rows::Steering { key, ttl_ms, .. }) =
            (run.origin(span.offset)?, run.steering(span.offset)?);
        let letter = DeadLetter {
            number: self.counts.deaths + 1,
            ttl_ms,
            span,
            error: error.to_owned(),
            died_at_ms: now.wall_ms,
            sent_at_ms: origin.sent_at_ms,
            key: key.map(|key| String::from_utf8_lossy(&key).into()),
        };
        // After a seek, a message that is a dead letter can die again.
        let place = keys::dead_place(self.id, span.log(), span.offset);
        let is_new = self.counts.seek_fence == 0 || rows.get_bytes(Family::Dead, &place)?.is_none();
        rows.put(Family::Dead, keys::dead_letter(self.id, origin.id), &letter);
        rows.put(Family::Dead, place, &());
        self.counts.dead += u64::from(is_new);
        self.counts.deaths += 1;
        self.forwarding.add(origin.id);
        Ok(())
    }

    /// The letter is moved or purged, which `removed` tells look-ups. The caller saves the counts.
    pub fn end_letter(
        &mut self,
        rows: &mut Rows,
        topic: &Topic,
        id: u64,
        span: Span,
        removed: &RemovedLetter,
    ) {
        self.remove_letter(rows, id, span);
        self.drop_copy(rows, topic, span);
        if !topic.has_trimmed(span) {
            rows.put(Family::Dead, keys::removed_letter(self.id, span.log(), span.offset), removed);
            self.counts.has_removed_letters = true;
        }
    }

    /// Its message is left as it is.
    fn remove_letter(&mut self, rows: &mut Rows, id: u64, span: Span) {
        rows.delete(Family::Dead, keys::dead_letter(self.id, id));
        rows.delete(Family::Dead, keys::dead_place(self.id, span.log(), span.offset));
        self.counts.dead -= 1;
    }
}

impl Engine {
    pub(super) fn dead(
        &mut self,
        dead: &wire::Dead,
        request: Option<RequestId>,
        now: Now,
    ) -> Result<Response, Refusal> {
        let action = DeadAction::try_from(dead.action);
        match action
            .map_err(|_| Refusal::new(Code::Unsupported, "this broker cannot do that with dead letters"))?
        {
            DeadAction::List => self.list_dead(dead),
            DeadAction::ListBriefly => {
                Ok(Response::Answer(Answer::DeadPage(self.choose_dead(dead)?.1.listed())))
            }
            action => {
                self.once(request, |engine| engine.remove_dead(dead, action, now)).map(Response::Answer)
            }
        }
    }

    fn choose_dead(&self, dead: &wire::Dead) -> Result<(GroupId, Page), Refusal> {
        limits::one_to("the number of dead letters on one page", dead.max.into(), limits::MAX_BATCH as u64)?;
        limits::at_most("the number of ids in one request", dead.ids.len(), limits::MAX_BATCH)?;
        let group = self.catalog.group_named(&dead.topic, dead.group.as_deref())?;
        // With an end, a redrive of all is over even if new messages keep dying.
        let end = self.catalog.topic_named(&dead.topic)?.ids.bound(&self.state);
        let DeadCursor { start, end } = dead.cursor.unwrap_or(DeadCursor { start: 0, end });

        let as_of = dead.as_of.or(self.catalog.get(group).map(|(_, group)| group.counts.deaths)).unwrap_or(0);

        let mut seen: Vec<(u64, Option<DeadLetter>)> = Vec::new();
        if dead.ids.is_empty() {
            let range = keys::dead_letter(group, start)..keys::dead_letter(group, end);
            for (key, value) in self.rows.scan(Family::Dead, range, PAGE_ROWS)? {
                seen.push((
                    keys::last_number(&key).unwrap_or(start),
                    Some(rows::decode(Family::Dead, &key, value)?),
                ));
            }
        } else {
            let ids: BTreeSet<u64> =
                dead.ids.iter().copied().filter(|id| (start..end).contains(id)).collect();
            for id in ids.into_iter().take(PAGE_ROWS) {
                seen.push((id, self.rows.get(Family::Dead, &keys::dead_letter(group, id))?));
            }
        }

        let start = seen.get(PAGE_ROWS - 1).map_or(end, |(last, _)| last + 1);
        let letters = seen
            .into_iter()
            .filter_map(|(id, letter)| Some((id, letter.filter(|letter| is_chosen(dead, letter))?)));
        let mut page = Page { letters: letters.collect(), rest: DeadCursor { start, end }, as_of };
        page.keep(dead.max as usize);
        Ok((group, page))
    }

    fn list_dead(&mut self, dead: &wire::Dead) -> Result<Response, Refusal> {
        let (group, mut page) = self.choose_dead(dead)?;
        let (topic, _) = self.catalog.get(group).expect("it was just found");
        let mut picks = Picks::default();
        let mut fitting = 0;
        for (_, DeadLetter { span, error, .. }) in &page.letters {
            picks.add_weight(error.len());
            match self.log.run_for(&mut self.rows, topic, group, *span) {
                Ok(run) if picks.add(&run, *span, fitting) == 0 => break,
                Ok(_) | Err(StoreError::Damaged(_)) => fitting += 1,
                Err(error) => return Err(error.into()),
            }
        }
        page.keep(fitting.into());
        Ok(Response::Unread(Unread { picks, form: Form::Dead(page.listed()) }))
    }

    /// The letters whose messages are under way again, by a seek. A redrive must not double those,
    /// nor leave them to the replay, which may find them expired.
    fn replayed(&mut self, id: GroupId, page: &Page) -> Result<BTreeSet<u64>, Refusal> {
        let (_, group) = self.catalog.get_mut(id).expect("it was just found");
        group.check_no_seek_is_counting()?;
        let mut replayed = BTreeSet::new();
        if group.counts.seek_fence > 0 {
            let leases = self.leases.of_group(group).flat_map(|checkpoint| checkpoint.held());
            let ids: BTreeMap<_, _> = page
                .letters
                .iter()
                .map(|(id, letter)| ((letter.span.log(), letter.span.offset), *id))
                .collect();
            replayed.extend(leases.filter_map(|(_, lease)| ids.get(&(lease.span.log(), lease.span.offset))));
            for ((log, offset), id) in ids {
                let progress = group.progress(log);
                if progress.aside(&self.rows, offset)?.is_some()
                    || progress.next_attempt(&self.rows, offset)?.is_some()
                {
                    replayed.insert(id);
                }
            }
        }
        Ok(replayed)
    }

    fn remove_dead(&mut self, dead: &wire::Dead, action: DeadAction, now: Now) -> Result<Answer, Refusal> {
        let (id, mut page) = self.choose_dead(dead)?;
        if action == DeadAction::Redrive {
            let replayed = self.replayed(id, &page)?;
            page.letters.retain(|(message, _)| !replayed.contains(message));
        }
        let (topic, group) = self.catalog.topic_and_group_mut(id).expect("it was just found");
        for (message, letter) in &page.letters {
            if action == DeadAction::Purge {
                group.end_letter(&mut self.rows, topic, *message, letter.span, &RemovedLetter::default());
            } else {
                group.remove_letter(&mut self.rows, *message, letter.span);
                // The turn that a message sent now would get: behind all that is ready.
                let order = topic.ids.take(1, topic.id, &mut self.state, &mut self.rows);
                let span = Span { attempt: 1, revives: 0, fresh: true, ..letter.span };
                group
                    .progress(span.log())
                    .redrive(&mut self.rows, Redrive { span, order, at_ms: now.wall_ms });
                if let Some(ttl_ms) = letter.ttl_ms {
                    group.expire_at(&mut self.rows, span, order, now.wall_ms.saturating_add(ttl_ms));
                }
            }
        }
        group.save_counts(&mut self.rows);
        self.rouse(id, now.tick);
        self.forwards.no_later_than(id, now.tick);
        self.looks.no_later_than(id.topic, now.tick + LOOK_WITHIN);
        let letters =
            page.letters.iter().map(|&(id, _)| wire::DeadLetter { id, ..Default::default() }).collect();
        Ok(Answer::DeadPage(wire::DeadPage { letters, next: page.next(), as_of: Some(page.as_of) }))
    }
}

fn is_chosen(dead: &wire::Dead, letter: &DeadLetter) -> bool {
    dead.error.as_ref().is_none_or(|part| letter.error.contains(part))
        && dead.as_of.is_none_or(|as_of| letter.number <= as_of)
        && (dead.key.is_none() || dead.key == letter.key)
        && (dead.since_ms.unwrap_or(0)..dead.until_ms.unwrap_or(u64::MAX)).contains(&letter.died_at_ms)
}

impl Page {
    /// Leaves the others to the next page.
    fn keep(&mut self, count: usize) {
        self.rest.start = self.letters.get(count).map_or(self.rest.start, |&(id, _)| id);
        self.letters.truncate(count);
    }

    fn next(&self) -> Option<DeadCursor> {
        (self.rest.start < self.rest.end).then_some(self.rest)
    }

    fn listed(self) -> wire::DeadPage {
        let letter = |(id, DeadLetter { span, error, died_at_ms, sent_at_ms, .. })| wire::DeadLetter {
            id,
            attempts: span.attempt,
            error,
            queue: span.queue,
            sent_at_ms,
            died_at_ms,
            message: None,
        };
        wire::DeadPage {
            next: self.next(),
            as_of: Some(self.as_of),
            letters: self.letters.into_iter().map(letter).collect(),
        }
    }
}
