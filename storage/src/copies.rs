//! What makes a copy of a store, such as a backup or a salvage, a store of its own.

use popq_engine::{
    Tokens,
    rows::{
        Rows, StoreError,
        meta::{self, State},
    },
};
use popq_protocol::wire::TokenInfo;

/// Gives the copy this epoch, so that no receipt of the original means anything in it, and takes it out of
/// any cluster. Its tokens wait to be confirmed.
pub fn detach(rows: &mut Rows, epoch: u64) -> Result<(), StoreError> {
    let state = rows.get(&meta::state())?.unwrap_or_default();
    rows.put(meta::state(), &State { epoch, ..state });
    rows.delete(meta::applied());
    hold_tokens(rows)
}

/// Makes every token wait for an admin's confirmation. A copy cannot know which have been revoked since it was made.
pub fn hold_tokens(rows: &mut Rows) -> Result<(), StoreError> {
    for token in Tokens::stored(rows)?.iter() {
        rows.put(meta::token(token.serial), &TokenInfo { unconfirmed: true, ..TokenInfo::clone(token) });
    }
    Ok(())
}
