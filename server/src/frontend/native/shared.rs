//! What all connections have in common.

use std::{sync::Arc, time::Duration};

use quinn::Endpoint;
use tokio::sync::Semaphore;

use crate::{admission::Gate, router::Router};

pub const MAX_HELLO_BYTES: usize = 4096;
/// A frame that makes no headway for this long is given up, since its client may be dead and the
/// frame holds memory that others wait for. A live client tries again.
pub const STALL: Duration = Duration::from_secs(3);

pub struct Shared {
    pub router: Arc<Router>,
    pub endpoint: Endpoint,
    pub gate: Gate,
    pub extra_streams: Semaphore,
}
