//! Applying entries to a node's store. That is not synced: until it is, the log keeps them.

use std::{io, sync::Arc};

use futures_util::{Stream, StreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
};
use parking_lot::Mutex;
use popq_engine::rows::{Commit, Committer, StoreError};
use popq_storage::Rocks;

use super::{
    blocking::blocking,
    formats::{Applied, applied, set_applied},
    snapshot::{Data, Scratch, Snapshot},
    types::{Entry, LogId, SnapshotMeta, StoredMembership, Types},
};

/// Entries that are at hand are written together, up to about this size.
const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Machine {
    pub store: Arc<Rocks>,
    pub scratch: Scratch,
    state: Arc<Mutex<State>>,
}

struct State {
    applied: Applied,
    /// What is known to be durable.
    snapshot: Option<SnapshotMeta>,
}

pub type Raft = openraft::Raft<Types, Machine>;

impl Machine {
    pub fn new(store: Arc<Rocks>, scratch: Scratch) -> Result<Self, StoreError> {
        let state = State { applied: applied(&*store)?.unwrap_or_default(), snapshot: None };
        Ok(Self { store, scratch, state: Arc::new(Mutex::new(state)) })
    }

    /// It changes before any row of a later engine is written.
    pub fn load(&self) -> u64 {
        self.state.lock().applied.load
    }

    pub fn last_node(&self) -> u64 {
        self.state.lock().applied.last_node
    }

    fn commit(&self) -> Commit {
        let mut commit = Commit::default();
        commit.number = self.store.written();
        commit
    }

    /// Says whether the entry takes effect.
    fn add(applied: &mut Applied, commit: &mut Commit, entry: &Entry) -> Result<bool, StoreError> {
        applied.id = Some(entry.log_id.into());
        match &entry.payload {
            EntryPayload::Normal(proposal) => return proposal.add_to(commit, applied.load),
            EntryPayload::Blank => applied.load = entry.log_id.index,
            EntryPayload::Membership(membership) => {
                (applied.membership_id, applied.membership) = (applied.id, membership.into());
                applied.last_node = membership.nodes().map(|(&id, _)| id).fold(applied.last_node, u64::max);
            }
        }
        Ok(true)
    }

    async fn write(&self, mut commit: Commit, applied: Applied) -> io::Result<()> {
        let machine = self.clone();
        blocking(move || {
            set_applied(&mut commit, &applied);
            machine.state.lock().applied.load = applied.load;
            machine.store.commit(&commit)?;
            machine.state.lock().applied = applied;
            Ok(())
        })
        .await
    }

    fn snapshot(&self, meta: SnapshotMeta) -> Snapshot {
        Snapshot { meta, snapshot: Data::Live(self.store.clone()) }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Data;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let meta = self.state.lock().applied.meta().map_err(io::Error::other)?;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        loop {
            let (mut applied, mut commit, mut outcomes) =
                (self.state.lock().applied.clone(), self.commit(), Vec::new());
            while commit.bytes() < BATCH_BYTES
                && let Some((entry, responder)) = entries.next().await.transpose()?
            {
                outcomes.push((
                    responder,
                    Self::add(&mut applied, &mut commit, &entry).map_err(io::Error::other)?,
                ));
            }
            let (is_last, true) = (commit.bytes() < BATCH_BYTES, !outcomes.is_empty()) else { return Ok(()) };
            self.write(commit, applied).await?;
            outcomes.into_iter().for_each(|(responder, outcome)| {
                responder.into_iter().for_each(|responder| responder.send(outcome))
            });
            if is_last {
                return Ok(());
            }
        }
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, data: Data) -> io::Result<()> {
        let (machine, meta) = (self.clone(), meta.clone());
        blocking(move || {
            let (folder, applied) = data.into_folder(&machine.scratch)?;
            machine.state.lock().applied.load = applied.load;
            machine.store.swap_with(&folder.store())?;
            *machine.state.lock() = State { applied, snapshot: Some(meta) };
            // The old store is deleted meanwhile.
            tokio::task::spawn_blocking(move || drop(folder));
            Ok(())
        })
        .await
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.state.lock().snapshot.clone().map(|meta| self.snapshot(meta)))
    }
}

/// The store is its own snapshot, once it is synced. Files are copied only for a node that needs them.
impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Data;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (meta, store) = (self.state.lock().applied.meta().map_err(io::Error::other)?, self.store.clone());
        blocking(move || store.sync_log()).await?;
        let latest = &mut self.state.lock().snapshot;
        if latest.as_ref().is_none_or(|latest| latest.last_log_id < meta.last_log_id) {
            *latest = Some(meta.clone());
        }
        Ok(self.snapshot(meta))
    }
}
