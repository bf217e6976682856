//! Finished messages free their room, whatever is unfinished before them.

use std::sync::Arc;

use popq_engine::rows::{RequestId, Space};
use popq_storage::{MemoryStore, Survey};

use super::*;

/// Each counts for 108 bytes.
fn body(number: usize) -> String {
    format!("{number:100}")
}

fn numbers(bodies: Vec<String>) -> Vec<usize> {
    bodies.iter().map(|body| body.trim().parse().unwrap()).collect()
}

fn broker_set(settings: wire::TopicSettings) -> Sim {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 1));
    broker.call(set_topic("t", settings));
    broker
}

/// A topic that keeps nothing finished, of whose 100 messages all are acked but these, which wait for a retry.
fn thinned_to(unfinished: &[usize]) -> Sim {
    let mut broker = broker_set(wire::TopicSettings { retention_ms: Some(0), ..Default::default() });
    for tens in 0..10 {
        broker.send((tens * 10..tens * 10 + 10).map(body));
        broker.advance(secs(1));
    }
    let batch = broker.pop(100, secs(60));
    for (number, lease) in batch.iter().enumerate() {
        broker.settle(if unfinished.contains(&number) { nack(Some(secs(3600)), "") } else { ACK }, lease);
    }
    broker.advance(secs(5));
    assert_eq!(broker.stats().topic_bytes, 108 * unfinished.len() as u64);
    broker
}

#[test]
fn an_unfinished_message_keeps_only_its_own_room() {
    let leave_unfinished: [fn(&mut Sim, &wire::Delivery); 3] = [
        |broker, lease| _ = broker.settle(extend(secs(3600)), lease),
        |broker, lease| _ = broker.settle(nack(Some(secs(3600)), ""), lease),
        |broker, lease| _ = broker.settle(reject(""), lease),
    ];
    for (leave, batch_size) in leave_unfinished.into_iter().flat_map(|leave| [(leave, 1), (leave, 8)]) {
        let mut broker = broker_set(wire::TopicSettings { max_bytes: Some(108 * 12), ..Default::default() });
        broker.send([body(0)]);
        let first = broker.pop_one(secs(60));
        broker.settle(nack(Some(secs(3600)), ""), &first);
        for round in 0..1000 / batch_size {
            broker.send((0..batch_size).map(|number| body(1 + round * batch_size + number)));
            for (index, lease) in broker.pop(8, secs(60)).iter().enumerate() {
                if (round, index) == (3, 0) {
                    leave(&mut broker, lease)
                } else {
                    _ = broker.settle(ACK, lease)
                }
            }
        }
        broker.crash(secs(1));
        broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));
        broker.advance(secs(3700));
        let mut left = numbers(broker.drain());
        left.sort_unstable();
        assert_eq!(left, [0, 1 + 3 * batch_size]);
    }
}

#[test]
fn messages_parked_behind_a_stuck_key_stay_in_order_while_all_others_go() {
    let mut broker = broker_set(wire::TopicSettings { retention_ms: Some(0), ..Default::default() });
    broker.call(send((0..200).map(|number| keyed(if number % 10 == 0 { 0 } else { number }, body(number)))));
    let stuck = broker.pop_one(secs(60));
    broker.settle(nack(Some(secs(100)), ""), &stuck);
    assert_eq!(broker.drain().len(), 180);
    broker.advance(secs(5));
    assert_eq!((broker.stats().topic_bytes, broker.stats().blocked), (20 * 109, 19));

    let find = wire::Find { topic: "t".into(), key: Some("0".into()), max: 3, ..Default::default() };
    let Answer::Found(found) = broker.call(Call::Find(find)) else { panic!() };
    assert!(found.messages.iter().map(|stored| stored.id - stuck.id).eq([0, 10, 20]));
    broker.advance(secs(100));
    assert_eq!(numbers(broker.drain()), Vec::from_iter((0..200).step_by(10)));
}

