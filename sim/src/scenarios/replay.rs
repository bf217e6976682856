//! Seeks, where a group starts, and filters.

use super::*;

fn filter_by(broker: &mut Sim, tags: &[&str], filter: &str) {
    let settings =
        wire::GroupSettings { tags: names(tags), filter: Some(filter.into()), ..Default::default() };
    broker.call(put_group("t", "default", PutMode::Declare, settings));
}

#[test]
fn a_group_starts_where_the_topic_was_when_it_was_made() {
    for (at_ms, expected) in [(Some(0), "abc"), (Some(1_800_000_001_000), "bc"), (None, "c")] {
        let mut broker = broker_with(["a"]);
        broker.advance(secs(1));
        broker.send(["b"]);
        let Call::PutGroup(put) = create_group("default") else { panic!() };
        let create = Call::PutGroup(wire::PutGroup { from: Some(wire::Position { at_ms }), ..put });
        broker.call(create.clone());
        broker.send(["c"]);
        broker.call(create);
        broker.crash(secs(1));

        assert_eq!((broker.drain().concat(), broker.stats().skipped), (expected.into(), 0));
    }
}

#[test]
fn a_seek_voids_leases_retries_parked_messages_and_marks_and_counts_what_it_skips() {
    for (at_ms, skipped, expected) in
        [(Some(0), 0, "acdef"), (Some(1_800_000_001_000), 4, "f"), (None, 5, "")]
    {
        let mut broker = Sim::new();
        set_per_key(&mut broker, KeyMode::Once, 0);
        broker.call(send([keyed("k", "a"), keyed("k", "b"), message("c"), keyed("l", "d"), message("e")]));
        let batch = broker.pop(9, secs(5));
        broker.settle(nack(Some(secs(5)), ""), &batch[1]);
        broker.settle(ACK, &batch[2]);
        broker.settle(RELEASE, &batch[3]);
        broker.advance(secs(1));
        broker.send(["f"]);
        broker.call(seek("t", "default", at_ms));
        broker.crash(secs(1));

        let stats = broker.stats();
        assert_eq!((stats.in_flight + stats.retrying + stats.blocked, stats.skipped), (0, skipped));
        assert_eq!(
            [ACK, extend(secs(9))].map(|action| broker.settle(action, &batch[0])),
            [Status::LeaseLost; 2]
        );
        broker.advance(secs(20));
        assert_eq!((broker.drain().concat(), broker.stats().revived), (expected.into(), 0));
    }
}

#[test]
fn a_seek_back_wakes_a_waiting_pop() {
    let mut broker = broker_with(["a"]);
    broker.drain();
    let waiter = broker.wait(pop(1, secs(5)));
    broker.call(seek("t", "default", Some(0)));

    assert_eq!(broker.woken, [waiter].into());
}

#[test]
fn a_dead_letter_stays_through_a_replay_and_is_never_doubled() {
    let mut broker = broker_with(["dies again", "leased", "ahead"]);
    let batch = broker.pop(3, secs(60));
    broker.call(settle(reject(""), receipts(&batch)));
    broker.call(seek("t", "default", Some(0)));
    let again = broker.pop(2, secs(60));
    broker.settle(reject(""), &again[0]);
    assert_eq!(broker.stats().dead, 3);

    broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));
    assert_eq!((broker.drain(), broker.stats().dead), (vec!["ahead".into(), "dies again".into()], 2));
}

#[test]
fn a_dead_letter_outlasts_a_replay_in_which_its_message_expires() {
    let mut broker = Sim::new();
    broker.send_one(wire::Message { ttl_ms: Some(1000), ..message("a") });
    let first = broker.pop_one(secs(60));
    broker.settle(reject(""), &first);
    broker.advance(secs(2));
    broker.call(seek("t", "default", Some(0)));

    for expected in ["", "a"] {
        broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));
        assert_eq!(broker.drain().concat(), expected);
    }
}

#[test]
fn a_group_skips_what_fails_its_tags_or_its_filter() {
    let mut broker = Sim::new();
    filter_by(&mut broker, &["x", "y"], "n > 1");
    let labelled = |tag: &str, n: u32| wire::Message {
        tag: Some(tag.into()),
        properties: [("n".into(), n.to_string())].into(),
        ..message(format!("{tag}{n}"))
    };
    broker.send(["plain"]);
    broker.call(send([labelled("x", 1), labelled("y", 10), labelled("z", 2)]));
    broker.crash(secs(1));
    assert_eq!((broker.drain(), broker.stats().skipped), (vec!["y10".into()], 3));

    filter_by(&mut broker, &[], "");
    broker.send(["plain"]);
    assert_eq!(broker.drain(), ["plain"]);
    let bad = wire::GroupSettings { filter: Some("n >".into()), ..Default::default() };
    assert_refused(&mut broker, put_group("t", "new", PutMode::Create, bad), Code::Invalid, "position 4");
}

#[test]
fn a_pop_that_skips_much_lets_others_go_first() {
    let mut broker = broker_with(0..1000);
    filter_by(&mut broker, &["x"], "");
    broker.call(create_group("other"));
    let skipping: Vec<_> = (0..3).map(|_| broker.submit(Call::Pop(pop(1, secs(5))), None)).collect();
    broker.step();
    assert!(broker.is_syncing());
    broker.write_and_confirm();
    assert_eq!(broker.replies.iter().map(|(ticket, _)| *ticket).collect::<Vec<_>>(), skipping[..1]);

    assert_eq!(broker.pop_with(wire::Pop { group: Some("other".into()), ..pop(1, secs(5)) }).len(), 1);
    assert!(broker.stats().skipped < 100);
}

#[test]
fn a_seek_counts_the_waiting_messages_that_it_passes_over_a_slice_at_a_time() {
    let mut broker = Sim::new();
    broker.call(send((0..2000).map(|n| keyed(n, n))));
    let batch = broker.pop(2000, secs(60));
    broker.call(settle(nack(Some(secs(600)), ""), receipts(&batch[1..])));
    broker.advance(secs(1));
    broker.send(["after"]);
    assert_eq!(broker.stats().retrying, 1999);

    broker.submit(seek("t", "default", Some(broker.now().wall_ms)), None);
    let stats = broker.submit(Call::Stats(Default::default()), None);
    let Ok(Some(Answer::StatsPage(first))) = broker.reply_to(stats) else { panic!() };
    assert!(first.groups[0].skipped < 200 && first.groups[0].retrying == 0, "{first:?}");
    broker.crash(secs(1));
    assert_eq!((broker.drain(), broker.stats().skipped), (vec!["after".into()], 2000));
    assert_eq!(broker.store.count(Family::Retries), 0);
}
