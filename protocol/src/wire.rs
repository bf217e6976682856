//! The messages of `proto/popq.proto`.

pub use crate::{
    batch::{Delivery, MessageRef, NO_LABELS, Packer},
    generated::*,
};

impl Rate {
    /// The burst that a setting of `burst` means at this rate. The default is 100 ms' worth, and at least 1.
    pub fn burst(self, burst: u64) -> u64 {
        match burst {
            0 => self.count.saturating_mul(100).div_ceil(self.period_ms.max(1)).max(1),
            _ => burst,
        }
    }
}

impl KeyDepth {
    /// Keys are listed in the order of this.
    pub fn rank(&self) -> impl Ord + use<> {
        (std::cmp::Reverse((self.paused, self.backlog, self.in_flight)), self.key.clone())
    }
}

impl KeyPage {
    /// Adds the page after this one, and keeps the first `max` keys of both. What is said of a key later wins.
    pub fn add(&mut self, page: Self, max: usize) {
        let all = self.keys.drain(..).chain(page.keys).map(|depth| (depth.key.clone(), depth));
        self.keys = std::collections::BTreeMap::from_iter(all).into_values().collect();
        self.keys.sort_by_cached_key(KeyDepth::rank);
        self.keys.truncate(max);
        self.next = page.next;
    }
}

impl request::Call {
    /// For how long the call may wait at the broker.
    pub fn wait(&self) -> std::time::Duration {
        std::time::Duration::from_millis(match self {
            Self::Pop(pop) if pop.acks.is_empty() => pop.wait_ms,
            Self::Wait(wait) => wait.wait_ms,
            _ => 0,
        })
    }
}
