//! Deadlines, settles and revives.

use super::*;

#[test]
fn a_lease_is_revived_at_its_deadline_and_not_before() {
    let mut broker = broker_with(["a"]);
    let first = broker.pop_one(secs(2));
    broker.advance(secs(2) - MOMENT);
    assert_eq!(broker.pop(1, secs(2)), []);
    broker.advance(MOMENT);
    let second = broker.pop_one(secs(2));

    assert_eq!((first.attempt, second.attempt, second.id), (1, 2, first.id));
}

#[test]
fn stale_ack_leaves_the_new_lease_alone() {
    let mut broker = broker_with(["a"]);
    let first = broker.pop_one(secs(5));
    broker.advance(secs(5));
    let second = broker.pop_one(secs(5));

    for action in [ACK, RELEASE, extend(secs(1))] {
        assert_eq!(broker.settle(action, &first), Status::LeaseLost);
    }
    assert_eq!(broker.settle(ACK, &second), Status::Ok);
}

#[test]
fn ack_half_of_a_batch_and_exactly_the_other_half_returns() {
    let mut broker = broker_with(0..100);
    let batch = broker.pop(100, secs(5));
    broker.call(settle(ACK, receipts(&batch).into_iter().step_by(2).rev()));
    broker.crash(secs(1));
    broker.advance(secs(5));

    let odd: Vec<_> = (1..100).step_by(2).map(|n| n.to_string()).collect();
    assert_eq!(bodies(&broker.pop(100, secs(5))), odd);
}

#[test]
fn extending_twice_to_the_same_deadline_keeps_the_lease() {
    let mut broker = broker_with(["a"]);
    let lease = broker.pop_one(secs(1));
    assert_eq!(broker.settle(extend(secs(10)), &lease), Status::Ok);
    assert_eq!(broker.settle(extend(secs(10)), &lease), Status::Ok);
    broker.advance(secs(10) - MOMENT);
    assert_eq!(broker.stats().in_flight, 1);
    broker.advance(MOMENT);
    assert_eq!(broker.pop_one(secs(1)).attempt, 2);
}

#[test]
fn an_extend_moves_one_deadline_either_way_and_is_stored() {
    let mut broker = broker_with(["sooner", "later", "same"]);
    let batch = broker.pop(3, secs(20));
    broker.settle(extend(secs(10)), &batch[0]);
    broker.settle(extend(secs(30)), &batch[1]);
    broker.crash(secs(1));

    for body in ["sooner", "same", "later"] {
        broker.advance(secs(10));
        assert_eq!(bodies(&broker.pop(3, secs(100))), [body]);
    }
}

#[test]
fn a_release_counts_no_attempt_and_keeps_the_place() {
    let mut broker = broker_with(["a", "b"]);
    let first = broker.pop_one(secs(5));
    assert_eq!(broker.settle(RELEASE, &first), Status::Ok);
    let second = broker.pop_one(secs(5));

    assert_eq!((second.id, second.attempt), (first.id, 1));
    assert_eq!(broker.settle(RELEASE, &first), Status::Ok);
    assert_eq!(broker.settle(ACK, &first), Status::LeaseLost);
    assert_eq!(broker.stats().in_flight, 1);
}

#[test]
fn a_hundred_thousand_leases_that_expire_together_all_return() {
    let mut broker = broker_with(0..100_000);
    (0..1000).for_each(|_| drop(broker.pop(100, secs(5))));
    broker.advance(secs(5));

    let stats = broker.stats();
    assert_eq!((stats.ready, stats.in_flight, stats.revived), (100_000, 0, 100_000));
    let again: Vec<_> = (0..26).flat_map(|_| broker.pop(4096, secs(5))).collect();
    assert!(bodies(&again).into_iter().eq((0..100_000).map(|n| n.to_string())));
    assert!(again.iter().all(|delivery| delivery.attempt == 2));
}

#[test]
fn the_clock_of_a_lease_stops_while_the_broker_is_down() {
    let mut broker = broker_with(["a"]);
    broker.pop_one(secs(60));
    broker.advance(secs(30));
    broker.crash(secs(3600));

    broker.advance(secs(30) - MOMENT);
    assert_eq!(broker.stats().in_flight, 1);
    broker.advance(secs(4));
    assert_eq!(broker.stats().ready, 1);
}

#[test]
fn leases_from_before_a_start_or_a_stall_get_grace_and_new_ones_do_not() {
    let disturbances: [fn(&mut Sim); 2] =
        [|broker| drop(broker.crash(secs(9))), |broker| broker.freeze(secs(9))];
    for disturb in disturbances {
        let mut broker = broker_with(["renewed", "acked", "dropped", "new"]);
        let old = broker.pop(3, secs(1));
        disturb(&mut broker);
        broker.pop_one(secs(1));

        broker.advance(GRACE - MOMENT);
        assert_eq!(bodies(&broker.pop(9, secs(60))), ["new"]);
        assert_eq!(broker.settle(extend(secs(1)), &old[0]), Status::Ok);
        assert_eq!(broker.settle(ACK, &old[1]), Status::Ok);
        broker.advance(MOMENT);
        assert_eq!(bodies(&broker.pop(9, secs(60))), ["dropped"]);
    }
}

#[test]
fn a_lease_that_nobody_renews_ends_however_often_the_broker_stalls_or_starts() {
    let disturbances: [fn(&mut Sim); 2] =
        [|broker| broker.freeze(ms(1200)), |broker| drop(broker.crash(secs(1)))];
    for disturb in disturbances {
        let mut broker = broker_with(["dropped", "renewed"]);
        let [_, renewed] = [(); 2].map(|()| broker.pop_one(secs(1)));
        for _ in 0..4 {
            disturb(&mut broker);
            for _ in 0..4 {
                assert_eq!(broker.settle(extend(secs(1)), &renewed), Status::Ok);
                broker.advance(ms(700));
            }
        }
        assert_eq!(bodies(&broker.pop(9, secs(60))), ["dropped"]);
    }
}

#[test]
fn a_step_of_the_wall_clock_changes_no_lease() {
    for step_ms in [-86_400_000, 86_400_000] {
        let mut broker = broker_with(["a"]);
        broker.pop_one(secs(10));
        broker.wall_offset_ms += step_ms;
        broker.crash(secs(0));
        broker.advance(secs(10) - MOMENT);
        assert_eq!(broker.stats().in_flight, 1);
        broker.advance(MOMENT);
        assert_eq!(broker.stats().ready, 1);
    }
}

#[test]
fn a_bad_settle_changes_nothing() {
    let mut broker = broker_with(["a"]);
    let good = broker.pop_one(secs(5)).receipt;
    assert_refused(
        &mut broker,
        settle(ACK, [good.clone(), good.slice(1..)]),
        Code::Invalid,
        "malformed receipt",
    );
    assert_refused(&mut broker, settle(extend(ms(99)), [good.clone()]), Code::Limit, "99ms");
    assert_refused(&mut broker, settle(ACK, vec![good; 4097]), Code::Limit, "is 4097; the limit is 4096");
}
