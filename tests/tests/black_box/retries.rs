//! The client against a broker that restarts, freezes or cannot be heard.

use popq_tests::Relay;
use rustix::process::Signal;

use super::*;

async fn behind_a_relay() -> Result<(Broker, Relay, Client)> {
    let broker = Broker::start(POPQ)?;
    let relay = Relay::start(&broker.addr).await?;
    let client = broker.client_builder().addr(&relay.addr).call_timeout(LONG).connect().await?;
    Ok((broker, relay, client))
}

#[tokio::test]
async fn calls_whose_replies_are_lost_take_effect_once_through_a_restart() -> Result<()> {
    let (mut broker, relay, client) = behind_a_relay().await?;
    client.send_batch("t", ["acked", "popped", "left"]).await?;
    let consumer = client.consumer("t").invisible(LONG);
    let held = consumer.pop(1, NOW).await?;

    relay.lose_replies(true);
    let faults = async {
        broker.stats_when("t", |stats| (stats.acked, stats.in_flight, stats.ready) == (1, 1, 2)).await?;
        broker.restart()?;
        relay.lose_replies(false);
        anyhow::Ok(())
    };
    let (acked, popped, sent, faults) =
        tokio::join!(held[0].ack(), consumer.pop(1, NOW), client.send("t", "sent"), faults);

    faults?;
    assert_eq!((acked?, texts(&popped?)), (Settled::Ok, vec!["popped"]));
    let rest = consumer.pop(9, NOW).await?;
    assert_eq!((texts(&rest), rest[1].id()), (vec!["left", "sent"], sent?.id));
    Ok(())
}

#[tokio::test]
async fn a_waiting_pop_outlives_a_kill_and_a_clean_stop() -> Result<()> {
    let (mut broker, client) = start().await?;
    let consumer = client.consumer("t");
    let waiting = tokio::spawn(async move { consumer.pop(1, LONG).await });
    broker.stats_when("t", |stats| stats.waiting == 1).await?;
    broker.restart()?;
    broker.stats_when("t", |stats| stats.waiting == 1).await?;
    broker.stop()?;
    broker.restart()?;

    client.send("t", "a").await?;
    assert_eq!(texts(&waiting.await??), ["a"]);
    Ok(())
}

#[tokio::test]
async fn a_failed_call_says_whether_it_may_have_taken_effect() -> Result<()> {
    let (mut broker, _) = start().await?;
    let client = broker.client_builder().call_timeout(ms(3000)).connect().await?;
    broker.process.freeze()?;
    let unanswered = client.send("t", "a").await.unwrap_err();
    assert!(
        unanswered.may_have_taken_effect() && unanswered.to_string().ends_with("may have taken effect"),
        "{unanswered}"
    );

    broker.process.kill();
    // This one changes nothing anyway, and lets the client find that the connection is dead.
    assert!(!client.topics().await.unwrap_err().may_have_taken_effect());
    let unsent = client.send("t", "b").await.unwrap_err();
    assert_eq!((unsent.kind(), unsent.may_have_taken_effect()), (ErrorKind::Unreachable, false), "{unsent}");
    Ok(())
}

#[tokio::test]
async fn a_lease_survives_a_broker_that_is_frozen_past_its_deadline() -> Result<()> {
    let broker = Broker::with_settings(POPQ, "revive_grace = '5m'")?;
    let client = broker.client_builder().call_timeout(LONG).connect().await?;
    client.send("t", "a").await?;
    let held = client.consumer("t").invisible(ms(4000)).pop(1, NOW).await?;
    broker.process.freeze()?;
    tokio::time::sleep(ms(4500)).await;
    broker.process.signal(Signal::CONT)?;

    assert!(client.consumer("t").pop(1, ms(200)).await?.is_empty());
    assert_eq!(held[0].ack().await?, Settled::Ok);
    Ok(())
}

#[tokio::test]
async fn a_call_that_is_kept_and_not_polled_holds_up_no_other_through_a_restart() -> Result<()> {
    let (mut broker, client) = start().await?;
    let consumer = client.consumer("t");
    let mut kept = std::pin::pin!(consumer.pop(1, LONG));
    assert!(tokio::time::timeout(ms(100), &mut kept).await.is_err());
    broker.stop()?;
    // It is left while it dials.
    assert!(tokio::time::timeout(ms(500), &mut kept).await.is_err());
    broker.restart()?;

    let sent = client.send("t", "a").await?;
    assert_eq!(kept.await?[0].id(), sent.id);
    Ok(())
}
