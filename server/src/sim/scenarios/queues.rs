//! What the queues of SQS need: dead letters that move, a greatest age, and late acks.

use super::*;

fn queue(group: wire::GroupSettings) -> Sim {
    let mut broker = Sim::new();
    broker.call(put_queue("t", PutMode::Create, group));
    broker
}

fn forwarding() -> wire::GroupSettings {
    wire::GroupSettings { max_attempts: Some(1), dead_letter_topic: Some("dlq".into()), ..Default::default() }
}

fn pop_moved(broker: &mut Sim) -> Vec<wire::Delivery> {
    broker.pop_with(wire::Pop { topic: "dlq".into(), ..pop(100, secs(600)) })
}

fn acked_late(broker: &mut Sim, id: u64) -> Status {
    let Answer::Settled(settled) = broker.call(ack_late([id])) else { panic!() };
    settled.statuses().next().unwrap()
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
    assert_eq!((broker.stats().dead, broker.store.count(Family::Dead)), (0, 0));
}

#[test]
fn dead_letters_wait_while_their_topic_is_missing_or_full_though_the_log_is_trimmed() {
    let mut broker = queue(forwarding());
    broker.call(set_topic("t", wire::TopicSettings { retention_ms: Some(0), ..Default::default() }));
    broker.send(["a"]);
    broker.pop_one(secs(1));
    broker.advance(secs(30));
    broker.call(set_topic("dlq", wire::TopicSettings { max_bytes: Some(1), ..Default::default() }));
    broker.crash(secs(1));
    broker.advance(secs(30));
    assert_eq!((broker.stats().dead, broker.stats().topic_bytes), (1, 0));

    broker.call(set_topic("dlq", wire::TopicSettings { max_bytes: Some(0), ..Default::default() }));
    broker.advance(secs(1));
    assert_eq!(bodies(&pop_moved(&mut broker)), ["a"]);
    assert_eq!((broker.stats().dead, broker.store.count(Family::Messages)), (0, 2));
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

#[test]
fn old_messages_expire_wherever_they_are_with_no_pop() {
    let mut broker = queue(wire::GroupSettings { max_age_ms: Some(100_000), ..Default::default() });
    broker.call(send([
        keyed("k", "retrying"),
        keyed("k", "blocked"),
        message("revived"),
        message("running"),
    ]));
    let batch = broker.pop(9, secs(90));
    broker.settle(nack(Some(secs(150)), ""), &batch[0]);
    broker.settle(extend(secs(1000)), &batch[2]);
    broker.send(0..100);
    broker.advance(secs(99));
    assert_eq!(broker.stats().expired, 0);

    broker.advance(secs(150));
    broker.send(["young"]);
    let stats = broker.stats();
    assert_eq!((stats.expired, stats.ready, stats.blocked, stats.retrying), (103, 1, 0, 0));
    assert_eq!(broker.settle(ACK, &batch[2]), Status::Ok);
    broker.advance(secs(101));
    assert_eq!(broker.drain(), [""; 0]);
}

#[test]
fn a_late_ack_ends_only_a_message_that_has_come_back() {
    let mut broker = broker_with(0..12);
    let batch = broker.pop(11, secs(1));
    assert_eq!(acked_late(&mut broker, batch[0].id), Status::LeaseLost, "it is in flight");
    broker.advance(secs(1));
    assert_eq!(acked_late(&mut broker, batch[10].id + 1), Status::LeaseLost, "it was never popped");
    for index in [10, 8, 6, 4, 2, 0, 1] {
        assert_eq!(
            [(); 2].map(|()| acked_late(&mut broker, batch[index].id)),
            [Status::Ok, Status::LeaseLost]
        );
    }
    broker.crash(secs(1));
    assert_eq!((broker.stats().acked, broker.stats().ready), (7, 5));
    assert_eq!(broker.drain(), ["3", "5", "7", "9", "11"]);
}

#[test]
fn a_late_ack_frees_the_key() {
    let mut broker = Sim::new();
    broker.call(send([keyed("k", "a"), keyed("k", "b"), keyed("k", "c")]));
    let first = broker.pop(9, secs(1)).remove(0);
    broker.advance(secs(1));
    assert_eq!([0, 1].map(|next| acked_late(&mut broker, first.id + next)), [Status::Ok, Status::LeaseLost]);
    assert_eq!(broker.drain(), ["b", "c"]);
}

#[test]
fn workers_are_listed_with_what_they_hold_and_pops_and_failures_are_counted() {
    let mut broker = broker_with(0..7);
    let batch = broker.pop(7, secs(60));
    broker.settle(nack(None, ""), &batch[0]);
    broker.wait(pop(1, secs(1)));
    let workers = Call::Workers(wire::Workers { topic: "t".into(), group: "default".into() });
    let Answer::WorkerPage(page) = broker.call(workers) else { panic!() };
    let [worker] = &page.workers[..] else { panic!() };
    assert_eq!((worker.in_flight, worker.waiting), (6, 1));
    assert!(worker.leases.iter().map(|lease| lease.id).eq(batch[1..6].iter().map(|delivery| delivery.id)));

    broker.crash(secs(1));
    let stats = broker.stats();
    assert_eq!((stats.sent, stats.popped, stats.failed), (7, 7, 1));
}
