//! Giving out ids.
//!
//! A topic takes ids in blocks, so that one row names the topic of many, and all other rows can lie
//! under their topic.

use crate::{
    rows::{
        TopicId,
        index::{self, IdBlock},
    },
    transaction::Transaction,
};

/// Blocks grow with use, so that idle topics do not push the ids ahead of the wall clock.
const BLOCK_IDS: (u64, u64) = (popq_protocol::limits::MAX_BATCH as u64, 1 << 24);

/// What is left of a topic's block. It is not stored: after a load the topic takes a new one.
#[derive(Default)]
pub struct Ids {
    next: u64,
    end: u64,
    size: u64,
}

impl Ids {
    pub fn take(&mut self, tx: &mut Transaction, topic: TopicId, count: usize) -> u64 {
        if self.end - self.next < count.max(1) as u64 {
            self.size = (self.size * 2).clamp(BLOCK_IDS.0, BLOCK_IDS.1);
            self.next = tx.take_message_ids(self.size);
            self.end = self.next + self.size;
            let block = IdBlock { topic: topic.0, first_id: self.next };
            tx.rows.put(index::block(self.end - 1), &block);
            tx.rows.put(index::block_of_topic(topic, self.end - 1), &block);
        }
        self.next += count as u64;
        self.next - count as u64
    }

    pub fn bound(&self, tx: &Transaction) -> u64 {
        if self.size == 0 { tx.next_message_id() } else { self.next }
    }
}
