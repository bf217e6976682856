//! Confirmed means on disk.

use super::*;

#[test]
fn no_answer_leaves_before_the_writes_it_rests_on() {
    let mut broker = broker_with(["a"]);
    let lease = broker.pop_one(secs(5));
    broker.replies.clear();
    let first = broker.submit(settle(ACK, [lease.receipt.clone()]), None);
    broker.step();
    let repeat_that_writes_nothing = broker.submit(settle(ACK, [lease.receipt.clone()]), None);
    broker.step();

    assert_eq!(broker.replies, []);
    assert_eq!(broker.crash(secs(0)), [first, repeat_that_writes_nothing]);
    assert_eq!(broker.stats().in_flight, 1);
}

#[test]
fn calls_that_come_during_a_sync_share_the_next_commit_and_its_run() {
    let mut broker = Sim::new();
    for n in 0..100 {
        broker.submit(send([message(n)]), None);
        broker.step();
    }
    broker.advance(secs(0));

    assert_eq!((broker.replies.len(), broker.commits, broker.store.chunk_rows()), (100, 2, 4));
}

#[test]
fn a_flood_of_sends_fills_many_commits_and_holds_up_no_renewal_or_revive() {
    let mut broker = broker_with(["renewed", "revived"]);
    let held = broker.pop(2, ms(100));
    (0..100).for_each(|_| _ = broker.submit(send([message("x".repeat(40_000))]), None));
    broker.freeze(ms(100));
    let renewal = broker.submit(settle(extend(secs(60)), [held[0].receipt.clone()]), None);
    broker.step();
    broker.write_and_confirm();

    assert_eq!(
        (broker.replies.len(), broker.replies[0].0, broker.store.count(Family::Retries)),
        (3, renewal, 1)
    );
    assert_eq!(broker.settle(ACK, &held[0]), Status::Ok);
}

#[test]
fn a_pop_is_answered_before_it_is_revived() {
    let mut broker = broker_with(["a"]);
    broker.advance(GRACE);
    broker.submit(send([message("b")]), None);
    broker.step();
    broker.submit(Call::Pop(pop(1, ms(100))), None);
    for _ in 0..5 {
        broker.step();
        broker.freeze(ms(100));
    }
    broker.write_and_confirm();
    broker.write_and_confirm();

    assert_eq!((broker.replies.len(), broker.store.count(Family::Checkpoints)), (2, 1));
}

#[test]
fn a_disk_that_stalls_costs_no_lease() {
    let mut broker = broker_with(["a"]);
    broker.advance(GRACE);
    let lease = broker.pop_one(secs(3));
    broker.submit(send([message("b")]), None);
    for _ in 0..100 {
        broker.step();
        broker.freeze(ms(100));
    }
    broker.advance(GRACE - MOMENT);

    assert_eq!(broker.settle(ACK, &lease), Status::Ok);
}

#[test]
fn a_disk_that_is_always_slow_does_not_keep_leases_for_ever() {
    for tenths_per_sync in [10, 13, 20, 30, 50, 70] {
        let mut broker = broker_with(["a"]);
        broker.advance(GRACE);
        broker.pop_one(secs(10));
        while broker.uptime < secs(60) {
            broker.submit(send([message("b")]), None);
            for _ in 0..tenths_per_sync {
                broker.step();
                broker.freeze(ms(100));
            }
            broker.submit(send([message("c")]), None);
            broker.write_and_confirm();
        }
        assert_eq!(broker.store.count(Family::Checkpoints), 0, "{tenths_per_sync}");
    }
}