#[test]
fn what_any_group_needs_stays() {
    let mut broker = broker_set(wire::TopicSettings { retention_ms: Some(0), ..Default::default() });
    ["default", "other"].into_iter().for_each(|group| drop(broker.call(create_group(group))));
    broker.send((0..10).map(body));
    for (group, unfinished) in [("default", 2), ("other", 7)] {
        let batch = broker.pop_with(wire::Pop { group: Some(group.into()), ..pop(10, secs(60)) });
        for (number, lease) in batch.iter().enumerate() {
            broker.settle(if number == unfinished { RELEASE } else { ACK }, lease);
        }
        broker.advance(secs(5));
    }
    assert_eq!(broker.stats().topic_bytes, 2 * 108);
    assert_eq!(numbers(broker.drain()), [2]);
    assert_eq!(
        numbers(bodies(&broker.pop_with(wire::Pop { group: Some("other".into()), ..pop(10, secs(1)) }))),
        [7]
    );
}

#[test]
fn a_replay_and_a_new_group_get_what_is_left_and_count_no_gap() {
    let mut broker = thinned_to(&[0, 15, 16, 59]);
    broker.send([body(100)]);
    broker.call(create_group("new"));
    broker.call(seek("t", "default", Some(0)));
    broker.crash(secs(1));
    assert!(broker.all_stats("t").iter().map(|line| line.ready).eq([5, 5]));

    assert_eq!(numbers(bodies(&broker.pop(2, secs(60)))), [0, 15]);
    assert_eq!(broker.stats().ready, 3);
    assert_eq!(numbers(broker.drain()), [16, 59, 100]);
    broker.call(seek("t", "new", None));
    let lines = broker.all_stats("t");
    assert_eq!([lines[0].ready, lines[0].damaged, lines[1].ready, lines[1].skipped], [0, 0, 0, 5]);
}

#[test]
fn a_seek_to_a_time_among_gaps_counts_what_is_left_on_each_side() {
    let mut broker = thinned_to(&[0, 15, 35, 59]);
    broker.call(seek("t", "default", Some(0)));
    let sent_at_ms = broker.pop(2, secs(60))[1].sent_at_ms;
    broker.call(seek("t", "default", Some(0)));
    broker.call(seek("t", "default", Some(sent_at_ms + 1)));
    assert_eq!((broker.stats().ready, broker.stats().skipped), (2, 2));
    assert_eq!(numbers(broker.drain()), [35, 59]);
}

#[test]
fn what_was_left_goes_when_it_is_finished_and_gaps_leave_no_rows() {
    let mut broker = thinned_to(&[0, 15, 59, 99]);
    broker.call(retry_now("t", "default"));
    let batch = broker.pop(4, secs(600));
    broker.call(settle(ACK, receipts(&batch[1..3])));
    broker.advance(secs(5));
    // Two chunks of two rows each, and one gap between them.
    assert_eq!((broker.stats().topic_bytes, broker.store.chunk_rows()), (2 * 108, 5));

    broker.call(settle(ACK, receipts(&batch)));
    broker.advance(secs(5));
    assert_eq!((broker.stats().topic_bytes, broker.store.chunk_rows()), (0, 0));
}

#[test]
fn a_nearly_full_disk_gets_room_from_behind_an_unfinished_message() {
    let mut broker = broker_set(wire::TopicSettings::default());
    (0..10).for_each(|number| broker.send([body(number)]));
    let batch = broker.pop(10, secs(60));
    broker.call(settle(ACK, receipts(&batch[1..])));
    broker.set_space(Space { room_bytes: 0, expected_room_bytes: 0, shed_bytes: 300 });
    broker.call(seek("t", "default", Some(0)));
    assert_eq!(numbers(broker.drain()), [0, 4, 5, 6, 7, 8, 9]);
}

#[test]
fn a_chunk_stays_whole_until_its_pop_has_read_it() {
    let mut broker = broker_set(wire::TopicSettings { retention_ms: Some(0), ..Default::default() });
    broker.send((0..10).map(body));
    let first = broker.pop_one(secs(60));
    assert_eq!(broker.drain().len(), 9);
    broker.advance(secs(5));
    assert_eq!(broker.stats().topic_bytes, 10 * 108);

    broker.settle(extend(secs(60)), &first);
    broker.advance(secs(5));
    assert_eq!(broker.stats().topic_bytes, 108);
}

