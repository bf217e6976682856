//! Clients that ask for too much, or take too little.

use futures_util::future::{select_all, try_join_all};
use popq_protocol::{
    limits,
    wire::{self, Code, reply::Answer, request::Call},
};
use popq_tests::eventually;

use super::{raw::*, *};

const MIB: usize = 1 << 20;
const LARGEST_PREFIX: &[u8] = &(16u32 << 20).to_be_bytes();

#[tokio::test]
async fn uploads_that_stall_give_their_memory_back() -> Result<()> {
    let (broker, mut stalled) = (Broker::start(POPQ)?, Vec::new());
    for _ in 0..4 {
        let connection = session(&broker).await?;
        let (mut send, recv) = connection.open().await?;
        send.write(LARGEST_PREFIX[..].into()).await?;
        exchange(&connection, &framed(Call::ListTopics(Default::default()))).await?;
        stalled.push((send, recv, connection));
    }

    let client = broker.client_builder().call_timeout(ms(50_000)).connect().await?;
    client.send("t", vec![0; MIB]).await?;
    assert_refused(&reply(&mut stalled[0].1).await?.1, Code::Unavailable, "did not arrive in time");
    Ok(())
}

/// Without a bound of its own it would hold all memory for replies, 3 s at a time, for minutes.
#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
async fn a_client_that_never_reads_holds_up_no_other() -> Result<()> {
    let (broker, client) = start().await?;
    let (body, deaf, mut unread) =
        (popq_client::Message::new(vec![0; 4 * MIB]), session(&broker).await?, Vec::new());
    let sent = client.send_batch("t", [body.clone(), body.delay(LONG)]).await?;
    let (mut shared, _unread) = deaf.open().await?;
    for (number, sent) in (0..4000).zip(sent.iter().cycle()) {
        let show = Call::Show(wire::Show { id: sent.id.to_wire() });
        shared.write(tagged(number, show.clone())).await?;
        // TCP allows no more streams.
        if transport() == Transport::Quic || number < 60 {
            let (mut send, recv) = deaf.open().await?;
            send.write(framed(show)).await?;
            unread.push((send, recv));
        }
    }

    let patient = broker.client_builder().call_timeout(ms(60_000)).connect().await?;
    assert_eq!(drain(&patient, "t").await?[0].len(), 4 * MIB);
    assert!(broker.process.peak_memory()? < 512 * MIB as u64);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
async fn producers_faster_than_the_disk_are_slowed_within_the_budget_while_a_lease_is_renewed() -> Result<()>
{
    let broker = Broker::with_settings(POPQ, "memory = '256MiB'")?;
    let connect = || broker.client_builder().call_timeout(LONG).connect();
    let (worker, body) = (connect().await?, popq_client::Bytes::from(random_bodies(1, 2 * MIB).remove(0)));
    worker.send("jobs", "slow").await?;
    let job = worker.consumer("jobs").invisible(LONG).pop(1, NOW).await?.remove(0);

    // 600 MiB at once.
    let producers = try_join_all((0..60).map(|_| connect())).await?;
    let sends = producers.iter().flat_map(|client| (0..5).map(|_| client.send("flood", body.clone())));
    let mut renewals = 0;
    tokio::select! {
        sent = try_join_all(sends) => drop(sent?),
        failure = async {
            while let Ok(Settled::Ok) = job.extend(LONG).await {
                renewals += 1;
            }
        } => panic!("a renewal failed: {failure:?}"),
    }

    let peak = broker.process.peak_memory()?;
    assert!(peak < 256 * MIB as u64 && renewals > 10, "{} MiB, {renewals} renewals", peak >> 20);
    assert_eq!(worker.stats(Some("flood"), None).await?[0].ready, 300);
    Ok(())
}

#[tokio::test]
async fn large_sends_that_are_turned_away_do_not_take_each_others_room() -> Result<()> {
    let broker = Broker::with_settings(POPQ, "memory = '128MiB'")?;
    let (client, holder) =
        (broker.client_builder().call_timeout(LONG).connect().await?, session(&broker).await?);
    let (mut stalled, _recv) = holder.open().await?;
    stalled.write(LARGEST_PREFIX[..].into()).await?;
    exchange(&holder, &framed(Call::ListTopics(Default::default()))).await?;

    try_join_all((9..13).map(|count| client.send_batch("t", vec![vec![0; MIB]; count]))).await?;
    Ok(())
}

#[tokio::test]
async fn a_pop_past_those_that_may_wait_is_refused_and_other_calls_go_on() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let connection = session(&broker).await?;
    let (mut writer, mut reader) = connection.open().await?;
    for tag in 0..=limits::MAX_WAITING_POPS as u32 {
        writer.write(tagged(tag, waiting_pop())).await?;
    }
    assert_refused(&reply(&mut reader).await?.1, Code::Limit, "4096 pops and waits");
    writer.write(tagged(u32::MAX, Call::ListTopics(Default::default()))).await?;
    assert!(matches!(reply(&mut reader).await?, (Some(u32::MAX), Answer::Topics(_))));

    // Each on a stream of its own, they are bounded over TCP by the streams.
    let connection = session(&broker).await?;
    let (count, code, cause) = match transport() {
        Transport::Tcp => (60, Code::Unavailable, "no room to spare for a wait"),
        _ => (limits::MAX_WAITING_POPS + 1, Code::Limit, "4096 pops and waits"),
    };
    let pops = (0..count).map(|_| {
        let connection = connection.clone();
        tokio::spawn(async move { exchange(&connection, &framed(waiting_pop())).await })
    });
    assert_refused(&select_all(pops).await.0??, code, cause);
    assert!(matches!(
        exchange(&connection, &framed(Call::ListTopics(Default::default()))).await?,
        Answer::Topics(_)
    ));
    Ok(())
}

#[tokio::test]
async fn a_connection_without_a_token_gets_little_and_one_past_the_limit_nothing() -> Result<()> {
    let broker = Broker::with_settings(POPQ, "max_connections_per_address = 1")?;
    let stranger = connect(&broker).await?;
    let (mut streams, mut taken) = (Vec::new(), 0);
    while let Ok(Ok(stream)) = tokio::time::timeout(ms(100), stranger.open()).await
        && streams.len() < 8
    {
        streams.push(stream);
    }
    // The broker takes the first stream for the greeting, and so reads none of the last's.
    let (last, _) = streams.last_mut().unwrap();
    let mut bytes = popq_client::Bytes::from(vec![0; MIB]);
    while !bytes.is_empty() && last.write_some(&mut bytes).await.is_ok() {
        taken = MIB - bytes.len();
    }
    let (most_streams, most_bytes) = if transport() == Transport::Tcp { (8, 65_535) } else { (1, 8192) };
    assert!(streams.len() <= most_streams && taken <= most_bytes, "{} streams, {taken} bytes", streams.len());
    stranger.closed().await;

    let client = broker.client().await?;
    let one_more = || broker.client_builder().call_timeout(ms(1000)).connect();
    eventually("one more is told why not", async || {
        Ok(one_more().await.unwrap_err().to_string().contains("max_connections_per_address").then_some(()))
    })
    .await?;
    client.close().await;
    eventually("its place is free", async || Ok(one_more().await.ok())).await.map(drop)
}
