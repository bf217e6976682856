//! A whole request and a whole response. They are Protocol Buffers, since a node may pass them
//! to its leader. Never change or reuse a tag.

use bytes::Bytes;
use popq_protocol::wire::{Code, Refusal};
use prost::Message;

#[derive(Clone, Message)]
pub struct Request {
    /// The first of the request ids that are kept for it. It is the same on every try.
    #[prost(bytes = "vec", tag = "1")]
    pub first_id: Vec<u8>,
    /// The client's IP address.
    #[prost(string, tag = "2")]
    pub peer: String,
    /// How its client reaches the broker, like `https://queue.example.org`.
    #[prost(string, tag = "3")]
    pub base_url: String,
    /// Whether it came to a node that has `sqs_open`.
    #[prost(bool, tag = "4")]
    pub is_open: bool,
    #[prost(string, tag = "5")]
    pub method: String,
    #[prost(string, tag = "6")]
    pub path: String,
    #[prost(string, tag = "7")]
    pub query: String,
    #[prost(message, repeated, tag = "8")]
    pub headers: Vec<Header>,
    #[prost(bytes = "bytes", tag = "9")]
    pub body: Bytes,
}

#[derive(Clone, Message)]
pub struct Header {
    /// In lower case.
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, Message)]
pub struct Response {
    #[prost(uint32, tag = "1")]
    pub status: u32,
    #[prost(message, repeated, tag = "2")]
    pub headers: Vec<Header>,
    #[prost(bytes = "bytes", tag = "3")]
    pub body: Bytes,
}

impl Request {
    pub fn first_id(&self) -> u128 {
        self.first_id[..].try_into().map_or(0, u128::from_be_bytes)
    }

    pub fn headers<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a str> {
        self.headers.iter().filter(move |header| header.name == name).map(|header| &*header.value)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers(name).next()
    }

    pub fn bearer(&self) -> Option<&str> {
        let (scheme, token) = self.header("authorization")?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        form_urlencoded::parse(self.query.as_bytes())
            .find(|(key, _)| key == name)
            .map(|(_, value)| value.into())
    }
}

impl Response {
    /// The status of a response that another try may better.
    pub const UNAVAILABLE: u32 = 503;

    pub fn new(status: u32, content_type: &str, body: impl Into<Bytes>) -> Self {
        Self { status, headers: Vec::new(), body: body.into() }.with("content-type", content_type)
    }

    pub fn text(status: u32, line: &str) -> Self {
        Self::new(status, "text/plain; charset=utf-8", format!("{line}\n"))
    }

    pub fn with(mut self, name: &str, value: &str) -> Self {
        self.headers.push(Header { name: name.into(), value: value.into() });
        self
    }

    /// Whether the broker should try its request again, as after a failover. One that says when to come
    /// back leaves that to its client.
    pub fn is_worth_a_retry(&self) -> bool {
        self.status == Self::UNAVAILABLE && !self.headers.iter().any(|header| header.name == "retry-after")
    }

    pub fn status_of(refusal: &Refusal) -> u32 {
        match refusal.code() {
            Code::Unauthenticated => 401,
            Code::Forbidden => 403,
            Code::NotFound => 404,
            Code::Unavailable | Code::NotLeader => Self::UNAVAILABLE,
            Code::Storage => 500,
            _ => 400,
        }
    }
}
