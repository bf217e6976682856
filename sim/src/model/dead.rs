//! The audit of dead letters: their lists, redrives and purges, and their moves to the topic `letters`.

use std::time::Duration;

use popq_protocol::wire::{self, Code, DeadAction, reply::Answer};

use super::{
    During, Model,
    audits::{code, not_found},
    group::Group,
};
use crate::{node::Reply, time::ms};

/// A move that has met a full disk is tried again after a second.
const MOVES_WITHIN: Duration = ms(1500);

impl Group {
    pub fn move_overdue_letters(&mut self, calm_since: Duration, now: Duration) {
        let overdue =
            self.dead.iter().filter(|(_, letter)| letter.died_by.max(calm_since) + MOVES_WITHIN < now);
        let overdue = Vec::from_iter(overdue.map(|(&id, _)| id).filter(|_| self.fixed.forwards));
        overdue.into_iter().for_each(|id| self.move_letter(id));
    }
}

impl Model {
    /// The least and the most letters that the group has moved.
    pub(super) fn moved_by(&self, group: &Group, when: During) -> (u64, u64) {
        let (least_held, most_held) = self.held(group, when);
        let unsure = if group.fixed.forwards { group.dead.len() as u64 + most_held - least_held } else { 0 };
        (group.moved, group.moved + unsure)
    }

    /// Each letter that has left its group has arrived once.
    pub(super) fn check_moved(&self, arrived: u64, when: During) {
        let groups = self.topics.values().flat_map(|topic| topic.groups.values());
        let moved = groups.map(|group| self.moved_by(group, when));
        let (least, most) = moved.fold(self.moved_by_deleted, |sum, one| (sum.0 + one.0, sum.1 + one.1));
        assert!(
            (least..=most).contains(&arrived),
            "{least} to {most} letters have moved, and {arrived} arrived"
        );
    }

    pub(super) fn dead(&mut self, dead: &wire::Dead, reply: &Reply, when: During) -> bool {
        let topic = self.topics.get_mut(&dead.topic);
        let Some((messages, last_id, group)) = topic
            .and_then(|topic| Some((&topic.messages, topic.last_id, topic.groups.get_mut(dead.group())?)))
        else {
            return not_found(reply);
        };
        // Its partition was trimmed before its bodies were read, so its client asks again.
        if dead.action() == DeadAction::List && code(reply) == Some(Code::Unavailable) {
            return false;
        }
        let Ok(Some(Answer::DeadPage(page))) = reply else { panic!("{dead:?} got {reply:?}") };
        let ids: Vec<_> = page.letters.iter().map(|letter| letter.id).collect();
        for id in &ids {
            if let Some(receipt) = group.unacked.get(id).and_then(|message| message.receipt.clone()) {
                group.revive(self.leases.get_mut(&receipt).unwrap(), when.to);
            }
        }
        let chosen = group.dead.range(..page.next.map_or(u64::MAX, |next| next.start));
        let chosen = chosen.filter(|(id, letter)| {
            letter.error.contains(dead.error()) && (dead.key.is_none() || dead.key == messages[id].key)
        });
        let (listed, missing): (Vec<_>, Vec<_>) = chosen.map(|(&id, _)| id).partition(|id| ids.contains(id));
        assert!(
            listed == ids && ids.len() <= dead.max as usize,
            "{dead:?} chose {ids:?} of {:?}",
            group.dead
        );
        missing.into_iter().for_each(|id| group.move_letter(id));

        for (letter, order) in page.letters.iter().zip(self.answered.len() as u64 * 10_000 + 1..) {
            let known = &group.dead[&letter.id];
            match dead.action() {
                DeadAction::List | DeadAction::ListBriefly => {
                    assert!(
                        letter.attempts == known.attempts && letter.error.contains(&known.error),
                        "{letter:?}"
                    );
                    assert_eq!(
                        letter.message.as_ref(),
                        messages.get(&letter.id).filter(|_| dead.action() == DeadAction::List)
                    );
                    continue;
                }
                DeadAction::Redrive => group.add(letter.id, &messages[&letter.id], (last_id, order), when),
                DeadAction::Purge => {
                    group.removed.insert(letter.id, true);
                    group.purged += 1;
                }
            }
            group.dead.remove(&letter.id);
        }
        matches!(dead.action(), DeadAction::Redrive | DeadAction::Purge)
    }
}
