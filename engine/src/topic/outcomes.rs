//! Whether a message has ended, and how.

use popq_protocol::wire::{Ending, Outcome};

use super::Topic;
use crate::{
    group::{Group, Obstacle, Whereabouts},
    rows::{OffsetRange, StoreError, deferred, expiring},
    transaction::Transaction,
};

/// Where a message is for one group, or for the first that the topic will have.
enum Found {
    Pending,
    Ended(Ending),
    InQueue(OffsetRange, Whereabouts),
}

impl Topic {
    /// Says how the message has ended for the group, if it has. Without a group, only a cancel can end it.
    pub fn outcome(
        &self,
        tx: &mut Transaction,
        id: u64,
        group: Option<&Group>,
    ) -> Result<Option<Outcome>, StoreError> {
        let ended = |ending: Ending| Outcome { id, ending: ending.into(), ..Default::default() };
        Ok(match (self.find(tx, id, group)?, group) {
            (Found::Ended(ending), _) => Some(ended(ending)),
            (Found::InQueue(place, Whereabouts::Acked), Some(group)) => Some(Outcome {
                result: group.inspect(&self.queues).result(tx, place)?,
                ..ended(Ending::Acked)
            }),
            (Found::InQueue(_, whereabouts), _) => {
                let ending = whereabouts.ending();
                let error = match whereabouts {
                    Whereabouts::Dead(letter) => Some(letter.error),
                    Whereabouts::Removed(removed) => Some(removed.error).filter(|error| !error.is_empty()),
                    _ => None,
                };
                ending.map(|ending| Outcome { error, ..ended(ending) })
            }
            (Found::Pending, _) => None,
        })
    }

    /// Whether any group has yet to finish the message. One whose filter will skip it has nothing left to do.
    pub fn is_unfinished(&self, tx: &mut Transaction, id: u64) -> Result<bool, StoreError> {
        for group in self.groups.iter().map(Some).chain((self.groups.count() == 0).then_some(None)) {
            match self.find(tx, id, group) {
                Ok(
                    Found::InQueue(_, Whereabouts::Ready { obstacle: Some(Obstacle::Filter), .. })
                    | Found::Ended(_),
                ) => {}
                Ok(Found::InQueue(_, whereabouts)) if whereabouts.ending().is_some() => {}
                // It will never be delivered.
                Err(StoreError::Damaged(_)) => {}
                found => return found.map(|_| true),
            }
        }
        Ok(false)
    }

    fn find(&self, tx: &mut Transaction, id: u64, group: Option<&Group>) -> Result<Found, StoreError> {
        if let Some(state) = tx.rows.get(&deferred::state(self.id(), id))? {
            let is_dropped = group.is_some_and(|group| state.dropped_by.contains(&group.id().number));
            return Ok(if is_dropped { Found::Ended(Ending::Dropped) } else { Found::Pending });
        }
        let Some((place, _)) = self.queues.locate(tx, id, group.map(Group::id).into_iter())? else {
            return Ok(Found::Ended(if tx.marker(&expiring::cancelled(self.id(), id))?.is_some() {
                Ending::Cancelled
            } else if tx.marker(&expiring::dropped(self.id(), id))?.is_some() {
                Ending::Dropped
            } else {
                Ending::Unknown
            }));
        };
        let Some(group) = group else { return Ok(Found::Pending) };
        let chunk = self.queues.chunk_for(tx, group.id(), place)?;
        Ok(Found::InQueue(place, group.inspect(&self.queues).whereabouts(tx, id, &chunk, place)?))
    }
}
