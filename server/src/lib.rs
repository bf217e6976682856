//! The popq message broker, to run inside another program or its tests.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! use popq_server::{Config, Server};
//!
//! let mut config = Config::new(folder.path());
//! config.listen = Some("127.0.0.1:0".parse()?);
//! let server = Server::start(config).await?;
//! assert!(server.profile_path().exists()); // what a client connects with
//! server.stop().await?;
//! # Ok(())
//! # }
//! ```

/// Whether a test of the simulator has planted this bug. In any other build it is `false`.
macro_rules! planted {
    ($bug:ident) => {{
        #[cfg(test)]
        let is_planted = crate::sim::planted::is(crate::sim::planted::Bug::$bug);
        #[cfg(not(test))]
        let is_planted = false;
        is_planted
    }};
}

// Dependencies point one way: quic, http and sqs → broker → engine and cluster → store.
mod activity;
mod backup;
mod broker;
pub mod cluster;
mod config;
mod data_dir;
mod engine;
mod error;
mod fifo;
mod gate;
mod health;
mod http;
mod listen;
mod meters;
mod quic;
mod server;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
mod sim;
mod sqs;
mod store;
#[cfg(feature = "testing")]
mod testing;
mod upkeep;
mod verify;

pub use config::{Certificate, Config, Http};
pub use engine::Finding;
pub use error::Error;
pub use listen::listen_addr;
pub use server::Server;
#[cfg(fuzzing)]
pub use sim::fuzz;
#[cfg(feature = "testing")]
pub use testing::{TestClient, test_client};
pub use verify::{Verified, verify};
