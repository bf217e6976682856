//! The audit of each kind of call. Each says whether the call changed anything.

use popq_protocol::wire::{self, Code, Status, reply::Answer, settlement::Action};

use super::{
    During, Model, Topic,
    group::{End, Group, Lease},
    group_of,
    times::MOST_LATE,
};
use crate::{
    node::Reply,
    time::{GRACE, ms, secs},
};

const REPEAT_WINDOW: std::time::Duration = secs(600);

pub fn code(reply: &Reply) -> Option<Code> {
    reply.as_ref().err().map(wire::Refusal::code)
}

pub fn not_found(reply: &Reply) -> bool {
    assert_eq!(code(reply), Some(Code::NotFound));
    false
}

impl Model {
    /// The least and the most leases that the group may hold.
    pub(super) fn held(&self, group: &Group, when: During) -> (u64, u64) {
        let receipts = group.receipts();
        (
            receipts.iter().filter(|receipt| self.leases[*receipt].due.from > when.to).count() as u64,
            receipts.len() as u64,
        )
    }

    pub(super) fn pop(&mut self, pop: &wire::Pop, reply: &Reply, when: During) -> bool {
        let name = group_of(pop);
        let has_had_no_group = |topic: &Topic| topic.groups.is_empty() && !topic.has_lost_a_group;
        if name == "default" && self.topics.get(&pop.topic).is_none_or(has_had_no_group) {
            let topic = self.topics.entry(pop.topic.clone()).or_default();
            topic.groups.insert(name.to_owned(), topic.new_group(name, when.to));
        }
        if !self.topics.get(&pop.topic).is_some_and(|topic| topic.groups.contains_key(name)) {
            return not_found(reply);
        }
        let popped = match reply {
            Ok(Some(Answer::Popped(popped))) => popped.clone(),
            Ok(None) if pop.wait_ms > 0 => wire::Popped::default(),
            Err(refusal) if refusal.code() == Code::GroupFull => wire::Popped::default(),
            _ => panic!("a pop got {reply:?}"),
        };
        self.view(&pop.topic, name, when).check_choice(pop, &popped, reply.is_err());
        self.check_turns(pop, &popped, when);
        for delivery in &popped.rows() {
            self.lease(pop, popped.fence, delivery, when);
        }
        if !popped.rows().is_empty() {
            assert!(popped.fence > self.last_fence, "the fencing number did not grow");
            self.last_fence = popped.fence;
        }
        !popped.rows().is_empty()
    }

    fn lease(&mut self, pop: &wire::Pop, fence: u64, delivery: &wire::Delivery, when: During) {
        self.admit(pop, delivery.id, when);
        let (id, queue, topic) = (delivery.id, delivery.queue, self.topics.get_mut(&pop.topic).unwrap());
        let group = topic.groups.get_mut(group_of(pop)).unwrap();
        let suspect = pop.isolates && group.unacked[&id].revives > 0 && group.is_last_attempt(id);
        group.flow.lease(topic.messages[&id].key.as_ref(), when);
        let message = group.unacked.get_mut(&id).unwrap();
        assert!(!message.is_certainly_waiting(when), "message {id} is retried early");
        (message.receipt, message.waits, message.sequence) = (Some(delivery.receipt.clone()), None, (id, 0));
        message.fresh = false;
        assert_eq!(
            (delivery.attempt, delivery.suspect, Some(&delivery.message)),
            (message.attempt, suspect, topic.messages.get(&id))
        );
        assert_eq!((*topic.queue_of.entry(id).or_insert(queue), pop.queue.unwrap_or(queue)), (queue, queue));
        if let Some(key) = topic.messages[&id].key.clone() {
            assert_eq!(*topic.queue_of_key.entry(key).or_insert(queue), queue, "a key changed its queue");
        }
        let invisible = pop.invisible_ms.map_or(group.invisible, ms);
        let (topic, group, due) =
            (pop.topic.clone(), group_of(pop).to_owned(), when.later(invisible, invisible));
        let lease = Lease {
            topic,
            group,
            id,
            fence,
            popped_at: when.from,
            due,
            deadline: due.from,
            grace_is_spent: due.from + GRACE,
            unstarted: suspect,
            hurried: false,
            ended: None,
        };
        assert!(self.leases.insert(delivery.receipt.clone(), lease).is_none(), "a receipt is used again");
    }

