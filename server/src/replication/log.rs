//! A node's Raft log and vote, in a store of their own. Its sync is the only one that a commit costs a node.
//!
//! Entries lie in `messages`, by index. The latest are in memory too, from before they are written.

use std::{
    collections::VecDeque,
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds},
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::Instant,
};

use futures_util::{Stream, TryStreamExt, stream};
use openraft::{
    LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use popq_engine::rows::{Commit, Committer, Family, RawKey, Store, StoreError, after, last_number, meta};
use popq_storage::Rocks;
use prost::Message;
use tokio::sync::oneshot;

use super::{
    blocking::blocking,
    elections::Voting,
    formats::{self, Own},
    proposal::decode,
    types::{Entry, LogId, Types, Vote},
};

const RECENT_BYTES: usize = 16 << 20;
const RECENT_ENTRIES: usize = 4096;
/// One append to another node ends with the entry that brings it to this size.
const APPEND_BYTES: usize = 2 << 20;

/// These keys are in the family `meta`.
const OWN: &[u8] = b"own";
const VOTE: &[u8] = b"vote";
const PURGED: &[u8] = b"purged";

#[derive(Clone)]
pub struct Log {
    store: Arc<Rocks>,
    recent: Arc<Mutex<Recent>>,
    /// It has no bound of its own: a leader has one commit under way, and a follower one append.
    writer: Sender<Write>,
    pub voting: Voting,
}

/// The end of the log.
#[derive(Default)]
struct Recent {
    /// The entries, each with its size.
    entries: VecDeque<(Entry, usize)>,
    bytes: usize,
    /// How many of the last are not yet written.
    unwritten: usize,
    /// The size of all entries that were there at the start, or were appended since.
    appended_bytes: u64,
    /// An entry that is durable. It is the last such, unless the log has been cut since.
    durable: Option<LogId>,
    /// The node's latest vote, from before it is written.
    vote: Option<Vote>,
}

enum Write {
    Append(Vec<Entry>, IOFlushed<Types>),
    Change(Box<Commit>, oneshot::Sender<io::Result<()>>),
}

fn key(index: u64) -> RawKey {
    index.to_be_bytes().into()
}

fn indexes(range: impl RangeBounds<u64>) -> Range<u64> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => u64::MAX,
    };
    start..end
}

fn meta<T: Message + Default>(store: &Rocks, key: &[u8]) -> Result<Option<T>, StoreError> {
    store.get(Family::Meta, key)?.map(decode).transpose()
}

fn put(commit: &mut Commit, family: Family, key: impl Into<RawKey>, row: &impl Message) {
    commit.set(family, key.into(), Some(row.encode_to_vec().into()));
}

/// With a number, by which the store can tell that it has lost one.
fn write(store: &Rocks, mut commit: Commit) -> Result<(), StoreError> {
    commit.number = store.written() + 1;
    let state = meta::State { commit: commit.number, ..Default::default() };
    put(&mut commit, Family::Meta, meta::raw_state_key(), &state);
    store.commit(&commit)
}

impl Log {
    pub fn set_own(store: &Rocks, own: &Own) -> Result<(), StoreError> {
        let mut commit = Commit::default();
        put(&mut commit, Family::Meta, OWN, own);
        write(store, commit)
    }

    pub fn own(store: &Rocks) -> Result<Own, StoreError> {
        meta(store, OWN)?.ok_or_else(|| StoreError::Damaged("its log does not say which node it is".into()))
    }

    pub fn start(store: Arc<Rocks>) -> io::Result<Self> {
        let ((writer, writes), recent) = (
            mpsc::channel(),
            Arc::new(Mutex::new(Recent { appended_bytes: store.bytes(), ..Default::default() })),
        );
        let log = Self { store: store.clone(), recent: recent.clone(), writer, voting: Voting::default() };
        thread::Builder::new().name("popq-log".into()).spawn(move || write_all(&store, &recent, &writes))?;
        Ok(log)
    }

    pub fn appended_bytes(&self) -> u64 {
        self.recent.lock().appended_bytes
    }

    /// Whether this node has given no vote but `vote`, and has the entry `id` on its disk. That is all
    /// that a leader learns from the answer to a heartbeat.
    pub fn agrees_with(&self, vote: Vote, id: Option<LogId>) -> bool {
        let recent = self.recent.lock();
        let has = |id: LogId| {
            recent.durable.is_some_and(|last| last.leader_id == id.leader_id && last.index >= id.index)
        };
        recent.vote == Some(vote) && id.is_none_or(has)
    }

    /// After all that was appended before.
    async fn change(&self, fill: impl FnOnce(&mut Commit)) -> io::Result<()> {
        let (mut commit, (done, outcome)) = (Box::default(), oneshot::channel());
        fill(&mut commit);
        let _ = self.writer.send(Write::Change(commit, done));
        outcome.await.map_err(io::Error::other)?
    }

    /// It stops with the entry that brings it to `most_bytes`.
    async fn read(&self, range: Range<u64>, most_bytes: usize) -> io::Result<Vec<Entry>> {
        let (first_recent, recent) = self.recent.lock().within(&range, most_bytes);
        if first_recent <= range.start || range.is_empty() {
            return Ok(recent);
        }
        let (store, mut keys) = (self.store.clone(), key(range.start)..key(range.end.min(first_recent)));
        blocking(move || {
            let (mut entries, mut bytes) = (Vec::new(), 0);
            while bytes < most_bytes {
                let page = store.scan(Family::Messages, &keys, 4)?;
                let Some((last, _)) = page.last() else {
                    entries.extend(recent);
                    break;
                };
                keys.start = after(last);
                for (_, value) in page {
                    bytes += value.len();
                    entries.push(decode::<formats::Entry>(value)?.try_into()?);
                }
            }
            Ok(entries)
        })
        .await
    }
}

