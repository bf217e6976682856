//! A retried call takes effect once.

use super::*;

#[test]
fn a_repeated_send_is_stored_once_even_after_a_restart() {
    let mut broker = Sim::new();
    let first = broker.request(1, send([message("a")]));
    broker.crash(secs(1));
    broker.advance(secs(600));

    assert_eq!(broker.request(1, send([message("a")])), first);
    assert_eq!(broker.stats().ready, 1);
}

#[test]
fn a_repeated_pop_gets_those_of_its_leases_that_are_still_held() {
    let mut broker = broker_with(["a", "b", "c"]);
    let call = Call::Pop(pop(2, secs(60)));
    let first = popped(broker.request(1, call.clone()));
    // To a moment at which the clock is saved.
    broker.advance(ms(7500));
    broker.crash(secs(1));

    let second = popped(broker.request(1, call.clone()));
    assert_eq!((&second.rows(), second.fence, second.invisible_ms), (&first.rows(), first.fence, 52_500));
    broker.settle(ACK, &first.rows()[0]);
    assert_eq!(popped(broker.request(1, call.clone())).rows(), first.rows()[1..]);
    broker.settle(ACK, &first.rows()[1]);
    assert_eq!(
        popped(broker.request(1, call)),
        wire::Popped { group_serial: first.group_serial, ..wire::Popped::pop_again() }
    );
    assert_eq!(broker.stats().ready, 1);
}

#[test]
fn a_late_repeat_of_an_extend_does_not_cut_a_later_one_short() {
    let mut broker = broker_with(["a"]);
    let lease = broker.pop_one(secs(5));
    let short = settle(extend(secs(1)), [lease.receipt.clone()]);
    broker.request(1, short.clone());
    broker.settle(extend(secs(60)), &lease);
    broker.request(1, short);

    broker.advance(secs(59));
    assert_eq!(broker.stats().in_flight, 1);
}

#[test]
fn a_repeated_delete_spares_the_topic_made_since() {
    let mut broker = broker_with(["old"]);
    broker.request(1, delete_topic("t"));
    broker.send(["new"]);
    broker.request(1, delete_topic("t"));

    assert_eq!(bodies(&broker.pop(9, secs(5))), ["new"]);
}

#[test]
fn a_repeated_ack_is_ok_for_ten_minutes_and_then_its_rows_are_gone() {
    let mut broker = Sim::new();
    broker.request(1, send([message("a")]));
    let lease = broker.pop_one(secs(5));
    broker.settle(ACK, &lease);
    broker.crash(secs(3600));

    broker.advance(secs(600));
    assert_eq!(broker.settle(ACK, &lease), Status::Ok);
    assert_eq!(broker.settle(extend(secs(5)), &lease), Status::LeaseLost);
    broker.advance(secs(15));
    assert_eq!(broker.settle(ACK, &lease), Status::LeaseLost);
    assert_eq!(
        [Family::Checkpoints, Family::Acks, Family::Keys].map(|family| broker.store.count(family)),
        [0; 3]
    );
    let commits = broker.commits;
    broker.advance(secs(3600));
    assert_eq!((broker.stats().acked, broker.commits), (1, commits));
}

#[test]
fn an_id_that_is_used_again_keeps_one_row_and_lets_no_late_repeat_in() {
    let mut broker = Sim::new();
    for turn in 1..=100 {
        let first = broker.request_in_turn(1, turn, send([message("a")]));
        broker.advance(secs(20));
        if turn % 7 == 0 {
            broker.crash(secs(1));
        }
        assert_eq!(broker.request_in_turn(1, turn, send([message("a")])), first);
        let late = broker.request_in_turn(1, turn - 1, send([message("a")]));
        assert_eq!((late.unwrap_err().code(), broker.store.count(Family::Keys)), (wire::Code::Conflict, 1));
    }
    broker.advance(secs(580));
    broker.request_in_turn(1, 100, send([message("a")])).unwrap();
    assert_eq!(broker.stats().ready, 100);

    broker.advance(secs(15));
    assert_eq!([Family::Acks, Family::Keys].map(|family| broker.store.count(family)), [0; 2]);
}
