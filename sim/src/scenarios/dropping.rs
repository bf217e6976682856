//! Dropping unfinished messages. The workload of `jobs` has the races.

use super::*;

#[test]
fn dropped_messages_make_room_with_no_pop() {
    let mut broker = queue(Default::default());
    broker.call(set_topic("t", wire::TopicSettings { retention_ms: Some(0), ..Default::default() }));
    broker.send(0..3000);
    assert_eq!(broker.drop_messages(drop_all()).len(), 3000);
    broker.advance(secs(10));
    let stats = broker.stats();
    assert_eq!((stats.ready, stats.dropped, stats.topic_bytes), (0, 3000, 0));
    assert_eq!(broker.store.count(Family::Dead), 0);
}

#[test]
fn a_drop_ends_though_messages_keep_coming_and_takes_none_of_those() {
    let (mut broker, mut request) = (broker_with(0..100), drop_all());
    for _ in 0..100 {
        let Answer::Dropped(page) = broker.call(Call::Drop(request.clone().into())) else { panic!() };
        broker.send(["new"; 50]);
        request.cursor = page.next;
        if page.next.is_none() {
            break;
        }
    }
    assert_eq!((request.cursor, broker.stats().dropped), (None, 100));
    assert!(broker.drain().iter().all(|body| body == "new"));
}

#[test]
fn a_dropped_lease_that_nobody_renews_frees_its_key_at_its_deadline() {
    let mut broker = Sim::new();
    let first = send_keyed(&mut broker, "a1 a2");
    broker.pop_one(secs(30));
    assert_eq!(broker.drop_messages(wire::DropMessages { ids: vec![first], ..drop_all() }), [first]);
    broker.crash(secs(0));
    assert_eq!((broker.pop(9, secs(30)).len(), show(&mut broker, first).state()), (0, wire::State::Dropped));
    broker.advance(secs(31));
    assert_eq!((broker.drain(), broker.stats().revived), (vec!["a2".to_owned()], 0));
}

#[test]
fn a_seek_that_goes_back_replays_dropped_messages_and_counts_the_others_once() {
    let mut broker = broker_with(["a", "b"]);
    broker.advance(secs(1));
    let middle = broker.now().wall_ms;
    broker.send(["c", "d"]);
    broker.pop(3, secs(60));
    broker.drop_messages(drop_all());
    broker.call(seek("t", "default", Some(middle)));
    let stats = broker.stats();
    assert_eq!((stats.ready, stats.in_flight, stats.dropped, stats.skipped), (2, 0, 4, 0));
    assert_eq!(broker.drain(), ["c", "d"]);
}

#[test]
fn a_seek_that_goes_forward_brings_back_no_dropped_message() {
    let mut broker = broker_with(["a", "b"]);
    let before = broker.send_one(message("dropped"));
    broker.advance(secs(1));
    let middle = broker.now().wall_ms;
    let ids = ["c", "dropped", "d"].map(|body| broker.send_one(message(body)));
    broker.drop_messages(wire::DropMessages { ids: vec![before, ids[1]], ..drop_all() });
    broker.call(seek("t", "default", Some(middle)));
    let stats = broker.stats();
    assert_eq!((stats.ready, stats.dropped, stats.skipped), (2, 2, 2));
    assert_eq!(broker.drain(), ["c", "d"]);
    broker.call(seek("t", "default", Some(0)));
    broker.drop_messages(wire::DropMessages { ids: vec![ids[2]], ..drop_all() });
    assert_eq!(broker.drain(), ["a", "b", "dropped", "c", "dropped"]);
}

#[test]
fn a_wait_is_woken_when_its_message_expires_behind_another() {
    let mut broker = queue(Default::default());
    broker.send(["live"]);
    let id = broker.send_one(wire::Message { ttl_ms: Some(1000), ..message("brief") });
    let ticket = broker.submit(wait_for("default", [id], secs(300)), None);
    assert_eq!(broker.reply_to(ticket), Ok(None));
    broker.advance(secs(10));
    assert!(broker.woken.contains(&ticket));
    assert_eq!(broker.outcome("default", id).unwrap().ending(), wire::Ending::Expired);
}

#[test]
fn a_held_message_is_not_dropped_and_a_dry_run_makes_no_group() {
    let mut broker = Sim::new();
    let held = broker.send_one(wire::Message { hold: true, ..message("held") });
    let ready = broker.send_one(message("ready"));
    assert_eq!(broker.drop_messages(wire::DropMessages { dry_run: true, ..drop_all() }), [ready]);
    assert_eq!(broker.stats().group, None);
    assert_eq!(broker.drop_messages(drop_all()), [ready]);
    assert_eq!((broker.decide(COMMIT, held), broker.drain()), (Status::Ok, vec!["held".to_owned()]));
}

#[test]
fn a_new_filter_is_said_to_skip_only_what_waits_and_passes_the_present_one() {
    let mut broker = queue(wire::GroupSettings { tags: names(&["a", "b"]), ..Default::default() });
    let tagged = ["b", "a", "b", "c"]
        .map(|tag| broker.send_one(wire::Message { tag: Some(tag.into()), ..message(tag) }));
    broker.pop_one(secs(60));
    let request =
        wire::DropMessages { tags: vec!["a".into()], newly_unmatched: true, dry_run: true, ..drop_all() };
    assert_eq!(broker.drop_messages(request), [tagged[2]]);
}

#[test]
fn results_go_with_their_messages_and_at_a_seek() {
    let mut broker = broker_with(["sum"]);
    let first = broker.pop_one(secs(60));
    broker.settle(ack_with_result("4"), &first);
    assert_eq!(show(&mut broker, first.id).result(), b"4");
    broker.call(seek("t", "default", Some(0)));
    broker.drain();
    assert_eq!(broker.outcome("default", first.id).unwrap().result, None);

    broker.send(["another"]);
    let second = broker.pop_one(secs(60));
    assert_refused(
        &mut broker,
        settle(ack_with_result(&"x".repeat(65_537)), [second.receipt.clone()]),
        Code::Limit,
        "65536",
    );
    broker.settle(ack_with_result(&"x".repeat(65_536)), &second);
    broker.advance(secs(73 * 3600));
    assert_eq!(broker.outcome("default", second.id).unwrap().ending(), wire::Ending::Unknown);
    assert_eq!(broker.store.count(Family::Dead), 0);
}
