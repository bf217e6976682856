//! Messages that have the same key.

use super::*;

fn broker_with_keys(mode: KeyMode, limit: u32, bodies: &str) -> Sim {
    let mut broker = Sim::new();
    set_per_key(&mut broker, mode, limit);
    send_keyed(&mut broker, bodies);
    broker
}

#[test]
fn a_key_has_one_lease_and_holds_back_no_other() {
    let mut broker = broker_with_keys(KeyMode::Ordered, 0, "a1 a2 b1 a3 b2");
    broker.send(["x", "y"]);
    let first = broker.pop(9, secs(60));
    assert_eq!(bodies(&first), ["a1", "b1", "x", "y"]);
    assert_eq!((broker.stats().blocked, broker.stats().ready), (3, 0));

    let waiter = broker.wait(pop(9, secs(60)));
    broker.settle(ACK, &first[1]);
    assert_eq!(broker.woken, [waiter].into());
    assert_eq!(broker.drain(), ["b2"]);
}

#[test]
fn order_holds_across_nacks_releases_revives_and_restarts() {
    let mut broker = broker_with_keys(KeyMode::Ordered, 0, "a1 a2 a3");
    for action in [Some(nack(Some(secs(2)), "")), Some(RELEASE), Some(release(secs(2))), None] {
        let batch = broker.pop(9, secs(1));
        assert_eq!(bodies(&batch), ["a1"]);
        broker.crash(secs(1));
        assert_eq!(broker.pop(9, secs(1)), []);
        action.map(|action| broker.settle(action, &batch[0]));
        broker.crash(secs(1));
        broker.advance(GRACE);
    }
    assert_eq!(broker.drain(), ["a1", "a2", "a3"]);
}

#[test]
fn a_key_moves_on_when_its_head_dies_and_a_redrive_goes_behind() {
    let mut broker = broker_with_keys(KeyMode::Ordered, 0, "a1 a2 a3");
    let head = broker.pop_one(secs(60));
    broker.settle(reject("bad"), &head);
    broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));
    broker.call(send([keyed("a", "a4")]));

    assert_eq!(broker.drain(), ["a2", "a3", "a1", "a4"]);
}

#[test]
fn a_stuck_key_is_passed_over_once_and_then_costs_nothing() {
    let mut broker = Sim::new();
    broker.call(send((0..4000).map(|n| keyed("stuck", n))));
    broker.pop_one(secs(3600));
    broker.send(["first"]);
    assert_eq!(broker.drain(), ["first"]);
    let before = broker.store.rows_read();

    broker.crash(secs(1));
    broker.advance(secs(1));
    assert_eq!(broker.pop(1, secs(1)), []);
    assert!(broker.store.rows_read() - before < 100, "the start has read the backlog");
    let read = broker.store.rows_read();
    broker.call(send([keyed("other", "second")]));
    assert_eq!((broker.drain(), broker.store.rows_read()), (vec!["second".into()], read));
    assert_eq!(broker.stats().blocked, 3999);
}

#[test]
fn keys_that_never_wait_have_no_rows() {
    let mut broker = Sim::new();
    broker.call(send((0..100).map(|n| keyed(n, n))));

    assert_eq!(broker.pop(100, secs(60)).len(), 100);
    assert_eq!(broker.store.count(Family::Keys) + broker.store.count(Family::Retries), 0);
}

#[test]
fn a_limit_counts_leases_and_not_retries() {
    let mut broker = broker_with_keys(KeyMode::Limited, 2, "a1 a2 a3 a4 b1");
    let first = broker.pop(9, secs(60));
    assert_eq!(bodies(&first), ["a1", "a2", "b1"]);
    broker.settle(nack(Some(secs(1)), ""), &first[0]);
    assert_eq!(bodies(&broker.pop(9, secs(60))), ["a3"]);

    broker.advance(secs(1));
    assert_eq!(broker.pop(9, secs(60)), []);
    broker.settle(ACK, &first[1]);
    assert_eq!(broker.drain(), ["a1", "a4"]);
}

