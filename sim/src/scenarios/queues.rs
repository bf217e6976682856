//! What the queues of SQS need: a greatest age, late acks, deaths that wait for a pop, and the line.

use super::*;

fn in_line(delay_ms: u64, body: &str) -> wire::Message {
    wire::Message {
        due: Some(wire::Due { when: Some(wire::due::When::InLineMs(delay_ms)) }),
        ..message(body)
    }
}

fn acked_late(broker: &mut Sim, id: u64) -> Status {
    let Answer::Settled(settled) = broker.call(ack_late([id])) else { panic!() };
    settled.statuses().next().unwrap()
}

#[test]
fn a_deferred_death_waits_for_the_next_pop_and_a_late_ack_prevents_it() {
    let mut broker = queue(wire::GroupSettings { max_attempts: Some(1), ..Default::default() });
    broker.send(["acked", "dies", "rejected"]);
    let batch = broker.pop_with(wire::Pop { defers_death: true, ..pop(3, secs(1)) });
    broker.settle(reject(""), &batch[2]);
    broker.crash(secs(1));
    broker.advance(secs(60));
    assert_eq!((broker.stats().ready, broker.stats().dead), (2, 1));

    assert_eq!(acked_late(&mut broker, batch[0].id), Status::Ok);
    assert_eq!(broker.drain(), [""; 0]);
    assert_eq!((broker.stats().acked, broker.stats().dead), (1, 2));
    assert_eq!(show(&mut broker, batch[1].id).attempt, Some(1));
}

#[test]
fn a_late_ack_ends_a_message_in_backoff() {
    let mut broker = broker_with(["a"]);
    let first = broker.pop_one(secs(1));
    broker.settle(nack(Some(secs(60)), ""), &first);

    assert_eq!(acked_late(&mut broker, first.id), Status::Ok);
    broker.advance(secs(120));
    assert_eq!((broker.drain().len(), broker.stats().retrying, broker.stats().acked), (0, 0, 1));
}

#[test]
fn no_message_overtakes_the_line_and_a_shorter_delay_applies_to_all_of_it() {
    let mut broker = Sim::new();
    broker.call(send([in_line(60_000, "a"), in_line(0, "b"), in_line(1000, "c")]));
    broker.advance(secs(10));
    broker.crash(secs(1));
    assert_eq!(broker.drain(), [""; 0]);

    broker.call(set_topic("t", wire::TopicSettings { line_delay_ms: Some(0), ..Default::default() }));
    broker.send_one(in_line(0, "d"));
    broker.advance(ms(5));
    assert_eq!(broker.drain(), ["a", "b", "c", "d"]);
}

#[test]
fn only_a_topic_that_never_had_a_group_is_adopted() {
    let adopt = || {
        put_queue("t", PutMode::Adopt, wire::GroupSettings { max_attempts: Some(0), ..Default::default() })
    };
    let mut broker = broker_with(["a"]);
    broker.call(adopt());
    assert_eq!(popped(broker.call(Call::Pop(pop(1, secs(1))))).max_attempts, 0);
    assert_refused(&mut broker, adopt(), Code::Conflict, "has had a group");
    broker.call(delete_group("t", "default"));
    assert_refused(&mut broker, adopt(), Code::Conflict, "has had a group");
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
