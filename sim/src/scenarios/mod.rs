//! The rules, one test each.

mod access;
mod barriers;
mod bounded_work;
mod clock_steps;
mod commits;
mod counts;
mod damage;
mod dedup;
mod deleting;
mod dropping;
mod failures;
mod fairness;
mod forwarding;
mod groups;
mod keys;
mod leases;
mod look_ups;
mod pauses;
mod popping;
mod priorities;
mod queues;
mod rates;
mod repeats;
mod replay;
mod retention;
mod schedules;
mod thinning;
mod timers;
mod transactions;
mod waiting;

use popq_engine::rows::Family;
use popq_protocol::wire::{self, Code, KeyMode, PutMode, Status, reply::Answer, request::Call};

use crate::{
    calls::*,
    node::Sim,
    time::{GRACE, ms, secs},
};

const MOMENT: std::time::Duration = std::time::Duration::from_micros(1);

/// A broker that was sent these messages.
fn broker_with(bodies: impl IntoIterator<Item = impl ToString>) -> Sim {
    let mut broker = Sim::new();
    broker.send(bodies);
    broker
}

fn set_group(broker: &mut Sim, settings: wire::GroupSettings) {
    broker.call(put_group("t", "default", PutMode::Declare, settings));
}

fn set_per_key(broker: &mut Sim, mode: KeyMode, limit: u32) {
    set_group(broker, wire::GroupSettings { per_key: Some(per_key(mode, limit)), ..Default::default() });
}

/// The settings of a group whose keys restrict nothing.
fn any_key() -> wire::GroupSettings {
    wire::GroupSettings { per_key: Some(per_key(KeyMode::Any, 0)), ..Default::default() }
}

/// Each body's first letter is its key, and one that starts with `-` has none.
fn send_keyed(broker: &mut Sim, bodies: &str) -> u64 {
    let of = |body: &str| if body.starts_with('-') { message(body) } else { keyed(&body[..1], body) };
    let Answer::Sent(sent) = broker.call(send(bodies.split(' ').map(of))) else { panic!() };
    sent.first_id
}

/// The first 100 of the group's keys, from all pages.
fn listed_keys(broker: &mut Sim) -> Vec<wire::KeyDepth> {
    let mut request =
        wire::DeepKeys { topic: "t".into(), group: "default".into(), max: 100, ..Default::default() };
    let mut all = wire::KeyPage::default();
    loop {
        let Answer::KeyPage(page) = broker.call(Call::DeepKeys(request.clone())) else { panic!() };
        all.add(page, 100);
        let Some(next) = all.next.take() else { return all.keys };
        request.cursor = next;
    }
}

/// Where the message is for the first group.
fn show(broker: &mut Sim, id: u64) -> wire::Whereabouts {
    let Answer::Shown(mut shown) = broker.call(Call::Show(wire::Show { id })) else { panic!() };
    assert_eq!(shown.stored.unwrap().id, id);
    shown.groups.remove(0)
}

/// Gives the bodies, which must be numbers.
fn find(broker: &mut Sim, conditions: wire::Find) -> Vec<u64> {
    let (mut request, mut found) = (wire::Find { topic: "t".into(), max: 3, ..conditions }, Vec::new());
    loop {
        let Answer::Found(page) = broker.call(Call::Find(request.clone())) else { panic!() };
        let number = |stored: wire::Stored| {
            str::from_utf8(&stored.message.unwrap().body).unwrap().parse::<u64>().unwrap()
        };
        found.extend(page.messages.into_iter().map(number));
        let Some(next) = page.next else { return found };
        request.cursor = next;
    }
}

/// A broker whose topic `t` has its group `default`.
fn queue(group: wire::GroupSettings) -> Sim {
    let mut broker = Sim::new();
    broker.call(put_queue("t", PutMode::Create, group));
    broker
}

fn delayed(delay: std::time::Duration, message: wire::Message) -> wire::Message {
    wire::Message { due: Some(after(delay)), ..message }
}

#[track_caller]
fn assert_refused(broker: &mut Sim, call: Call, code: Code, cause: &str) {
    let commits = broker.commits;
    let refusal = broker.try_call(call).unwrap_err();
    assert_eq!((refusal.code(), refusal.maybe_applied), (code, false), "{refusal}");
    assert!(refusal.message.contains(cause), "{refusal}");
    assert_eq!(broker.commits, commits, "a refusal wrote something");
}
