//! Who a popq broker is, and what a client needs to trust and use it.
//!
//! This crate is a part of `popq-client` and `popq-server`. Applications should use those.

#[cfg(feature = "issue")]
mod authority;
mod error;
pub mod files;
#[cfg(feature = "issue")]
mod identity;
mod profile;
#[cfg(feature = "issue")]
mod renewal;
#[cfg(feature = "issue")]
mod serving;
mod tls;

pub use error::Error;
#[cfg(feature = "issue")]
pub use identity::Identity;
pub use profile::{Profile, Transport, check_addr, default_data_dir};
pub use tls::client_tls;
