//! The engine's log lines.

use std::fmt::Display;

use crate::rows::StoreError;

/// Operators choose all of the broker's lines by one name, as in `POPQ_LOG=popq_server=debug`.
pub const TARGET: &str = "popq_server::engine";

/// Says what a read that has failed has prevented. The server itself logs why it has withdrawn a store.
pub fn failed_read(error: &StoreError, consequence: impl Display) {
    if !error.is_withdrawal() {
        tracing::error!(target: TARGET, %error, "{consequence}");
    }
}
