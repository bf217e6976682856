//! What the dashboard, the metrics and the SQS API have in common: the socket, whole requests, and calls.

mod calls;
mod connection;
mod exchange;
mod listener;
mod origins;
mod uploads;

pub use calls::Calls;
pub use connection::Peer;
pub use exchange::{Header, RelayedResponse, Request, is_worth_a_retry, status_of, text};
pub use listener::{Listener, Listening};
pub use origins::{Origins, is_from_a_browser};
pub use uploads::{Fault, MAX_BODY_BYTES, Uploads};
