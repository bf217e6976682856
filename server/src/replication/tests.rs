//! The log and the machine, without a network.

use std::{sync::Arc, time::Duration};

use futures_util::stream;
use openraft::{
    EntryPayload, StorageError,
    impls::leader_id_adv::LeaderId,
    storage::RaftStateMachine,
    testing::log::{StoreBuilder, Suite},
};
use popq_engine::rows::{Commit, Family, Store};
use popq_storage::DiskStore;
use tempfile::TempDir;

use super::{
    folders,
    log::Log,
    machine::Machine,
    proposal::Proposal,
    snapshot::Scratch,
    types::{Entry, LogId, Types},
};

struct Fresh;

/// Closes the store itself. Left to the log's thread, that could overlap the exit of the process, and RocksDB would abort.
struct Closer {
    store: Arc<DiskStore>,
    _dir: TempDir,
}

impl Drop for Closer {
    fn drop(&mut self) {
        let is_last = (0..30_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            Arc::strong_count(&self.store) == 1
        });
        assert!(is_last || std::thread::panicking(), "the store is still in use");
    }
}

impl StoreBuilder<Types, Log, Machine, Closer> for Fresh {
    async fn build(&self) -> Result<(Closer, Log, Machine), StorageError<Types>> {
        let dir = tempfile::tempdir().unwrap();
        let store = Arc::new(folders::create(&dir.path().join("store")).unwrap());
        let log = Log::start(store.clone(), 1 << 20).unwrap();
        let machine = Machine::new(store.clone(), Scratch::new(dir.path()).unwrap(), log.clone()).unwrap();
        Ok((Closer { store, _dir: dir }, log, machine))
    }
}

#[tokio::test]
async fn passes_the_storage_suite_of_openraft() {
    Suite::test_all(Fresh).await.unwrap();
}

#[tokio::test]
async fn only_the_next_commit_of_the_last_engine_is_applied() {
    let (_closer, _, mut machine) = Fresh.build().await.unwrap();
    let commit = |load, number, key: u8| {
        let mut commit = Commit::default();
        commit.number = number;
        commit.clear(Family::Dead, vec![key - 1]..vec![key]);
        commit.set(Family::Dead, vec![key], Some("".into()));
        EntryPayload::Normal(Proposal::new(load, &commit))
    };
    let payloads = [
        EntryPayload::Blank,
        commit(1, 1, 10),
        commit(1, 3, 20),
        commit(1, 2, 30),
        EntryPayload::Blank,
        commit(1, 3, 40),
        commit(5, 3, 31),
    ];
    let entry = |(index, payload)| {
        Ok((Entry { log_id: LogId::new(LeaderId { term: 1, node_id: 1 }, index), payload }, None))
    };
    machine.apply(stream::iter((1..).zip(payloads).map(entry))).await.unwrap();

    let rows = machine.store.scan(Family::Dead, &(vec![]..vec![255]), 9).unwrap();
    assert_eq!(Vec::from_iter(rows.into_iter().map(|(key, _)| key[0])), [10, 31]);
}
