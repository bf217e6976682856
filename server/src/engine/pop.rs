//! Popping.

use std::{sync::Arc, time::Duration};

use popq_protocol::{
    limits,
    wire::{self, Code, Refusal, reply::Answer},
};

use super::{
    Engine, Now, Response, Unread, WaiterId,
    catalog::Group,
    heads::Heads,
    leases::Checkpoint,
    look_ahead::LOOK_WITHIN,
    unread::{Form, Picks},
};
use crate::store::keys::{CheckpointId, QueueId, RequestId};

impl Engine {
    pub(super) fn pop(
        &mut self,
        pop: &wire::Pop,
        request: Option<RequestId>,
        waiter: Option<WaiterId>,
        client: Arc<str>,
        now: Now,
    ) -> Result<Response, Refusal> {
        limits::one_to("the number of messages in one pop", pop.max.into(), limits::MAX_BATCH as u64)?;
        limits::wait(pop.wait_ms)?;
        let invisible = pop.invisible_ms.map(limits::invisible).transpose()?;
        if let Some(Answer::Popped(first)) = self.recall(request)? {
            return self.pop_again(pop, first, now);
        }
        let only = self.queue_for_pop(pop)?;
        let id = self.group_for_pop(pop, now)?;
        let group_serial = Some(id.number);
        let again = wire::Popped { group_serial, ..wire::Popped::pop_again() };
        let (topic, group) = self.catalog.get_mut(id).expect("it was just found or made");

        let wanted = group.room().min(pop.max.into()) as u32;
        let drawn =
            Heads { rows: &mut self.rows, log: &mut self.log, topic, group }.draw(only, wanted, now)?;
        self.effort += drawn.set_aside;
        if drawn.has_buried {
            self.forwards.no_later_than(id, now.tick);
        }
        if drawn.set_aside > 0 {
            self.looks.no_later_than(id.topic, now.tick + LOOK_WITHIN);
        }
        let (cut_short, picks) = (drawn.is_cut_short(), drawn.picks);
        let more = group.ready(topic, only) > 0;
        let response = match waiter {
            _ if picks.count() > 0 => {
                let invisible = invisible.unwrap_or(Duration::from_millis(group.settings.invisible_ms));
                let fence = self.state.next_checkpoint;
                self.state.next_checkpoint += 1;
                group.in_flight += u64::from(picks.count());
                group.counts.popped += u64::from(picks.count());
                group.save_counts(&mut self.rows);
                let max_attempts = group.settings.max_attempts;
                let mut checkpoint =
                    Checkpoint::new(CheckpointId(fence), id, client, picks.spans(), now.tick + invisible);
                drawn.keys.into_iter().for_each(|(index, key)| checkpoint.set_key(index, key));
                checkpoint.defers_death = pop.defers_death;
                if pop.isolates {
                    checkpoint.await_start_of_suspects(max_attempts);
                }
                self.leases.store(checkpoint, &mut self.rows, &mut self.forget);
                let popped = wire::Popped { fence, more, max_attempts, group_serial, ..Default::default() };
                self.remember(request, Answer::Popped(popped.clone()));
                self.deliver(pop, popped, picks, invisible, now)
            }
            _ if cut_short => Response::Answer(Answer::Popped(again)),
            Some(waiter) => {
                self.waiters.join(waiter, id, only, pop.max, client);
                Response::Waiting(again)
            }
            None if more && !group.settings.paused => return Err(full(group)),
            None => Response::Answer(Answer::Popped(wire::Popped { group_serial, ..Default::default() })),
        };
        self.waiters.arrived(id, only, pop.max);
        self.rouse(id, now.tick);
        Ok(response)
    }

    /// Checked before the pop makes a topic or group, since a refusal must change nothing.
    fn queue_for_pop(&self, pop: &wire::Pop) -> Result<Option<QueueId>, Refusal> {
        let Some(queue) = pop.queue else { return Ok(None) };
        match self.catalog.find_topic(&pop.topic) {
            Some(topic) => topic.settings.queue(queue).map(Some),
            None => super::settings::default_topic(&pop.topic).queue(queue).map(Some),
        }
    }

    /// Answers a pop whose reply was lost, with those of its leases that are still held.
    fn pop_again(&mut self, pop: &wire::Pop, first: wire::Popped, now: Now) -> Result<Response, Refusal> {
        let id = CheckpointId(first.fence);
        let live =
            self.leases.get(id).and_then(|checkpoint| Some((checkpoint, self.catalog.owner(checkpoint)?.0)));
        let Some((checkpoint, topic)) = live else {
            let again = wire::Popped { group_serial: first.group_serial, ..wire::Popped::pop_again() };
            return Ok(Response::Answer(Answer::Popped(again)));
        };
        let mut picks = Picks::default();
        for (index, lease) in checkpoint.held() {
            let run = self.log.run_for(&mut self.rows, topic, checkpoint.group, lease.span);
            picks.add(&run.map_err(|error| Refusal::from(error).maybe_applied())?, lease.span, index);
        }
        let safe_until = checkpoint.earliest_deadline().map(|deadline| self.grace.end_of(id, deadline));
        Ok(self.deliver(
            pop,
            wire::Popped { more: true, ..first },
            picks,
            safe_until.unwrap_or_default().since(now.tick),
            now,
        ))
    }

    fn deliver(
        &self,
        pop: &wire::Pop,
        mut popped: wire::Popped,
        picks: Picks,
        invisible: Duration,
        now: Now,
    ) -> Response {
        popped.invisible_ms = invisible.as_millis() as u64;
        popped.invisible_until_ms = now.wall_ms.saturating_add(popped.invisible_ms);
        Response::Unread(Unread {
            picks,
            form: Form::Popped {
                topic: pop.topic.clone(),
                popped,
                epoch: self.state.epoch,
                isolates: pop.isolates,
            },
        })
    }
}

fn full(group: &Group) -> Refusal {
    let (name, held, limit) = (&group.settings.name, group.in_flight, group.settings.max_in_flight);
    Refusal::new(
        Code::GroupFull,
        format!("group {name:?} has {held} messages in flight; its limit, max_in_flight, is {limit}"),
    )
}
