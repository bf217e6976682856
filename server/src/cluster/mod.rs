//! Several nodes as one broker. `docs/cluster.md` is the manual.
//!
//! Raft, by openraft, replicates commits and not commands: the leader runs the engine, every node
//! applies its rows, and a new leader loads them as a restart does.

mod admin;
mod elections;
mod folders;
mod formats;
mod log;
mod machine;
mod network;
mod node;
mod peers;
mod relay;
mod replica;
mod serve;
mod snapshot;
mod steward;
#[cfg(test)]
mod tests;

pub(crate) use folders::Seat;
pub use folders::{Prepared, check_vacant, init, join};
pub(crate) use node::{Node, Standing};
use openraft::{BasicNode, EntryPayload, impls::leader_id_adv, type_config::alias};

use crate::store::StoreError;

openraft::declare_raft_types!(
    /// An entry's outcome is whether it was applied.
    pub(crate) Types: D = formats::Proposal, R = bool, AsyncRuntime = elections::Runtime,
);

type Raft = openraft::Raft<Types, machine::Machine>;
type LeaderId = leader_id_adv::LeaderId<u64, u64>;
type LogId = openraft::LogId<LeaderId>;
type Vote = openraft::Vote<LeaderId>;
type Entry = openraft::Entry<LeaderId, EntryPayload<formats::Proposal, u64, BasicNode>>;
type Membership = openraft::Membership<u64, BasicNode>;
type StoredMembership = alias::StoredMembershipOf<Types>;
type SnapshotMeta = alias::SnapshotMetaOf<Types>;
type Snapshot = alias::SnapshotOf<Types, snapshot::Data>;

/// Does work that waits for the disk.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?.map_err(std::io::Error::other)
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
