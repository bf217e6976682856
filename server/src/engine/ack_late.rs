//! Acking a message whose lease is over, as SQS allows while nobody else has it.

use popq_protocol::{
    limits,
    wire::{self, Refusal, Status, reply::Answer},
};

use super::{Engine, Now};
use crate::store::{StoreError, keys::GroupId};

impl Engine {
    pub(super) fn ack_late(&mut self, ack: &wire::AckLate, now: Now) -> Result<Answer, Refusal> {
        limits::at_most("the number of ids in one request", ack.ids.len(), limits::MAX_DECISIONS)?;
        let group = self.catalog.group_named(&ack.topic, ack.group.as_deref())?;
        let statuses: Result<_, _> =
            ack.ids.iter().map(|&id| self.ack_waiting(group, id, now).map(i32::from)).collect();
        self.rouse(group, now.tick);
        Ok(Answer::Settled(wire::Settled {
            statuses: statuses.map_err(|error| Refusal::from(error).maybe_applied())?,
        }))
    }

    fn ack_waiting(&mut self, id: GroupId, message: u64, now: Now) -> Result<Status, StoreError> {
        let Some((place, _)) = self.place_or_copy(id.topic, [id].into_iter(), message)? else {
            return Ok(Status::LeaseLost);
        };
        let (topic, group) = self.catalog.get_mut(id).expect("the caller has found it");
        let run = self.log.run_for(&mut self.rows, topic, id, place)?;
        let (key, turn) = (run.steering(place.offset)?.key, run.entry(place.offset).turn);
        // One that is fresh has never been leased.
        if !group.take_waiting(&mut self.rows, place, key.as_deref(), turn, |span| !span.fresh)? {
            return Ok(Status::LeaseLost);
        }
        group.count_acked(&mut self.rows, &mut self.forget, topic, place, key.as_deref(), now.tick);
        group.save_counts(&mut self.rows);
        Ok(Status::Ok)
    }
}
