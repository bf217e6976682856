//! A node's store as its engine sees it: committed through Raft, and readable only while no other
//! engine has been loaded.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use openraft::ReadPolicy;
use popq_engine::rows::{Commit, Committer, Family, RawKey, Space, Store, StoreError};
use tokio::runtime::Handle;

use super::{node::Node, proposal::Proposal};

pub struct Replica {
    node: Arc<Node>,
    runtime: Handle,
    /// See [`Applied::load`](super::formats::Applied::load).
    load: AtomicU64,
}

impl Replica {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, runtime: Handle::current(), load: u64::MAX.into() }
    }

    /// The result of every read passes through this.
    fn if_current<T>(&self, read: Result<T, StoreError>) -> Result<T, StoreError> {
        // The engine would pass over damage, and all nodes with it, though theirs are whole.
        if let Err(error @ StoreError::Damaged(_)) = &read
            && self.node.metrics().membership_config.voter_ids().count() > 1
        {
            self.node.fail(format!("{error}; replace it with `popq cluster remove` and `add`"));
        }
        let is_current =
            self.node.machine.load() == self.load.load(SeqCst) && self.node.fault.borrow().is_none();
        if is_current { read } else { Err(StoreError::NotLeader) }
    }

    /// Without a majority, Raft would wait for ever.
    fn while_leading<T, E>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T, StoreError> {
        let mut leads = self.node.leads.subscribe();
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = leads.wait_for(|leads| !leads) => Err(StoreError::NotLeader),
                done = work => done.map_err(|_| StoreError::NotLeader),
            }
        })
    }
}

impl Store for Replica {
    fn get(&self, family: Family, key: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.if_current(self.node.machine.store.get(family, key))
    }

    fn scan(
        &self,
        family: Family,
        range: &Range<RawKey>,
        limit: usize,
    ) -> Result<Vec<(RawKey, Bytes)>, StoreError> {
        self.if_current(self.node.machine.store.scan(family, range, limit))
    }
}

impl Committer for Replica {
    fn commit(&self, commit: &Commit) -> Result<(), StoreError> {
        self.if_current(Ok(()))?;
        let raft = &self.node.raft;
        if commit.is_empty() {
            return self
                .if_current(self.while_leading(raft.ensure_linearizable(ReadPolicy::ReadIndex)).map(drop));
        }
        let written = self.while_leading(raft.client_write(Proposal::new(self.load.load(SeqCst), commit)))?;
        if written.data { Ok(()) } else { Err(StoreError::NotLeader) }
    }

    /// Once a blank entry is applied, so is all before it, and no earlier engine can commit.
    fn recover(&self) -> Result<(), StoreError> {
        self.load.store(self.while_leading(self.node.raft.write_blank())?.log_id.index, SeqCst);
        Ok(())
    }

    fn is_replicated(&self) -> bool {
        true
    }

    fn space(&self) -> Result<Space, StoreError> {
        self.node.machine.store.space()
    }
}
