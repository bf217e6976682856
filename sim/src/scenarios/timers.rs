//! Scheduled messages.

use wire::decide::Action::Reschedule;

use super::*;

const YEAR: std::time::Duration = secs(365 * 86_400);

#[test]
fn a_message_is_ready_just_after_its_time_and_keeps_its_id_and_labels() {
    let mut broker = Sim::new();
    let sent = wire::Message { tag: Some("t".into()), priority: 3, ..keyed("k", "a") };
    let id = broker.send_one(delayed(secs(5), sent.clone()));
    let waiter = broker.wait(pop(1, secs(5)));
    broker.advance(secs(5));
    assert_eq!((broker.woken.len(), broker.stats().scheduled, broker.stats().ready), (0, 1, 0));

    broker.advance(ms(1));
    assert_eq!(broker.woken, [waiter].into());
    let delivery = broker.pop_one(secs(5));
    assert_eq!((delivery.id, delivery.sent_at_ms, delivery.message), (id, 1_800_000_000_000, summed(sent)));
}

#[test]
fn an_earlier_timer_wakes_the_broker_and_a_far_one_writes_nothing() {
    let mut broker = Sim::new();
    broker.send_one(delayed(YEAR, message("far")));
    broker.send_one(delayed(ms(20), message("near")));
    assert_eq!(broker.next_wake(), Some(ms(21)));

    broker.advance(secs(3600));
    assert_eq!((broker.commits, broker.drain()), (3, vec!["near".into()]));
}

#[test]
fn a_time_in_the_past_means_now() {
    let mut broker = Sim::new();
    let id = broker.send_one(wire::Message { due: Some(at(1)), ..message("a") });
    broker.send_one(delayed(secs(0), message("b")));

    assert_eq!((broker.decide(CANCEL, id), broker.drain().concat()), (Status::TooLate, "ab".into()));
}

#[test]
fn timers_that_fell_due_while_it_was_down_fire_in_order_behind_what_is_ready() {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 3));
    broker.call(send((1..=50).rev().map(|n| delayed(secs(n), message(n)))));
    broker.send([0]);
    broker.crash(secs(60));
    broker.advance(MOMENT);

    assert!(broker.drain().into_iter().eq((0..=50).map(|n| n.to_string())));
}

#[test]
fn a_timer_joins_its_keys_order_when_it_falls_due() {
    let mut broker = Sim::new();
    broker.call(send([delayed(secs(1), keyed("k", "timed")), keyed("k", "before")]));
    broker.advance(secs(2));
    broker.call(send([keyed("k", "after")]));

    assert_eq!(broker.drain(), ["before", "timed", "after"]);
}

#[test]
fn due_times_follow_the_wall_clock() {
    let mut broker = Sim::new();
    broker.send_one(delayed(secs(10), message("a")));
    broker.wall_offset_ms -= 3_600_000;
    broker.advance(secs(60));
    assert_eq!(broker.drain().len(), 0);

    broker.wall_offset_ms += 3_600_000;
    broker.advance(secs(1));
    assert_eq!(broker.drain(), ["a"]);
}

#[test]
fn a_cancel_or_reschedule_says_whether_it_was_in_time() {
    let mut broker = Sim::new();
    let [cancelled, fired, later, sooner] =
        [YEAR, secs(1), secs(1), YEAR].map(|delay| broker.send_one(delayed(delay, message(delay.as_secs()))));
    assert_eq!(broker.decide(Reschedule(after(YEAR)), later), Status::Ok);
    broker.crash(secs(5));
    broker.advance(MOMENT);

    for (action, id, status) in [
        (CANCEL, cancelled, Status::Ok),
        (CANCEL, cancelled, Status::Ok),
        (Reschedule(at(0)), cancelled, Status::NotFound),
        (CANCEL, fired, Status::TooLate),
        (Reschedule(after(YEAR)), fired, Status::TooLate),
        (Reschedule(at(0)), sooner, Status::Ok),
        (CANCEL, sooner, Status::TooLate),
        (CANCEL, sooner + 1, Status::NotFound),
        (CANCEL, u64::MAX, Status::NotFound),
    ] {
        assert_eq!(broker.decide(action, id), status, "{action:?} of {id}");
    }
    let ready = broker.pop(9, secs(5));
    assert_eq!(
        (ready.iter().map(|delivery| delivery.id).collect(), broker.stats().scheduled),
        (vec![fired, sooner], 1)
    );
}

