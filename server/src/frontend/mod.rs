//! The front ends. Each translates its clients' requests into calls of the router, and holds no rules.

mod dashboard;
pub mod http;
mod leader;
mod metrics;
pub mod native;
mod probes;
mod routes;
mod sqs;

pub use routes::start_http;
