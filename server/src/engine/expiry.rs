//! The ttls of messages that a group has examined and never leased: parked, freed and redriven ones.
//!
//! They are kept in order of time, so each expires on time wherever it waits. Those that the group has
//! yet to examine are counted by its [`Outlook`](super::outlook::Outlook).

use super::{Now, catalog::Group, heads::Heads};
use crate::store::{
    Rows, StoreError, keys,
    rows::{Expiry, Pass, Span},
};

impl Group {
    pub fn expire_at(&mut self, rows: &mut Rows, span: Span, turn: u64, at_ms: u64) {
        let expiry = Expiry { place: Span::new(span.log(), span.offset, 1), turn, at_ms };
        self.expiries.push(rows, keys::expiry(self.id, at_ms, span.log(), span.offset), expiry);
    }

    /// The message is leased, or has ended another way.
    pub fn cancel_expiry(&mut self, rows: &mut Rows, span: Span, at_ms: u64) {
        self.expiries.remove(rows, keys::expiry(self.id, at_ms, span.log(), span.offset));
    }
}

impl Heads<'_> {
    /// Expires those that are due while `budget` lasts, and gives the time of the first that is left.
    pub fn expire_waiting(&mut self, budget: &mut usize, now: Now) -> Result<Option<u64>, StoreError> {
        while let Some(&expiry) = self.group.expiries.first(self.rows)? {
            if expiry.at_ms >= now.wall_ms || *budget == 0 {
                return Ok(Some(expiry.at_ms));
            }
            *budget = budget.saturating_sub(4);
            match self.expire_one(expiry) {
                // The pop that reaches it counts it as damaged. It must not hold up the others.
                Ok(()) | Err(StoreError::Damaged(_)) => drop(self.group.expiries.pop_first(self.rows)),
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    fn expire_one(&mut self, Expiry { place, turn, .. }: Expiry) -> Result<(), StoreError> {
        let run = self.log.run_for(self.rows, self.topic, self.group.id, place)?;
        let key = run.steering(place.offset)?.key;
        if self.group.take_waiting(self.rows, place, key.as_deref(), turn, |span| span.fresh)? {
            self.group.counts.expired += 1;
            self.group.drop_copy(self.rows, self.topic, place);
            self.group.save_counts(self.rows);
            self.note_passed(&run, place, vec![(place.offset, Pass::Expired)]);
        }
        Ok(())
    }
}
