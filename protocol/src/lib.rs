//! What a popq client and broker must agree on: wire messages, framing, ids and limits.
//!
//! This crate does no I/O. It is a part of `popq-client` and `popq-server`, and applications
//! should use those: the wire format is stable, but the generated types gain fields.

mod batch;
pub mod frame;
mod ids;
pub mod limits;
mod metered;
mod refusal;

pub use ids::{MessageId, ParseError, Receipt};
pub use refusal::quoted;

/// The messages of `proto/popq.proto`.
#[allow(missing_docs)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/popq.v1.rs"));

    pub use crate::batch::{Delivery, MessageRef, NO_LABELS, Packer};

    impl std::fmt::Debug for Hello {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            // The token stays out of logs.
            f.debug_struct("Hello").finish_non_exhaustive()
        }
    }

    impl std::fmt::Debug for Invitation {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct("Invitation").field("node", &self.node).finish_non_exhaustive()
        }
    }

    impl std::fmt::Debug for Link {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct("Link").finish_non_exhaustive()
        }
    }

    impl std::fmt::Debug for Issued {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            f.debug_struct("Issued").field("token", &self.token).finish_non_exhaustive()
        }
    }
}

/// The TLS application protocol.
pub const ALPN: &[u8] = b"popq/1";

/// That between the nodes of a cluster.
pub const PEER_ALPN: &[u8] = b"popq-peer/1";

/// This build's [`wire::Welcome::revision`].
pub const REVISION: u32 = 2;

/// The group of a pop that names none.
pub const DEFAULT_GROUP: &str = "default";

/// The length of [`wire::Request::id`].
pub const REQUEST_ID_BYTES: usize = 16;
