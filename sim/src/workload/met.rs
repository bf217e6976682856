//! How often a run met each thing, to show that the runs test what they claim to.

use popq_protocol::wire::{Code, Status, reply::Answer, request::Call};

use super::world::{Met, World};
use crate::node::Reply;

impl World {
    pub fn meet(&mut self, what: &'static str) {
        *self.met.entry(what).or_default() += 1;
    }

    pub fn meet_in(&mut self, call: &Call, reply: &Reply) {
        match (call, reply) {
            (Call::AckLate(_), Ok(Some(Answer::Settled(settled))))
                if settled.statuses().any(|status| status == Status::Ok) =>
            {
                self.meet("a late ack")
            }
            (Call::Decide(decide), Ok(Some(Answer::Decided(decided))))
                if decide.of_key.is_some() && !decided.decisions.is_empty() =>
            {
                self.meet("a decision by key")
            }
            _ => {}
        }
        match reply {
            Ok(Some(Answer::Popped(popped))) if popped.rows().iter().any(|delivery| delivery.suspect) => {
                self.meet("a suspect")
            }
            Ok(Some(Answer::Popped(popped))) if popped.rows().iter().any(|delivery| delivery.attempt > 1) => {
                self.meet("a retry")
            }
            Ok(Some(Answer::DeadPage(page))) if !page.letters.is_empty() => self.meet("a dead letter"),
            Ok(Some(Answer::Popped(popped))) if popped.again => self.meet("a pop to make again"),
            Ok(Some(Answer::Sent(sent))) if !sent.duplicates.is_empty() => self.meet("a duplicate"),
            Ok(Some(Answer::Asked(asked))) if !asked.messages.is_empty() => self.meet("an ask"),
            Ok(Some(Answer::Decided(decided))) => {
                decided.decisions.iter().for_each(|decision| self.meet(decision.status().as_str_name()))
            }
            Ok(Some(Answer::StatsPage(page))) => {
                for line in &page.groups {
                    let seen = [
                        (line.blocked, "a busy key"),
                        (line.key_limited, "a key at its rate"),
                        (line.key_paused, "a paused key"),
                        (line.at_rate.into(), "a group at its rate"),
                        (line.skipped, "a done key"),
                        (line.expired, "an expiry"),
                        (line.unmatched, "an unmatched message"),
                        (if line.topic == "letters" { line.ready } else { 0 }, "a moved dead letter"),
                    ];
                    seen.into_iter().filter(|&(count, _)| count > 0).for_each(|(_, what)| self.meet(what));
                }
            }
            Ok(Some(Answer::Deleted(_))) => self.meet("a delete"),
            Ok(Some(Answer::Shown(shown))) => {
                shown.groups.iter().for_each(|place| self.meet(place.state().as_str_name()))
            }
            Ok(Some(Answer::Found(found))) if !found.messages.is_empty() => self.meet("a find"),
            Ok(Some(Answer::KeyPage(page))) if !page.keys.is_empty() => self.meet("a deep key"),
            Err(refusal)
                if matches!(
                    refusal.code(),
                    Code::GroupFull | Code::NoRoom | Code::Forbidden | Code::Unauthenticated
                ) =>
            {
                self.meet(refusal.code().as_str_name())
            }
            _ => {}
        }
    }
}

#[test]
fn a_seed_repeats_and_a_few_meet_every_fault() {
    assert_eq!(World::new(1).run(), World::new(1).run());
    // Which seed meets the rarest changes with any change to the engine. All of these run in `every_seed`.
    let (mut met, mut seeds) = (Met::new(), 0..20);
    while met.len() < 49
        && let Some(seed) = seeds.next()
    {
        met.extend(World::new(seed).run());
    }
    assert_eq!(met.len(), 49, "{met:?}");
}
