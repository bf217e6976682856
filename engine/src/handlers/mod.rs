//! One handler for each command. It finds the topic or group once, calls it, and builds the reply.
//! The rules of topics and groups know neither the protocol's calls nor its replies.

pub mod admin;
pub mod authorize;
pub mod barriers;
pub mod dead_letters;
pub mod deferred;
pub mod dropping;
pub mod idempotency;
pub mod keys;
pub mod pop;
pub mod schedules;
pub mod search;
pub mod send;
pub mod settle;
pub mod show;
pub mod stats;
pub mod tokens;
pub mod wait;
