//! Which topics and groups may have changed.

use std::{collections::BTreeSet, mem::take};

use super::deadlines::Owner;

#[derive(Default)]
pub struct Changes {
    /// The topics and groups that were handed out in the present round.
    in_round: BTreeSet<Owner>,
    /// Those of earlier rounds of the open commit.
    unsaved: BTreeSet<Owner>,
}

impl Changes {
    pub fn note(&mut self, owner: impl Into<Owner>) {
        self.in_round.insert(owner.into());
    }

    /// Gives those of the round that ends, and keeps them to be saved.
    pub fn end_round(&mut self) -> BTreeSet<Owner> {
        self.unsaved.extend(&self.in_round);
        take(&mut self.in_round)
    }

    pub fn take_unsaved(&mut self) -> BTreeSet<Owner> {
        take(&mut self.unsaved)
    }
}
