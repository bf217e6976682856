//! Saying where one message is for each group, and why.

use popq_protocol::{
    MessageId,
    wire::{self, Code, Refusal, State, Whereabouts, reply::Answer},
};

use super::{
    Engine, Now, Response, Run, Tick, Unread,
    catalog::{Group, Topic},
    ids,
    leases::Leases,
    log::Log,
    outlook::Prospect,
    pending,
    unread::{Form, Picks},
};
use crate::store::{
    Family, Rows, StoreError,
    keys::{self, GroupId, TopicId},
    rows::{DeadLetter, Pass, Passed, RemovedLetter, Retry, Span, Waits},
};

fn is(state: State, reason: &str) -> Whereabouts {
    Whereabouts { state: state.into(), reason: reason.to_owned(), ..Default::default() }
}

fn expired() -> Whereabouts {
    is(State::Expired, "it was not popped within its ttl, or its group's max_age")
}

fn died(RemovedLetter { moved_to, id, attempts, error }: RemovedLetter) -> Whereabouts {
    if moved_to.is_empty() {
        return is(State::Dead, "it died, and was purged");
    }
    let reason =
        format!("it died, and was moved to topic {moved_to:?} as message {}", MessageId::from_wire(id));
    Whereabouts { attempt: Some(attempts), error: Some(error), ..is(State::Dead, &reason) }
}

impl Engine {
    pub(super) fn show(&mut self, id: u64, now: Now) -> Result<Response, Refusal> {
        let not_found = || {
            let id = MessageId::from_wire(id);
            Refusal::new(
                Code::NotFound,
                format!(
                    "there is no message {id}: it was never sent here, or was cancelled, trimmed or deleted"
                ),
            )
        };
        let topic = ids::topic_of(&self.rows, id)?
            .and_then(|topic| self.catalog.topic_mut(topic))
            .ok_or_else(not_found)?;
        let (topic_id, groups) = (topic.id, topic.groups.clone());
        let mut shown = wire::Shown { topic: topic.settings.name.clone(), ..Default::default() };

        if let Some(state) = pending::state(&self.rows, topic_id, id)? {
            let found = if state.is_held() {
                is(State::Held, "it waits for a commit")
            } else if state.unscheduled {
                is(
                    State::Scheduled,
                    "it was sent with no delay, and waits for scheduled messages that come before it",
                )
            } else {
                is(State::Scheduled, "it is not yet due")
            };
            let of_group = |group| Whereabouts { group, until_ms: state.due_ms, ..found.clone() };
            shown.groups = groups.into_keys().map(of_group).collect();
            shown.stored = Some(pending::stored(
                id,
                &state,
                pending::message(&self.rows, topic_id, id)?.ok_or_else(not_found)?,
            ));
            return Ok(Response::Answer(Answer::Shown(shown.into())));
        }

        let (span, keeper) =
            self.place_or_copy(topic_id, groups.values().copied(), id)?.ok_or_else(not_found)?;
        let topic = self.catalog.topic_mut(topic_id).ok_or_else(not_found)?;
        let run = match keeper {
            Some(group) => self.log.run_for(&mut self.rows, topic, group, span)?,
            None => self.log.run_of(&mut self.rows, topic, span)?,
        };
        for (name, group) in groups {
            let Some((topic, group)) = self.catalog.get_mut(group) else { continue };
            let mut search = Search {
                rows: &mut self.rows,
                log: &mut self.log,
                leases: &self.leases,
                topic,
                group,
                run: &run,
                span,
                now,
            };
            shown.groups.push(Whereabouts { group: name, ..search.whereabouts(id)? });
        }
        let mut picks = Picks::default();
        picks.add(&run, span, 0);
        Ok(Response::Unread(Unread { picks, form: Form::Shown(shown.into()) }))
    }

    /// Its place, and if only a group's copy is left, that group.
    pub(super) fn place_or_copy(
        &mut self,
        topic: TopicId,
        groups: impl Iterator<Item = GroupId>,
        id: u64,
    ) -> Result<Option<(Span, Option<GroupId>)>, StoreError> {
        if let Some(span) = self.place_of(topic, id)? {
            return Ok(Some((span, None)));
        }
        for group in groups {
            if let Some(span) = self.rows.get(Family::Dead, &keys::copied(group, id))? {
                return Ok(Some((span, Some(group))));
            }
        }
        Ok(None)
    }
}

/// For one message in one group.
struct Search<'a> {
    rows: &'a mut Rows,
    log: &'a mut Log,
    leases: &'a Leases,
    topic: &'a Topic,
    group: &'a mut Group,
    run: &'a Run,
    span: Span,
    now: Now,
}

