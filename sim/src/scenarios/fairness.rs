//! Groups whose keys take turns.

use super::*;

fn fair_broker(settings: wire::GroupSettings) -> Sim {
    queue(wire::GroupSettings { fair: Some(true), ..settings })
}

fn pop_bodies(broker: &mut Sim, max: u32) -> String {
    bodies(&broker.pop(max, secs(600))).join(" ")
}

#[test]
fn keys_take_turns_and_a_key_alone_gets_every_lease() {
    let mut broker = fair_broker(any_key());
    send_keyed(&mut broker, "a1 a2 a3 a4 a5 -1 -2 b1 b2 c1");
    assert_eq!(pop_bodies(&mut broker, 99), "-1 a1 b1 c1 -2 a2 b2 a3 a4 a5");
}

#[test]
fn the_key_with_the_fewest_leases_goes_first_also_after_a_crash() {
    let mut broker = fair_broker(any_key());
    send_keyed(&mut broker, "a1 a2 a3 a4");
    assert_eq!(pop_bodies(&mut broker, 3), "a1 a2 a3");
    send_keyed(&mut broker, "b1 b2 b3 b4");
    broker.crash(secs(1));
    assert_eq!(pop_bodies(&mut broker, 4), "b1 b2 b3 a4");
}

#[test]
fn priorities_come_before_turns_and_per_key_still_holds() {
    let mut broker = fair_broker(wire::GroupSettings {
        per_key: Some(per_key(KeyMode::Limited, 2)),
        ..Default::default()
    });
    send_keyed(&mut broker, "a1 a2 b1 b2 b3");
    broker.call(send(["c1", "c2"].map(|body| wire::Message { priority: 5, ..keyed("c", body) })));
    assert_eq!(pop_bodies(&mut broker, 99), "c1 c2 a1 b1 a2 b2");
    assert_eq!((broker.stats().ready, broker.stats().blocked), (0, 1));
}

#[test]
fn messages_without_a_key_share_one_turn_across_the_queues() {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 4));
    set_group(&mut broker, wire::GroupSettings { fair: Some(true), ..any_key() });
    send_keyed(&mut broker, "-1 -2 -3 -4 a1 a2 a3");
    assert_eq!(pop_bodies(&mut broker, 99), "-1 a1 -2 a2 -3 a3 -4");
}

#[test]
fn quiet_keys_behind_a_deep_one_are_sorted_with_no_pop() {
    let mut broker = fair_broker(any_key());
    broker.call(send((0..4000).map(|n| keyed("loud", n))));
    broker.call(send((0..100).map(|n| keyed(n, "quiet"))));
    broker.advance(secs(2));
    assert_eq!((broker.stats().ready, broker.stats().blocked), (4100, 0));
    broker.crash(secs(1));

    let leased = Vec::from_iter((0..101).flat_map(|_| bodies(&broker.pop(1, secs(600)))));
    assert_eq!(leased.iter().filter(|body| *body == "quiet").count(), 100);
    assert_eq!(broker.drain(), Vec::from_iter((1..4000).map(|n| n.to_string())));
}

#[test]
fn a_topic_that_has_never_had_a_key_is_not_sorted() {
    let mut broker = fair_broker(any_key());
    broker.send(0..100);
    broker.advance(secs(20));
    assert_eq!((broker.pop_one(secs(60)).message.body, broker.store.count(Family::Retries)), ("0".into(), 0));
}

#[test]
fn fairness_is_switched_on_and_off_under_a_backlog() {
    let mut broker = queue(any_key());
    send_keyed(&mut broker, "a1 a2 a3 a4 -1 b1 b2 b3");
    assert_eq!(pop_bodies(&mut broker, 1), "a1");
    set_group(&mut broker, wire::GroupSettings { fair: Some(true), ..Default::default() });
    assert_eq!(pop_bodies(&mut broker, 2), "-1 b1");
    set_group(&mut broker, wire::GroupSettings { fair: Some(false), ..Default::default() });
    send_keyed(&mut broker, "-2 c1");
    assert_eq!(pop_bodies(&mut broker, 99), "a2 a3 a4 b2 b3 -2 c1");
}

#[test]
fn a_corrected_filter_still_gets_what_no_pop_has_passed_over() {
    let filter = |text: &str| wire::GroupSettings { filter: Some(text.into()), ..any_key() };
    let mut broker = fair_broker(filter("typo IS NOT NULL"));
    send_keyed(&mut broker, "a1 a2 b1");
    broker.advance(secs(20));
    assert_eq!((broker.stats().unmatched, broker.stats().skipped), (3, 0));
    set_group(&mut broker, filter("typo IS NULL"));
    assert_eq!(pop_bodies(&mut broker, 99), "a1 b1 a2");
}

#[test]
fn a_costly_filter_that_stops_the_sort_lets_the_broker_rest() {
    let filter = Some(format!("p LIKE '%{}%'", "y".repeat(1000)));
    let mut broker = fair_broker(wire::GroupSettings { filter, ..any_key() });
    broker
        .send_one(wire::Message { properties: [("p".into(), "x".repeat(1000))].into(), ..keyed("a", "a1") });
    broker.advance(secs(5));
    assert_eq!((broker.stats().unmatched, broker.stats().skipped), (1, 0));
}

#[test]
fn sorted_messages_expire_with_no_pop() {
    let mut broker = fair_broker(wire::GroupSettings { max_age_ms: Some(100_000), ..any_key() });
    send_keyed(&mut broker, "a1 a2 -1 b1");
    broker.call(send((0..20).map(|n| wire::Message { ttl_ms: Some(30_000 - 1000 * n), ..keyed("a", n) })));
    let first = broker.pop(2, secs(60));
    broker.settle(RELEASE, &first[0]);
    broker.settle(reject(""), &first[1]);
    broker.advance(secs(50));
    assert_eq!((broker.stats().ready, broker.stats().expired), (3, 20));

    broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));
    broker.advance(secs(55));
    assert_eq!((broker.stats().ready, broker.stats().expired), (1, 23));
    broker.advance(secs(55));
    assert_eq!(
        (broker.stats().ready, broker.stats().expired, broker.store.count(Family::Retries)),
        (0, 24, 0)
    );
}

#[test]
fn a_seek_counts_the_sorted_messages_that_it_passes_and_replays_the_others() {
    let mut broker = fair_broker(any_key());
    send_keyed(&mut broker, "a1 a2 b1");
    broker.advance(secs(20));
    let middle_ms = broker.now().wall_ms;
    send_keyed(&mut broker, "a3 a4 b2");
    broker.advance(secs(2));
    broker.call(seek("t", "default", Some(middle_ms)));
    assert_eq!((broker.stats().skipped, broker.stats().ready), (3, 3));
    assert_eq!(broker.drain(), ["a3", "b2", "a4"]);
}