#[test]
fn a_gap_is_no_damage_but_a_chunk_that_is_missing_beside_one_is() {
    let mut broker = thinned_to(&[0, 15, 59]);
    let survey = Survey::of(broker.store.clone(), true).unwrap();
    assert_eq!((&survey.findings[..], survey.messages), (&[][..], 3));
    let salvaged = Arc::new(MemoryStore::default());
    survey.salvage(0, salvaged.clone(), 7).unwrap();
    assert_eq!(salvaged.chunk_rows(), broker.store.chunk_rows());

    // The rows of the chunk that ends at offset 16.
    for family in [Family::Messages, Family::Bodies] {
        broker.store.with(family, |rows| rows.retain(|key, _| key[8] > 1 || key.last() != Some(&16)));
    }
    broker.crash(secs(1));
    let findings = Survey::of(broker.store.clone(), true).unwrap().findings;
    assert!(findings.iter().map(|finding| finding.place.clone()).eq([Some((0, 0, 15..16))]), "{findings:?}");
    broker.call(seek("t", "default", Some(0)));
    assert_eq!((numbers(broker.drain()), broker.stats().damaged, broker.stats().ready), (vec![0, 59], 1, 0));
}

#[test]
fn one_large_message_frees_its_room_behind_many_that_are_unfinished() {
    let mut broker = broker_set(wire::TopicSettings { max_bytes: Some(10_000), ..Default::default() });
    broker.send((0..20).map(body));
    broker.send(["x".repeat(7000)]);
    let batch = broker.pop(21, secs(60));
    let large = || send([message("x".repeat(7000))]);
    assert_refused(&mut broker, large(), Code::NoRoom, "is full");

    broker.settle(ACK, &batch[20]);
    broker.advance(ms(10));
    broker.call(large());
}

#[test]
fn room_that_takes_many_slices_is_made_only_once() {
    let mut broker = broker_set(wire::TopicSettings { max_bytes: Some(108 * 320), ..Default::default() });
    (0..320).for_each(|number| broker.send([body(number)]));
    let batch = broker.pop(320, secs(60));
    broker.call(settle(ACK, receipts(&batch[1..])));
    // The first message is finished while room is being made behind it.
    broker.submit(send([message(body(320))]), None);
    broker.step();
    broker.settle(ACK, &batch[0]);
    broker.advance(secs(1));
    assert!(broker.stats().topic_bytes >= 108 * (320 - 320 / 16 - 2), "{:?}", broker.stats());
}

#[test]
fn a_group_whose_cursor_rests_on_a_gap_holds_the_oldest() {
    let mut broker = thinned_to(&[15]);
    broker.call(seek("t", "default", Some(0)));
    assert!(broker.stats().holds_oldest);
}

#[test]
fn a_damaged_gap_costs_no_other_gap() {
    let mut broker = thinned_to(&[0, 15, 59, 99]);
    let damage = |rows: &mut std::collections::BTreeMap<Vec<u8>, bytes::Bytes>| {
        *rows.iter_mut().find(|(key, _)| key[8] == 3).unwrap().1 = vec![0xff].into();
    };
    broker.store.with(Family::Messages, damage);
    broker.call(seek("t", "default", Some(0)));
    assert_eq!(numbers(broker.drain()), [0, 15, 59, 99]);
    assert_eq!((broker.stats().damaged, broker.stats().ready), (14, 0));
}

#[test]
fn a_repeated_pop_gets_its_leases_though_a_sweep_is_due_before_they_are_read() {
    let mut broker = broker_set(wire::TopicSettings { retention_ms: Some(8000), ..Default::default() });
    broker.send((0..10).map(body));
    let call = Call::Pop(pop(10, secs(600)));
    let batch = popped(broker.request(1, call.clone())).rows();
    broker.call(settle(ACK, receipts(&batch[1..])));
    // No bodies are cached after this, and the acked messages are about to pass their retention.
    broker.crash(secs(6));
    broker.advance(ms(100));

    // The repeat waits behind a slow sync, and the sweep joins its commit.
    broker.submit(create_topic("other", 1), None);
    broker.step();
    let repeat = broker.submit(call, Some(RequestId { number: 1, turn: 0 }));
    for _ in 0..10 {
        broker.step();
        broker.uptime += ms(500);
    }
    assert_eq!(popped(broker.reply_to(repeat).unwrap().unwrap()).rows(), batch[..1]);

    // The next receipt shows that the bodies have been read.
    broker.settle(extend(secs(600)), &batch[0]);
    broker.advance(secs(10));
    assert_eq!(broker.stats().topic_bytes, 108);
}
