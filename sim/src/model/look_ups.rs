//! The audit of calls that change nothing.

use std::collections::BTreeSet;

use popq_protocol::wire::{self, Code, State, reply::Answer, request::Call};

use super::{During, Model};
use crate::node::Reply;

impl Model {
    pub(super) fn look_up(&mut self, call: &Call, reply: &Reply, when: During) -> bool {
        let code = reply.as_ref().err().map(wire::Refusal::code);
        match (call, reply) {
            (Call::Show(show), _) => self.show(show.id, reply, when),
            (Call::ListTopics(_), Ok(Some(Answer::Topics(list)))) => {
                assert!(
                    list.topics
                        .iter()
                        .map(|info| &info.topic)
                        .filter(|name| !["out", "letters"].contains(&name.as_str()))
                        .eq(self.topics.keys())
                )
            }
            (Call::ListGroups(list), Ok(Some(Answer::Groups(found)))) => {
                assert!(
                    found.groups.iter().map(|info| &info.group).eq(self.topics[&list.topic].groups.keys())
                )
            }
            (Call::Find(find), Ok(Some(Answer::Found(found)))) => self.find(find, found, when),
            (Call::DeepKeys(deep), Ok(Some(Answer::KeyPage(page)))) => {
                let view = self.view(&deep.topic, &deep.group, when);
                for depth in &page.keys {
                    let (least, most) = view.held_by(&Some(depth.key.clone()));
                    let is_paused = view.group.flow.is_certainly_paused(&depth.key, when);
                    assert!((least..=most).contains(&(depth.in_flight as usize)), "{depth:?}");
                    assert!(depth.blocked <= depth.backlog && (depth.paused || !is_paused), "{depth:?}");
                    let of_key = view
                        .group
                        .unacked
                        .values()
                        .filter(|message| message.key.as_ref() == Some(&depth.key));
                    assert!(depth.backlog + depth.in_flight <= of_key.count() as u64, "{depth:?}");
                }
            }
            (Call::ListGroups(wire::ListGroups { topic }) | Call::Find(wire::Find { topic, .. }), _) => {
                assert!(code == Some(Code::NotFound) && !self.topics.contains_key(topic), "{reply:?}")
            }
            (Call::DeepKeys(deep), _) => {
                let exists =
                    self.topics.get(&deep.topic).is_some_and(|topic| topic.groups.contains_key(&deep.group));
                assert!(code == Some(Code::NotFound) && !exists, "{reply:?}")
            }
            _ => assert!(matches!((call, reply), (Call::Backup(_), Ok(_))), "{call:?} got {reply:?}"),
        }
        false
    }

    /// The first page of one key's messages.
    fn find(&mut self, find: &wire::Find, found: &wire::Found, when: During) {
        self.note_unneeded(&find.topic, when);
        let topic = &self.topics[&find.topic];
        let ids: BTreeSet<_> = found.messages.iter().map(|stored| stored.id).collect();
        assert_eq!(ids.len(), found.messages.len(), "a message is found twice");
        for stored in &found.messages {
            assert!(
                stored.message.as_ref() == topic.messages.get(&stored.id)
                    && topic.messages[&stored.id].key == find.key
            );
        }
        let is_plain = |id: &u64| !topic.timed.contains_key(id);
        let reached =
            if found.next.is_some() { ids.iter().copied().rfind(is_plain).unwrap_or(0) } else { u64::MAX };
        for (id, message) in topic.messages.range(..reached).filter(|(id, _)| is_plain(id)) {
            assert!(
                message.key != find.key || ids.contains(id) || topic.unneeded.contains(id),
                "{id} is not found"
            );
        }
    }

    fn show(&mut self, id: u64, reply: &Reply, when: During) {
        let name = self
            .topics
            .iter()
            .find(|(_, topic)| topic.messages.contains_key(&id))
            .map(|(name, _)| name.clone());
        name.iter().for_each(|name| self.note_unneeded(name, when));
        let shown = match reply {
            Ok(Some(Answer::Shown(shown))) => shown,
            // It was deleted between the call and the reading of its body.
            Err(refusal) if refusal.code() == Code::Unavailable => return,
            _ => {
                let may_be_gone = name.is_none_or(|name| self.topics[&name].unneeded.contains(&id));
                return assert!(
                    may_be_gone && reply.as_ref().is_err_and(|refusal| refusal.code() == Code::NotFound)
                );
            }
        };
        let topic = &self.topics[&shown.topic];
        assert_eq!(
            shown.stored.as_ref().and_then(|stored| stored.message.as_ref()),
            Some(&topic.messages[&id])
        );
        assert!(shown.groups.iter().map(|place| &place.group).eq(topic.groups.keys()));
        for place in &shown.groups {
            let view = self.view(&shown.topic, &place.group, when);
            let (message, is_dead) = (view.group.unacked.get(&id), view.group.dead.contains_key(&id));
            let lease =
                message.and_then(|message| message.receipt.as_ref()).map(|receipt| &self.leases[receipt]);
            let may_be_revived = lease.is_some_and(|lease| lease.due.from <= when.to);
            let removed = view.group.removed.get(&id).filter(|_| message.is_none() || view.may_be_gone(id));
            let free = message.filter(|_| lease.is_none());
            let fits = match place.state() {
                State::Scheduled | State::Held => topic.timed.get(&id).is_some_and(|timed| {
                    timed.ready_by.is_none() && timed.held == (place.state() == State::Held)
                }),
                // Only the workload of `jobs` drops messages.
                State::Dropped => false,
                State::InFlight => lease.is_some() && place.attempt == message.map(|message| message.attempt),
                State::Dead => is_dead || may_be_revived || removed.is_some(),
                State::Ready => {
                    may_be_revived || free.is_some_and(|message| !message.is_certainly_waiting(when))
                }
                State::Blocked => may_be_revived || free.is_some_and(|message| message.key.is_some()),
                State::Retrying => may_be_revived || free.is_some_and(|message| message.waits.is_some()),
                State::Done | State::Skipped | State::Expired => {
                    // Once the partition is trimmed, only another group's copy is left.
                    let knows_of_a_death = removed == Some(&true) && !place.reason.contains("no longer kept");
                    !is_dead && !knows_of_a_death && (message.is_none() || view.may_be_gone(id))
                }
                State::Unspecified => false,
            };
            assert!(fits, "message {id} is shown as {place:?}");
        }
    }
}
