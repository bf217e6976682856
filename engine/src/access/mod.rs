//! Who a caller is, and which rights it has. `handlers/authorize.rs` says which right each command needs.

mod caller;
mod tokens;

pub use caller::{Caller, Right};
pub use tokens::{FIRST_TOKEN, PassId, Tokens};
