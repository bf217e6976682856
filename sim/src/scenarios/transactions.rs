//! Held messages and resolvers.

use super::*;

fn held(message: wire::Message) -> wire::Message {
    wire::Message { hold: true, ..message }
}

fn asked(broker: &mut Sim) -> (Vec<u64>, u64) {
    let Answer::Asked(asked) = broker.call(ask("t", secs(10))) else { panic!() };
    (asked.messages.iter().map(|stored| stored.id).collect(), asked.next_in_ms)
}

#[test]
fn a_held_message_waits_for_its_commit_and_a_cancel_rolls_it_back() {
    let mut broker = Sim::new();
    let [committed, cancelled] = ["a", "b"].map(|body| broker.send_one(held(message(body))));
    broker.crash(secs(1_000_000));
    assert_eq!((broker.drain().len(), broker.stats().held, broker.stats().scheduled), (0, 2, 0));

    for (action, id, status) in [
        (COMMIT, committed, Status::Ok),
        (COMMIT, committed, Status::Ok),
        (CANCEL, committed, Status::TooLate),
        (CANCEL, cancelled, Status::Ok),
        (COMMIT, cancelled, Status::NotFound),
    ] {
        assert_eq!(broker.decide(action, id), status, "{action:?} of {id}");
    }
    assert_eq!((broker.drain(), broker.store.count(Family::Timers)), (vec!["a".into()], 0));
}

#[test]
fn one_with_a_time_needs_both_the_commit_and_the_time() {
    let mut broker = Sim::new();
    let [early, late] = ["early", "late"].map(|body| broker.send_one(held(delayed(secs(5), message(body)))));
    broker.decide(COMMIT, early);
    assert_eq!(broker.drain().len(), 0);
    broker.advance(secs(6));
    assert_eq!(broker.drain(), ["early"]);

    broker.decide(wire::decide::Action::Reschedule(at(0)), late);
    assert_eq!(broker.drain().len(), 0);
    broker.decide(COMMIT, late);
    assert_eq!(broker.drain(), ["late"]);
}

#[test]
fn what_stays_unknown_is_asked_again_with_backoff_and_never_dropped() {
    let mut broker = Sim::new();
    let id = broker.send_one(held(message("a")));
    for wait in [10, 10, 20, 40, 80, 160, 320, 600, 600] {
        broker.advance(secs(wait) - ms(1));
        assert_eq!(asked(&mut broker), (vec![], 1));
        broker.advance(ms(1));
        assert_eq!(asked(&mut broker), (vec![id], 10_000));
        broker.crash(secs(5));
    }
    assert_eq!(broker.decide(COMMIT, id), Status::Ok);
    broker.advance(secs(600));
    assert_eq!(asked(&mut broker), (vec![], 10_000));
}

#[test]
fn find_lists_the_held_and_the_scheduled_by_pages() {
    let mut broker = Sim::new();
    let pending =
        |n: u64| if n.is_multiple_of(10) { held(keyed(n % 4, n)) } else { delayed(secs(9), keyed(n % 4, n)) };
    broker.call(send((0..30).map(pending)));
    let mut find = |scheduled, held, key: Option<&str>| {
        let mut request = wire::Find {
            topic: "t".into(),
            scheduled,
            held,
            key: key.map(Into::into),
            max: 5,
            ..Default::default()
        };
        let mut found = Vec::new();
        loop {
            let Answer::Found(page) = broker.call(Call::Find(request.clone())) else { panic!() };
            found.extend(
                page.messages
                    .into_iter()
                    .map(|stored| String::from_utf8(stored.message.unwrap().body.into()).unwrap()),
            );
            let Some(next) = page.next else { return found };
            request.cursor = next;
        }
    };

    assert_eq!(find(false, true, None), ["0", "10", "20"]);
    assert_eq!(find(true, false, Some("0")), ["4", "8", "12", "16", "24", "28"]);
    assert!(find(true, true, None).into_iter().eq((0..30).map(|n| n.to_string())));
}

#[test]
fn a_resolver_cannot_cancel_what_its_sender_has_committed() {
    let mut broker = Sim::new();
    let id = broker.send_one(held(delayed(secs(60), message("a"))));
    broker.decide(COMMIT, id);

    assert_eq!(
        broker.decide(wire::decide::Action::Cancel(wire::Cancel { unless_committed: true }), id),
        Status::TooLate
    );
    assert_eq!(broker.decide(CANCEL, id), Status::Ok);
}

#[test]
fn a_restart_of_a_quiet_broker_makes_a_held_message_hardly_younger() {
    let mut broker = Sim::new();
    let id = broker.send_one(held(message("a")));
    broker.advance(secs(9));
    broker.crash(secs(1));
    broker.advance(secs(4));

    assert_eq!(asked(&mut broker).0, [id]);
}
