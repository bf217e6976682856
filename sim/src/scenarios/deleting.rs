//! What is deleted stays so, whoever still uses it.

use super::*;

#[test]
fn no_pop_and_no_change_of_settings_makes_a_deleted_default_group_again() {
    let mut broker = broker_with(["acked"]);
    broker.drain();
    broker.call(delete_group("t", "default"));
    broker.crash(secs(1));

    for call in [Call::Pop(pop(1, secs(5))), put_queue("t", PutMode::Set, Default::default())] {
        assert_refused(&mut broker, call, Code::NotFound, r#"no group "default""#);
    }
}

#[test]
fn a_consumer_is_told_that_its_topic_or_group_was_deleted_even_if_it_is_made_again() {
    for (delete, cause) in [
        (delete_topic("t"), r#"topic "t" was deleted"#),
        (delete_group("t", "default"), r#"group "default" of topic "t" was deleted"#),
    ] {
        let mut broker = Sim::new();
        let group_serial = popped(broker.call(Call::Pop(pop(1, secs(5))))).group_serial;
        let next = Call::Pop(wire::Pop { group_serial, ..pop(1, secs(5)) });
        broker.call(next.clone());
        broker.call(delete);

        assert_refused(&mut broker, next.clone(), Code::NotFound, cause);
        broker.call(create_group("default"));
        assert_refused(&mut broker, next, Code::NotFound, cause);
    }
}

#[test]
fn a_resolver_does_not_make_its_deleted_topic_again() {
    let mut broker = Sim::new();
    let Call::Ask(first) = ask("t", secs(1)) else { panic!() };
    let Answer::Asked(asked) = broker.call(Call::Ask(first.clone())) else { panic!() };
    broker.call(delete_topic("t"));

    let next = Call::Ask(wire::Ask { topic_serial: asked.topic_serial, ..first });
    assert_refused(&mut broker, next, Code::NotFound, r#"topic "t" was deleted"#);
}

#[test]
fn a_redrive_or_purge_as_of_a_list_spares_what_died_since() {
    for action in [wire::DeadAction::Redrive, wire::DeadAction::Purge] {
        let mut broker = broker_with(["late", "shown", "late too"]);
        let batch = broker.pop(3, secs(60));
        broker.settle(reject(""), &batch[1]);
        let Answer::DeadPage(shown) = broker.call(Call::Dead(dead(wire::DeadAction::ListBriefly))) else {
            panic!()
        };
        broker.call(settle(reject(""), [0, 2].map(|index| batch[index].receipt.clone())));
        broker.crash(secs(1));

        let Answer::DeadPage(done) =
            broker.call(Call::Dead(wire::Dead { as_of: shown.as_of, ..dead(action) }))
        else {
            panic!()
        };
        assert_eq!(Vec::from_iter(done.letters.iter().map(|letter| letter.id)), [batch[1].id]);
        assert_eq!(broker.stats().dead, 2);
    }
}