impl Search<'_> {
    fn whereabouts(&mut self, id: u64) -> Result<Whereabouts, StoreError> {
        let (log, offset) = (self.span.log(), self.span.offset);
        for checkpoint in self.leases.of_group(self.group) {
            if let Some((_, lease)) =
                checkpoint.held().find(|(_, lease)| (lease.span.log(), lease.span.offset) == (log, offset))
            {
                return Ok(Whereabouts {
                    attempt: Some(lease.span.attempt),
                    until_ms: Some(self.now.wall_ms_at(lease.deadline)),
                    client: Some(checkpoint.client.to_string()),
                    ..is(State::InFlight, "it is popped and not yet settled")
                });
            }
        }
        let progress = self.group.progress(log);
        match (progress.aside(self.rows, offset)?, progress.next_attempt(self.rows, offset)?) {
            (Some(aside), _) if aside.waits() == Waits::ForRetry => self.retrying(aside.round, aside.due_us),
            (Some(aside), _) if aside.waits() == Waits::ForKey => self.blocked(),
            (None, None) => self.finished(id),
            (None, _) if offset >= self.group.progress(log).cursor() && self.is_past_its_ttl()? => {
                Ok(expired())
            }
            (_, attempt) => {
                Ok(Whereabouts { attempt: attempt.or(Some(1)), ..is(State::Ready, self.why_not_popped()?) })
            }
        }
    }

    fn is_past_its_ttl(&self) -> Result<bool, StoreError> {
        let (ready_at_ms, steering) =
            (self.run.entry(self.span.offset).ready_at_ms, self.run.steering(self.span.offset)?);
        Ok(Prospect::unfiltered(ready_at_ms, steering.ttl_ms).has_expired(self.now.wall_ms))
    }

    fn why_not_popped(&self) -> Result<&'static str, StoreError> {
        let labels = self.run.labels(self.span.offset)?;
        Ok(match &self.group.filter {
            Some(filter) if !filter.accepts(&labels) => {
                "the group has not reached it, and its filter will skip it"
            }
            _ if self.group.settings.paused => "the group is paused",
            _ if self.group.room() == 0 => "the group is at its max_in_flight",
            _ => "no pop has reached it",
        })
    }

    fn retrying(&self, round: u64, due_us: u64) -> Result<Whereabouts, StoreError> {
        let key = keys::retry(self.group.id, round, due_us, self.span.log(), self.span.offset);
        let retry: Option<Retry> = self.rows.get(Family::Retries, &key)?;
        Ok(Whereabouts {
            attempt: retry.as_ref().map(|retry| retry.span.attempt),
            until_ms: Some(self.now.wall_ms_at(Tick::from_micros(due_us))),
            error: retry.map(|retry| retry.error).filter(|error| !error.is_empty()),
            ..is(State::Retrying, "it waits for its next attempt")
        })
    }

    fn blocked(&mut self) -> Result<Whereabouts, StoreError> {
        let key = self.run.steering(self.span.offset)?.key.unwrap_or_default();
        let mut leases = self.leases.of_group(self.group).flat_map(|checkpoint| checkpoint.held());
        let leased =
            leases.find(|(_, lease)| lease.key.as_deref() == Some(&key[..])).map(|(_, lease)| lease.span);
        let mut behind = None;
        if let Some(span) = leased.or(self.group.key_state(self.rows, &key)?.claimant(self.span.priority)) {
            behind =
                Some(self.log.run_for(self.rows, self.topic, self.group.id, span)?.origin(span.offset)?.id);
        }
        Ok(Whereabouts { behind, ..is(State::Blocked, "another message has its key") })
    }

    fn finished(&mut self, id: u64) -> Result<Whereabouts, StoreError> {
        let (log, offset) = (self.span.log(), self.span.offset);
        if let Some(letter) =
            self.rows.get::<DeadLetter>(Family::Dead, &keys::dead_letter(self.group.id, id))?
        {
            let found = is(State::Dead, "it was rejected, or is out of attempts");
            return Ok(Whereabouts {
                attempt: Some(letter.span.attempt),
                error: Some(letter.error),
                ..found
            });
        }
        if let Some(removed) =
            self.rows.get(Family::Dead, &keys::removed_letter(self.group.id, log, offset))?
        {
            return Ok(died(removed));
        }
        if self.run.id.keeper.is_some() {
            return Ok(is(State::Done, "it is finished, and how is no longer kept"));
        }
        let passed: Passed = self
            .rows
            .get(Family::Dead, &keys::passed(self.group.id, log, self.run.id.end))?
            .unwrap_or_default();
        let pass = passed.passes().nth((offset - self.run.offsets().start) as usize).unwrap_or(Pass::None);
        Ok(match (pass, self.group.progress(log).jump_over(offset)) {
            (_, Some(jump)) if offset >= jump.from => {
                is(State::Skipped, "the group started after it, or a seek passed over it")
            }
            (Pass::Filtered, _) => is(State::Skipped, "the group's filter does not match it"),
            (Pass::KeyDone, _) => is(State::Skipped, "its key was done"),
            (Pass::Expired, _) => expired(),
            (Pass::None, Some(_)) => {
                is(State::Skipped, "a seek passed over it, unless it was acked before that")
            }
            (Pass::None, None) => is(State::Done, "it was acked"),
        })
    }
}
