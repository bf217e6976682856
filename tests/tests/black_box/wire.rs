//! The protocol, as a client in another language would speak it.

use popq_protocol::{
    frame,
    wire::{self, Code, reply::Answer, request::Call},
};

use super::{raw::*, *};

fn send_two() -> Call {
    Call::Send(wire::Send::new("t", vec![Default::default(); 2]))
}

fn send() -> Vec<u8> {
    framed(send_two()).into()
}

fn again() -> Answer {
    Answer::Popped(wire::Popped { group_serial: Some(1), ..wire::Popped::pop_again() })
}

#[tokio::test]
async fn a_malformed_frame_ends_only_its_own_stream() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let connection = session(&broker).await?;
    let pop = framed(waiting_pop());
    let waiting = tokio::spawn({
        let connection = connection.clone();
        async move { exchange(&connection, &pop).await }
    });
    broker.stats_when("t", |stats| stats.waiting == 1).await?;

    // What comes is a valid send, but less than its prefix says.
    let cut_short = &mut send()[..];
    cut_short[frame::PREFIX_BYTES - 1] += 2;
    let short_id = frame::encode(
        None,
        &wire::Request { id: vec![1].into(), ..Call::ListTopics(Default::default()).into() },
    )?;
    for (bytes, code, cause) in [
        (&[0, 0][..], Code::Invalid, "ended before the frame did"),
        (cut_short, Code::Invalid, "ended before the frame did"),
        (&[0, 0, 0, 3, 255, 255, 255], Code::Invalid, "malformed frame"),
        (&[127, 255, 255, 255], Code::Limit, "2147483647 bytes is past the limit of 16777216"),
        (&[0, 0, 0, 3, 0xfa, 0x7f, 0], Code::Unsupported, "does not know that call"),
        (&[128, 0, 0, 1, 0], Code::Invalid, "ended before the frame did"),
        (&[128, 2, 0, 0, 0, 0, 0, 1], Code::Limit, "the size of a tagged request in bytes is 131072"),
        (&short_id, Code::Invalid, "a request id has 16 bytes"),
    ] {
        assert_refused(&exchange(&connection, bytes).await?, code, cause);
    }

    assert_eq!(broker.stats_when("t", |stats| stats.waiting == 1).await?.ready, 0);
    assert!(matches!(exchange(&connection, &send()).await?, Answer::Sent(_)));
    assert_eq!(waiting.await??, again());
    Ok(())
}

#[tokio::test]
async fn tagged_calls_share_a_stream_and_are_answered_in_any_order() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let connection = session(&broker).await?;
    let (mut writer, mut reader) = connection.open().await?;
    writer.write([1, 2].map(|tag| tagged(tag, waiting_pop())).concat().into()).await?;
    broker.stats_when("t", |stats| stats.waiting == 2).await?;

    writer.write([128, 0, 0, 3, 0, 0, 0, 3, 255, 255, 255][..].into()).await?;
    let (tag, answer) = reply(&mut reader).await?;
    assert_refused(&answer, Code::Invalid, "malformed frame");
    assert_eq!(tag, Some(3));
    writer.write(frame::end_of_wait(2)).await?;
    assert_eq!(reply(&mut reader).await?, (Some(2), again()));

    // A stream that is idle for longer than a frame may stall is still good.
    tokio::time::sleep(ms(3500)).await;
    broker.stats_when("t", |stats| stats.waiting == 1).await?;
    for byte in tagged(4, Call::Ping(wire::Ping {})) {
        writer.write(vec![byte].into()).await?;
        tokio::task::yield_now().await;
    }
    assert!(matches!(reply(&mut reader).await?, (Some(4), Answer::Pong(_))));
    drop(writer);
    assert_eq!((reply(&mut reader).await?, reader.has_more().await?), ((Some(1), again()), false));
    Ok(())
}

