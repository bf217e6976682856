//! A node's Raft log and vote, as openraft uses them. The sync of an entry is the only one that a commit costs a node.
//!
//! The latest entries are in memory too, from before they are written.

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
use popq_storage::DiskStore;
use prost::Message;
use tokio::sync::{oneshot, watch};

use super::{
    blocking::blocking,
    elections::Voting,
    formats,
    records::{self, Edits},
    types::{Entry, LogId, Types, Vote},
};

const RECENT_ENTRIES: usize = 4096;
/// One append to another node ends with the entry that brings it to this size.
const APPEND_BYTES: usize = 2 << 20;

/// Writes that wait share a frame and its sync, up to about this size.
const FRAME_BYTES: usize = 8 << 20;

#[derive(Clone)]
pub struct Log {
    store: Arc<DiskStore>,
    recent: Arc<Mutex<Recent>>,
    /// It has no bound of its own: a leader has one commit under way, and a follower one append.
    writer: Sender<Write>,
    /// The index of the first entry that is appended and not yet written. It is closed when a write has failed.
    unwritten_from: watch::Receiver<u64>,
    pub voting: Voting,
}

/// The end of the log.
#[derive(Default)]
struct Recent {
    most_bytes: usize,
    /// The sending side of [`Log::unwritten_from`], until a write fails.
    unwritten_from: Option<watch::Sender<u64>>,
    /// The entries, each with its size.
    entries: VecDeque<(Entry, usize)>,
    bytes: usize,
    /// How many of the last are not yet written.
    unwritten: usize,
    /// The room that the entries took at the start, and all that has been written since.
    appended_bytes: u64,
    /// An entry that is durable. It is the last such, unless the log has been cut since.
    durable: Option<LogId>,
    /// The node's latest vote, from before it is written.
    vote: Option<Vote>,
}

enum Write {
    Append(Vec<Entry>, IOFlushed<Types>),
    Change(Edits, oneshot::Sender<io::Result<()>>),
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

impl Log {
    /// It keeps about `recent_bytes` of entries in memory.
    pub fn start(store: Arc<DiskStore>, recent_bytes: usize) -> io::Result<Self> {
        let ((writer, writes), (written, unwritten_from)) = (mpsc::channel(), watch::channel(u64::MAX));
        let recent = Arc::new(Mutex::new(Recent {
            most_bytes: recent_bytes,
            unwritten_from: Some(written),
            appended_bytes: store.pinned_bytes().map_err(io::Error::other)?,
            ..Default::default()
        }));
        let log = Self {
            store: store.clone(),
            recent: recent.clone(),
            writer,
            unwritten_from,
            voting: Voting::default(),
        };
        thread::Builder::new().name("popq-log".into()).spawn(move || write_all(&store, &recent, &writes))?;
        Ok(log)
    }

