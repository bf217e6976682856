//! Applying entries to a node's tables. That writes nothing to the log, which keeps the entries until the tables are flushed.

use std::{io, sync::Arc};

use futures_util::{Stream, StreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
};
use parking_lot::Mutex;
use popq_engine::rows::{Commit, Family, Store, StoreError, meta};
use popq_storage::{AllTables, Change, DiskStore, LoggedCommit, Table};

use super::{
    blocking::blocking,
    formats::{Applied, applied, set_applied},
    log::Log,
    proposal::Sequence,
    records,
    snapshot::{Data, Scratch, Snapshot},
    types::{Entry, LogId, SnapshotMeta, StoredMembership, Types},
};

/// Entries that are at hand are written together, up to about this size.
const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Machine {
    pub store: Arc<DiskStore>,
    pub scratch: Scratch,
    log: Log,
    state: Arc<Mutex<State>>,
}

struct State {
    applied: Applied,
    last_commit: u64,
    /// What is known to be durable.
    snapshot: Option<SnapshotMeta>,
}

pub type Raft = openraft::Raft<Types, Machine>;

impl Machine {
    pub fn new(store: Arc<DiskStore>, scratch: Scratch, log: Log) -> Result<Self, StoreError> {
        let (applied, last_commit) = (applied(&*store)?.unwrap_or_default(), last_commit(&*store)?);
        Ok(Self {
            store,
            scratch,
            log,
            state: Arc::new(Mutex::new(State { applied, last_commit, snapshot: None })),
        })
    }

    /// It changes before any row of a later engine is written.
    pub fn load(&self) -> u64 {
        self.state.lock().applied.load
    }

    pub fn last_node(&self) -> u64 {
        self.state.lock().applied.last_node
    }

    fn batch(&self) -> Batch {
        let state = self.state.lock();
        let sequence = Sequence { load: state.applied.load, last_commit: state.last_commit };
        Batch { applied: state.applied.clone(), sequence, commits: Vec::new(), bytes: 0 }
    }

    async fn write(&self, Batch { applied, sequence, commits, .. }: Batch) -> io::Result<()> {
        // Rows will refer to the bodies in the entries.
        if let Some(last) = applied.id {
            self.log.until_written(LogId::from(last).index).await?;
        }
        let machine = self.clone();
        blocking(move || {
            let mut progress = Commit::default();
            set_applied(&mut progress, &applied);
            machine.state.lock().applied.load = applied.load;
            machine.store.apply(&commits, &Change::all_of(&progress))?;
            let mut state = machine.state.lock();
            (state.applied, state.last_commit) = (applied, sequence.last_commit);
            Ok(())
        })
        .await
    }

    fn snapshot(&self, meta: SnapshotMeta) -> Snapshot {
        Snapshot { meta, snapshot: Data::Live(self.store.clone()) }
    }
}

/// Adds to `commit` what a stopped node's entries hold beyond its tables, which a kill leaves behind. The last of those
/// entries may never have been confirmed. After an error it has those before the one that cannot be read.
pub fn add_unapplied(store: &dyn AllTables, commit: &mut Commit) -> Result<(), StoreError> {
    let Some(applied) = applied(store)? else { return Ok(()) };
    let mut next = applied.id.map_or(0, |id| LogId::from(id).index + 1);
    let sequence = Sequence { load: applied.load, last_commit: last_commit(store)? };
    let mut batch = Batch { applied, sequence, commits: Vec::new(), bytes: 0 };
    while let Some(entry) = records::entries(store, next..next + 1, 1)?.0.pop() {
        batch.add(entry)?;
        for logged in batch.commits.drain(..) {
            for change in Change::decode_all(&logged.value[logged.changes_at..])? {
                if let Table::Rows(family) = change.table {
                    change.add_to(commit, family);
                }
            }
        }
        next += 1;
    }
    Ok(())
}

fn last_commit(store: &dyn Store) -> Result<u64, StoreError> {
    meta::commit_number(store.get(Family::Meta, &meta::raw_state_key())?)
}

/// Entries that are applied together.
struct Batch {
    applied: Applied,
    sequence: Sequence,
    commits: Vec<LoggedCommit>,
    bytes: usize,
}

impl Batch {
    /// Says whether the entry takes effect.
    fn add(&mut self, Entry { log_id, payload }: Entry) -> Result<bool, StoreError> {
        let applied = &mut self.applied;
        applied.id = Some(log_id.into());
        match payload {
            EntryPayload::Normal(proposal) => {
                self.bytes += proposal.0.len();
                let commit = proposal.next_of(&mut self.sequence, records::key(log_id.index))?;
                return Ok(commit.map(|commit| self.commits.push(commit)).is_some());
            }
            EntryPayload::Blank => (applied.load, self.sequence.load) = (log_id.index, log_id.index),
            EntryPayload::Membership(membership) => {
                (applied.membership_id, applied.membership) = (applied.id, (&membership).into());
                applied.last_node = membership.nodes().map(|(&id, _)| id).fold(applied.last_node, u64::max);
            }
        }
        Ok(true)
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
            let (mut batch, mut outcomes) = (self.batch(), Vec::new());
            while batch.bytes < BATCH_BYTES
                && let Some((entry, responder)) = entries.next().await.transpose()?
            {
                outcomes.push((responder, batch.add(entry).map_err(io::Error::other)?));
            }
            let (is_last, true) = (batch.bytes < BATCH_BYTES, !outcomes.is_empty()) else { return Ok(()) };
            self.write(batch).await?;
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
            let store = &machine.store;
            store.exchange_with(&folder.store(), |next| records::carry(store, next, meta.last_log_id))?;
            *machine.state.lock() =
                State { applied, last_commit: last_commit(&**store)?, snapshot: Some(meta) };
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

/// The store is its own snapshot, once it is flushed. Files are copied only for a node that needs them.
impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = Data;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (meta, store) = (self.state.lock().applied.meta().map_err(io::Error::other)?, self.store.clone());
        blocking(move || store.flush()).await?;
        let latest = &mut self.state.lock().snapshot;
        if latest.as_ref().is_none_or(|latest| latest.last_log_id < meta.last_log_id) {
            *latest = Some(meta.clone());
        }
        Ok(self.snapshot(meta))
    }
}
