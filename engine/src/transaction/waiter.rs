//! The name of a call that waits.

/// Ids grow, so the waiter with the least has waited longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WaiterId(pub u64);