#[test]
fn a_key_chooses_its_own_messages_by_pages() {
    let mut broker = Sim::new();
    broker
        .call(send((0..1500).map(|n| delayed(YEAR, keyed("k", n))).chain([delayed(YEAR, keyed("kk", ""))])));
    let mut of_key = wire::OfKey { topic: "t".into(), key: "k".into(), start: 0 };
    for (count, is_last) in [(1024, false), (476, true)] {
        let call = wire::Decide { ids: Vec::new(), of_key: Some(of_key.clone()), action: Some(CANCEL) };
        let Answer::Decided(page) = broker.call(Call::Decide(call)) else { panic!() };
        assert_eq!((page.decisions.len(), page.next.is_none()), (count, is_last));
        of_key.start = page.next();
    }
    assert_eq!(broker.stats().scheduled, 1);
}

#[test]
fn a_deleted_topic_leaves_no_timer_mark_or_id() {
    let mut broker = broker_with(["a"]);
    let id =
        broker.send_one(wire::Message { dedup_id: Some("d".into()), ..delayed(secs(1), keyed("k", "b")) });
    broker.call(delete_topic("t"));
    assert_eq!(
        [Family::Timers, Family::Pending, Family::Deferred, Family::Keys, Family::Index]
            .map(|family| broker.store.count(family)),
        [0; 5]
    );

    broker.send(["c"]);
    broker.advance(secs(2));
    assert_eq!((broker.decide(CANCEL, id), broker.drain()), (Status::NotFound, vec!["c".into()]));
}

#[test]
fn a_damaged_timer_stays_counted_and_holds_up_no_other() {
    let mut broker = Sim::new();
    broker.call(send(["damaged", "whole"].map(|body| delayed(secs(1), message(body)))));
    broker.store.with(Family::Deferred, |rows| {
        rows.retain(|_, value| !value.windows(7).any(|part| part == b"damaged"))
    });
    broker.advance(secs(2));

    assert_eq!((broker.drain(), broker.stats().scheduled), (vec!["whole".into()], 1));
}

#[test]
fn a_backlog_of_timers_is_overtaken_by_no_send_of_its_key_and_delays_no_other_topic() {
    let mut broker = Sim::new();
    broker.call(send((0..100).map(|n| delayed(secs(1), keyed(n / 99, n)))));
    broker.call(Call::Send(wire::Send::new("u", [delayed(secs(2), message(""))])));
    broker.crash(secs(60));
    let stats = broker.submit(Call::Stats(wire::Stats::default()), None);
    broker.call(send([keyed(1, "fresh")]));

    let Ok(Some(Answer::StatsPage(page))) = broker.reply_to(stats) else { panic!() };
    assert!(page.groups[0].scheduled > 50 && page.groups[1].ready == 1, "{page:?}");
    assert_eq!(
        broker.drain().into_iter().filter(|body| ["99", "fresh"].contains(&&**body)).collect::<Vec<_>>(),
        ["99", "fresh"]
    );
}

#[test]
fn a_plain_message_behind_due_timers_is_neither_cancelled_nor_rescheduled() {
    for action in [CANCEL, wire::decide::Action::Reschedule(after(secs(3600)))] {
        let mut broker = Sim::new();
        let reminder = broker.send_one(delayed(secs(86_400), keyed("user-7", "reminder")));
        broker.call(send((0..100).map(|_| delayed(secs(1), message("timer")))));
        broker.crash(secs(60));
        let plain = broker.submit(send([keyed("user-7", "plain")]), None);
        let by_key = broker.submit(decide_by_key(action, "t", "user-7"), None);
        broker.step();
        broker.write_and_confirm();
        broker.write_and_confirm();
        let Some((_, Ok(Some(Answer::Sent(sent))))) = broker.replies.iter().find(|(of, _)| *of == plain)
        else {
            panic!()
        };
        let by_id = broker.submit(decide(action, [sent.first_id]), None);

        let [by_key, by_id] = [by_key, by_id].map(|ticket| match broker.reply_to(ticket) {
            Ok(Some(Answer::Decided(decided))) => decided.decisions,
            other => panic!("{other:?}"),
        });
        assert_eq!(Vec::from_iter(by_key.iter().map(|decision| decision.id)), [reminder]);
        assert_eq!(by_id[0].status(), Status::TooLate);
        assert_eq!(broker.drain().last().unwrap(), "plain");
    }
}
