//! The simulator catches each bug that can be planted in the engine.

use popq_engine::planted::{Bug, plant};

use crate::workload::World;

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
        plant(Some(bug));
        let seed = (0..20).find(|&seed| std::panic::catch_unwind(|| World::new(seed).run()).is_err());
        plant(None);
        println!("{bug:?} is caught by seed {}", seed.unwrap_or_else(|| panic!("{bug:?} is not caught")));
    }
}
