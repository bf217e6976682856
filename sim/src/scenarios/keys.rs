//! Messages that have the same key.

use super::*;

/// Each body's first letter is its key.
fn broker_with_keys(mode: KeyMode, limit: u32, bodies: &str) -> Sim {
    let mut broker = Sim::new();
    set_per_key(&mut broker, mode, limit);
    broker.call(send(bodies.split(' ').map(|body| keyed(&body[..1], body))));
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

    broker.crash(secs(1));
    broker.advance(secs(1));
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
fn the_deepest_keys_are_listed_by_pages() {
    let mut broker = Sim::new();
    broker.call(send((0..12).flat_map(|key| (0..=key).map(move |n| keyed(format!("k{key:02}"), n)))));
    while !broker.pop(99, secs(60)).is_empty() {}

    let mut request =
        wire::DeepKeys { topic: "t".into(), group: "default".into(), max: 1, ..Default::default() };
    for (key, blocked, is_last) in [("k08", 8, false), ("k11", 11, true)] {
        let Answer::KeyPage(page) = broker.call(Call::DeepKeys(request.clone())) else { panic!() };
        assert_eq!(
            (page.keys, page.next.is_none()),
            (vec![wire::KeyDepth { key: key.into(), blocked }], is_last)
        );
        request.cursor = page.next.unwrap_or_default();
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
