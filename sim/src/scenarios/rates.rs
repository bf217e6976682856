//! The rate of a group, and of each of its keys.

use std::time::Duration;

use super::*;

fn with_rate(count: u64, period: Duration, burst: u64) -> wire::GroupSettings {
    wire::GroupSettings { rate: rate(count, period), burst: Some(burst), ..any_key() }
}

fn with_key_rate(count: u64, period: Duration, burst: u64) -> wire::GroupSettings {
    wire::GroupSettings { key_rate: rate(count, period), key_burst: Some(burst), ..any_key() }
}

/// Plays a worker that pops again a millisecond after it is woken. Gives its leases, and its pops that got none.
fn work(broker: &mut Sim, time: Duration) -> (usize, usize) {
    let (until, mut leases, mut in_vain) = (broker.uptime + time, 0, 0);
    while broker.uptime < until {
        let ticket = broker.submit(Call::Pop(wire::Pop { wait_ms: 60_000, ..pop(100, secs(600)) }), None);
        match broker.reply_to(ticket).unwrap().map(popped) {
            Some(popped) => leases += popped.rows().len(),
            None => in_vain += 1,
        }
        while broker.uptime < until && broker.stats().waiting > 0 {
            broker.advance(ms(1));
        }
        broker.advance(ms(1));
    }
    (leases, in_vain)
}

#[test]
fn a_waiting_worker_gets_the_rate_and_is_woken_only_for_a_lease() {
    for settings in [with_rate, with_key_rate] {
        for (count, burst) in [(5, 1), (15, 2), (200, 20)] {
            let mut broker = queue(settings(count, secs(1), 0));
            broker.call(send((0..1000).map(|n| keyed("k", n))));
            let (leases, in_vain) = work(&mut broker, secs(4));
            assert!(
                (4 * count * 95 / 100..=4 * count + burst).contains(&(leases as u64)),
                "{leases} at {count}/s"
            );
            assert!(in_vain <= leases, "{in_vain} pops in vain");
        }
    }
}

#[test]
fn retries_count_and_what_waits_uses_no_attempt() {
    for settings in [with_rate, with_key_rate] {
        let mut broker = queue(settings(1, secs(60), 2));
        send_keyed(&mut broker, "a1 a2 a3");
        let burst = broker.pop(9, secs(600));
        broker.settle(nack(Some(secs(0)), ""), &burst[0]);
        broker.advance(secs(60) - MOMENT);
        assert_eq!((burst.len(), broker.pop(9, secs(600)), broker.stats().in_flight), (2, vec![], 1));

        for (body, attempt) in [("a1", 2), ("a3", 1)] {
            broker.advance(MOMENT);
            let batch = broker.pop(9, secs(600));
            assert_eq!((bodies(&batch), batch[0].attempt), (vec![body.into()], attempt));
            broker.advance(secs(60) - MOMENT);
        }
    }
}

#[test]
fn neither_a_crash_nor_a_seek_gives_a_new_burst_or_loses_the_time_that_has_passed() {
    for settings in [with_rate, with_key_rate] {
        for period in [ms(500), secs(3600)] {
            let mut broker = queue(settings(1, period, 1));
            send_keyed(&mut broker, "a1 a2 a3");
            assert_eq!(broker.drain(), ["a1"]);
            broker.crash(secs(0));
            broker.call(seek("t", "default", Some(0)));
            broker.advance(period - MOMENT);
            assert_eq!(broker.drain().len(), 0);
            broker.crash(secs(0));
            broker.advance(period.min(secs(4)));
            assert_eq!(broker.drain(), ["a1"]);
        }
    }
}

#[test]
fn a_key_over_its_rate_delays_no_other_and_says_why_it_waits() {
    let mut broker = queue(with_key_rate(1, secs(60), 1));
    let first_id = send_keyed(&mut broker, "a1 a2 a3 b1 -1 -2");
    assert_eq!(broker.drain(), ["a1", "b1", "-1", "-2"]);
    broker.crash(secs(0));
    send_keyed(&mut broker, "c1");
    assert_eq!(broker.drain(), ["c1"]);

    let (stats, shown) = (broker.stats(), show(&mut broker, first_id + 1));
    assert_eq!((stats.ready, stats.blocked, stats.key_limited, stats.at_rate), (0, 2, 2, false));
    assert_eq!((shown.state(), shown.until_ms), (wire::State::Blocked, Some(broker.now().wall_ms + 60_000)));
    assert!(shown.reason.contains("key_rate") && listed_keys(&mut broker)[0].at_rate, "{shown:?}");
}

