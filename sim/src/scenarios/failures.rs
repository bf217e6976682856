//! Nacks, backoff, dead letters, pausing, and acks that carry sends.

use wire::{DeadAction, settlement::Action};

use super::*;

fn broker_with_attempts(max_attempts: u32, bodies: impl IntoIterator<Item = impl ToString>) -> Sim {
    let mut broker = broker_with(bodies);
    broker.call(put_group(
        "t",
        "default",
        PutMode::Create,
        wire::GroupSettings { max_attempts: Some(max_attempts), ..Default::default() },
    ));
    broker
}

fn dead_page(broker: &mut Sim, dead: wire::Dead) -> wire::DeadPage {
    let Answer::DeadPage(page) = broker.call(Call::Dead(dead)) else { panic!() };
    page
}

fn dead_bodies(broker: &mut Sim, mut chosen: wire::Dead) -> Vec<String> {
    let mut all = Vec::new();
    loop {
        let page = dead_page(broker, chosen.clone());
        all.extend(
            page.letters
                .into_iter()
                .map(|letter| String::from_utf8(letter.message.unwrap().body.into()).unwrap()),
        );
        let Some(next) = page.next else { return all };
        chosen.cursor = Some(next);
    }
}

/// Lets time pass, in steps of 10 ms, until a message is ready.
fn time_until_ready(broker: &mut Sim) -> std::time::Duration {
    let from = broker.uptime;
    while broker.stats().ready == 0 {
        broker.advance(ms(10));
    }
    broker.uptime - from
}

#[test]
fn backoff_doubles_from_a_second_to_ten_minutes_and_the_sixteenth_failure_is_the_last() {
    let mut broker = broker_with(["a"]);
    for attempt in 1..16 {
        let lease = broker.pop_one(secs(5));
        broker.settle(nack(None, "again"), &lease);
        let (waited, middle) = (time_until_ready(&mut broker), secs(1 << (attempt - 1)).min(secs(600)));
        assert_eq!(lease.attempt, attempt);
        assert!(
            ((middle * 3 / 4).max(secs(1))..=(middle * 5 / 4).min(secs(600))).contains(&waited),
            "{attempt}: {waited:?}"
        );
    }
    let last = broker.pop_one(secs(5));
    broker.settle(nack(Some(secs(1)), &"é".repeat(2000)), &last);
    broker.crash(secs(0));

    let letter = dead_page(&mut broker, dead(DeadAction::List)).letters.remove(0);
    assert_eq!(
        (letter.id, letter.attempts, letter.error, letter.message),
        (last.id, 16, "é".repeat(1024), Some(last.message))
    );
    assert_eq!((broker.stats().dead, broker.stats().retrying), (1, 0));
}

#[test]
fn a_delay_is_exact_uses_no_slot_and_survives_a_restart() {
    for (action, attempt) in [(nack(Some(secs(60)), "e"), 2), (release(secs(60)), 1)] {
        let mut broker = broker_with(["a"]);
        let lease = broker.pop_one(secs(5));
        assert_eq!([broker.settle(action.clone(), &lease), broker.settle(action, &lease)], [Status::Ok; 2]);
        broker.crash(secs(3600));
        let waiter = broker.wait(pop(1, secs(5)));

        broker.advance(secs(60) - MOMENT);
        assert_eq!((broker.stats().retrying, broker.stats().in_flight), (1, 0));
        broker.advance(MOMENT);
        assert_eq!((broker.woken.contains(&waiter), broker.pop_one(secs(5)).attempt), (true, attempt));
    }
}

#[test]
fn two_revives_are_prompt_and_later_ones_part_the_batch() {
    let mut broker = broker_with(0..100);
    for _ in 0..3 {
        assert_eq!(broker.pop(100, secs(5)).len(), 100);
        broker.advance(secs(5));
    }
    assert!(time_until_ready(&mut broker) >= secs(3));
    assert!(broker.stats().ready < 10);
    broker.advance(secs(2));
    assert_eq!(broker.stats().ready, 100);
}

#[test]
fn a_suspect_is_blamed_only_once_it_is_started() {
    let mut broker = broker_with_attempts(2, ["innocent", "poison"]);
    let careful = wire::Pop { isolates: true, ..pop(2, secs(5)) };
    assert!(broker.pop_with(careful.clone()).iter().all(|delivery| !delivery.suspect));
    broker.advance(secs(5));
    let suspects = broker.pop_with(careful.clone());
    broker.settle(
        Action::Extend(wire::Extend { invisible_ms: 5000, start: true, will_release: false }),
        &suspects[1],
    );
    broker.crash(secs(0));
    broker.advance(secs(5));

    assert_eq!(dead_bodies(&mut broker, dead(DeadAction::List)), ["poison"]);
    let again = broker.pop_with(careful);
    assert_eq!((bodies(&again), again[0].attempt, again[0].suspect), (vec!["innocent".into()], 2, true));
}

