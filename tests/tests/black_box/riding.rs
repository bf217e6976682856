//! Acks that ride on pops.

use futures_util::{FutureExt, TryStreamExt, future::try_join_all};
use popq_client::Rights;
use popq_tests::Relay;

use super::*;

/// How many requests the broker has had, and how many commits it has made. Each look is a request too.
fn counts(broker: &Broker) -> Result<[f64; 2]> {
    let [requests, commits] =
        ["popq_requests_total", "popq_commit_seconds_count"].map(|name| http::metric(&broker.http, name));
    Ok([requests?.unwrap(), commits?.unwrap()])
}

/// Gives the requests and the commits that `work` has cost for each of `messages`.
async fn cost_of(messages: usize, work: impl AsyncFnOnce(&Client) -> Result<()>) -> Result<[f64; 2]> {
    let (broker, client) = start().await?;
    client.send_batch("t", numbers(messages)).await?;
    let before = counts(&broker)?;
    work(&client).await?;
    let after = counts(&broker)?;
    assert_eq!(client.stats(None, None).await?[0].acked, messages as u64);
    Ok([0, 1].map(|index| (after[index] - before[index]) / messages as f64))
}

#[tokio::test]
async fn a_message_costs_one_request_and_one_sync_in_a_loop_a_stream_and_a_worker() -> Result<()> {
    let in_a_loop = cost_of(200, async |client| {
        let (consumer, mut done) = (client.consumer("t").invisible(LONG), Vec::new());
        for number in 0..=200 {
            let (settled, batch) = consumer.ack_and_pop(done.clone(), 1, NOW).await?;
            assert_eq!(settled, vec![Settled::Ok; done.len()]);
            assert_eq!(texts(&batch), Vec::from_iter(numbers(200).nth(number)));
            done = batch.iter().map(Delivery::receipt).collect();
        }
        Ok(())
    });
    let in_a_stream = cost_of(200, async |client| {
        let mut stream = client.consumer("t").invisible(LONG).stream(1);
        for _ in 0..200 {
            assert_eq!(stream.try_next().await?.unwrap().ack().await?, Settled::Ok);
        }
        Ok(())
    });
    // Its jobs are too slow for it to pop ahead.
    let in_a_worker = cost_of(50, async |client| {
        let worker =
            client.worker("t").invisible(LONG).max_jobs(50).shutdown_on(std::future::pending::<()>());
        assert_eq!(worker.run(|_| tokio::time::sleep(ms(55)).map(Ok)).await?.acked, 50);
        Ok(())
    });
    let costs = [in_a_loop.await?, in_a_stream.await?, in_a_worker.await?];
    assert!(costs.as_flattened().iter().all(|&cost| cost < 1.5), "{costs:?}");
    Ok(())
}

#[tokio::test]
async fn the_ack_takes_effect_before_the_pop_and_while_that_waits() -> Result<()> {
    let (broker, client) = start().await?;
    client.send_batch("t", ["a", "b"].map(|body| popq_client::Message::new(body).key("k"))).await?;
    let consumer = client.consumer("t").invisible(LONG);
    let first = consumer.pop(9, NOW).await?;
    let (_, second) = consumer.ack_and_pop([first[0].receipt()], 9, NOW).await?;
    assert_eq!((texts(&first), texts(&second)), (vec!["a"], vec!["b"]));

    let (third, sent) = tokio::join!(consumer.ack_and_pop([second[0].receipt()], 9, LONG), async {
        broker.stats_when("t", |stats| (stats.acked, stats.waiting) == (2, 1)).await?;
        anyhow::Ok(client.send("t", "c").await?)
    });
    assert_eq!(third?.1[0].id(), sent?.id);
    Ok(())
}

#[tokio::test]
async fn each_of_many_callers_gets_its_own_statuses_however_many_it_acks() -> Result<()> {
    let (_broker, client) = start().await?;
    client.send_batch("t", numbers(20_000)).await?;
    let consumer = client.consumer("t").invisible(LONG);
    let held = Vec::from_iter(consumer.pop(10_000, NOW).await?.iter().map(Delivery::receipt));
    let lost = [held[4], held[4500], held[9999]];
    client.reject(lost, "").await?;

    let shares = [&held[..3], &held[3..5], &held[5..5000], &held[5000..8000], &held[8000..]];
    let answers = try_join_all(shares.map(|share| consumer.ack_and_pop(share.to_vec(), 7, NOW))).await?;
    for (share, (settled, batch)) in shares.into_iter().zip(answers) {
        let is_lost = Vec::from_iter(settled.iter().map(|&settled| settled == Settled::LeaseLost));
        assert_eq!((is_lost, batch.len()), (share.iter().map(|receipt| lost.contains(receipt)).collect(), 7));
    }
    Ok(())
}