#[tokio::test]
async fn a_pop_alone_on_its_stream_stops_waiting_at_one_more_byte_or_when_its_client_has_gone() -> Result<()>
{
    let broker = Broker::start(POPQ)?;
    let connection = session(&broker).await?;
    let [(mut impatient, mut reader), (mut gone, unread)] =
        [connection.open().await?, connection.open().await?];
    impatient.write(framed(waiting_pop())).await?;
    gone.write(framed(waiting_pop())).await?;
    drop(gone);
    broker.stats_when("t", |stats| stats.waiting == 2).await?;

    impatient.write(vec![0].into()).await?;
    assert_eq!(reply(&mut reader).await?, (None, again()));
    drop(unread);
    broker.stats_when("t", |stats| stats.waiting == 0).await.map(drop)
}

#[tokio::test]
async fn an_ack_waits_for_neither_a_large_send_nor_a_large_reply() -> Result<()> {
    let (broker, client) = start().await?;
    client.send_batch("t", vec![vec![0; 4 << 20]; 4]).await?;
    let receipt = client.consumer("t").invisible(LONG).pop(1, NOW).await?[0].receipt().to_wire();
    let connection = session(&broker).await?;
    let [(mut upload, _refusal), (mut reads, mut replies)] =
        [connection.open().await?, connection.open().await?];
    upload.write([&(8u32 << 20).to_be_bytes()[..], &[0; 1 << 20]].concat().into()).await?;
    let pop = wire::Pop { topic: "t".into(), max: 3, ..Default::default() };
    reads.write(tagged(1, Call::Pop(pop.clone()))).await?;
    let large = replies.header(16 << 20).await?;

    // It takes effect though its own reply is stuck behind the large one, and on another stream it is answered.
    reads.write(tagged(2, Call::Pop(wire::Pop { acks: receipt.to_vec().into(), ..pop }))).await?;
    broker.stats_when("t", |stats| stats.acked == 1).await?;
    let ack = wire::Settlement::new(wire::settlement::Action::Ack(Default::default()), [receipt]);
    let settled =
        exchange(&connection, &tagged(3, Call::Settle(wire::Settle { settlements: vec![ack] }))).await?;
    assert_eq!(settled, Answer::Settled(wire::Settled { statuses: vec![wire::Status::Ok.into()] }));
    assert!(large.length > 12 << 20);
    Ok(())
}

#[tokio::test]
async fn nothing_is_served_without_a_token() -> Result<()> {
    let (broker, client) = start().await?;
    for first in
        [send(), framed(Call::Hello(wire::Hello { token: "wrong".into(), ..Default::default() })).into()]
    {
        let connection = connect(&broker).await?;
        let Answer::Refusal(refusal) = exchange(&connection, &first).await? else { panic!() };
        assert_eq!(refusal.code(), Code::Unauthenticated);
        assert!(exchange(&connection, &send()).await.is_err());
    }
    assert_eq!(client.topics().await?, []);
    Ok(())
}

/// A follower refuses every client that dials its cluster.
#[tokio::test]
async fn a_connection_that_is_refused_gives_its_place_back_at_once() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let log = broker.restart_logging("popq_server::frontend::native=debug")?;
    let connection = connect(&broker).await?;
    assert_refused(&exchange(&connection, &send()).await?, Code::Unauthenticated, "must be a Hello");
    connection.leave().await;
    // One whose place was held for as long as a greeting may take is logged in other words.
    logged(&log, "no session").await
}

#[tokio::test]
async fn only_so_many_streams_of_a_connection_carry_tagged_frames() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let (connection, ping, mut lanes) =
        (session(&broker).await?, tagged(1, Call::Ping(wire::Ping {})), Vec::new());
    for _ in 0..16 {
        let (mut writer, mut reader) = connection.open().await?;
        writer.write(ping.clone()).await?;
        assert!(matches!(reply(&mut reader).await?.1, Answer::Pong(_)));
        lanes.push((writer, reader));
    }
    assert_refused(&exchange(&connection, &ping).await?, Code::Unavailable, "16 streams");
    Ok(())
}