#[test]
fn a_redrive_goes_to_its_group_alone_behind_what_is_ready_in_the_original_order() {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 3));
    broker.send(["a", "b", "c"]);
    let first = broker.pop(3, secs(5));
    broker.call(create_group("other"));
    broker.call(settle(reject("no"), receipts(&first).into_iter().rev()));
    broker.send(["ready"]);
    dead_page(&mut broker, dead(DeadAction::Redrive));
    broker.send(["later"]);
    broker.crash(secs(0));

    let again = broker.pop(9, secs(5));
    assert_eq!(bodies(&again), ["ready", "a", "b", "c", "later"]);
    assert_eq!((again[1].id, again[1].attempt), (first[0].id, 1));
    assert_eq!(
        broker.all_stats("t").iter().map(|stats| (stats.ready, stats.dead)).collect::<Vec<_>>(),
        [(0, 0), (5, 0)]
    );
}

#[test]
fn dead_letters_are_chosen_by_every_condition_given() {
    let mut broker = Sim::new();
    broker.call(send((0..30).map(|n| wire::Message { key: Some(format!("k{}", n % 3)), ..message(n) })));
    set_per_key(&mut broker, KeyMode::Any, 0);
    let (leases, start_ms) = (broker.pop(30, secs(60)), broker.wall_offset_ms as u64);
    for (n, lease) in leases.iter().enumerate() {
        broker.settle(reject(if n % 2 == 0 { "even timeout" } else { "odd" }), lease);
        broker.advance(secs(1));
    }
    let all = || dead(DeadAction::List);
    for (chosen, expected) in [
        (wire::Dead { error: Some("time".into()), key: Some("k0".into()), ..all() }, vec![0, 6, 12, 18, 24]),
        (
            wire::Dead { since_ms: Some(start_ms + 20_000), until_ms: Some(start_ms + 22_000), ..all() },
            vec![20, 21],
        ),
        (
            wire::Dead {
                ids: leases.iter().rev().step_by(3).map(|lease| lease.id).chain([1]).collect(),
                ..all()
            },
            (2..30).step_by(3).collect(),
        ),
        (wire::Dead { max: 7, ..all() }, (0..30).collect()),
    ] {
        assert_eq!(dead_bodies(&mut broker, chosen), expected.iter().map(i32::to_string).collect::<Vec<_>>());
    }
    dead_page(&mut broker, wire::Dead { max: 2, ..dead(DeadAction::Purge) });
    assert_eq!((broker.stats().dead, broker.stats().ready), (28, 0));
}

#[test]
fn a_hundred_thousand_retries_cost_fresh_messages_nothing_and_retry_now_readies_them_all() {
    let mut broker = broker_with(0..100_000);
    for _ in 0..25 {
        let batch = broker.pop(4000, secs(5));
        broker.call(settle(nack(Some(secs(3600)), "e"), receipts(&batch)));
    }
    let reads = broker.store.rows_read();
    broker.send(["fresh"]);
    let fresh = broker.pop_one(secs(5));
    assert_eq!(
        (bodies(std::slice::from_ref(&fresh)), broker.store.rows_read()),
        (vec!["fresh".into()], reads)
    );

    broker.submit(retry_now("t", "default"), None);
    broker.step();
    broker.settle(nack(Some(secs(3600)), "after"), &fresh);
    assert_eq!((broker.stats().ready, broker.stats().retrying), (100_000, 1));
}

#[test]
fn a_paused_group_gives_nothing_and_its_leases_go_on() {
    let mut broker = broker_with(["a", "b"]);
    let pause = |paused| {
        put_group(
            "t",
            "default",
            PutMode::Set,
            wire::GroupSettings { paused: Some(paused), ..Default::default() },
        )
    };
    let lease = broker.pop_one(secs(60));
    broker.call(pause(true));
    broker.crash(secs(0));
    let waiter = broker.wait(pop(1, secs(5)));
    assert_eq!((broker.pop(1, secs(5)), broker.settle(ACK, &lease)), (vec![], Status::Ok));
    assert!(broker.woken.is_empty());

    broker.call(pause(false));
    assert_eq!(broker.woken, [waiter].into());
}

#[test]
fn an_ack_and_its_sends_happen_both_or_neither() {
    let mut broker = broker_with(["kept", "lost", "plain"]);
    let leases = broker.pop(3, secs(5));
    let bad = ack_and_send("out", [message("x".repeat(5 << 20))]);
    assert_refused(&mut broker, settle(bad, [leases[0].receipt.clone()]), Code::Limit, "the body's size");
    let forward = || ack_and_send("out", [message("x"), message("y")]);
    assert_refused(&mut broker, settle(forward(), receipts(&leases)), Code::Invalid, "exactly one receipt");

    assert_eq!(broker.settle(forward(), &leases[0]), Status::Ok);
    broker.settle(ACK, &leases[2]);
    broker.advance(secs(5));
    assert_eq!(
        leases.iter().map(|lease| broker.settle(forward(), lease)).collect::<Vec<_>>(),
        [Status::Ok, Status::LeaseLost, Status::LeaseLost]
    );
    assert_eq!(broker.all_stats("out")[0].ready, 2);
}
