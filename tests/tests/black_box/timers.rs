//! Scheduled messages, priorities, ttl and dedup ids.

use std::{collections::BTreeSet, time::SystemTime};

use popq_client::{Decided, Message};

use super::*;

#[tokio::test]
async fn timers_fire_once_in_order_and_never_early_though_the_broker_is_killed() -> Result<()> {
    const TIMERS: u32 = 100_000;
    let mut broker = Broker::start(POPQ)?;
    let client = broker.client_builder().call_timeout(LONG).connect().await?;
    let due = |first: SystemTime, n: u32| first + Duration::from_micros(50) * n;
    // All must be stored before the first is due, however slow the machine.
    let mut lead = ms(3000);
    let first = loop {
        let first = SystemTime::now() + lead;
        client.send_batch("t", (0..TIMERS).map(|n| Message::new(n.to_string()).at(due(first, n)))).await?;
        if SystemTime::now() < first {
            break first;
        }
        client.delete_topic("t").await?;
        lead *= 2;
    };

    let (consumer, mut seen, mut kills) = (client.consumer("t").invisible(LONG), 0, 0);
    while seen < TIMERS {
        for body in texts(&consumer.pop(1000, LONG).await?) {
            assert!(
                body == seen.to_string() && SystemTime::now() >= due(first, seen),
                "{body} is not {seen}, or is early"
            );
            seen += 1;
        }
        if seen > kills * 10_000 && kills < 5 {
            kills += 1;
            broker.process.kill();
            if kills == 5 {
                tokio::time::sleep(due(first, TIMERS).duration_since(SystemTime::now()).unwrap_or_default())
                    .await;
            }
            broker.restart()?;
        }
    }
    let stats = broker.stats_when("t", |stats| stats.scheduled == 0).await?;
    assert_eq!((stats.ready, stats.in_flight), (0, TIMERS.into()));
    Ok(())
}

#[tokio::test]
async fn a_cancel_that_races_the_due_time_tells_the_truth() -> Result<()> {
    let (broker, client) = start().await?;
    let delays = (1..3000).map(|n| ms(n / 5)).chain([LONG]);
    let ids: Vec<_> = client
        .send_batch("t", delays.map(|delay| Message::new("").delay(delay)))
        .await?
        .iter()
        .map(|sent| sent.id)
        .collect();
    // From the first due to the last, so that the cancels keep near the moving edge.
    let mut late = BTreeSet::new();
    for ids in ids.chunks(5) {
        tokio::time::sleep(Duration::from_micros(rand::random_range(0..500))).await;
        for (id, decided) in ids.iter().zip(client.cancel(ids.iter().copied()).await?) {
            assert_ne!(decided, Decided::NotFound);
            late.extend((decided == Decided::TooLate).then_some(*id));
        }
    }

    broker.stats_when("t", |stats| stats.scheduled == 0).await?;
    let delivered: BTreeSet<_> =
        client.consumer("t").pop(4000, NOW).await?.iter().map(Delivery::id).collect();
    assert!(delivered == late && (1..ids.len()).contains(&late.len()));
    Ok(())
}

#[test]
fn a_message_due_in_a_year_is_found_moved_and_cancelled_after_a_restart() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let ids = field(&popq(&broker, "send t a b --delay 365d --json").json(), "id");
    let keyed = field(&popq(&broker, "send t c d --key k --delay 365d --json").json(), "id");
    broker.restart()?;
    assert_eq!(field(&popq(&broker, "find t --scheduled --limit 3 --json").json(), "body"), ["a", "b", "c"]);
    assert_eq!(popq(&broker, "stats --json").json()[0]["scheduled"], 4);

    assert_eq!(
        popq_fed(&broker, "cancel - --json", ids[0].as_bytes()).json(),
        [json!({"id": ids[0], "status": "ok"})]
    );
    popq(&broker, &format!("reschedule {} --at 2001-01-01T00:00:00+02:00 --json", ids[1])).json();
    let late = popq(&broker, &format!("cancel {} 00000000000000ff --json", ids[1]));
    assert_eq!((late.code, field(&late.lines(), "status")), (1, vec!["too_late".into(), "not_found".into()]));
    assert_eq!(field(&popq(&broker, "pop t --max 9 --json").json(), "id"), ids[1..]);

    assert_eq!(field(&popq(&broker, "reschedule --topic t --key k --delay 1h --json").json(), "id"), keyed);
    assert_eq!(field(&popq(&broker, "cancel --topic t --key k --json").json(), "id"), keyed);
    popq(&broker, "cancel --topic t --key k").fails(1, "has no scheduled or held message");
    popq(&broker, "cancel --key k").fails(2, "--topic");
    Ok(())
}

#[test]
fn a_bad_time_delay_or_priority_is_named_and_nothing_is_stored() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "send t a --at tomorrow").fails(2, "--at");
    popq(&broker, "send t a --delay -5s").fails(2, "--delay");
    popq(&broker, "send t a --delay 4000d").fails(1, "the delay is 4000 days");
    popq(&broker, "send t a b --priority 10").fails(1, "the priority is 10");
    popq_fed(&broker, "send t --jsonl -", br#"{"body": "a", "priority": 10}"#).fails(1, "the priority is 10");
    assert_eq!(popq(&broker, "stats --json").json().len(), 0);
    Ok(())
}

#[tokio::test]
async fn json_lines_carry_priorities_ttls_and_dedup_ids() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let lines = br#"{"body": "stale", "ttl": "1ms"}
        {"body": "low", "dedup_id": "d"}
        {"body": "again", "dedup_id": "d"}
        {"body": "high", "priority": 9, "delay": "1ms"}"#;
    let sent = popq_fed(&broker, "send t --jsonl - --json", lines).json();
    assert_eq!(sent[2], json!({"id": sent[1]["id"], "duplicate": true, "replaced": null}));
    broker.restart()?;
    assert_eq!(popq(&broker, "send t x --dedup-id d --json").json(), sent[2..3]);

    broker.stats_when("t", |stats| stats.scheduled == 0).await?;
    assert_eq!(field(&popq(&broker, "pop t --max 9 --json").json(), "body"), ["high", "low"]);
    assert_eq!(popq(&broker, "stats --json").json()[0]["expired"], 1);
    assert_eq!(popq(&broker, "topic set t --dedup-window 1h --json").json()[0]["dedup_window_ms"], 3_600_000);
    Ok(())
}

#[tokio::test]
async fn sends_that_share_a_request_each_learn_whether_they_were_first() -> Result<()> {
    let (_broker, client) = start().await?;
    let sends = (0..300).map(|n| client.send("t", Message::new("").dedup_id((n % 100).to_string())));
    let sent = futures_util::future::try_join_all(sends).await?;

    assert_eq!(sent.iter().filter(|sent| !sent.duplicate).count(), 100);
    assert!((100..300).all(|n| sent[n].id == sent[n % 100].id));
    assert_eq!(client.consumer("t").pop(999, NOW).await?.len(), 100);
    Ok(())
}
