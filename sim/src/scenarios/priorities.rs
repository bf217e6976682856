//! Priorities and ttl.

use super::*;

fn at_priority(priority: u32, message: wire::Message) -> wire::Message {
    wire::Message { priority, ..message }
}

fn lasting(ttl: std::time::Duration, message: wire::Message) -> wire::Message {
    wire::Message { ttl_ms: Some(ttl.as_millis() as u64), ..message }
}

#[test]
fn higher_priority_pops_first_from_any_queue_and_after_a_retry() {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 3));
    broker.call(send(
        [(0, "a"), (9, "b"), (5, "c"), (0, "d"), (9, "e")]
            .map(|(priority, body)| at_priority(priority, message(body))),
    ));
    broker.pop(2, secs(1));
    broker.crash(secs(1));
    broker.advance(GRACE);

    assert_eq!(broker.drain(), ["b", "e", "c", "a", "d"]);
}

#[test]
fn a_keys_limit_holds_across_priorities_and_an_urgent_message_waits_only_for_a_lease() {
    let mut broker = Sim::new();
    broker.call(send([keyed("k", "low 1"), keyed("k", "low 2")]));
    let low = broker.pop_one(secs(60));
    broker.call(send(["high 1", "high 2"].map(|body| at_priority(1, keyed("k", body)))));
    assert_eq!(broker.pop(9, secs(60)), []);

    broker.settle(nack(Some(secs(10)), ""), &low);
    assert_eq!(broker.drain(), ["high 1", "high 2"]);
    broker.advance(secs(10));
    assert_eq!(broker.drain(), ["low 1", "low 2"]);
}

#[test]
fn a_message_that_is_not_popped_in_time_expires_and_one_that_was_does_not() {
    let mut broker = Sim::new();
    broker.call(send(["popped", "just in time", "late"].map(|body| lasting(secs(5), message(body)))));
    broker.pop_one(secs(6));
    broker.advance(secs(5));
    let in_time = broker.pop_one(secs(60));
    broker.advance(secs(1));
    assert_eq!((broker.stats().ready, broker.stats().expired), (2, 0));

    assert_eq!((broker.drain(), broker.stats().expired), (vec!["popped".into()], 1));
    broker.settle(reject(""), &in_time);
    broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));
    broker.advance(secs(5));
    assert_eq!(broker.drain(), ["just in time"]);
}

#[test]
fn a_ttl_counts_from_the_due_time_and_runs_behind_a_key() {
    let mut broker = Sim::new();
    broker.call(send([keyed("k", "head"), lasting(secs(5), keyed("k", "stale")), keyed("k", "next")]));
    broker.send_one(delayed(secs(10), lasting(secs(5), message("timed"))));
    let head = broker.pop(9, secs(60));
    broker.advance(secs(15));
    broker.settle(ACK, &head[0]);

    assert_eq!((broker.drain(), broker.stats().expired), (vec!["next".into(), "timed".into()], 1));
}

#[test]
fn a_bad_field_is_named_and_nothing_of_its_request_is_stored() {
    let mut broker = Sim::new();
    for (bad, cause) in [
        (at_priority(10, message("")), "the priority is 10"),
        (lasting(secs(0), message("")), "the ttl is 0s"),
        (wire::Message { due: Some(at(u64::MAX)), ..message("") }, "`at`"),
        (delayed(secs(4000 * 86_400), message("")), "the delay is 4000 days"),
    ] {
        assert_refused(&mut broker, send([message("good"), bad]), Code::Limit, cause);
    }
}
