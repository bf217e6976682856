//! The transport without the client.

use popq_certs::Profile;
use popq_client::Bytes;
use popq_protocol::{
    frame::{self, Tag},
    limits,
    wire::{self, reply::Answer, request::Call},
};
use popq_transport::{Connection, Reader, Route};

use super::*;

pub async fn connect(broker: &Broker) -> Result<Connection> {
    let profile = Profile::load(&broker.profile())?;
    connect_with(popq_certs::client_tls(&profile.ca)?, &broker.addr, &profile.server_name).await
}

pub async fn connect_with(tls: quinn::rustls::ClientConfig, addr: &str, name: &str) -> Result<Connection> {
    Ok(Route::new(transport(), tls, name, None).unwrap().dial(addr.parse()?).await?)
}

/// With the admin token shown.
pub async fn session(broker: &Broker) -> Result<Connection> {
    session_of(broker, &broker.profile()).await
}

/// With the token of this profile shown.
pub async fn session_of(broker: &Broker, profile: &std::path::Path) -> Result<Connection> {
    let (connection, token) = (connect(broker).await?, Profile::load(profile)?.token);
    exchange(&connection, &framed(Call::Hello(wire::Hello { token, ..Default::default() }))).await?;
    Ok(connection)
}

/// The frame of a call that has a stream to itself.
pub fn framed(call: Call) -> Bytes {
    frame::encode(None, &wire::Request::from(call)).unwrap()
}

pub fn tagged(tag: Tag, call: Call) -> Bytes {
    frame::encode(Some(tag), &wire::Request::from(call)).unwrap()
}

/// A pop of one message from the topic `t`, which waits for longer than any test.
pub fn waiting_pop() -> Call {
    Call::Pop(wire::Pop { topic: "t".into(), max: 1, wait_ms: 300_000, ..Default::default() })
}

/// Writes the bytes on a stream of their own, and reads the reply.
pub async fn exchange(connection: &Connection, bytes: &[u8]) -> Result<Answer> {
    let (mut writer, mut reader) = connection.open().await?;
    // The broker may answer before it has read all.
    let _ = writer.write(Bytes::copy_from_slice(bytes)).await;
    drop(writer);
    Ok(reply(&mut reader).await?.1)
}

pub async fn reply(reader: &mut Reader) -> Result<(Option<Tag>, Answer)> {
    let header = reader.header(limits::MAX_FRAME_BYTES).await?;
    Ok((header.tag, frame::decode_reply(reader.payload(header.length, LONG).await?)?.answer.unwrap()))
}

#[track_caller]
pub fn assert_refused(answer: &Answer, code: wire::Code, cause: &str) {
    let is_so = matches!(answer, Answer::Refusal(refusal) if refusal.code() == code && refusal.message.contains(cause));
    assert!(is_so, "{answer:?} should be {code:?} and say {cause:?}");
}
