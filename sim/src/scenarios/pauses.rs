//! Pausing one key.

use std::time::Duration;

use super::*;

fn pause(broker: &mut Sim, key: &str, time: Option<Duration>) -> wire::KeyDepth {
    let Answer::KeyPage(mut page) = broker.call(pause_key_of("t", "default", key, time)) else { panic!() };
    page.keys.remove(0)
}

#[test]
fn a_paused_key_waits_through_crashes_and_seeks_until_it_is_resumed() {
    let mut broker = queue(any_key());
    let paused = wire::KeyDepth { key: "a".into(), paused: true, ..Default::default() };
    assert_eq!((pause(&mut broker, "a", None), listed_keys(&mut broker)), (paused.clone(), vec![paused]));
    let first_id = send_keyed(&mut broker, "a1 b1 a2");
    assert_eq!(show(&mut broker, first_id).reason, "its key is paused");
    assert_eq!(broker.drain(), ["b1"]);
    broker.crash(secs(1));
    broker.call(seek("t", "default", Some(0)));
    assert_eq!(broker.drain(), ["b1"]);
    let stats = broker.stats();
    assert_eq!((stats.blocked, stats.key_paused, stats.paused_keys), (2, 2, 1));

    let waiter = broker.wait(pop(9, secs(60)));
    broker.advance(secs(3600));
    assert!(broker.woken.is_empty() && broker.next_wake().is_none_or(|wake| wake > broker.uptime + secs(3)));
    assert!(!pause(&mut broker, "a", Some(secs(0))).paused);
    assert_eq!((broker.woken.clone(), broker.drain()), ([waiter].into(), vec!["a1".into(), "a2".into()]));
    assert_eq!((broker.stats().paused_keys, broker.store.count(Family::Keys)), (0, 0));
}

#[test]
fn a_release_pauses_its_key_and_its_message_stays_first_on_the_same_attempt() {
    for (mode, fair) in [(KeyMode::Ordered, false), (KeyMode::Any, false), (KeyMode::Any, true)] {
        let mut broker = queue(wire::GroupSettings {
            per_key: Some(per_key(mode, 0)),
            fair: Some(fair),
            ..Default::default()
        });
        send_keyed(&mut broker, "a1 a2 b1");
        let first = broker.pop_one(secs(60));
        assert_eq!([0; 2].map(|_| broker.settle(release_and_pause_key(secs(30)), &first)), [Status::Ok; 2]);
        assert_eq!(broker.drain(), ["b1"]);
        broker.crash(secs(0));
        let shown = show(&mut broker, first.id);
        assert_eq!(
            (shown.state(), shown.until_ms),
            (wire::State::Blocked, Some(broker.now().wall_ms + 30_000))
        );

        let waiter = broker.wait(pop(9, secs(60)));
        broker.advance(secs(30) - MOMENT);
        assert!(broker.woken.is_empty());
        broker.advance(MOMENT);
        let again = broker.pop_one(secs(60));
        assert_eq!((broker.woken.clone(), again.id, again.attempt), ([waiter].into(), first.id, 1));
    }
}

#[test]
fn a_release_never_shortens_a_pause_and_an_operator_may() {
    let mut broker = queue(any_key());
    send_keyed(&mut broker, "a1 a2");
    let batch = broker.pop(2, secs(600));
    broker.settle(release_and_pause_key(secs(100)), &batch[1]);
    broker.settle(release_and_pause_key(secs(10)), &batch[0]);
    broker.advance(secs(50));
    assert_eq!(broker.drain().len(), 0);
    assert_eq!(pause(&mut broker, "a", Some(secs(5))).paused_until_ms, Some(broker.now().wall_ms + 5000));
    broker.advance(secs(5));
    assert_eq!(broker.drain(), ["a1", "a2"]);
}

#[test]
fn a_lost_lease_pauses_nothing_and_a_message_without_a_key_waits_alone() {
    let mut broker = queue(any_key());
    send_keyed(&mut broker, "a1 -1 -2");
    let (lost, keyless) = (broker.pop_one(secs(1)), broker.pop_one(secs(60)));
    broker.advance(secs(2) + GRACE);
    let statuses = [&lost, &keyless].map(|lease| broker.settle(release_and_pause_key(secs(30)), lease));
    assert_eq!((statuses, broker.drain()), ([Status::LeaseLost, Status::Ok], vec!["a1".into(), "-2".into()]));
    broker.advance(secs(30));
    assert_eq!(broker.drain(), ["-1"]);
}
