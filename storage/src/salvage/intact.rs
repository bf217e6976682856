//! Reading the rows on both sides of damage.

use std::ops::Range;

use bytes::Bytes;
use popq_engine::rows::{Family, RawKey, Rows, StoreError, after};

/// The end of damage is looked for among keys of this length.
const PROBE_BYTES: usize = 48;
/// Rows may be large.
const PAGE_ROWS: usize = 16;

/// Visits every row of `range` that can be read, and gives the first damage that it met.
pub fn for_each_intact(
    rows: &Rows,
    (family, mut range): (Family, Range<RawKey>),
    mut visit: impl FnMut(&[u8], Bytes) -> Result<(), StoreError>,
) -> Result<Option<StoreError>, StoreError> {
    let mut damage = None;
    loop {
        match rows
            .scan_raw(family, range.clone(), PAGE_ROWS)
            .or_else(|_| rows.scan_raw(family, range.clone(), 1))
        {
            Ok(page) => {
                let Some((last, _)) = page.last() else { return Ok(damage) };
                range.start = after(last);
                page.into_iter().try_for_each(|(key, value)| visit(&key, value))?;
            }
            Err(error @ StoreError::Damaged(_)) => {
                damage.get_or_insert(error);
                let Some(next) = past_damage(rows, family, &range) else { return Ok(damage) };
                range.start = next;
            }
            Err(error) => return Err(error),
        }
    }
}

/// Gives a greater start from which a scan works: by ever longer steps, and then back by ever shorter ones.
fn past_damage(rows: &Rows, family: Family, range: &Range<RawKey>) -> Option<RawKey> {
    let works = |start: &RawKey| rows.scan_raw(family, start.clone()..range.end.clone(), 1).is_ok();
    let mut bad = range.start.clone();
    bad.resize(PROBE_BYTES, 0);
    let reach = (0..8 * PROBE_BYTES).find(|&bit| plus(&bad, bit).is_none_or(|key| works(&key)))?;
    for bit in (0..reach).rev() {
        bad = plus(&bad, bit).filter(|key| !works(key)).unwrap_or(bad);
    }
    plus(&bad, 0)
}

/// The key as a number, plus 2 to the power of `bit`.
fn plus(key: &RawKey, bit: usize) -> Option<RawKey> {
    let (mut sum, mut carry) = (key.clone(), 1 << (bit % 8));
    for byte in sum.iter_mut().rev().skip(bit / 8) {
        let overflows;
        (*byte, overflows) = byte.overflowing_add(carry);
        carry = overflows.into();
    }
    (carry == 0).then_some(sum)
}
