//! No job takes all of a commit, and no read grows with what it does not ask about.

use super::*;
use crate::node::BOUNDS;

const LARGE_BODIES: usize = 120;

/// Each body is as large as the share of a commit that commands get.
fn large() -> wire::Message {
    message("x".repeat(BOUNDS.commit_bytes))
}

/// Lets the job begin, and gives the number of commits that a send to another topic then waits for.
fn commits_until_an_unrelated_send_is_answered(broker: &mut Sim) -> u64 {
    broker.step();
    let (before, ticket) =
        (broker.commits, broker.submit(Call::Send(wire::Send::new("other", [message("a")])), None));
    broker.step();
    while !broker.replies.iter().any(|(answered, _)| *answered == ticket) {
        broker.write_and_confirm();
    }
    broker.commits - before
}

#[test]
fn large_messages_that_fall_due_together_hold_up_no_other_topic() {
    let mut broker = Sim::new();
    (0..LARGE_BODIES).for_each(|_| _ = broker.send_one(delayed(secs(1), large())));
    broker.freeze(secs(2));
    assert_eq!(commits_until_an_unrelated_send_is_answered(&mut broker), 2);
    assert_eq!(broker.drain().len(), LARGE_BODIES);
}

#[test]
fn large_messages_that_are_committed_together_hold_up_no_other_topic() {
    for ids_per_call in [1, LARGE_BODIES] {
        let mut broker = Sim::new();
        let ids = Vec::from_iter(
            (0..LARGE_BODIES).map(|_| broker.send_one(wire::Message { hold: true, ..large() })),
        );
        ids.chunks(ids_per_call).for_each(|ids| _ = broker.submit(decide(COMMIT, ids.to_vec()), None));
        assert_eq!(commits_until_an_unrelated_send_is_answered(&mut broker), 2);
        assert_eq!(broker.drain().len(), LARGE_BODIES);
    }
}

#[test]
fn large_dead_letters_that_move_together_hold_up_no_other_topic() {
    let mut broker =
        queue(wire::GroupSettings { dead_letter_topic: Some("dead".into()), ..Default::default() });
    broker.call(create_topic("dead", 1));
    (0..LARGE_BODIES).for_each(|_| _ = broker.send_one(large()));
    let batch = broker.pop(4096, secs(60));
    broker.submit(settle(reject("bad"), receipts(&batch)), None);
    assert_eq!(commits_until_an_unrelated_send_is_answered(&mut broker), 2);
    broker.advance(secs(0));
    assert_eq!(broker.all_stats("dead")[0].ready, LARGE_BODIES as u64);
}

#[test]
fn a_stragglers_renewal_writes_a_row_of_its_own_size() {
    let mut broker = broker_with(0..4096);
    let mut batch = broker.pop(4096, secs(60));
    let straggler = batch.remove(3000);
    broker.call(settle(ACK, receipts(&batch)));
    assert_eq!(broker.settle(extend(secs(600)), &straggler), Status::Ok);
    let sizes =
        broker.store.with(Family::Checkpoints, |rows| Vec::from_iter(rows.values().map(|row| row.len())));
    assert!(matches!(sizes[..], [..64]), "{sizes:?}");

    broker.crash(secs(1));
    assert_eq!((broker.stats().in_flight, broker.stats().acked), (1, 4095));
    assert_eq!([&batch[0], &batch[4094], &straggler].map(|lease| broker.settle(ACK, lease)), [Status::Ok; 3]);
    assert_eq!((broker.stats().acked, broker.store.count(Family::Checkpoints)), (4096, 0));
}

#[test]
fn an_ack_record_that_cannot_be_read_costs_no_lease_and_revives_no_acked_message() {
    let mut broker = broker_with(["a", "b", "c"]);
    let batch = broker.pop(3, secs(10));
    broker.settle(ACK, &batch[0]);
    broker
        .store
        .with(Family::Acks, |rows| rows.values_mut().take(1).for_each(|row| *row = popq_storage::UNREADABLE));
    assert_eq!(broker.settle(ACK, &batch[1]), Status::Ok);
    broker.crash(secs(1));
    broker.advance(secs(20));
    assert_eq!(broker.drain(), ["c"]);
}