    /// Waits until the entry, if it was appended, is on this node's disk. Raft may commit it before that.
    pub fn until_written(&self, index: u64) -> impl Future<Output = io::Result<()>> + use<> {
        let mut unwritten_from = self.unwritten_from.clone();
        async move { unwritten_from.wait_for(|&from| from > index).await.map(drop).map_err(|_| has_failed()) }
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
    async fn change(&self, fill: impl FnOnce(&mut Edits) -> &mut Edits) -> io::Result<()> {
        let (mut edits, (done, outcome)) = (Edits::default(), oneshot::channel());
        fill(&mut edits);
        let _ = self.writer.send(Write::Change(edits, done));
        outcome.await.map_err(io::Error::other)?
    }

    /// It stops with the entry that brings it to `most_bytes`.
    async fn read(&self, range: Range<u64>, most_bytes: usize) -> io::Result<Vec<Entry>> {
        let (first_recent, recent) = self.recent.lock().within(&range, most_bytes);
        if first_recent <= range.start || range.is_empty() {
            return Ok(recent);
        }
        let (store, stored) = (self.store.clone(), range.start..range.end.min(first_recent));
        blocking(move || {
            let (mut entries, is_cut_short) = records::entries(&*store, stored, most_bytes)?;
            entries.extend(recent.into_iter().filter(|_| !is_cut_short));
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

    fn tell_unwritten(&self) {
        let first = self.entries.get(self.entries.len().saturating_sub(self.unwritten));
        let from = first.map_or(u64::MAX, |(entry, _)| entry.log_id.index);
        self.unwritten_from.iter().for_each(|sender| _ = sender.send_replace(from));
    }

    fn note_written(&mut self, entries: &[Entry]) {
        self.unwritten -= entries.len();
        self.durable = entries.last().map(|last| last.log_id).or(self.durable);
        self.tell_unwritten();
        while (self.bytes > self.most_bytes || self.entries.len() > RECENT_ENTRIES)
            && self.entries.len() > self.unwritten
            && let Some((_, size)) = self.entries.pop_front()
        {
            self.bytes -= size;
        }
    }
}

/// Ends at the first failure, after which nothing more may be written.
fn write_all(store: &DiskStore, recent: &Mutex<Recent>, writes: &Receiver<Write>) {
    while let Ok(first) = writes.recv() {
        let (mut edits, mut batch, mut next) = (Edits::default(), Vec::new(), Some(first));
        while let Some(mut write) = next {
            match &mut write {
                Write::Append(entries, _) => entries.iter().for_each(|entry| _ = edits.append(entry)),
                Write::Change(change, _) => edits.extend(std::mem::take(change)),
            }
            batch.push(write);
            next = (edits.bytes() < FRAME_BYTES).then(|| writes.try_recv().ok()).flatten();
        }
        let outcome = edits.write(store);
        match outcome {
            Ok(bytes) => recent.lock().appended_bytes += bytes,
            Err(_) => recent.lock().unwritten_from = None,
        }
        for write in batch {
            let outcome = outcome.clone().map(drop).map_err(io::Error::other);
            match write {
                Write::Append(entries, flushed) => {
                    outcome.iter().for_each(|()| recent.lock().note_written(&entries));
                    flushed.io_completed(outcome);
                }
                Write::Change(_, done) => drop(done.send(outcome)),
            }
        }
        if outcome.is_err() {
            return;
        }
    }
}

fn has_failed() -> io::Error {
    io::Error::other("a write to the log has failed")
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
        let vote = records::vote(&self.store).map_err(io::Error::other)?;
        let latest = &mut self.recent.lock().vote;
        *latest = latest.or(vote);
        Ok(vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let purged = records::purged(&self.store).map_err(io::Error::other)?;
        let stored = records::last_index(&self.store).map_err(io::Error::other)?;
        let last =
            self.read(stored.unwrap_or(0)..u64::MAX, usize::MAX).await?.pop().map(|entry| entry.log_id);
        let mut recent = self.recent.lock();
        recent.durable = recent.durable.or(last.filter(|_| recent.unwritten == 0));
        Ok(LogState { last_purged_log_id: purged, last_log_id: last.max(purged) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let (voting, began) = (self.voting.begin(), Instant::now());
        self.recent.lock().vote = Some(*vote);
        self.change(|edits| edits.set_vote(*vote)).await?;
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
            recent.bytes += size;
            recent.unwritten += 1;
        }
        recent.tell_unwritten();
        self.writer.send(Write::Append(entries, flushed)).map_err(|_| has_failed())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(0, |last| last.index + 1);
        self.change(|edits| edits.truncate_from(from)).await?;
        let mut recent = self.recent.lock();
        recent.retain(|index| index < from);
        recent.durable = recent.durable.filter(|durable| durable.index < from);
        Ok(())
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        self.change(|edits| edits.purge_up_to(last)).await?;
        self.recent.lock().retain(|index| index > last.index);
        Ok(())
    }
}