#[test]
fn a_group_at_its_rate_says_so_and_is_not_full() {
    let mut broker = queue(with_rate(1, secs(60), 1));
    let first_id = send_keyed(&mut broker, "-1 -2");
    assert!(!broker.stats().at_rate);
    assert_eq!(broker.drain(), ["-1"]);
    let (stats, shown) = (broker.stats(), show(&mut broker, first_id + 1));
    assert_eq!((stats.ready, stats.at_rate, &*shown.reason), (1, true, "the group is at its rate"));
}

#[test]
fn a_new_rate_applies_at_once_and_what_was_used_stays_used() {
    for settings in [with_rate, with_key_rate] {
        let mut broker = queue(settings(1, secs(3600), 1));
        broker.call(send((0..9).map(|n| keyed("k", n))));
        assert_eq!(broker.drain().len(), 1);
        broker.advance(secs(20));
        set_group(&mut broker, settings(1, secs(10), 1));
        assert_eq!(broker.drain().len(), 0);
        broker.advance(secs(10));
        assert_eq!(broker.drain().len(), 1);
        set_group(&mut broker, settings(1, secs(10), 3));
        assert_eq!(broker.drain().len(), 2);

        let waiter = broker.wait(pop(9, secs(60)));
        set_group(&mut broker, settings(0, secs(0), 0));
        assert_eq!((broker.woken.clone(), broker.drain().len()), ([waiter].into(), 5));
    }
}

#[test]
fn what_was_used_of_a_rate_that_is_then_lowered_outlasts_a_crash() {
    for settings in [with_rate, with_key_rate] {
        let mut broker = queue(settings(10, secs(1), 2));
        send_keyed(&mut broker, "a1 a2 a3");
        assert_eq!(broker.drain().len(), 2);
        set_group(&mut broker, settings(1, secs(3600), 2));
        broker.crash(secs(0));
        broker.advance(secs(3000));
        assert_eq!(broker.drain().len(), 0);
    }
}

#[test]
fn keys_that_wait_for_their_rates_cost_nothing_and_leave_no_row() {
    let rows_read_while_waiting = |keys: u64| {
        let mut broker = queue(with_key_rate(1, secs(3600), 1));
        broker.call(send((0..2 * keys).map(|n| keyed(n % keys, n))));
        assert_eq!(broker.drain().len() as u64, keys);
        broker.advance(secs(700));
        let before = broker.store.rows_read();
        broker.advance(secs(2000));
        assert_eq!((broker.drain().len(), broker.stats().key_limited), (0, keys));
        let read = broker.store.rows_read() - before;

        broker.advance(secs(900));
        assert_eq!(broker.drain(), Vec::from_iter((keys..2 * keys).map(|n| n.to_string())));
        broker.advance(secs(3600));
        assert_eq!(broker.store.count(Family::Keys) + broker.store.count(Family::Retries), 0);
        read
    };
    assert_eq!(rows_read_while_waiting(500), rows_read_while_waiting(250));
}

#[test]
fn rates_that_make_no_sense_are_refused() {
    let mut broker = queue(any_key());
    for (settings, code, cause) in [
        (with_rate(1, secs(0), 0), Code::Limit, "the period of rate is 0s"),
        (with_key_rate(u64::MAX, secs(1), 0), Code::Limit, "the count of key_rate"),
        (
            with_key_rate(1, secs(86_400), 10_000),
            Code::Limit,
            "key_burst is more than key_rate allows in 10 years",
        ),
        (wire::GroupSettings { burst: Some(5), ..any_key() }, Code::Invalid, "burst needs a rate"),
    ] {
        assert_refused(&mut broker, put_group("t", "default", PutMode::Set, settings), code, cause);
    }
}
