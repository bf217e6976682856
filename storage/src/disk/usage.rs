//! The segments that the store needs, and how much of each is in use.

use std::collections::BTreeMap;

use bytes::Buf;
use popq_engine::rows::{StoreError, whole_family};

use crate::{
    changes::{Change, Table},
    log::Position,
    tables::{Tables, values::BodyBytes},
};

/// The table `segments` has a row for each, with its last frame and its end. The one with the greatest frame says
/// how far the tables have got, so it is never removed. A segment of kept values has the frame 0.
#[derive(Default)]
pub struct Usage(BTreeMap<u64, Used>);

#[derive(Clone, Copy, Default)]
pub struct Used {
    pub frame: u64,
    pub end: u64,
    /// The bodies that rows have in the segment take this much at most.
    pub live: BodyBytes,
}

impl Used {
    pub fn live_bytes(&self) -> u64 {
        self.live.total().min(self.end)
    }
}

/// Gives `sink` the change that lists a segment.
pub fn list(Position { frame, segment, end }: Position, sink: impl FnOnce(Change)) {
    sink(Change::put(
        Table::Segments,
        &segment.to_be_bytes(),
        [frame, end].map(u64::to_be_bytes).as_flattened(),
    ));
}

impl Usage {
    pub fn read(tables: &Tables) -> Result<Self, StoreError> {
        let decode = |(key, mut row): (Vec<u8>, bytes::Bytes)| {
            let (frame, end) = (row.try_get_u64().ok()?, row.try_get_u64().ok()?);
            Some((
                u64::from_be_bytes(key.try_into().ok()?),
                Used { frame, end, live: BodyBytes::at_most(end) },
            ))
        };
        let listed = tables.scan(Table::Segments, &whole_family(), usize::MAX)?.into_iter().map(decode);
        let listed: Option<_> = listed.collect();
        listed.map(Self).ok_or_else(|| StoreError::Damaged("a row of `segments` cannot be read".into()))
    }

    /// The last frame that the tables have.
    pub fn last(&self) -> Position {
        let ends = self.iter().map(|(segment, Used { frame, end, .. })| Position { frame, segment, end });
        ends.filter(|end| end.frame > 0).max_by_key(|end| end.frame).unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, Used)> {
        self.0.iter().map(|(&id, &used)| (id, used))
    }

    pub fn has(&self, segment: u64) -> bool {
        self.0.contains_key(&segment)
    }

    /// The size of all segments.
    pub fn bytes(&self) -> u64 {
        self.0.values().map(|used| used.end).sum()
    }

    pub fn live_bytes(&self) -> u64 {
        self.0.values().map(Used::live_bytes).sum()
    }

    pub fn extend(&mut self, Position { frame, segment, end }: Position, bodies: BodyBytes) {
        let used = self.0.entry(segment).or_default();
        (used.frame, used.end) = (frame, end);
        used.live.add(bodies);
    }

    pub fn change_live(&mut self, segment: u64, change: impl FnOnce(&mut BodyBytes)) {
        self.0.entry(segment).and_modify(|used| change(&mut used.live));
    }

    pub fn remove(&mut self, segment: u64) -> Option<Used> {
        self.0.remove(&segment)
    }
}
