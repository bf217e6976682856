//! Topics, groups and their counts.

use super::*;

fn of_group(group: &str) -> wire::Pop {
    wire::Pop { group: Some(group.into()), ..pop(9, secs(5)) }
}

#[test]
fn every_group_gets_every_message_from_the_oldest() {
    let mut broker = broker_with(["a", "b"]);
    let done = broker.pop(9, secs(5));
    broker.call(settle(ACK, receipts(&done)));
    broker.call(create_group("late"));

    assert_eq!(bodies(&broker.pop_with(of_group("late"))), ["a", "b"]);
}

#[test]
fn a_pop_makes_no_group_but_a_topics_first_default() {
    let mut broker = Sim::new();
    assert_refused(&mut broker, Call::Pop(of_group("biling")), Code::NotFound, "it has no groups");
    broker.call(create_group("billing"));
    broker.call(create_group("audit"));
    assert_refused(
        &mut broker,
        Call::Pop(of_group("biling")),
        Code::NotFound,
        "its groups are: audit, billing",
    );
    assert_refused(&mut broker, Call::Pop(pop(1, secs(5))), Code::NotFound, r#"no group "default""#);
}

#[test]
fn without_auto_create_only_create_makes_a_topic() {
    let mut broker = Sim::new();
    broker.rules.auto_create = false;
    broker.crash(secs(0));
    for call in [send([message("a")]), Call::Pop(pop(1, secs(5))), create_group("g")] {
        assert_refused(&mut broker, call, Code::NotFound, "auto_create is off");
    }
    broker.call(create_topic("t", 1));
    broker.send(["a"]);
    assert_eq!(bodies(&broker.pop(9, secs(5))), ["a"]);
}

#[test]
fn create_can_be_repeated_with_the_same_settings_only() {
    let mut broker = Sim::new();
    let group = |mode, seconds: u64| {
        put_group(
            "t",
            "g",
            mode,
            wire::GroupSettings { invisible_ms: Some(seconds * 1000), ..Default::default() },
        )
    };
    assert_eq!(broker.call(create_topic("t", 4)), broker.call(create_topic("t", 4)));
    assert_refused(&mut broker, create_topic("t", 2), Code::Conflict, "has 4 queue(s), not 2");
    assert_refused(&mut broker, group(PutMode::Set, 7), Code::NotFound, "no group");
    assert_eq!(broker.call(group(PutMode::Create, 7)), broker.call(group(PutMode::Create, 7)));
    assert_refused(&mut broker, group(PutMode::Create, 8), Code::Conflict, "other settings");

    broker.call(group(PutMode::Set, 8));
    broker.crash(secs(0));
    broker.send(["a"]);
    assert_eq!(
        popped(broker.call(Call::Pop(wire::Pop { invisible_ms: None, ..of_group("g") }))).invisible_ms,
        8000
    );
}

#[test]
fn what_is_made_again_shares_nothing_with_what_was_deleted() {
    for (delete, ready) in
        [(delete_topic("t"), vec!["new"]), (delete_group("t", "default"), vec!["a", "b", "new"])]
    {
        let mut broker = broker_with(["a", "b"]);
        let old = broker.pop(2, secs(5));
        broker.settle(RELEASE, &old[1]);
        broker.call(delete);
        broker.call(create_group("default"));
        broker.send(["new"]);
        let new = broker.pop(9, secs(60));
        assert_eq!(bodies(&new), ready);

        assert_eq!(broker.settle(ACK, &old[0]), Status::LeaseLost);
        broker.crash(secs(0));
        assert_eq!(broker.settle(extend(secs(5)), &old[0]), Status::LeaseLost);
        broker.advance(secs(10));
        let stats = broker.stats();
        assert_eq!((stats.ready, stats.in_flight, stats.acked, stats.revived), (0, new.len() as u64, 0, 0));
        assert_eq!((broker.store.count(Family::Checkpoints), broker.store.count(Family::Retries)), (1, 0));
    }
}

#[test]
fn a_pop_that_races_a_delete_is_told_to_pop_again() {
    let mut broker = Sim::new();
    broker.submit(send([message("a")]), None);
    let racing = broker.submit(Call::Pop(pop(1, secs(5))), None);
    broker.submit(send([message("b")]), None);
    broker.submit(delete_topic("t"), None);

    let again = wire::Popped { group_serial: Some(1), ..wire::Popped::pop_again() };
    assert_eq!(broker.reply_to(racing), Ok(Some(Answer::Popped(again))));
    assert_eq!((broker.store.chunk_rows(), broker.store.count(Family::Meta)), (0, 1));
}

#[test]
fn a_store_that_went_back_in_time_gives_no_id_or_receipt_again() {
    let mut broker = broker_with(["kept"]);
    let backup = broker.store.backup();
    broker.send(["lost"]);
    let old = broker.pop(2, secs(60));
    broker.store = backup.into();
    broker.crash(secs(1));
    broker.send(["new"]);
    let new = broker.pop(2, secs(60));

    assert!(new[1].id > old[1].id);
    assert_eq!(broker.settle(ACK, &old[0]), Status::LeaseLost);
}

#[test]
fn counts_are_exact_and_the_same_after_a_restart() {
    let mut broker = broker_with(0..10);
    assert_eq!((broker.stats().group, broker.stats().ready), (None, 10));
    broker.pop(2, secs(1));
    let held = broker.pop(5, secs(60));
    broker.settle(ACK, &held[0]);
    broker.settle(RELEASE, &held[1]);
    broker.advance(secs(2));

    let stats = broker.stats();
    assert_eq!((stats.ready, stats.in_flight, stats.acked, stats.revived), (6, 3, 1, 2));
    assert_eq!(stats.oldest_ready_age_ms, Some(2000));
    broker.crash(secs(0));
    assert_eq!(broker.stats(), stats);
}
