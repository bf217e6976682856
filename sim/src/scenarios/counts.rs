//! `ready` counts only what will be delivered, whether or not anybody pops.

use super::*;

fn mortal(ttl_ms: u64, message: wire::Message) -> wire::Message {
    wire::Message { ttl_ms: Some(ttl_ms), ..message }
}

fn tagged(tag: &str) -> wire::Message {
    wire::Message { tag: Some(tag.into()), ..message(tag) }
}

fn only_tag(tag: &str) -> wire::GroupSettings {
    wire::GroupSettings { tags: names(&[tag]), ..Default::default() }
}

#[test]
fn messages_expire_with_no_consumer_and_with_no_group() {
    for mut broker in [Sim::new(), queue(Default::default())] {
        broker.send(["first"]);
        broker.call(send((0..900).map(|n| mortal([1000, 100_000][n % 2], message(n)))));
        broker.advance(secs(10));
        assert_eq!((broker.stats().ready, broker.stats().expired), (451, 450));
        broker.crash(secs(1));
        assert_eq!((broker.stats().ready, broker.stats().expired), (451, 450));

        broker.advance(secs(100));
        assert_eq!((broker.stats().ready, broker.stats().expired), (1, 900));
        assert_eq!(broker.drain(), ["first"]);
        assert_eq!((broker.stats().ready, broker.stats().expired), (0, 900));
    }
}

#[test]
fn expired_messages_of_a_group_without_a_consumer_free_their_room() {
    let mut broker = queue(Default::default());
    broker.call(set_topic("t", wire::TopicSettings { retention_ms: Some(0), ..Default::default() }));
    broker.call(send((0..900).map(|n| mortal(1000, message(n)))));
    broker.advance(secs(60));

    let stats = broker.stats();
    assert_eq!((stats.ready, stats.expired, stats.topic_bytes, stats.oldest_ready_age_ms), (0, 900, 0, None));
}

#[test]
fn a_message_past_its_groups_max_age_is_not_ready_for_long() {
    let mut broker = queue(wire::GroupSettings { max_age_ms: Some(2000), ..Default::default() });
    broker.send(0..100);
    broker.pop_one(secs(5));
    broker.advance(secs(3));
    assert_eq!((broker.stats().ready, broker.stats().expired), (0, 99));
    broker.advance(secs(5));
    assert_eq!((broker.stats().ready, broker.stats().expired), (0, 100));
}

#[test]
fn a_message_expires_while_it_waits_for_its_key_or_after_a_redrive() {
    let mut broker = Sim::new();
    broker.call(send([keyed("k", "running"), mortal(5000, keyed("k", "blocked")), keyed("k", "next")]));
    broker.send_one(mortal(5000, message("redriven")));
    let batch = broker.pop(9, secs(600));
    broker.settle(reject(""), &batch[1]);
    broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));
    broker.crash(secs(1));
    broker.advance(secs(10));

    let stats = broker.stats();
    assert_eq!((stats.ready, stats.blocked, stats.expired), (0, 1, 2));
    broker.settle(ACK, &batch[0]);
    assert_eq!(broker.drain(), ["next"]);
}

#[test]
fn what_the_filter_will_pass_over_is_not_ready() {
    let mut broker = queue(only_tag("rare"));
    broker.call(send((0..1000).map(|_| tagged("common"))));
    broker.advance(secs(100));
    broker.call(send((0..4000).map(|n| tagged(if n % 800 == 0 { "rare" } else { "common" }))));
    broker.advance(secs(2));

    let stats = broker.stats();
    assert_eq!((stats.ready, stats.unmatched, stats.oldest_ready_age_ms), (5, 4995, Some(2000)));
    assert_eq!(bodies(&[(); 2].map(|()| broker.pop_one(secs(60)))), ["rare"; 2]);
    broker.crash(secs(1));
    let stats = broker.stats();
    assert_eq!((stats.ready, stats.unmatched + stats.skipped), (3, 4995));
}

#[test]
fn unmatched_messages_give_up_their_room_though_nobody_pops() {
    let mut broker = queue(only_tag("rare"));
    broker.call(set_topic("t", wire::TopicSettings { max_bytes: Some(100_000), ..Default::default() }));
    for tag in ["common"; 30].into_iter().chain(["rare"]) {
        broker.send_one(wire::Message { body: vec![b'x'; 10_000].into(), ..tagged(tag) });
    }
    let stats = broker.stats();
    assert!(stats.skipped >= 20, "{stats:?}");
    assert_eq!(broker.drain().len(), 1);
}

#[test]
fn the_counts_follow_a_change_of_filter_and_nothing_is_skipped_before_a_pop() {
    let mut broker = queue(only_tag("a"));
    broker.call(send(["a", "b", "b", "a", "b"].map(tagged)));
    let released = broker.pop_one(secs(5));
    broker.settle(RELEASE, &released);
    broker.advance(secs(2));
    assert_eq!((broker.stats().ready, broker.stats().unmatched), (2, 3));

    broker.call(put_group("t", "default", PutMode::Set, only_tag("b")));
    broker.advance(secs(2));
    assert_eq!((broker.stats().ready, broker.stats().unmatched), (3, 2));
    assert_eq!(broker.drain(), ["b"; 3]);
}
