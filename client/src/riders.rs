//! The acks that leave with a stream's next pop. An ack rides only on a pop that is about to leave anyway.

use parking_lot::Mutex;
use popq_protocol::{Receipt, limits};
use tokio::sync::oneshot;

use crate::{Error, Settled};

/// Dropping its sender tells an ack to go by itself, though it may have left already.
pub type Rider = (Receipt, oneshot::Sender<Result<Settled, Error>>);

/// It has a list from when a pop is due until that leaves.
#[derive(Debug, Default)]
pub struct Riders(Mutex<Option<Vec<Rider>>>);

impl Riders {
    pub fn invite(&self) {
        self.0.lock().get_or_insert_default();
    }

    /// Gives what tells how the ack went, or `None` if no pop is due.
    pub fn join(&self, receipt: Receipt) -> Option<oneshot::Receiver<Result<Settled, Error>>> {
        let mut riders = self.0.lock();
        let (riders, (sender, settled)) =
            (riders.as_mut().filter(|riders| riders.len() < limits::MAX_BATCH)?, oneshot::channel());
        riders.push((receipt, sender));
        Some(settled)
    }

    pub fn take(&self) -> Vec<Rider> {
        self.0.lock().take().unwrap_or_default()
    }
}
