//! Showing and finding messages.

use wire::State;

use super::*;

#[test]
fn show_says_where_a_message_is_and_why() {
    let mut broker = Sim::new();
    broker.call(put_group(
        "t",
        "default",
        PutMode::Create,
        wire::GroupSettings { filter: Some("no IS NULL".into()), ..Default::default() },
    ));
    let filtered = wire::Message { properties: [("no".into(), "".into())].into(), ..message("") };
    let stale = wire::Message { ttl_ms: Some(1), ..message("") };
    let ids = [
        keyed("k", ""),
        keyed("l", ""),
        message(""),
        message(""),
        keyed("k", ""),
        keyed("l", ""),
        filtered,
        stale,
        delayed(secs(9), message("")),
    ]
    .map(|message| broker.send_one(message));
    broker.advance(secs(1));
    let batch = broker.pop(9, secs(60));
    broker.settle(nack(Some(secs(7)), "slow"), &batch[1]);
    broker.settle(reject("bad"), &batch[2]);
    broker.settle(ACK, &batch[3]);
    let ready = broker.send_one(message(""));
    broker.crash(secs(0));

    let [leased, retrying, dead, done, behind_lease, behind_retry, skipped, expired, scheduled] =
        ids.map(|id| show(&mut broker, id));
    assert_eq!(
        (leased.state(), leased.client(), leased.attempt(), leased.until_ms()),
        (State::InFlight, "a client", 1, 1_800_000_061_000)
    );
    assert_eq!(
        (retrying.state(), retrying.error(), retrying.attempt(), retrying.until_ms()),
        (State::Retrying, "slow", 2, 1_800_000_008_000)
    );
    assert_eq!((dead.state(), dead.error()), (State::Dead, "bad"));
    assert_eq!(
        [&behind_lease, &behind_retry].map(|found| (found.state(), found.behind())),
        [(State::Blocked, ids[0]), (State::Blocked, ids[1])]
    );
    assert_eq!(
        [done, skipped, expired, scheduled, show(&mut broker, ready)].map(|found| found.state()),
        [State::Done, State::Skipped, State::Expired, State::Scheduled, State::Ready]
    );
    assert_refused(
        &mut broker,
        Call::Show(wire::Show { id: ready + 1 }),
        Code::NotFound,
        "there is no message",
    );

    broker.call(seek("t", "default", None));
    assert_eq!(show(&mut broker, ready).state(), State::Skipped);
    broker.crash(secs(100 * 3600));
    assert_eq!(
        (show(&mut broker, ids[2]).state(), show(&mut broker, ids[8]).state()),
        (State::Dead, State::Ready)
    );
    assert_refused(&mut broker, Call::Show(wire::Show { id: ready }), Code::NotFound, "trimmed");
}

#[test]
fn find_goes_by_key_property_time_and_place_oldest_first_and_leases_nothing() {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 3));
    for second in 0..10 {
        if second == 5 {
            broker.call(set_topic("t", wire::TopicSettings { index: names(&["p"]), ..Default::default() }));
        }
        let labelled = |n: u64| wire::Message {
            properties: [("p".into(), (n % 7).to_string())].into(),
            ..keyed(n % 4, n)
        };
        broker.call(send((second * 10..second * 10 + 10).map(labelled)));
        broker.advance(secs(1));
    }
    let (any, at) = (wire::Find::default, |second: u64| Some(1_800_000_000_000 + second * 1000));
    let by_property = || wire::Find { properties: [("p".into(), "2".into())].into(), ..any() };

    assert!(find(&mut broker, any()).into_iter().eq(0..100));
    assert!(
        find(&mut broker, wire::Find { key: Some("1".into()), ..any() }).into_iter().eq((1..100).step_by(4))
    );
    assert!(find(&mut broker, by_property()).into_iter().eq((2..100).step_by(7)));
    assert!(
        find(&mut broker, wire::Find { since_ms: at(3), until_ms: at(6), ..any() }).into_iter().eq(30..60)
    );
    assert_eq!(
        find(
            &mut broker,
            wire::Find { key: Some("2".into()), since_ms: at(1), until_ms: at(8), ..by_property() }
        ),
        [30, 58]
    );
    let queue = find(&mut broker, wire::Find { queue: Some(1), ..any() });
    assert!((25..100).contains(&queue.len()));
    assert_eq!(find(&mut broker, wire::Find { queue: Some(1), offset: Some(7), ..any() }), queue[7..]);
    assert_eq!(
        (
            find(&mut broker, wire::Find { queue: Some(1), offset: Some(99), ..any() }).len(),
            broker.stats().ready
        ),
        (0, 100)
    );
}

#[test]
fn an_index_spares_the_scan() {
    let mut broker = Sim::new();
    broker.call(set_topic("t", wire::TopicSettings { index: names(&["order"]), ..Default::default() }));
    (0..500).for_each(|n| {
        _ = broker
            .send_one(wire::Message { properties: [("order".into(), n.to_string())].into(), ..keyed(n, n) })
    });
    let read = broker.store.rows_read();

    assert_eq!(
        find(
            &mut broker,
            wire::Find { properties: [("order".into(), "7".into())].into(), ..Default::default() }
        ),
        [7]
    );
    assert!(broker.store.rows_read() < read + 5);
}

#[test]
fn a_key_is_found_with_two_reads_for_each_batch_and_a_scan_of_the_newest_messages() {
    let mut broker = Sim::with_bounds(Default::default());
    broker.call(create_topic("t", 2));
    (0..100).for_each(|round| {
        _ = broker.call(send((0..1000).map(|n| keyed(n + round % 30 * 1000, n + round * 1000))))
    });
    let read = broker.store.rows_read();

    let found = find(&mut broker, wire::Find { key: Some("9471".into()), ..Default::default() });
    assert_eq!(found, [9471, 39_471, 69_471, 99_471]);
    // Each message that is found takes three reads, and the newest commit is in no batch.
    assert!(broker.store.rows_read() <= read + 3 * 2 + 4 * 3 + 8, "{}", broker.store.rows_read() - read);
    assert!(broker.store.count(Family::Index) < 400);
}

#[test]
fn the_index_of_keys_goes_with_its_messages_though_an_old_one_stays() {
    let mut broker = Sim::new();
    broker.call(set_topic("t", wire::TopicSettings { retention_ms: Some(0), ..Default::default() }));
    broker.send_one(keyed("stuck", 0));
    broker.pop_one(secs(3600));
    (1..500).for_each(|n| _ = broker.send_one(keyed(n % 7, n)));
    assert_eq!(broker.drain().len(), 499);
    broker.advance(secs(120));

    assert_eq!(find(&mut broker, wire::Find { key: Some("stuck".into()), ..Default::default() }), [0]);
    assert_eq!(find(&mut broker, wire::Find { key: Some("3".into()), ..Default::default() }), [0; 0]);
    assert!(broker.store.count(Family::Index) <= 10, "{}", broker.store.count(Family::Index));
}