    pub(super) fn pop_again(&self, first: &wire::Popped, reply: &Reply, when: During) -> bool {
        let Ok(Some(Answer::Popped(again))) = reply else { panic!("a repeated pop got {reply:?}") };
        let (given, given_again) = (first.rows(), again.rows());
        assert_eq!(again.again, given_again.is_empty());
        assert!(
            given_again.iter().all(|delivery| given.contains(delivery)),
            "a repeated pop got other leases"
        );
        // One of them was settled and trimmed before the bodies were read. So the first reply had come.
        if again.again && given.iter().any(|delivery| self.being_settled.contains(&delivery.receipt)) {
            return false;
        }
        for delivery in &given {
            let lease = &self.leases[&delivery.receipt];
            match given_again.contains(delivery) {
                true => {
                    assert!(lease.ended.is_none() && lease.fence == again.fence, "{lease:?} is given again")
                }
                false => assert!(
                    lease.ended.is_some() || lease.due.from <= when.to,
                    "{lease:?} is not given again"
                ),
            }
        }
        false
    }

    pub(super) fn settle(
        &mut self,
        settle: &wire::Settle,
        reply: &Reply,
        repeat: bool,
        when: During,
    ) -> bool {
        let Ok(Some(Answer::Settled(settled))) = reply else { panic!("a settle got {reply:?}") };
        let asked = settle.settlements.iter().flat_map(|each| {
            crate::calls::receipts_in(each).map(|receipt| (receipt, each.action.as_ref().unwrap()))
        });
        assert_eq!(asked.clone().count(), settled.statuses.len());
        for ((receipt, action), status) in asked.zip(settled.statuses()) {
            let wanted = match action {
                Action::Ack(ack) => Some(if ack.sends.is_empty() { End::Acked } else { End::AckedWithSends }),
                Action::Release(_) => Some(End::Released),
                Action::Nack(_) => Some(End::Nacked),
                Action::Reject(_) => Some(End::Rejected),
                Action::Extend(_) => None,
            };
            let lease = self.leases.get_mut(&receipt).unwrap();
            if let Some((end, at)) = lease.ended {
                let happened =
                    wanted == Some(end) || (wanted, end) == (Some(End::Acked), End::AckedWithSends);
                match status {
                    Status::Ok => assert!(happened, "a false ok for {lease:?}"),
                    _ => {
                        assert!(!happened || when.to > at + REPEAT_WINDOW, "{lease:?} is forgotten too soon")
                    }
                }
                continue;
            }
            let group = self.topics.get_mut(&lease.topic).unwrap().groups.get_mut(&lease.group).unwrap();
            match action {
                _ if status == Status::LeaseLost => group.revive(lease, when.to),
                Action::Ack(ack) => {
                    group.ack(lease, wanted.unwrap(), when);
                    self.forwarded += ack.sends.iter().map(|send| send.batch().count() as u64).sum::<u64>();
                }
                Action::Release(release) => {
                    group.release(lease, ms(release.delay_ms), ms(release.pause_key_ms), when)
                }
                Action::Nack(nack) => {
                    group.fail(lease, End::Nacked, nack.delay_ms.map(ms), &nack.error, when)
                }
                Action::Reject(reject) => group.fail(lease, End::Rejected, None, &reject.error, when),
                Action::Extend(_) if repeat => {}
                Action::Extend(extend) => {
                    lease.set_deadline(when.later(ms(extend.invisible_ms), ms(extend.invisible_ms)));
                    lease.unstarted &= !extend.start;
                }
            }
        }
        true
    }

    /// It ends exactly the messages that have been leased before, and now wait for another attempt.
    pub(super) fn ack_late(&mut self, ack: &wire::AckLate, reply: &Reply, when: During) -> bool {
        if !self.topics.get(&ack.topic).is_some_and(|topic| topic.groups.contains_key(ack.group())) {
            return not_found(reply);
        }
        let Ok(Some(Answer::Settled(settled))) = reply else { panic!("{ack:?} got {reply:?}") };
        assert_eq!(ack.ids.len(), settled.statuses.len());
        for (&id, status) in ack.ids.iter().zip(settled.statuses()) {
            let view = self.view(&ack.topic, ack.group(), when);
            let has_been_leased = view.group.unacked.get(&id).filter(|message| !message.fresh);
            let Some(receipt) = has_been_leased.map(|message| message.receipt.clone()) else {
                assert_eq!(status, Status::LeaseLost, "{id} was acked late");
                continue;
            };
            if status != Status::Ok {
                assert!(receipt.is_some() || view.may_be_gone(id), "{id} waits, and was not acked late");
                continue;
            }
            let group = self.topics.get_mut(&ack.topic).unwrap().groups.get_mut(ack.group()).unwrap();
            receipt.iter().for_each(|receipt| group.revive(self.leases.get_mut(receipt).unwrap(), when.to));
            assert!(group.unacked.contains_key(&id), "{id} was acked after its death");
            group.finish(id, when);
        }
        true
    }

