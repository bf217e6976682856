//! Telling from another thread that work hangs.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Counts the pieces of some work as they begin and end.
#[derive(Default)]
pub struct Activity {
    begun: AtomicU64,
    ended: AtomicU64,
}

/// What a watcher remembers of one [`Activity`]. It counts looks and not time, so a pause of the whole
/// process is not taken for a hang.
#[derive(Default)]
pub struct Watch {
    ended: u64,
    looks: u32,
}

impl Activity {
    pub fn around<T>(&self, work: impl FnOnce() -> T) -> T {
        self.begun.fetch_add(1, Relaxed);
        let outcome = work();
        self.ended.fetch_add(1, Relaxed);
        outcome
    }
}

impl Watch {
    /// How many looks in a row have found work under way, and none that has ended.
    pub fn look(&mut self, activity: &Activity) -> u32 {
        let ended = activity.ended.load(Relaxed);
        let is_stuck =
            std::mem::replace(&mut self.ended, ended) == ended && activity.begun.load(Relaxed) > ended;
        self.looks = if is_stuck { self.looks.saturating_add(1) } else { 0 };
        self.looks
    }
}

#[test]
fn only_one_piece_that_goes_on_is_a_hang() {
    let (activity, mut watch) = (Activity::default(), Watch::default());
    assert_eq!([watch.look(&activity), watch.look(&activity)], [0, 0]);
    assert_eq!(activity.around(|| [watch.look(&activity), watch.look(&activity)]), [1, 2]);
    assert_eq!(activity.around(|| watch.look(&activity)), 0);
    assert_eq!(watch.look(&activity), 0);
}
