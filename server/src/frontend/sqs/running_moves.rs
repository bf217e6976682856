//! The move tasks that run on this node.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64},
};

use dashmap::DashMap;
use tokio::sync::Mutex;

#[derive(Default)]
pub struct RunningMoves {
    pub by_source: DashMap<String, Arc<MoveProgress>>,
    /// A batch holds memory for replies while it waits for more, to look up its destination. Many
    /// at once could hold all of it, and wait for ever.
    pub one_batch: Mutex<()>,
}

#[derive(Default)]
pub struct MoveProgress {
    pub started_ms: u64,
    pub moved: AtomicU64,
    pub is_cancelled: AtomicBool,
}
