//! Bugs that can be switched on, in tests alone, to show that the simulator would catch them.

use std::cell::Cell;

use super::workload::World;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    AnswersBeforeTheSync,
    AcceptsAStaleReceipt,
    WritesNoCheckpoint,
    WritesNoAck,
    RevivesEarly,
    GivesNoGrace,
    ForgetsRequests,
    LetsARetryBeOvertaken,
    IgnoresDueTimes,
    WakesNobodyOnASend,
    TrimsWhatIsNeeded,
    ServesARevokedToken,
    CancelsAPlainMessage,
}

thread_local! {
    static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

pub fn is(bug: Bug) -> bool {
    PLANTED.get() == Some(bug)
}

/// Without the bugs, the same seeds pass in `every_seed_keeps_every_promise`.
#[test]
fn every_planted_bug_is_caught() {
    use Bug::*;
    for bug in [
        AnswersBeforeTheSync,
        AcceptsAStaleReceipt,
        WritesNoCheckpoint,
        WritesNoAck,
        RevivesEarly,
        GivesNoGrace,
        ForgetsRequests,
        LetsARetryBeOvertaken,
        IgnoresDueTimes,
        WakesNobodyOnASend,
        TrimsWhatIsNeeded,
        ServesARevokedToken,
        CancelsAPlainMessage,
    ] {
        PLANTED.set(Some(bug));
        let seed = (0..20).find(|&seed| std::panic::catch_unwind(|| World::new(seed).run()).is_err());
        PLANTED.set(None);
        println!("{bug:?} is caught by seed {}", seed.unwrap_or_else(|| panic!("{bug:?} is not caught")));
    }
}
