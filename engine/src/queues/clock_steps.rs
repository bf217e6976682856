//! Finding a time in a topic whose wall clock has stepped back.
//!
//! A topic notes each sequence at which the time of its messages goes back. Between two of those, times only
//! grow, so a binary search is right there.

use std::ops::Range;

use crate::rows::{Rows, StoreError, TopicId, index};

/// The most stretches that one seek looks at. Past them it goes too far back, and so misses nothing.
const MOST_STRETCHES: usize = 256;

/// Gives the sequences from `start` up to the next step of the clock.
pub fn stretch_from(rows: &Rows, topic: TopicId, start: u64) -> Result<Range<u64>, StoreError> {
    let step = rows.scan_numbers(index::clock_steps_from(topic, start.saturating_add(1)), 1)?.pop();
    Ok(start..step.unwrap_or(u64::MAX))
}

/// Gives a sequence of the stretch, or its end, before which all its messages became ready before `time_ms`.
/// That sequence is the first of a commit.
pub fn first_commit_at(
    rows: &Rows,
    topic: TopicId,
    stretch: Range<u64>,
    time_ms: u64,
) -> Result<u64, StoreError> {
    let Range { start: mut least, end: mut most } = stretch;
    while least < most {
        let middle = least.midpoint(most);
        match index::commit_reaching(rows, topic, middle)? {
            Some((last, commit)) if last < stretch.end && commit.last_ms < time_ms => least = last + 1,
            _ => most = middle,
        }
    }
    Ok(least)
}

/// Gives the first stretch in which a message became ready at or after `time_ms`, or else the last.
pub fn stretch_reaching(rows: &Rows, topic: TopicId, time_ms: u64) -> Result<Range<u64>, StoreError> {
    let mut stretch = stretch_from(rows, topic, 0)?;
    for _ in 0..MOST_STRETCHES {
        if stretch.end == u64::MAX {
            break;
        }
        let first =
            index::commit_reaching(rows, topic, first_commit_at(rows, topic, stretch.clone(), time_ms)?)?;
        if first.is_some_and(|(last, _)| last < stretch.end) {
            break;
        }
        stretch = stretch_from(rows, topic, stretch.end)?;
    }
    Ok(stretch)
}

/// Deletes the first step, if all messages before it are trimmed.
pub fn remove_trimmed(rows: &mut Rows, topic: TopicId) -> Result<(), StoreError> {
    let step = stretch_from(rows, topic, 0)?.end;
    if step < u64::MAX && index::commit_reaching(rows, topic, 0)?.is_none_or(|(last, _)| last >= step) {
        rows.delete(index::clock_step(topic, step));
    }
    Ok(())
}