#[tokio::test]
async fn a_refusal_of_one_half_loses_nothing_of_the_other() -> Result<()> {
    let (broker, client) = start().await?;
    client.send_batch("t", ["a", "b"]).await?;
    client.send("u", "c").await?;
    let held = client.consumer("t").invisible(LONG).pop(2, NOW).await?;

    let missing = client.consumer("t").group("missing");
    let (settled, none) = missing.ack_and_pop([held[0].receipt()], 1, LONG).await?;
    assert_eq!((settled, none.len()), (vec![Settled::Ok], 0));
    assert_eq!(missing.ack_and_pop([], 1, LONG).await.unwrap_err().kind(), ErrorKind::NotFound);

    let path = broker.dir().join("u.toml");
    client.create_token("u", Rights::default().pop("u")).await?.save_profile(&path)?;
    let other = broker.client_builder().profile(path).connect().await?.consumer("u").invisible(LONG);
    assert_eq!(
        other.ack_and_pop([held[1].receipt()], 1, NOW).await.unwrap_err().kind(),
        ErrorKind::Forbidden
    );
    assert_eq!((other.pop(1, NOW).await?[0].attempt(), held[1].release().await?), (1, Settled::Ok));
    Ok(())
}

#[tokio::test]
async fn the_call_after_tells_of_a_deleted_group_though_that_is_made_again() -> Result<()> {
    let (_broker, client) = start().await?;
    client.send("t", "a").await?;
    let consumer = client.consumer("t").invisible(LONG);
    let held = consumer.pop(1, NOW).await?;
    client.delete_group("t", "default").await?;
    assert!(consumer.ack_and_pop([held[0].receipt()], 1, NOW).await?.1.is_empty());

    client.create_group("t", "default", Default::default()).await?;
    assert_eq!(consumer.ack_and_pop([], 1, NOW).await.unwrap_err().kind(), ErrorKind::NotFound);
    Ok(())
}

#[tokio::test]
async fn one_whose_reply_is_lost_takes_effect_once_through_a_restart() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let relay = Relay::start(&broker.addr).await?;
    let client = broker.client_builder().addr(&relay.addr).call_timeout(LONG).connect().await?;
    client.send_batch("t", ["acked", "popped", "left"]).await?;
    let consumer = client.consumer("t").invisible(LONG);
    let held = consumer.pop(1, NOW).await?;

    relay.lose_replies(true);
    let (answer, faults) = tokio::join!(consumer.ack_and_pop([held[0].receipt()], 1, NOW), async {
        broker.stats_when("t", |stats| (stats.acked, stats.in_flight, stats.ready) == (1, 1, 1)).await?;
        broker.restart().map(|()| relay.lose_replies(false))
    });
    let ((settled, popped), ()) = (answer?, faults?);
    assert_eq!((settled, texts(&popped)), (vec![Settled::Ok], vec!["popped"]));
    assert_eq!(texts(&consumer.pop(9, NOW).await?), ["left"]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_that_is_stopped_while_its_acks_ride_loses_none() -> Result<()> {
    let (broker, client) = start().await?;
    client.send_batch("t", numbers(100_000)).await?;
    let mut acked = 0;
    for _ in 0..10 {
        let (ran, mut runs) = tokio::sync::watch::channel(0);
        let count = runs.clone();
        let worker = client.worker("t").invisible(LONG);
        let worker = worker.shutdown_on(async move { runs.wait_for(|&runs| runs >= 20).await.map(drop) });
        let handler = move |_| {
            ran.send_modify(|runs| *runs += 1);
            std::future::ready(Ok(()))
        };
        let report = worker.run(handler).await?;
        assert_eq!(report.acked, *count.borrow());
        acked += report.acked;
    }
    assert_eq!(broker.stats_when("t", |stats| stats.in_flight == 0).await?.acked, acked);
    Ok(())
}
