//! Retention, limits on size, and compression.

use super::*;
use popq_engine::rows::Space;

fn broker_set(settings: wire::TopicSettings) -> Sim {
    let mut broker = Sim::new();
    broker.call(set_topic("t", settings));
    broker
}

fn keeping(seconds: u64) -> Sim {
    broker_set(wire::TopicSettings {
        retention_ms: Some(seconds * 1000),
        index: names(&["p"]),
        ..Default::default()
    })
}

/// Each is a chunk, and counts for 108 bytes.
fn send_runs(broker: &mut Sim, count: usize) {
    (0..count).for_each(|n| broker.send([format!("{n:100}")]));
}

#[test]
fn a_message_stays_until_it_is_finished_and_old_and_then_leaves_no_row() {
    let mut broker = keeping(10);
    let labelled = wire::Message {
        properties: [("p".into(), "1".into())].into(),
        ttl_ms: Some(1),
        ..keyed("k", "expires")
    };
    broker.call(send([labelled, delayed(ms(1), keyed("k", "timed"))]));
    broker.advance(secs(100));
    let stats = broker.stats();
    assert_eq!((stats.ready, stats.expired), (1, 1), "a topic without a group keeps everything");

    broker.send(["young"]);
    assert_eq!(broker.drain(), ["timed", "young"]);
    broker.advance(secs(9));
    assert_eq!(broker.store.chunk_rows(), 2);
    broker.advance(secs(3));
    // The two rows of a block of ids stay.
    assert_eq!(
        [broker.store.chunk_rows(), broker.store.count(Family::Dead), broker.store.count(Family::Index)],
        [0, 0, 2]
    );
    broker.advance(secs(700));
    assert_eq!((broker.stats().topic_bytes, broker.next_wake()), (0, None));
}

#[test]
fn whatever_a_group_has_not_finished_stays_and_names_that_group() {
    let unfinished: [fn(&mut Sim, &wire::Delivery); 4] = [
        |_, _| {},
        |broker, lease| _ = broker.settle(RELEASE, lease),
        |broker, lease| _ = broker.settle(nack(Some(secs(50)), ""), lease),
        |broker, lease| {
            broker.settle(reject(""), lease);
            broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));
        },
    ];
    for leave in unfinished {
        let mut broker = keeping(0);
        ["default", "idle"].into_iter().for_each(|group| drop(broker.call(create_group(group))));
        ["a", "b"].into_iter().for_each(|body| broker.send([body]));
        broker.call(seek("t", "idle", None));
        let batch = broker.pop(2, secs(50));
        broker.settle(ACK, &batch[1]);
        leave(&mut broker, &batch[0]);
        broker.crash(secs(1));
        broker.advance(secs(60));

        assert!(broker.all_stats("t").iter().map(|line| line.holds_oldest).eq([true, false]));
        assert_eq!(broker.drain(), ["a"]);
    }
}

#[test]
fn a_dead_letter_outlives_its_run_and_holds_nothing_else() {
    let mut broker = keeping(1);
    broker.send(["acked", "redriven", "purged"]);
    let batch = broker.pop(3, secs(60));
    broker.settle(ACK, &batch[0]);
    broker.call(settle(reject("bad"), receipts(&batch[1..])));
    broker.advance(secs(5));
    broker.crash(secs(1));
    assert_eq!(broker.stats().topic_bytes, 0);

    let Answer::DeadPage(page) = broker.call(Call::Dead(dead(wire::DeadAction::List))) else { panic!() };
    assert!(
        page.letters
            .iter()
            .map(|letter| letter.message.as_ref())
            .eq(batch[1..].iter().map(|lease| Some(&lease.message)))
    );
    broker.call(Call::Dead(wire::Dead { max: 1, ..dead(wire::DeadAction::Redrive) }));
    broker.call(Call::Dead(dead(wire::DeadAction::Purge)));
    let again = broker.pop_one(secs(1));
    broker.advance(secs(1));
    assert_eq!(
        (again.id, broker.drain().concat(), broker.store.chunk_rows()),
        (batch[1].id, "redriven".into(), 0)
    );
}

#[test]
fn at_max_bytes_finished_messages_go_and_else_sends_are_refused_with_the_reason() {
    let mut broker = broker_set(wire::TopicSettings { max_bytes: Some(1080), ..Default::default() });
    send_runs(&mut broker, 10);
    assert_refused(&mut broker, send([message("")]), Code::NoRoom, "it has no group");
    let batch = broker.pop(3, secs(60));
    assert_refused(&mut broker, send([message("")]), Code::NoRoom, r#"group "default" has not finished"#);

    broker.call(settle(ACK, receipts(&batch)));
    assert_refused(&mut broker, send([message("x".repeat(2000))]), Code::NoRoom, "the send alone is larger");
    send_runs(&mut broker, 3);
    assert_refused(&mut broker, send([delayed(secs(1), message(""))]), Code::NoRoom, "max_bytes is");
    assert_eq!(broker.drain().len(), 10);
}

#[test]
fn on_a_full_disk_only_sends_are_refused_and_finished_messages_go_oldest_first() {
    let mut broker = Sim::new();
    send_runs(&mut broker, 10);
    broker.set_space(Space { room_bytes: 0, expected_room_bytes: 0, shed_bytes: 0 });
    assert_refused(&mut broker, send([message("")]), Code::NoRoom, "disk is nearly full");
    assert_eq!(broker.drain().len(), 10);

    broker.set_space(Space { room_bytes: 1000, expected_room_bytes: 0, shed_bytes: 300 });
    broker.call(seek("t", "default", Some(0)));
    assert_eq!(broker.drain().iter().map(|body| body.trim()).collect::<String>(), "3456789");
    broker.send(["fits"]);
}

#[test]
fn an_ack_whose_sends_find_no_room_costs_no_attempt_and_its_repeat_stays_ok() {
    let mut broker = broker_with(["a", "b"]);
    let (batch, forward) = (broker.pop(2, secs(5)), ack_and_send("out", [message("x")]));
    broker.settle(forward.clone(), &batch[0]);
    broker.set_space(Space { room_bytes: 0, expected_room_bytes: 0, shed_bytes: 0 });
    assert_eq!(broker.settle(forward.clone(), &batch[0]), Status::Ok);
    assert_eq!(broker.try_call(settle(forward, receipts(&batch[1..]))).unwrap_err().code(), Code::NoRoom);

    broker.advance(secs(5));
    assert_eq!(broker.pop_one(secs(5)).attempt, 1);
}

#[test]
fn compression_shrinks_what_it_can_and_may_change_at_any_time() {
    let (mut broker, text) = (Sim::new(), "the same again ".repeat(1000));
    for compression in [wire::Compression::Lz4, wire::Compression::Zstd, wire::Compression::None] {
        broker.call(set_topic(
            "t",
            wire::TopicSettings { compression: Some(compression.into()), ..Default::default() },
        ));
        broker.send([&text]);
        broker.send(["x"]);
    }
    broker.crash(secs(1));

    let sizes: Vec<_> =
        broker.store.with(Family::Bodies, |rows| rows.values().map(|row| row.len()).collect());
    assert!(matches!(sizes[..], [..300, 2, ..300, 2, 15_001, 2]), "{sizes:?}");
    assert_eq!(broker.drain(), [&text, "x"].repeat(3));
}
