//! The results of a group's acks. Each is kept for as long as its message.

use std::ops::Range;

use bytes::Bytes;

use crate::rows::{
    GroupId, OffsetRange, PartitionId, Rows, StoreError, chunks::Chunk, dead, meta::GroupCounts,
};

pub struct Results {
    group: GroupId,
    has_had_any: bool,
}

impl Results {
    pub fn restore(group: GroupId, counts: &GroupCounts) -> Self {
        Self { group, has_had_any: counts.has_results }
    }

    pub fn fill(&self, counts: &mut GroupCounts) {
        counts.has_results = self.has_had_any;
    }

    pub fn put(&mut self, rows: &mut Rows, place: OffsetRange, result: &Bytes) {
        rows.put(dead::result(self.group, place.partition(), place.offset), result);
        rows.put(dead::result_size(self.group, place.partition(), place.offset), &(result.len() as u64));
        self.has_had_any = true;
    }

    pub fn get(&self, rows: &Rows, place: OffsetRange) -> Result<Option<Bytes>, StoreError> {
        if self.has_had_any {
            rows.get(&dead::result(self.group, place.partition(), place.offset))
        } else {
            Ok(None)
        }
    }

    /// Deletes the results of the chunk's messages but those that are `kept`, and says how many rows that was.
    pub fn forget(&self, rows: &mut Rows, chunk: &Chunk, kept: &[Range<u64>]) -> Result<usize, StoreError> {
        let (partition, most) =
            (chunk.id.partition, if self.has_had_any { chunk.offsets().count() } else { 0 });
        let mut sizes = rows.scan(dead::result_sizes_in(self.group, partition, chunk.offsets()), most)?;
        sizes.retain(|(key, _)| !kept.iter().any(|offsets| offsets.contains(&key.number())));
        let count = 2 * sizes.len();
        for (key, size) in sizes {
            rows.delete(dead::result(self.group, partition, key.number()));
            rows.delete(key);
            rows.note_freed(size);
        }
        Ok(count)
    }

    /// The messages at these offsets will be delivered again, so their results no longer hold.
    pub fn void(&self, rows: &mut Rows, partition: PartitionId, offsets: Range<u64>) {
        if self.has_had_any && !offsets.is_empty() {
            rows.delete_range(dead::results_in(self.group, partition, offsets.clone()));
            rows.delete_range(dead::result_sizes_in(self.group, partition, offsets));
        }
    }
}
