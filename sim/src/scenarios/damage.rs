//! Damaged rows.

use std::sync::Arc;

use popq_storage::{MemoryStore, Survey, UNREADABLE};

use super::*;

const HEADER: Family = Family::Messages;
const BODIES: Family = Family::Bodies;

/// Three chunks of two messages, with a bit flipped in one row of the middle one, or that row gone.
fn damaged_broker(row: Family, is_gone: bool) -> Sim {
    let mut broker = Sim::new();
    [["a", "b"], ["c", "d"], ["e", "f"]].into_iter().for_each(|chunk| broker.send(chunk));
    broker.call(create_group("default"));
    broker.store.with(row, |rows| {
        let key = rows.keys().nth(1).unwrap().clone();
        let value = rows.remove(&key).unwrap();
        // It is the store that finds a flipped bit in bodies.
        let flipped = if row == BODIES { UNREADABLE } else { [&[value[0] ^ 1], &value[1..]].concat().into() };
        rows.extend((!is_gone).then_some((key, flipped)));
    });
    broker.crash(secs(0));
    broker
}

#[test]
fn damaged_bodies_become_dead_letters_that_say_so_and_the_rest_flows() {
    for is_gone in [false, true] {
        let mut broker = damaged_broker(BODIES, is_gone);
        assert_eq!(broker.drain(), ["a", "b", "e", "f"]);

        let Answer::DeadPage(page) = broker.call(Call::Dead(dead(wire::DeadAction::List))) else { panic!() };
        assert_eq!(page.letters.len(), 2);
        for letter in page.letters {
            assert!(
                letter.message.is_none() && letter.error.contains(r#"topic "t", queue 0, offsets 2 to 3"#),
                "{letter:?}"
            );
        }
    }
}

#[test]
fn a_damaged_header_is_counted_and_stops_neither_pops_nor_trimming() {
    for is_gone in [false, true] {
        let mut broker = damaged_broker(HEADER, is_gone);
        let delivered = [broker.drain(), broker.drain()].concat();
        assert_eq!((delivered.concat(), broker.stats().damaged, broker.stats().ready), ("abef".into(), 2, 0));

        broker.crash(secs(100 * 3600));
        broker.advance(secs(1));
        assert_eq!((broker.store.chunk_rows(), broker.stats().topic_bytes), (0, 0));
    }
}

#[test]
fn a_survey_names_the_damage_and_its_salvage_is_whole() {
    for (row, is_gone) in [(HEADER, false), (HEADER, true), (BODIES, false), (BODIES, true)] {
        let mut broker = damaged_broker(row, is_gone);
        let first = broker.pop_one(secs(60));
        broker.settle(ACK, &first);
        let timer = broker.send_one(delayed(secs(5), keyed("k", "timed")));
        let survey = Survey::of(broker.store.clone(), true).unwrap();
        let places: Vec<_> = survey.findings.iter().map(|finding| finding.place.clone()).collect();
        assert_eq!((places, survey.messages), (vec![Some((0, 0, 2..4))], 5));

        broker.store = Arc::new(MemoryStore::default());
        survey.salvage(0, broker.store.clone(), 7).unwrap();
        assert_eq!(Survey::of(broker.store.clone(), true).unwrap().findings, []);
        broker.crash(secs(0));
        assert_eq!(broker.decide(wire::decide::Action::Reschedule(at(0)), timer), Status::Ok);
        assert_eq!([broker.drain(), broker.drain()].concat(), ["b", "e", "f", "timed"]);
    }
}

fn ruin(broker: &mut Sim, family: Family, rows: std::ops::Range<usize>) {
    broker.store.with(family, |all| {
        all.values_mut().take(rows.end).skip(rows.start).for_each(|value| *value = UNREADABLE)
    });
    broker.crash(secs(0));
}

#[test]
fn a_block_of_many_headers_stops_neither_seeks_nor_pops_nor_trimming() {
    let mut broker = broker_with(0..8192);
    broker.advance(secs(1));
    broker.send(["last"]);
    broker.call(create_group("default"));
    ruin(&mut broker, Family::Messages, 1..7);

    broker.call(seek("t", "default", Some(1_800_000_001_000)));
    assert_eq!(broker.drain(), ["last"]);
    broker.call(seek("t", "default", Some(0)));
    assert_eq!(([broker.drain(), broker.drain()].concat().len(), broker.stats().damaged), (2049, 6144));
    broker.crash(secs(100 * 3600));
    broker.advance(secs(1));
    assert_eq!(broker.store.chunk_rows(), 0);
}

#[test]
fn a_key_moves_on_when_its_head_is_damaged() {
    let mut broker = Sim::new();
    ["a", "b"].into_iter().for_each(|body| _ = broker.send_one(keyed("k", body)));
    let head = broker.pop(2, secs(60)).remove(0);
    broker.settle(RELEASE, &head);
    ruin(&mut broker, Family::Messages, 0..1);

    assert_eq!([broker.drain(), broker.drain()].concat(), ["b"]);
}

#[test]
fn a_survey_misses_no_timer_or_index_row_and_a_salvage_loses_only_what_is_damaged() {
    let held = || {
        let mut broker = Sim::new();
        let ids = [1, 2, 3].map(|n| broker.send_one(wire::Message { hold: true, ..keyed(n, n) }));
        (broker, ids)
    };
    for (family, lost) in
        [(Family::Timers, 0), (Family::Index, 0), (Family::Pending, 1), (Family::Deferred, 1)]
    {
        for row in 0..held().0.store.count(family) {
            let (mut broker, ids) = held();
            ruin(&mut broker, family, row..row + 1);
            let survey = Survey::of(broker.store.clone(), true).unwrap();
            assert!(!survey.findings.is_empty(), "row {row} of {family:?}");

            broker.store = Arc::new(MemoryStore::default());
            survey.salvage(0, broker.store.clone(), 7).unwrap();
            broker.crash(secs(0));
            broker.call(decide(COMMIT, ids));
            assert_eq!(broker.drain().len(), 3 - lost, "row {row} of {family:?}");
        }
    }
}

#[test]
fn a_redriven_message_is_shown_though_its_log_is_trimmed() {
    let mut broker = broker_with(["a"]);
    let first = broker.pop_one(secs(60));
    broker.settle(reject(""), &first);
    broker.crash(secs(100 * 3600));
    broker.advance(secs(1));
    broker.call(Call::Dead(dead(wire::DeadAction::Redrive)));

    let Answer::Shown(shown) = broker.call(Call::Show(wire::Show { id: first.id })) else { panic!() };
    assert_eq!(shown.groups[0].state(), wire::State::Ready);
    assert_eq!((broker.drain().concat(), broker.store.count(Family::Dead)), ("a".into(), 0));
}

#[test]
fn if_progress_is_in_doubt_a_salvage_replays() {
    let mut broker = broker_with(["a", "b"]);
    let batch = broker.pop(2, secs(60));
    broker.settle(ACK, &batch[0]);
    let survey = Survey::of(broker.store.clone(), false).unwrap();
    assert!(survey.findings[0].problem.contains("starts again at the oldest"));

    broker.store = Arc::new(MemoryStore::default());
    survey.salvage(0, broker.store.clone(), 7).unwrap();
    broker.crash(secs(0));
    assert_eq!((broker.settle(ACK, &batch[1]), broker.drain().concat()), (Status::LeaseLost, "ab".into()));
}

#[test]
fn a_body_that_does_not_match_its_producers_checksum_is_refused() {
    let damaged = wire::Message { body: "b".into(), ..summed(message("a")) };
    assert_refused(
        &mut Sim::new(),
        send([message("a"), damaged]),
        Code::Invalid,
        "message 2 does not match its checksum",
    );
}

#[test]
fn work_that_fails_for_the_loss_of_the_lead_is_not_stuck() {
    let mut broker = Sim::new();
    broker.send_one(delayed(secs(5), message("a")));
    broker.store.set_deposed(true);
    broker.advance(secs(6));
    broker.store.set_deposed(false);
    let stats = broker.stats();
    assert_eq!((stats.scheduled, stats.stuck), (1, None));
}
