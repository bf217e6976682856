//! Waiting pops.

use super::*;

#[test]
fn a_send_wakes_a_waiting_pop_on_any_queue() {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 4));
    for queue in 0..4 {
        let waiter = broker.wait(pop(1, secs(60)));
        broker.send(["a"]);
        assert!(broker.woken.contains(&waiter));
        assert_eq!(broker.pop_one(secs(60)).queue, queue);
    }
}

#[test]
fn a_waiter_that_names_a_queue_is_woken_by_that_one_alone() {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 2));
    let waiter = broker.wait(wire::Pop { queue: Some(1), ..pop(1, secs(60)) });
    broker.send(["to queue 0"]);
    broker.advance(secs(10));
    assert!(broker.woken.is_empty());
    broker.send(["to queue 1"]);
    assert_eq!(broker.woken, [waiter].into());
}

#[test]
fn a_release_a_revive_and_a_delete_wake_too() {
    let causes: [fn(&mut Sim, &wire::Delivery); 4] = [
        |broker, lease| assert_eq!(broker.settle(RELEASE, lease), Status::Ok),
        |broker, _| broker.advance(secs(5)),
        |broker, _| drop(broker.call(delete_group("t", "default"))),
        |broker, _| drop(broker.call(delete_topic("t"))),
    ];
    for cause in causes {
        let mut broker = broker_with(["a"]);
        let lease = broker.pop_one(secs(5));
        let waiter = broker.wait(pop(1, secs(5)));
        cause(&mut broker, &lease);
        assert_eq!(broker.woken, [waiter].into());
    }
}

#[test]
fn only_as_many_are_woken_as_are_needed_and_the_longest_waiting_first() {
    let mut broker = Sim::new();
    let waiters: Vec<_> = (0..100).map(|_| broker.wait(pop(10, secs(60)))).collect();
    broker.stop_waiting(waiters[0]);
    broker.send(0..25);
    (0..3).for_each(|_| drop(broker.pop(10, secs(60))));
    broker.advance(secs(10));

    assert!(broker.woken.iter().eq(&waiters[1..4]));
    assert_eq!(broker.stats().waiting, 96);
}

#[test]
fn dead_waiters_hold_nothing_and_delay_a_message_by_at_most_250_ms() {
    let mut broker = Sim::new();
    (0..20_000).for_each(|_| _ = broker.wait(pop(100, secs(60))));
    let live = broker.wait(pop(1, secs(60)));
    broker.send(["a"]);
    broker.advance(ms(250));

    assert!(broker.woken.contains(&live));
    assert_eq!(broker.pop_one(secs(60)).attempt, 1);
}

#[test]
fn waiting_pops_give_the_broker_nothing_to_do() {
    let mut broker = Sim::new();
    (0..1000).for_each(|_| _ = broker.wait(pop(1, secs(60))));

    assert_eq!((broker.commits, broker.next_wake()), (1, None));
}
