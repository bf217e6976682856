//! Several nodes as one broker. `docs/cluster.md` is the manual.
//!
//! Raft, by openraft, replicates commits and not commands: the leader runs the engine, every node
//! applies its rows, and a new leader loads them as a restart does.

mod admin;
mod blocking;
mod elections;
mod folders;
mod format1;
mod formats;
mod log;
mod machine;
mod maintenance;
mod network;
mod node;
mod peers;
mod proposal;
mod records;
mod relay;
mod replica;
mod serve;
mod snapshot;
#[cfg(test)]
mod tests;
mod types;

pub use folders::{OpenStore, Prepared, check_vacant, init, join};
pub use machine::add_unapplied;
pub use node::{Node, Standing};
pub use replica::Replica;
