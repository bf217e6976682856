//! A cache that holds a bounded number of bytes.

use std::collections::{BTreeMap, VecDeque};

/// Drops the oldest entries first, which suits a queue: what was read is seldom read again.
pub struct Fifo<K, V> {
    entries: BTreeMap<K, V>,
    /// The keys, oldest first, with the sizes of their entries.
    order: VecDeque<(K, usize)>,
    bytes: usize,
    max_bytes: usize,
}

impl<K: Ord + Copy, V> Fifo<K, V> {
    /// What an entry costs beyond its own size.
    const OVERHEAD_BYTES: usize = 256;

    pub fn new(max_bytes: usize) -> Self {
        Self { entries: BTreeMap::new(), order: VecDeque::new(), bytes: 0, max_bytes }
    }

    pub fn insert(&mut self, key: K, value: V, bytes: usize) {
        if self.entries.insert(key, value).is_none() {
            self.order.push_back((key, bytes + Self::OVERHEAD_BYTES));
            self.bytes += bytes + Self::OVERHEAD_BYTES;
        }
        while self.bytes > self.max_bytes
            && let Some((oldest, bytes)) = self.order.pop_front()
        {
            self.entries.remove(&oldest);
            self.bytes -= bytes;
        }
    }

    /// The entry's bytes count until its turn to be dropped has come.
    pub fn remove(&mut self, key: &K) {
        self.entries.remove(key);
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }

    /// The first entry whose key is `key` or greater.
    pub fn first_from(&self, key: K) -> Option<&V> {
        self.entries.range(key..).next().map(|(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drops_the_oldest_to_stay_within_its_bytes() {
        let mut cache = Fifo::new(25_000);
        for key in [3, 1, 1, 2] {
            cache.insert(key, key, 10_000);
        }
        assert_eq!([1, 2, 3].map(|key| cache.get(&key).is_some()), [true, true, false]);
        assert_eq!(cache.first_from(0), Some(&1));
    }
}
