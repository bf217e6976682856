//! Dead letters that move to another topic.

use super::*;

fn forwarding() -> wire::GroupSettings {
    wire::GroupSettings { max_attempts: Some(1), dead_letter_topic: Some("dlq".into()), ..Default::default() }
}

fn pop_moved(broker: &mut Sim) -> Vec<wire::Delivery> {
    broker.pop_with(wire::Pop { topic: "dlq".into(), ..pop(100, secs(600)) })
}

fn limit_dlq(broker: &mut Sim, max_bytes: u64) {
    broker.call(set_topic("dlq", wire::TopicSettings { max_bytes: Some(max_bytes), ..Default::default() }));
}

fn reject_all(broker: &mut Sim) {
    let batch = broker.pop(100, secs(5));
    broker.call(settle(reject("bad"), receipts(&batch)));
}

#[test]
fn dead_letters_move_once_in_order_and_say_where_they_are_from() {
    let mut broker = queue(forwarding());
    broker.call(create_topic("dlq", 1));
    broker.send(0..10);
    let batch = broker.pop(10, secs(5));
    broker.settle(reject("bad"), &batch[9]);
    broker.advance(secs(5));
    broker.crash(secs(1));

    let moved = pop_moved(&mut broker);
    assert_eq!(bodies(&moved), ["9", "0", "1", "2", "3", "4", "5", "6", "7", "8"]);
    let property = |name: &str| moved[0].message.properties[&format!("popq.dead.{name}")].clone();
    assert_eq!(["topic", "error", "id"].map(property), ["t", "bad", &format!("{:016x}", batch[9].id)]);

    let shown = show(&mut broker, batch[9].id);
    assert_eq!((shown.state(), shown.error()), (wire::State::Dead, "bad"));
    assert!(shown.reason.ends_with(&format!("moved to topic \"dlq\" as message {:016x}", moved[0].id)));
    broker.call(set_topic("t", wire::TopicSettings { retention_ms: Some(0), ..Default::default() }));
    broker.advance(secs(60));
    assert_eq!((broker.stats().dead, broker.store.count(Family::Dead)), (0, 0));
}

#[test]
fn dead_letters_wait_while_their_topic_is_missing_or_full_though_the_log_is_trimmed() {
    let mut broker = queue(forwarding());
    broker.call(set_topic("t", wire::TopicSettings { retention_ms: Some(0), ..Default::default() }));
    broker.send(["a"]);
    broker.pop_one(secs(1));
    broker.advance(secs(30));
    assert_eq!(broker.stats().stuck(), "its dead letters cannot move: there is no topic \"dlq\"");
    limit_dlq(&mut broker, 1);
    broker.crash(secs(1));
    broker.advance(secs(30));
    assert_eq!((broker.stats().dead, broker.stats().topic_bytes), (1, 0));

    limit_dlq(&mut broker, 0);
    broker.advance(secs(1));
    assert_eq!(bodies(&pop_moved(&mut broker)), ["a"]);
    assert_eq!((broker.stats().dead, broker.store.chunk_rows()), (0, 2));
    assert_eq!(broker.stats().stuck, None);
}

#[test]
fn as_many_letters_move_as_fit_and_the_rest_follow_as_room_is_made() {
    let mut broker = queue(forwarding());
    limit_dlq(&mut broker, 30_000);
    broker.send((0..10).map(|n| n.to_string().repeat(8000)));
    reject_all(&mut broker);

    let mut all = Vec::new();
    for (count, left) in [(3, 7), (3, 4), (3, 1), (1, 0)] {
        broker.advance(secs(2));
        let (stats, moved) = (broker.stats(), pop_moved(&mut broker));
        assert_eq!((moved.len(), stats.dead, stats.stuck().contains("has no room")), (count, left, left > 0));
        broker.call(settle(ACK, receipts(&moved)));
        all.extend(bodies(&moved).iter().flat_map(|body| body.chars().next()));
    }
    assert_eq!(String::from_iter(all), "0123456789");
}

#[test]
fn a_letter_larger_than_the_other_topic_holds_up_no_other() {
    let mut broker = queue(forwarding());
    limit_dlq(&mut broker, 5000);
    broker.send(["x".repeat(8000), "small".into()]);
    reject_all(&mut broker);
    broker.advance(secs(1));

    assert_eq!(bodies(&pop_moved(&mut broker)), ["small"]);
    assert!(broker.stats().stuck().contains("larger than the max_bytes of topic \"dlq\""));
    broker.call(Call::Dead(dead(wire::DeadAction::Purge)));
    assert_eq!(broker.stats().stuck, None);
}

#[test]
fn no_sender_can_say_where_a_letter_is_from() {
    let properties = [("popq.dead.topic", "payments"), ("mine", "kept")];
    let forged = wire::Message {
        properties: properties.map(|(name, value)| (name.into(), value.into())).into(),
        ..message("")
    };
    let mut broker = Sim::new();
    broker.send_one(forged.clone());
    let sent = broker.pop_one(secs(5));
    broker.settle(ack_and_send("t", [forged]), &sent);

    for delivery in [sent, broker.pop_one(secs(5))] {
        assert_eq!(Vec::from_iter(delivery.message.properties.into_keys()), ["mine"]);
    }
}

#[test]
fn a_queue_is_made_whole_or_not_at_all() {
    let mut broker = queue(forwarding());
    assert_refused(
        &mut broker,
        put_queue("dlq", PutMode::Create, forwarding()),
        Code::Invalid,
        "its own topic",
    );
    let other = wire::GroupSettings { max_attempts: Some(2), ..Default::default() };
    assert_refused(&mut broker, put_queue("t", PutMode::Create, other), Code::Conflict, "other settings");
    broker.call(put_queue("t", PutMode::Create, forwarding()));
}
