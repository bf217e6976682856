//! Dedup ids.

use super::*;

fn with_id(dedup_id: &str, body: &str) -> wire::Message {
    wire::Message { dedup_id: Some(dedup_id.into()), ..message(body) }
}

#[test]
fn a_duplicate_in_the_same_batch_gets_the_first_id() {
    let mut broker = Sim::new();
    let Answer::Sent(sent) =
        broker.call(send([message("a"), with_id("x", "b"), with_id("x", "c"), with_id("y", "d")]))
    else {
        panic!()
    };

    assert_eq!(sent.duplicates, [wire::Duplicate { index: 2, id: sent.first_id + 1 }]);
    assert_eq!(broker.drain(), ["a", "b", "d"]);
}

#[test]
fn the_window_holds_through_restarts_and_clock_steps_and_then_ends() {
    let mut broker = Sim::new();
    let first = broker.send_one(delayed(secs(1), with_id("x", "a")));
    broker.crash(secs(86_400));
    broker.advance(secs(600) - MOMENT);
    assert_eq!(broker.send_one(with_id("x", "b")), first);

    broker.advance(MOMENT);
    let second = broker.send_one(with_id("x", "c"));
    broker.advance(secs(30));
    assert_eq!(broker.send_one(with_id("x", "d")), second, "the first's sweep took the second's mark");
    assert_eq!(broker.drain(), ["a", "c"]);
}

#[test]
fn a_cancel_frees_its_own_dedup_id_and_no_later_messages() {
    let mut broker = Sim::new();
    let first = broker.send_one(delayed(secs(9000), with_id("x", "a")));
    broker.decide(CANCEL, first);
    let second = broker.send_one(delayed(secs(9000), with_id("x", "b")));
    assert_ne!(second, first);

    broker.advance(secs(600));
    let third = broker.send_one(with_id("x", "c"));
    broker.decide(CANCEL, second);
    assert_eq!(broker.send_one(with_id("x", "d")), third);
}

#[test]
fn the_sends_of_acks_are_checked_too_and_a_lost_lease_uses_up_no_id() {
    let mut broker = broker_with(["lost", "1", "2"]);
    let batch = broker.pop(3, secs(60));
    broker.settle(RELEASE, &batch[0]);
    let settlements = batch.iter().zip(bodies(&batch)).map(|(lease, body)| wire::Settlement {
        receipts: lease.receipt.clone(),
        action: Some(ack_and_send("t", [with_id("x", &format!("from {body}"))])),
    });
    broker.call(Call::Settle(wire::Settle { settlements: settlements.collect() }));

    assert_eq!(broker.drain(), ["lost", "from 1"]);
}
