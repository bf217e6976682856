//! How much of the tables is garbage.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use popq_engine::rows::Family;

use super::values::BODIES;
use crate::changes::{Action, Change, Table};

/// About how much has been deleted from each family since that was last compacted.
#[derive(Default)]
pub struct Garbage([AtomicU64; Family::ALL.len()]);

impl Garbage {
    /// `freed_bytes` is that of the commit which has the changes.
    pub fn note(&self, changes: &[Change], freed_bytes: u64) {
        for changes in changes.chunk_by(|one, next| one.table == next.table) {
            let table @ Table::Rows(family) = changes[0].table else { continue };
            let deleted = changes.iter().filter(|change| change.action == Action::Delete);
            let rows: u64 = deleted.map(|change| 2 * change.key.len() as u64 + 32).sum();
            let holds_them = (rows > 0 && (family == Family::Messages || BODIES.contains(&table)))
                || matches!(changes[0].action, Action::DeleteUpTo(_));
            self.0[family as usize].fetch_add(rows + if holds_them { freed_bytes } else { 0 }, Relaxed);
        }
    }

    /// A compaction has removed this much.
    pub fn subtract(&self, family: Family, bytes: u64) {
        self.0[family as usize].fetch_sub(bytes, Relaxed);
    }

    pub fn of(&self, family: Family) -> u64 {
        self.0[family as usize].load(Relaxed)
    }
}