    pub(super) fn stats(&mut self, stats: &wire::Stats, reply: &Reply, when: During) -> bool {
        let lines = match reply {
            Ok(Some(Answer::StatsPage(page))) => &page.groups[..],
            _ => &[],
        };
        if stats.topic() == "out" {
            assert_eq!(
                lines.first().map_or(0, |line| line.ready),
                self.forwarded,
                "acks and their sends disagree"
            );
            return false;
        }
        if stats.topic() == "letters" {
            self.check_moved(lines[0].ready, when);
            return false;
        }
        let Some(topic) = self.topics.get(stats.topic()) else { return not_found(reply) };
        assert!(
            !lines.is_empty() && lines.iter().filter_map(|line| line.group.as_ref()).eq(topic.groups.keys())
        );
        for line in lines {
            self.stats_line(line, when);
        }
        false
    }

    fn stats_line(&mut self, line: &wire::GroupStats, when: During) {
        let topic = &self.topics[&line.topic];
        let group = topic.groups.get(line.group());
        let live = line.ready
            + line.unmatched
            + line.blocked
            + line.in_flight
            + line.retrying
            + line.dead
            + line.scheduled
            + line.held;
        let gone = line.skipped + line.expired;
        let (moved, most_moved) = group.map_or((0, 0), |group| self.moved_by(group, when));
        let removed = moved + group.map_or(0, |group| group.purged);
        let (counted, sent) = (live + gone + line.acked + removed, topic.messages.len() as u64);
        let unsure = group.map_or(topic.unneeded.len() as u64, |group| group.unsure) + most_moved - moved;
        assert!(
            counted <= sent + group.map_or(0, |group| group.replayed)
                && sent <= counted + unsure
                && line.damaged == 0,
            "{sent} were sent: {line:?}"
        );
        assert_eq!(line.oldest_ready_age_ms.is_some(), line.ready > 0);
        assert_eq!(line.held, topic.timed.values().filter(|timed| timed.held).count() as u64);
        let unfired = topic.timed.values().filter(|timed| timed.ready_by.is_none()).count() as u64;
        assert!(line.scheduled + line.held <= unfired, "a timer is late: {line:?}");

        let Some(group) = group else { return };
        let (least_held, most_held) = self.held(group, when);
        assert!(
            (least_held..=most_held).contains(&line.in_flight),
            "{line:?} should hold {least_held} to {most_held}"
        );
        let (unseen_revives, dead) = (most_held - line.in_flight, group.dead.len() as u64);
        assert_eq!(
            (line.acked, line.revived, line.paused),
            (group.acked, group.revived + unseen_revives, group.paused)
        );
        let least_dead = if group.fixed.forwards { 0 } else { dead };
        assert!(
            (least_dead..=dead + unseen_revives).contains(&line.dead),
            "{line:?} should have {dead} dead"
        );
        let view = self.view(&line.topic, line.group(), when);
        let count = |test: &dyn Fn(u64) -> bool| group.unacked.keys().filter(|&&id| test(id)).count() as u64;
        assert!(line.retrying >= count(&|id| group.unacked[&id].is_certainly_waiting(when)), "{line:?}");
        let filters_out = |id| group.filters_out(&topic.messages[&id]);
        assert!(line.unmatched <= count(&filters_out), "a wanted message is not counted: {line:?}");
        assert!(line.ready >= count(&|id| view.is_certainly_ready(id)), "{line:?}");
        assert!(line.paused_keys >= group.flow.certainly_paused_keys(when) as u64, "{line:?}");
        if self.calm_since + MOST_LATE < when.from {
            let may_be_paused = group.flow.paused_keys(when.from - MOST_LATE).count() as u64;
            assert!(
                line.paused_keys <= may_be_paused && line.key_limited + line.key_paused <= line.blocked,
                "{line:?}"
            );
        }
        assert!(gone <= group.gone + count(&|id| view.may_be_gone(id)), "a message is dropped: {line:?}");
        if live + most_held == 0 && (line.expired == 0 || self.wall_is_steady) {
            let group = self.topics.get_mut(&line.topic).unwrap().groups.get_mut(line.group()).unwrap();
            (group.gone, group.unacked) = (gone, Default::default());
        }
    }
}
