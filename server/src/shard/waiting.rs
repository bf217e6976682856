//! The pops that wait, as the tasks that serve them see it. The engine decides whom to wake.

use std::sync::atomic::{AtomicU64, Ordering};

use dashmap::DashMap;
use popq_engine::WaiterId;
use tokio::sync::oneshot;

#[derive(Default)]
pub struct WaitingPops {
    next: AtomicU64,
    /// Dropping the sender wakes the pop.
    alarms: DashMap<WaiterId, oneshot::Sender<()>>,
}

impl WaitingPops {
    /// Called before the pop is submitted, so that no wake is missed.
    pub fn register(&self) -> (WaiterId, oneshot::Receiver<()>) {
        let (waiter, (alarm, woken)) =
            (WaiterId(self.next.fetch_add(1, Ordering::Relaxed)), oneshot::channel());
        self.alarms.insert(waiter, alarm);
        (waiter, woken)
    }

    /// Says whether it was still registered.
    pub fn remove(&self, waiter: WaiterId) -> bool {
        self.alarms.remove(&waiter).is_some()
    }

    pub fn wake(&self, waiter: WaiterId) {
        self.remove(waiter);
    }

    pub fn wake_all(&self) {
        self.alarms.clear();
    }
}
