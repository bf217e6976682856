//! Keys.

use popq_client::Message;

use super::*;

#[tokio::test]
async fn other_keys_flow_past_a_million_messages_behind_a_stuck_one() -> Result<()> {
    let (mut broker, client) = start().await?;
    for round in 0..10 {
        client.send_batch("t", (0..100_000).map(|_| Message::new("stuck").key("stuck"))).await?;
        client.send("t", Message::new("other").key(round.to_string())).await?;
    }
    let (consumer, mut held) = (client.consumer("t").invisible(LONG), Vec::new());
    while held.len() < 11 {
        held.extend(consumer.pop(100, LONG).await?);
    }
    assert_eq!(texts(&held), [&["stuck"][..], &["other"; 10]].concat());

    broker.restart()?;
    let stats = broker.stats_when("t", |_| true).await?;
    assert_eq!((stats.ready, stats.blocked), (0, 999_999));
    let keys = popq(&broker, "stats --keys --json").json();
    let stuck = json!({
        "topic": "t", "group": "default", "key": "stuck", "in_flight": 1, "backlog": 999_999, "blocked": 999_999,
        "at_rate": false, "paused": false, "paused_until": null,
    });
    assert_eq!((keys.len(), &keys[0]), (11, &stuck));
    held[0].ack().await?;
    assert_eq!(texts(&consumer.pop(100, NOW).await?), ["stuck"]);
    Ok(())
}

#[test]
fn a_group_runs_each_key_once() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let group = popq(&broker, "group create t default --per-key once --once-for 1h --json").json();
    assert_eq!((&group[0]["per_key"], &group[0]["once_for_ms"]), (&json!("once"), &json!(3_600_000)));
    for key in ["a", "b"] {
        popq(&broker, &format!("send t {key}1 {key}2 {key}3 --key {key} --json")).json();
    }

    assert_eq!(popq(&broker, "work t --exit-when-idle 0s -- cat").out, "a1b1");
    assert_eq!(popq(&broker, "stats --json").json()[0]["skipped"], 4);
    assert_eq!(popq(&broker, "group set t default --per-key 5 --json").json()[0]["per_key"], 5);
    popq(&broker, "group set t default --per-key 0").fails(1, "the limit per key is 0");
    Ok(())
}

#[test]
fn a_worker_is_not_idle_while_its_own_ack_frees_a_key() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let lines: String = numbers(100).map(|n| n + "\n").collect();
    popq_fed(&broker, "send t --lines - --key k --json", lines.as_bytes()).json();

    assert_eq!(
        popq(&broker, "work t --concurrency 4 --exit-when-idle 0s -- cat").out,
        lines.replace('\n', "")
    );
    Ok(())
}