#[test]
fn a_changed_limit_applies_to_what_is_leased_and_parked() {
    let mut broker = Sim::new();
    broker.call(send((0..60).map(|n| keyed(n % 10, n))));
    let heads = broker.pop(10, secs(60));
    assert_eq!((broker.drain().len(), broker.stats().blocked), (0, 50));

    set_per_key(&mut broker, KeyMode::Any, 0);
    assert_eq!((broker.stats().blocked, broker.stats().ready), (0, 50));
    set_per_key(&mut broker, KeyMode::Ordered, 0);
    assert_eq!(broker.drain().len(), 0);
    broker.settle(ACK, &heads[3]);
    assert_eq!(broker.drain(), ["13", "23", "33", "43", "53"]);
}

#[test]
fn a_done_key_is_skipped_until_its_mark_runs_out_and_a_failure_leaves_none() {
    let mut broker = broker_with_keys(KeyMode::Once, 0, "a1 a2 b1 b2 a3");
    let first = broker.pop(9, secs(60));
    broker.settle(ACK, &first[0]);
    broker.settle(reject("bad"), &first[1]);
    broker.crash(secs(1_000_000));
    assert_eq!((broker.drain(), broker.stats().skipped), (vec!["b2".into()], 2));

    broker.wall_offset_ms += 48 * 3_600_000;
    broker.freeze(secs(24 * 3600) - MOMENT);
    broker.call(send([keyed("a", "a4")]));
    assert_eq!(broker.drain().len(), 0);
    broker.advance(secs(2));
    assert_eq!(broker.store.count(Family::Keys), 0);
    broker.call(send([keyed("a", "a5")]));
    assert_eq!(broker.drain(), ["a5"]);
}

#[test]
fn keys_are_listed_by_pages_wherever_they_are() {
    let mut broker = Sim::new();
    broker.call(send((0..12).flat_map(|key| (0..=key).map(move |n| keyed(format!("k{key:02}"), n)))));
    while broker.stats().ready > 0 {
        broker.pop(99, secs(60));
    }
    let depth = |key: u64| wire::KeyDepth {
        key: format!("k{key:02}"),
        blocked: key,
        backlog: key,
        in_flight: 1,
        ..Default::default()
    };
    for _ in 0..2 {
        assert_eq!(listed_keys(&mut broker), Vec::from_iter((0..12).rev().map(depth)));
        broker.crash(secs(1));
    }
}

#[test]
fn contended_keys_cost_rows_by_the_batch_and_not_by_the_message() {
    let mut broker = Sim::with_bounds(Default::default());
    (0..10).for_each(|_| _ = broker.call(send((0..4000).map(|n| keyed(n % 100, n)))));
    let mut batch = broker.pop(4096, secs(60));
    while broker.stats().ready > 0 {
        assert_eq!(broker.pop(1, secs(60)), []);
    }
    assert_eq!((batch.len(), broker.stats().blocked), (100, 39_900));
    assert_eq!((broker.store.count(Family::Retries), broker.store.count(Family::Keys)), (40, 0));

    for round in 1..400 {
        // The window is read again from the headers, or in the end from the runs that idle keys have written.
        match round {
            3 | 300 => drop(broker.crash(secs(1))),
            6 => broker.advance(secs(11)),
            _ => {}
        }
        broker.call(settle(ACK, receipts(&batch)));
        batch = broker.pop(4096, secs(60));
        assert_eq!(bodies(&batch), Vec::from_iter((0..100).map(|key| (round % 40 * 100 + key).to_string())));
    }
    assert_eq!((broker.store.count(Family::Retries), broker.store.count(Family::Keys)), (0, 0));
}

#[test]
fn ready_keys_keep_their_order_on_disk_and_through_a_crash() {
    let mut broker = Sim::new();
    broker.call(send((0..300).map(|n| keyed(n % 100, n))));
    let heads = broker.pop(100, secs(60));
    assert_eq!((broker.drain().len(), broker.stats().blocked), (0, 200));
    broker.call(settle(ACK, receipts(&heads).into_iter().rev()));
    broker.advance(secs(20));
    broker.crash(secs(1));

    let stats = broker.stats();
    assert_eq!((stats.ready, stats.blocked, stats.oldest_ready_age_ms), (100, 100, Some(21_000)));
    assert_eq!(broker.drain(), Vec::from_iter((100..300).map(|n| n.to_string())));
}

