//! Barriers. The workload of `jobs` has the races.

use super::*;

const DAY: std::time::Duration = secs(24 * 3600);

fn member(barrier: &str) -> wire::Message {
    wire::Message { barrier: Some(barrier.into()), ..message("member") }
}

#[test]
fn a_barrier_has_the_same_rows_however_many_messages_it_has() {
    let rows_with = |count| {
        let mut broker = Sim::new();
        broker.call(create_barrier("b", "default"));
        broker.call(send(vec![member("b"); count]));
        Family::ALL
            .into_iter()
            .filter(|family| ![Family::Messages, Family::Bodies].contains(family))
            .map(|family| broker.store.count(family))
            .sum::<usize>()
    };
    assert_eq!(rows_with(1), rows_with(4000));
}

#[test]
fn abandoned_and_fired_barriers_go_and_one_with_unfinished_messages_stays() {
    let mut broker = Sim::new();
    ["abandoned", "fired", "slow"]
        .into_iter()
        .for_each(|name| drop(broker.call(create_barrier(name, "default"))));
    broker.send_one(member("slow"));
    assert!(broker.barrier("fired", CLOSE).fired);
    let mut names_after = |time| {
        broker.advance(time);
        let Answer::Barriers(page) =
            broker.call(Call::ListBarriers(wire::ListBarriers { topic: "t".into(), after: String::new() }))
        else {
            panic!()
        };
        Vec::from_iter(page.barriers.into_iter().map(|barrier| barrier.name)).join(" ")
    };
    assert_eq!(
        [DAY - secs(1), secs(2), 6 * DAY - secs(2), secs(2), 30 * DAY].map(&mut names_after),
        ["abandoned fired slow", "abandoned slow", "abandoned slow", "slow", "slow"]
    );
    broker.drain();
    broker.advance(8 * DAY);
    assert_eq!(broker.store.count(Family::Keys), 0);
}

#[test]
fn a_barrier_whose_message_was_lost_to_damage_never_fires_and_goes() {
    let mut broker = Sim::new();
    broker.call(create_barrier("b", "default"));
    broker.send_one(member("b"));
    broker.barrier("b", CLOSE);
    broker
        .store
        .with(Family::Messages, |rows| rows.values_mut().for_each(|header| *header = "damage".into()));
    broker.crash(secs(0));
    assert_eq!((broker.drain().len(), broker.stats().damaged), (0, 1));
    broker.advance(7 * DAY + secs(5));
    assert_refused(&mut broker, on_barrier("b", SHOW), Code::NotFound, "has no barrier");
    assert_eq!(broker.take_all("done"), []);
}

#[test]
fn a_barrier_waits_for_room_and_holds_up_no_other() {
    let mut broker = Sim::new();
    let limit = |max_bytes| {
        set_topic("done", wire::TopicSettings { max_bytes: Some(max_bytes), ..Default::default() })
    };
    broker.call(limit(10));
    broker.call(create_barrier("stuck", "default"));
    broker.call(on_barrier(
        "free",
        wire::barrier::Action::Create(wire::CreateBarrier { then: "other".into(), group: None }),
    ));
    assert!(!broker.barrier("stuck", CLOSE).fired);
    assert_eq!(broker.stats().stuck(), r#"its barriers cannot fire: topic "done" or the disk has no room"#);
    assert!(broker.barrier("free", CLOSE).fired);
    broker.call(limit(0));
    broker.advance(secs(2));
    assert_eq!((broker.take_all("done").len(), broker.stats().stuck), (1, None));
}

#[test]
fn a_seek_is_refused_until_the_groups_barriers_have_fired_and_a_replay_changes_no_count() {
    let mut broker = Sim::new();
    broker.call(create_barrier("b", "default"));
    broker.send_one(member("b"));
    broker.barrier("b", CLOSE);
    assert_refused(&mut broker, seek("t", "default", None), Code::Conflict, "1 of its barriers");
    broker.drain();
    broker.call(seek("t", "default", Some(0)));
    assert_eq!(
        (
            broker.drain().len(),
            broker.barrier("b", SHOW).counts.unwrap().acked,
            broker.take_all("done").len()
        ),
        (1, 1, 1)
    );
}

#[test]
fn a_deleted_group_takes_its_barriers_along_and_frees_their_names() {
    let mut broker = Sim::new();
    broker.call(create_group("first"));
    broker.call(create_group("second"));
    broker.call(create_barrier("b", "first"));
    broker.send_one(member("b"));
    assert_refused(&mut broker, create_barrier("b", "second"), Code::Conflict, r#"group "first""#);
    broker.call(delete_group("t", "first"));
    assert_refused(&mut broker, send([member("b")]), Code::NotFound, "has no barrier");
    broker.call(create_barrier("b", "second"));
    assert_eq!(broker.barrier("b", CLOSE).counts, Some(Default::default()));
    assert_eq!(broker.take_all("done").len(), 1);
}

#[test]
fn an_ack_cannot_send_a_member_to_another_topic_or_into_another_closed_barrier() {
    let mut broker = Sim::new();
    ["own", "other"].into_iter().for_each(|name| drop(broker.call(create_barrier(name, "default"))));
    broker.call(send([member("own"), member("other")]));
    ["own", "other"].into_iter().for_each(|name| drop(broker.barrier(name, CLOSE)));
    let delivery = broker.pop_one(secs(60));
    let ack = |topic, barrier| settle(ack_and_send(topic, [member(barrier)]), [delivery.receipt.clone()]);
    assert_refused(&mut broker, ack("elsewhere", ""), Code::Invalid, "barrier of another topic");
    assert_refused(&mut broker, ack("t", "other"), Code::Conflict, "is closed");
    broker.call(ack("t", "own"));
    assert_eq!(broker.barrier("own", SHOW).counts.map(|counts| (counts.pending, counts.acked)), Some((1, 1)));
}
