//! Taking one message out of the place where it waits, ahead of its turn.

use super::catalog::Group;
use crate::store::{
    Family, Rows, StoreError, keys,
    rows::{Parked, Retry, Span, Waits},
};

impl Group {
    /// Removes the message at `place` if it is returned, retrying, parked or redriven, and `is_wanted`
    /// as it is there. Says whether it was. `turn` finds it among the parked and the redriven.
    ///
    /// The caller counts how the message has ended, and saves the counts.
    pub fn take_waiting(
        &mut self,
        rows: &mut Rows,
        place: Span,
        key: Option<&[u8]>,
        turn: u64,
        is_wanted: impl Fn(&Span) -> bool,
    ) -> Result<bool, StoreError> {
        let (log, offset) = (place.log(), place.offset);
        let mut state = key.map(|key| self.key_state(rows, key)).transpose()?;
        let span = match self.progress(log).aside(rows, offset)? {
            None => {
                let returned = self.progress(log).returned_with(rows, offset)?.filter(is_wanted);
                returned.inspect(|&returned| self.progress(log).take_returned(rows, returned, offset))
            }
            Some(aside) if aside.waits() == Waits::ForRetry => {
                let row_key = keys::retry(self.id, aside.round, aside.due_us, log, offset);
                let retry: Option<Retry> = rows.get(Family::Retries, &row_key)?;
                retry.map(|retry| retry.span).filter(is_wanted).inspect(|_| {
                    self.retries.remove(rows, row_key);
                    self.progress(log).take_from_aside(rows, offset);
                    self.counts.retrying -= 1;
                })
            }
            Some(aside) if aside.waits() == Waits::ForKey => {
                let row_key = keys::parked(self.id, key.unwrap_or_default(), log.priority, turn);
                let parked: Option<Parked> = rows.get(Family::Retries, &row_key)?;
                parked.map(|parked| parked.span).filter(is_wanted).inspect(|_| {
                    rows.delete(Family::Retries, row_key);
                    state.iter_mut().for_each(|state| state.leave_line(place.priority, turn));
                    self.progress(log).take_from_aside(rows, offset);
                    self.counts.blocked -= 1;
                })
            }
            Some(_) => {
                let redriven = self.progress(log).redriven_at(rows, turn)?.filter(is_wanted);
                redriven.inspect(|_| self.progress(log).remove_redriven(rows, turn, offset))
            }
        };
        if let Some((mut state, span)) = state.zip(span) {
            let mut freed = Vec::new();
            state.end_claim(span);
            self.store_key(rows, state, &mut freed);
            self.ready_freed(rows, freed);
        }
        Ok(span.is_some())
    }
}
