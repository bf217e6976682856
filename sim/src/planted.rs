//! The simulator catches each bug that can be planted in the engine.

use popq_engine::planted::{Bug, plant};

use crate::{jobs, seeds, workload::World};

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
        ServesAnOvertakenRequest,
        LetsARetryBeOvertaken,
        IgnoresDueTimes,
        WakesNobodyOnASend,
        TrimsWhatIsNeeded,
        ThinsWhatIsNeeded,
        ServesARevokedToken,
        CancelsAPlainMessage,
        ForgetsTheRate,
        ForgetsKeyRates,
        KeepsItsTurn,
        IgnoresLeasesInTurns,
        SavesNoPause,
    ] {
        assert_caught(bug, |seed| drop(World::new(seed).run()));
    }
}

#[test]
fn every_planted_bug_in_jobs_is_caught() {
    use Bug::*;
    for bug in [
        AcksADroppedMessage,
        ForgetsADropOfAScheduledMessage,
        KeepsAReplacedMessage,
        FiresAnOpenBarrier,
        IgnoresARedriveInABarrier,
        RunsAScheduleByTheClockAlone,
        WakesNoWait,
    ] {
        assert_caught(bug, |seed| drop(jobs::run(seed)));
    }
}

fn assert_caught(bug: Bug, run: fn(u64)) {
    plant(Some(bug));
    let seed = (0..20).find(|&seed| seeds::fails(run, seed));
    plant(None);
    println!("{bug:?} is caught by seed {}", seed.unwrap_or_else(|| panic!("{bug:?} is not caught")));
}
