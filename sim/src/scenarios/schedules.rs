//! Schedules. The workload of `jobs` has the crashes and the steps of the clock.

use popq_protocol::wire::{Act, schedule::Action};

use super::*;

fn every(time: std::time::Duration) -> wire::ScheduleSettings {
    wire::ScheduleSettings {
        cron: None,
        every_ms: Some(time.as_millis() as u64),
        allows_overlap: true,
        ..cron("")
    }
}

#[test]
fn setting_what_is_in_force_writes_nothing_and_a_new_body_keeps_the_next_run() {
    let mut broker = Sim::new();
    broker.call(set_schedule("t", "s", every(secs(60))));
    broker.advance(secs(40));
    let commits = broker.commits;
    broker.call(set_schedule("t", "s", every(secs(60))));
    assert_eq!(broker.commits, commits);
    broker.call(set_schedule(
        "t",
        "s",
        wire::ScheduleSettings { message: Some(message("new")), ..every(secs(60)) },
    ));
    broker.advance(secs(21));
    assert_eq!(broker.drain(), ["new"]);
}

#[test]
fn many_schedules_that_are_due_together_each_run_once() {
    let mut broker = Sim::new();
    (0..100).for_each(|number| drop(broker.call(set_schedule("t", &number.to_string(), cron("@hourly")))));
    broker.crash(secs(5 * 3600 + 60));
    broker.advance(secs(1));
    let names = broker.take_all("t").into_iter().map(|message| message.properties["popq.schedule"].clone());
    assert_eq!((std::collections::BTreeSet::from_iter(names).len(), broker.stats().sent), (100, 100));
    assert!(broker.schedules().iter().all(|of| (of.runs, of.missed) == (1, 4)));
}

#[test]
fn a_full_topic_puts_runs_off_and_then_makes_one() {
    let mut broker = Sim::new();
    let limit =
        |max_bytes| set_topic("t", wire::TopicSettings { max_bytes: Some(max_bytes), ..Default::default() });
    broker.call(limit(100));
    broker.send(["x".repeat(90)]);
    broker.call(set_schedule("t", "s", every(secs(10))));
    broker.advance(secs(35));
    assert_eq!(broker.stats().stuck(), r#"its schedules cannot run: topic "t" or the disk has no room"#);
    broker.call(limit(0));
    broker.advance(secs(2));
    let info = broker.schedules().remove(0);
    assert_eq!((info.runs, info.missed, broker.stats().stuck), (1, 2, None));
}

#[test]
fn a_run_that_can_never_fit_its_topic_is_missed_and_holds_up_no_other() {
    let mut broker = Sim::new();
    broker.call(set_topic("t", wire::TopicSettings { max_bytes: Some(1000), ..Default::default() }));
    broker.call(set_schedule(
        "t",
        "large",
        wire::ScheduleSettings { message: Some(message("x".repeat(1000))), ..every(secs(10)) },
    ));
    broker.call(set_schedule("t", "small", every(secs(10))));
    broker.advance(secs(25));
    assert_eq!(Vec::from_iter(broker.schedules().iter().map(|of| (of.runs, of.missed))), [(0, 2), (2, 0)]);
}

#[test]
fn a_run_waits_for_every_group_but_one_whose_filter_skips_it() {
    let mut broker = queue(Default::default());
    broker.call(put_group(
        "t",
        "picky",
        PutMode::Create,
        wire::GroupSettings { tags: names(&["a"]), ..Default::default() },
    ));
    broker.call(set_schedule("t", "s", wire::ScheduleSettings { allows_overlap: false, ..every(secs(10)) }));
    broker.advance(secs(21));
    broker.drain();
    broker.advance(secs(10));
    broker.call(create_group("late"));
    broker.drain();
    broker.advance(secs(10));
    let info = broker.schedules().remove(0);
    assert_eq!((info.runs, info.skipped), (2, 2));
}

#[test]
fn a_paused_schedule_runs_by_hand_and_a_deleted_one_leaves_no_row() {
    let mut broker = Sim::new();
    broker.call(set_schedule("t", "s", every(secs(10))));
    broker.call(on_schedule("t", "s", Action::Pause(Act {})));
    broker.call(on_schedule("t", "s", Action::Run(Act {})));
    broker.advance(secs(100));
    broker.call(on_schedule("t", "s", Action::Resume(Act {})));
    broker.call(on_schedule("t", "s", Action::Delete(Act {})));
    broker.advance(secs(100));
    assert_eq!((broker.drain().len(), broker.store.count(Family::Timers)), (1, 0));
    assert_refused(
        &mut broker,
        on_schedule("t", "s", Action::Run(Act {})),
        Code::NotFound,
        "has no schedule",
    );
}

#[test]
fn a_schedule_that_could_never_work_is_refused() {
    let mut broker = Sim::new();
    for (settings, code, cause) in [
        (cron("0 0 30 2 *"), Code::Invalid, "never due"),
        (every(ms(999)), Code::Limit, "at least 1s"),
        (wire::ScheduleSettings { every_ms: Some(1000), ..cron("@daily") }, Code::Invalid, "either"),
        (
            wire::ScheduleSettings { message: Some(delayed(secs(1), message(""))), ..cron("@daily") },
            Code::Invalid,
            "delay",
        ),
        (
            wire::ScheduleSettings { message: Some(message("x".repeat(65_537))), ..cron("@daily") },
            Code::Limit,
            "65536",
        ),
    ] {
        assert_refused(&mut broker, set_schedule("t", "s", settings), code, cause);
    }
}
