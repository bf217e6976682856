//! The engine's commands. Each is a call of the protocol that has passed every check which needs no state.
//!
//! A front end's task parses a call, so checking limits and checksums takes none of the engine's time.

mod jobs;
mod names;
mod parse;
mod send;
mod settings;
mod types;

pub use parse::check_queue;
pub use send::origin;
pub use settings::GroupPatch;
pub use types::*;
