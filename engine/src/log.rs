//! The engine's log lines.

/// Operators choose all of the broker's lines by one name, as in `POPQ_LOG=popq_server=debug`.
pub const TARGET: &str = "popq_server::engine";
