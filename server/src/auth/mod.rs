//! Telling who a client is. What each may do is the engine's rule.

mod access;
mod passes;

pub use access::{Access, Token};
pub use passes::Pass;