#[test]
fn what_was_leased_from_a_run_before_a_crash_is_neither_shown_nor_leased_again() {
    let mut broker = Sim::with_bounds(Default::default());
    let first_id = send_keyed(&mut broker, "a0 a1 a2 a3 a4");
    let mut head = broker.pop(9, secs(60)).remove(0);
    broker.advance(secs(20));
    for _ in 0..2 {
        broker.settle(ACK, &head);
        head = broker.pop_one(secs(60));
    }
    broker.settle(ACK, &head);
    broker.crash(secs(1));

    assert_eq!(
        (show(&mut broker, first_id + 4).behind, listed_keys(&mut broker)[0].backlog),
        (Some(first_id + 3), 2)
    );
    assert_eq!(broker.drain(), ["a3", "a4"]);
}

#[test]
fn a_key_whose_row_is_of_format_1_moves_on_though_the_broker_crashes_after_its_ack() {
    use popq_engine::rows::key_lines::KeyRow;
    use prost::Message;

    let mut broker = broker_with_keys(KeyMode::Any, 0, "a1 a2");
    let batch = broker.pop(9, secs(60));
    broker.settle(RELEASE, &batch[1]);
    set_per_key(&mut broker, KeyMode::Ordered, 0);
    assert_eq!((broker.drain().len(), broker.store.count(Family::Retries)), (0, 3));
    // That format had the same two rows for a parked message, and no reminder.
    broker.store.with(Family::Retries, |rows| drop(rows.pop_last()));
    broker.store.with(Family::Keys, |rows| {
        let row = rows.values_mut().next().unwrap();
        *row = KeyRow { lines: KeyRow::decode(row.clone()).unwrap().lines, ..Default::default() }
            .encode_to_vec()
            .into();
    });
    broker.crash(secs(1));
    broker.settle(ACK, &batch[0]);
    broker.crash(secs(1));

    assert_eq!(broker.drain(), ["a2"]);
}

#[test]
fn a_damaged_key_keeps_neither_the_broker_from_starting_nor_other_keys_from_moving() {
    let mut broker = Sim::with_bounds(Default::default());
    send_keyed(&mut broker, "a1 a2 b1 b2");
    let heads = broker.pop(9, secs(60));
    broker.call(pause_key_of("t", "default", "a", None));
    broker.store.with(Family::Keys, |rows| *rows.values_mut().next().unwrap() = popq_storage::UNREADABLE);
    broker.crash(secs(1));
    broker.call(settle(ACK, receipts(&heads)));

    assert_eq!((broker.drain(), broker.stats().blocked), (vec!["b2".into()], 1));
}

#[test]
fn a_key_moves_on_past_parked_messages_that_are_damaged() {
    for is_in_a_run in [false, true] {
        let mut broker = Sim::new();
        ["a", "b", "c"].into_iter().for_each(|body| _ = broker.send_one(keyed("k", body)));
        let head = broker.pop(3, secs(60)).remove(0);
        broker.advance(secs(if is_in_a_run { 20 } else { 0 }));
        broker
            .store
            .with(Family::Messages, |rows| *rows.values_mut().nth(1).unwrap() = popq_storage::UNREADABLE);
        broker.crash(secs(0));
        broker.settle(ACK, &head);

        assert_eq!(broker.drain(), ["c"]);
        assert_eq!(
            (broker.stats().damaged, broker.stats().blocked, broker.store.count(Family::Retries)),
            (1, 0, 0)
        );
    }
}

#[test]
fn what_a_looser_setting_freed_and_nobody_popped_keeps_its_order() {
    let mut broker = broker_with_keys(KeyMode::Ordered, 0, "a0 a1 a2 b1 b2 a3");
    let heads = broker.pop(9, secs(60));
    set_per_key(&mut broker, KeyMode::Any, 0);
    broker.call(settle(ACK, receipts(&heads)));
    set_per_key(&mut broker, KeyMode::Ordered, 0);
    let first = broker.pop(2, secs(60));
    broker.call(settle(nack(Some(secs(1)), ""), receipts(&first)));
    assert_eq!(broker.drain().len(), 0);

    broker.advance(secs(1));
    assert_eq!(
        broker.drain().into_iter().filter(|body| body.starts_with('a')).collect::<Vec<_>>(),
        ["a1", "a2", "a3"]
    );
}
