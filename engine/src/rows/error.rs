//! Why the store cannot be read or written.

use std::fmt::Display;

use popq_protocol::wire::{Code, Refusal};

use super::family::Family;

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the store is closed while it recovers from a failed write")]
    Closed,
    #[error("this node does not lead its cluster: another does, or no majority of the nodes is in reach")]
    NotLeader,
    #[error("{0}")]
    Failed(String),
    #[error("the store is damaged: {0}")]
    Damaged(String),
}

impl StoreError {
    /// Whether nothing is wrong with the rows, and only the engine that reads them is about to be dropped.
    pub(crate) fn is_withdrawal(&self) -> bool {
        matches!(self, Self::Closed | Self::NotLeader)
    }

    /// Says what the failed read has prevented. The server itself logs why it has withdrawn a store.
    pub(crate) fn log(&self, consequence: impl Display) {
        if !self.is_withdrawal() {
            tracing::error!(target: crate::log::TARGET, error = %self, "{consequence}");
        }
    }

    /// To a check of a stopped store, whatever cannot be read is damaged.
    pub fn into_damage(self) -> Self {
        if let Self::Failed(cause) = self { Self::Damaged(cause) } else { self }
    }

    /// The refusal for a read that fails when part of the request may have taken effect.
    pub(crate) fn maybe_applied(self) -> Refusal {
        Refusal::from(self).maybe_applied()
    }

    pub(super) fn in_row(family: Family, key: &[u8], fault: impl Display) -> Self {
        Self::Damaged(format!("row {} of `{}`: {fault}", hex::encode(key), family.name()))
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Closed => return Self::new(Code::Unavailable, error.to_string()),
            StoreError::NotLeader => return Self::new(Code::NotLeader, error.to_string()),
            StoreError::Failed(_) | StoreError::Damaged(_) => {}
        }
        error.log("cannot read the store");
        Self::new(Code::Storage, format!("the broker cannot read its store: {error}"))
    }
}
