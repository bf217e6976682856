//! The protocol, as a client in another language would speak it.

use popq_protocol::{
    frame,
    wire::{self, Code, reply::Answer, request::Call},
};

use super::{raw::*, *};

fn send() -> Vec<u8> {
    framed(Call::Send(wire::Send::new("t", vec![Default::default(); 2])))
}

#[tokio::test]
async fn a_malformed_frame_ends_only_its_own_stream() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let connection = session(&broker).await?;
    let pop =
        framed(Call::Pop(wire::Pop { topic: "t".into(), max: 1, wait_ms: 300_000, ..Default::default() }));
    let waiting = tokio::spawn({
        let connection = connection.clone();
        async move { exchange(&connection, &pop).await }
    });
    broker.stats_when("t", |stats| stats.waiting == 1).await?;

    // What comes is a valid send, but less than its prefix says.
    let cut_short = &mut send()[..];
    cut_short[frame::PREFIX_BYTES - 1] += 2;
    let short_id = frame::encode(&wire::Request {
        id: vec![1].into(),
        call: Some(Call::ListTopics(Default::default())),
    })?;
    for (bytes, code, cause) in [
        (&[0, 0][..], Code::Invalid, "ended before the frame did"),
        (cut_short, Code::Invalid, "ended before the frame did"),
        (&[0, 0, 0, 3, 255, 255, 255], Code::Invalid, "malformed frame"),
        (&[255, 255, 255, 255], Code::Limit, "4294967295 bytes is past the limit of 16777216"),
        (&[0, 0, 0, 3, 0xfa, 0x7f, 0], Code::Unsupported, "does not know that call"),
        (&short_id, Code::Invalid, "a request id has 16 bytes"),
    ] {
        let Answer::Refusal(refusal) = exchange(&connection, bytes).await? else {
            panic!("{bytes:?} was taken")
        };
        assert!(refusal.code() == code && refusal.message.contains(cause), "{bytes:?}: {refusal:?}");
    }

    assert_eq!(broker.stats_when("t", |stats| stats.waiting == 1).await?.ready, 0);
    assert!(matches!(exchange(&connection, &send()).await?, Answer::Sent(_)));
    assert_eq!(
        waiting.await??,
        Answer::Popped(wire::Popped { group_serial: Some(1), ..wire::Popped::pop_again() })
    );
    Ok(())
}

#[tokio::test]
async fn nothing_is_served_without_a_token() -> Result<()> {
    let (broker, client) = start().await?;
    for first in [send(), framed(Call::Hello(wire::Hello { token: "wrong".into(), ..Default::default() }))] {
        let connection = connect(&broker).await?;
        let Answer::Refusal(refusal) = exchange(&connection, &first).await? else { panic!() };
        assert_eq!(refusal.code(), Code::Unauthenticated);
        assert!(exchange(&connection, &send()).await.is_err());
    }
    assert_eq!(client.topics().await?, []);
    Ok(())
}
