//! The connections that popq's clients, brokers and nodes share: streams of frames, over QUIC or over TCP.
//!
//! This crate is a part of `popq-client` and `popq-server`. Applications should use those.

mod connection;
mod dial;
mod frames;
mod limits;
pub mod quic;
mod stream;
mod tcp;

pub use connection::Connection;
pub use dial::{DialError, FromNode, Route};
pub use frames::{Header, ReadError};
pub use limits::{
    CLIENT_STREAMS, IDLE_TIMEOUT, LEAST_BYTES_PER_SECOND, NODE_STREAMS, SMALL_FRAME_BYTES, UPLOAD_BYTES,
};
pub use stream::{Reader, Writer};
