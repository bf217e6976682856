//! Finding out, without changing anything, what the log holds beyond the tables.

use popq_engine::rows::StoreError;

use super::usage::{self, Usage};
use crate::{
    changes::Change,
    log::{Folder, Frame, Segments, replay},
    tables::{Tables, values},
};

pub struct Recovery {
    pub usage: Usage,
    /// For each frame that the tables lack, its changes as they store them. Those take no more memory than they did
    /// before the crash.
    pub frames: Vec<Vec<u8>>,
    /// The size of those frames in the log.
    pub log_bytes: u64,
    /// What is missing or damaged. The frames are those before any damage.
    pub fault: Option<StoreError>,
}

impl Recovery {
    pub fn of(tables: &Tables, folder: &dyn Folder, segments: &Segments) -> Result<Self, StoreError> {
        let (mut usage, mut frames, mut log_bytes) = (Usage::read(tables)?, Vec::new(), 0);
        let listed = usage.iter().try_for_each(|(id, used)| segments.check(id, used.end));
        let replayed = replay(folder, usage.last(), |Frame { position, payload_offset, payload }| {
            let mut indexed = Vec::new();
            let mut add = |change: Change| change.append_to(&mut indexed);
            let body_bytes =
                values::index(&Change::decode_all(&payload)?, position.segment, payload_offset, &mut add);
            usage::list(position, add);
            usage.extend(position, body_bytes);
            log_bytes += position.end - payload_offset;
            frames.push(indexed);
            Ok(())
        });
        match listed.and(replayed) {
            Err(error @ (StoreError::Failed(_) | StoreError::Closed)) => Err(error),
            outcome => Ok(Self { usage, frames, log_bytes, fault: outcome.err() }),
        }
    }
}