impl Recent {
    /// Also gives the index of the first that it has.
    fn within(&self, range: &Range<u64>, most_bytes: usize) -> (u64, Vec<Entry>) {
        let (first, mut bytes) = (self.entries.front().map_or(u64::MAX, |(entry, _)| entry.log_id.index), 0);
        let start = self.entries.partition_point(|(entry, _)| entry.log_id.index < range.start);
        let entries = self.entries.range(start..).take_while(|(entry, size)| {
            let is_wanted = entry.log_id.index < range.end && bytes < most_bytes;
            bytes += size;
            is_wanted
        });
        (first, entries.map(|(entry, _)| entry.clone()).collect())
    }

    fn retain(&mut self, keeps: impl Fn(u64) -> bool) {
        self.entries.retain(|(entry, _)| keeps(entry.log_id.index));
        self.bytes = self.entries.iter().map(|(_, size)| size).sum();
    }

    fn note_written(&mut self, entries: &[Entry], is_durable: bool) {
        self.unwritten -= entries.len();
        self.durable = entries.last().filter(|_| is_durable).map(|last| last.log_id).or(self.durable);
        while (self.bytes > RECENT_BYTES || self.entries.len() > RECENT_ENTRIES)
            && self.entries.len() > self.unwritten
            && let Some((_, size)) = self.entries.pop_front()
        {
            self.bytes -= size;
        }
    }
}

/// Ends at the first failure, after which nothing more may be written.
fn write_all(store: &Rocks, recent: &Mutex<Recent>, writes: &Receiver<Write>) {
    for next in writes {
        let outcome = match next {
            Write::Append(entries, flushed) => {
                let mut commit = Commit::default();
                for entry in &entries {
                    put(&mut commit, Family::Messages, key(entry.log_id.index), &formats::Entry::from(entry));
                }
                let outcome = write(store, commit);
                recent.lock().note_written(&entries, outcome.is_ok());
                flushed.io_completed(outcome.clone().map_err(io::Error::other));
                outcome
            }
            Write::Change(commit, done) => {
                let outcome = write(store, *commit);
                let _ = done.send(outcome.clone().map_err(io::Error::other));
                outcome
            }
        };
        if outcome.is_err() {
            return;
        }
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        self.read(indexes(range), usize::MAX).await
    }

    /// What a node applies after a start may be all of its log, so it is read in parts.
    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<Entry>> + Send {
        let parts = stream::try_unfold((self.clone(), indexes(range)), async |(log, range)| {
            let part = log.read(range.clone(), APPEND_BYTES).await?;
            let rest = part.last().map(|last| last.log_id.index + 1..range.end);
            io::Result::Ok(rest.map(|rest| (stream::iter(part.into_iter().map(Ok)), (log, rest))))
        });
        parts.try_flatten()
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, APPEND_BYTES).await
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        let vote = meta::<formats::Vote>(&self.store, VOTE).map_err(io::Error::other)?.map(Into::into);
        let latest = &mut self.recent.lock().vote;
        *latest = latest.or(vote);
        Ok(vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let purged = meta::<formats::LogId>(&self.store, PURGED).map_err(io::Error::other)?.map(Into::into);
        let stored = self
            .store
            .last_key(Family::Messages)
            .map_err(io::Error::other)?
            .and_then(|key| last_number(&key));
        let last =
            self.read(stored.unwrap_or(0)..u64::MAX, usize::MAX).await?.pop().map(|entry| entry.log_id);
        let mut recent = self.recent.lock();
        recent.durable = recent.durable.or(last.filter(|_| recent.unwritten == 0));
        Ok(LogState { last_purged_log_id: purged, last_log_id: last.or(purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let (voting, began) = (self.voting.begin(), Instant::now());
        self.recent.lock().vote = Some(*vote);
        self.change(|commit| put(commit, Family::Meta, VOTE, &formats::Vote::from(*vote))).await?;
        // The other side of the vote has its own sync to make, which may take as long.
        let rest = 2 * began.elapsed();
        tokio::spawn(async move {
            tokio::time::sleep(rest).await;
            drop(voting);
        });
        Ok(())
    }

    async fn append<I: IntoIterator<Item = Entry> + Send>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let (entries, mut recent): (Vec<_>, _) = (entries.into_iter().collect(), self.recent.lock());
        for entry in &entries {
            let size = formats::Entry::from(entry).encoded_len();
            recent.entries.push_back((entry.clone(), size));
            (recent.bytes, recent.appended_bytes) =
                (recent.bytes + size, recent.appended_bytes + size as u64);
            recent.unwritten += 1;
        }
        self.writer
            .send(Write::Append(entries, flushed))
            .map_err(|_| io::Error::other("a write to the log has failed"))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(0, |last| last.index + 1);
        self.change(|commit| commit.clear(Family::Messages, key(from)..key(u64::MAX))).await?;
        let mut recent = self.recent.lock();
        recent.retain(|index| index < from);
        recent.durable = recent.durable.filter(|durable| durable.index < from);
        Ok(())
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.change(|commit| {
            commit.clear(Family::Messages, key(0)..key(last.index + 1));
            // Enough to have it compacted.
            commit.freed_bytes = u32::MAX.into();
            put(commit, Family::Meta, PURGED, &formats::LogId::from(last));
        })
        .await?;
        self.recent.lock().retain(|index| index > last.index);
        Ok(())
    }
}
