//! The values that stay in the log. The tables have only their places.
//!
//! In a table that can have such values, a row ends with a byte that says whether the rest is a value or a place.

use bytes::{Buf, BufMut, Bytes};
use popq_engine::rows::{Family, StoreError};

use crate::{
    changes::{Action, Change, Table},
    log::{Place, Segments},
};

/// The engine's tables that hold bodies.
pub const BODIES: [Table; 2] = [Table::Rows(Family::Bodies), Table::Rows(Family::Deferred)];
/// A smaller body is kept in its table, where one read fetches its neighbours too.
const LEAST_PLACED_BYTES: usize = 1024;
/// A value is moved once in a while, and not again and again while it is being read.
const MOST_MOVES: usize = 8;

const VALUE: u8 = 0;
const PLACE: u8 = 1;
const PLACE_ROW_BYTES: usize = 21;

/// The size of some bodies in the log, for each table of [`BODIES`].
#[derive(Clone, Copy, Default)]
pub struct BodyBytes([u64; BODIES.len()]);

impl BodyBytes {
    /// The bound for a segment of this size, of which nothing else is known.
    pub fn at_most(bytes: u64) -> Self {
        Self([bytes; BODIES.len()])
    }

    /// Counts a value, if it is a body.
    pub fn count(&mut self, table: Table, place: Place) {
        let own = self.0.iter_mut().zip(BODIES).filter(|&(_, of)| of == table);
        own.for_each(|(bytes, _)| *bytes += u64::from(place.length));
    }

    pub fn add(&mut self, more: Self) {
        self.0.iter_mut().zip(more.0).for_each(|(bytes, more)| *bytes += more);
    }

    pub fn total(self) -> u64 {
        self.0.iter().sum()
    }

    /// The tables that have any.
    pub fn tables(self) -> impl Iterator<Item = Table> {
        BODIES.into_iter().zip(self.0).filter(|&(_, bytes)| bytes > 0).map(|(table, _)| table)
    }
}

/// The least size of a value that stays in the log, if the table has such.
fn least_placed(table: Table) -> Option<usize> {
    match table {
        Table::Entries => Some(0),
        _ => BODIES.contains(&table).then_some(LEAST_PLACED_BYTES),
    }
}

pub fn is_placed(change: &Change) -> bool {
    matches!((change.action, least_placed(change.table)), (Action::Put(value), Some(least)) if value.len() >= least)
}

pub fn place_row(place: Place) -> [u8; PLACE_ROW_BYTES] {
    let mut row = [PLACE; PLACE_ROW_BYTES];
    let mut fields = &mut row[..];
    fields.put_u64(place.segment);
    [place.offset, place.length, place.checksum].into_iter().for_each(|field| fields.put_u32(field));
    row
}

/// Gives the place in a row of a table that can have one.
pub fn place_in(mut row: &[u8]) -> Option<Place> {
    (row.len() == PLACE_ROW_BYTES && row.last() == Some(&PLACE)).then(|| Place {
        segment: row.get_u64(),
        offset: row.get_u32(),
        length: row.get_u32(),
        checksum: row.get_u32(),
    })
}

/// Gives `sink` the changes as the tables store them. Their encoding starts at `offset` of `segment`.
/// Says how many bytes of bodies stay there.
pub fn index(changes: &[Change], segment: u64, mut offset: u64, mut sink: impl FnMut(Change)) -> BodyBytes {
    let (mut row, mut body_bytes) = (Vec::new(), BodyBytes::default());
    for change in changes {
        offset += change.encoded_bytes() as u64;
        let (Action::Put(value), Some(_)) = (change.action, least_placed(change.table)) else {
            sink(*change);
            continue;
        };
        row.clear();
        if is_placed(change) {
            let (length, checksum) = (value.len() as u32, crc_fast::crc32_iscsi(value));
            let place = Place { segment, offset: offset as u32 - length, length, checksum };
            row.put_slice(&place_row(place));
            body_bytes.count(change.table, place);
        } else {
            row.put_slice(value);
            row.put_u8(VALUE);
        }
        sink(Change::put(change.table, change.key, &row));
    }
    body_bytes
}

/// Gives the value that a table's row stands for. The value may be moved or deleted meanwhile, so
/// after a failed read it looks at the row `again`.
pub fn resolve(
    segments: &Segments,
    table: Table,
    mut row: Bytes,
    again: impl Fn() -> Result<Option<Bytes>, StoreError>,
) -> Result<Option<Bytes>, StoreError> {
    if least_placed(table).is_none() {
        return Ok(Some(row));
    }
    for _ in 0..MOST_MOVES {
        let error = match (place_in(&row), row.last()) {
            (Some(place), _) => match segments.read(place) {
                Ok(value) => return Ok(Some(value)),
                Err(error) => error,
            },
            (None, Some(&VALUE)) => return Ok(Some(row.slice(..row.len() - 1))),
            (None, _) => {
                StoreError::Damaged(format!("a row of `{}` is neither a value nor a place", table.name()))
            }
        };
        match again()? {
            Some(newer) if newer != row => row = newer,
            Some(_) => return Err(error),
            None => return Ok(None),
        }
    }
    Err(StoreError::Failed("a value was moved whenever it was read".into()))
}