/// The topic `t` has 256 partitions with one message each, and groups `g000` and so on.
fn wide_topic(groups: usize) -> Sim {
    let mut broker = Sim::new();
    broker.call(create_topic("t", 256));
    broker.send(0..256);
    (0..groups).for_each(|number| _ = broker.call(create_group(&format!("g{number:03}"))));
    broker
}

#[test]
fn stats_of_idle_groups_cost_what_those_of_one_do_and_write_nothing() {
    let rows_read = |groups| {
        let mut broker = wide_topic(groups);
        broker.crash(secs(1));
        broker.advance(secs(5));
        let (before, commits, lines) = (broker.store.rows_read(), broker.commits, broker.all_stats("t"));
        assert_eq!((lines.len(), broker.commits), (groups, commits));
        assert!(lines.iter().all(|line| line.ready == 256 && line.oldest_ready_age_ms == Some(6000)));
        broker.store.rows_read() - before
    };
    assert_eq!(rows_read(200), rows_read(1));
}

#[test]
fn stats_of_a_wide_topic_come_in_pages_that_agree() {
    let mut broker = wide_topic(40);
    broker.call(create_topic("t-after", 1));
    for number in 0..40 {
        let batch = broker.pop_with(wire::Pop { group: Some(format!("g{number:03}")), ..pop(256, secs(60)) });
        broker.call(settle(ACK, receipts(&batch[usize::from(number == 33)..])));
    }
    for topic in [Some("t".to_owned()), None] {
        let (mut request, mut lines, mut pages) =
            (wire::Stats { topic, ..Default::default() }, Vec::new(), 1);
        // This is how the client of the first release follows the pages.
        loop {
            let Answer::StatsPage(page) = broker.call(Call::Stats(request.clone())) else { panic!() };
            lines.extend(page.groups);
            if page.next <= request.after {
                break;
            }
            (request.after, pages) = (page.next, pages + 1);
        }
        let holders = Vec::from_iter(lines.iter().filter(|line| line.holds_oldest).map(|line| line.group()));
        assert_eq!((lines.len(), holders), (40 + usize::from(request.topic.is_none()), vec!["g033"]));
        assert!(pages >= 3 && lines.is_sorted_by_key(|line| (&line.topic, &line.group)));
    }
}

#[test]
fn long_lists_of_numbers_receipts_and_pairs_are_refused_as_past_a_limit() {
    let of = |batch| wire::Send { topic: "t".into(), messages: Some(batch) };
    let sizes = |count| of(wire::Batch { sizes: vec![0; count], ..Default::default() });
    let twice = |settlement| Call::Settle(wire::Settle { settlements: vec![settlement; 2] });
    let ack = wire::settlement::Action::Ack(wire::Ack { sends: vec![sizes(2500)], result: None });
    let pairs = || (0..5000).map(|n| (n.to_string(), String::new())).collect();
    let mut broker = broker_with(["a"]);
    for call in [
        Call::Send(sizes(5000)),
        twice(wire::Settlement { receipts: vec![0; 16 * 2500].into(), action: Some(ACK) }),
        twice(wire::Settlement::new(ack, [[0; 16]])),
        set_topic("t", wire::TopicSettings { notes: pairs(), ..Default::default() }),
        Call::Find(wire::Find { topic: "t".into(), max: 1, properties: pairs(), ..Default::default() }),
    ] {
        assert_refused(&mut broker, call, Code::Limit, "the limit is");
    }
    let checksums = of(wire::Batch { checksums: vec![0; 5000], ..Default::default() });
    assert_refused(&mut broker, Call::Send(checksums), Code::Invalid, "5000 checksums");
}
