//! Checking every row of a stopped store, and copying what is intact.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::{
    Run,
    catalog::{Catalog, Topic},
    damage,
    load::load_catalog,
    pending::{self, PendingMessages},
    tokens::Tokens,
};
use crate::store::{
    Committer, Family, Key, Rows, Store, StoreError,
    keys::{self, LogId, Meta, RunId, Timers, TopicId},
    rows::{self, Counts, Cursor, Head, Offsets, Pending, PendingMessage, Tail},
};

/// They say together where each group is, so they are copied all or not at all.
const PROGRESS: [Family; 5] =
    [Family::Checkpoints, Family::Acks, Family::Retries, Family::Keys, Family::Dead];
const COMMIT_BYTES: usize = 4 << 20;

/// Something that is wrong with a store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What is wrong, and what is lost by it, for people.
    pub problem: String,
    /// The topic that has lost messages, if that is what is wrong.
    pub topic: Option<String>,
    /// Their queue, their priority and their offsets, if they were in a log.
    pub place: Option<(u32, u8, Range<u64>)>,
}

impl From<String> for Finding {
    fn from(problem: String) -> Self {
        Self { problem, ..Default::default() }
    }
}

/// What a store holds, and what of that is intact.
pub struct Survey {
    rows: Rows,
    state: rows::State,
    catalog: Catalog,
    has_progress: bool,
    /// What can be kept of each log.
    logs: BTreeMap<(TopicId, LogId), (Head, Tail)>,
    pub findings: Vec<Finding>,
    /// That are intact.
    pub messages: u64,
}

impl Survey {
    /// Reads every row. It fails if the topics and groups themselves cannot be read.
    pub fn of(store: Arc<dyn Store>, is_consistent: bool) -> Result<Self, StoreError> {
        let rows = Rows::new(store);
        let (state, catalog) = load_catalog(&rows, 0)?;
        let (mut findings, mut logs, mut messages, mut has_progress) =
            (Vec::new(), BTreeMap::new(), 0, is_consistent);
        for family in PROGRESS.into_iter().chain([Family::Index]) {
            if let Err(error) = rows.for_each(family, keys::all(), |_, _| Ok(())) {
                has_progress &= family == Family::Index;
                let effect = if family == Family::Index { "; look-ups may miss messages" } else { "" };
                findings.push(format!("`{}` cannot be read: {error}{effect}", family.name()).into());
            }
        }
        if !has_progress {
            let problem = "where the groups were is not certain: after a salvage each starts again at the oldest message, \
                without its dead letters, done marks and dedup ids";
            findings.push(problem.to_owned().into());
        }
        if let Some(error) = rows.for_each_intact(Family::Timers, keys::all(), |_, _| Ok(()))? {
            findings.push(
                format!("`timers` cannot be read: {error}; scheduled messages may not fall due").into(),
            );
        }
        for topic in catalog.topics_after("") {
            for (log, _) in topic.logs(None) {
                logs.insert((topic.id, log), survey_log(&rows, topic, log, &mut messages, &mut findings)?);
            }
            let lost = |problem| Finding { problem, topic: Some(topic.settings.name.clone()), place: None };
            let mut readable = 0;
            each_pending(&rows, topic.id, |_, _, _| {
                readable += 1;
                Ok(())
            })?;
            let counts = topic.pending.counts();
            if let missing @ 1.. = (counts.scheduled + counts.held).saturating_sub(readable) {
                findings.push(lost(format!(
                    "topic {:?}: {missing} scheduled or held message(s) cannot be read",
                    topic.settings.name
                )));
            }
            messages += readable;
            for (name, &group) in &topic.groups {
                let mut mismatch = None;
                let unread = rows.for_each_intact(
                    Family::Messages,
                    keys::prefixed(keys::kept_runs(group)),
                    |key, value| {
                        mismatch = mismatch.take().or(rows::verified(key, &value).err());
                        Ok(())
                    },
                )?;
                findings.extend(unread.or(mismatch).map(|error| {
                    lost(format!(
                        "topic {:?}: some old dead letters of group {name:?} cannot be read, and `dead list` marks them: {error}",
                        topic.settings.name
                    ))
                }));
            }
        }
        Ok(Self { rows, state, catalog, has_progress, logs, findings, messages })
    }

    /// Copies what is intact into an empty store, which gets the epoch `random`.
    pub fn salvage<S: Store + Committer + 'static>(
        &self,
        store: Arc<S>,
        random: u64,
    ) -> Result<(), StoreError> {
        let mut copy = Copy { from: &self.rows, to: Rows::new(store.clone()), committer: &*store };
        copy.readable(Family::Meta, keys::all())?;
        copy.to.delete(Family::Meta, Meta::Applied.key());
        // A revocation may be among what is lost.
        Tokens::hold(&mut copy.to, &self.catalog.tokens);
        copy.readable(Family::Index, keys::all())?;
        for family in PROGRESS.into_iter().filter(|_| self.has_progress) {
            copy.readable(family, keys::all())?;
        }
        for (&(topic, log), (head, tail)) in &self.logs {
            copy.to.put(Family::Meta, Meta::Head(topic, log).key(), head);
            copy.to.put(Family::Meta, Meta::Tail(topic, log).key(), tail);
            let mut start = head.offset;
            for gap in head.lost.iter().chain([&Offsets { start: tail.offset, end: tail.offset }]) {
                copy.runs(topic, log, start..gap.start)?;
                start = gap.end;
            }
        }
        self.catalog.topics_after("").try_for_each(|topic| self.salvage_topic(topic, &mut copy))?;
        copy.to.put(Family::Meta, Meta::State.key(), &rows::State { epoch: random, ..self.state.clone() });
        copy.commit(self.state.commit)
    }

    fn salvage_topic(&self, topic: &Topic, copy: &mut Copy) -> Result<(), StoreError> {
        // Each block has two rows, so one of them is enough.
        let blocks = keys::block_of_topic(topic.id, 0)..keys::block_of_topic(topic.id, u64::MAX);
        self.rows.for_each_intact(Family::Index, blocks, |key, value| {
            copy.to.put_bytes(Family::Index, keys::block(keys::last_number(key).unwrap_or(0)), value);
            copy.commit_if_large()
        })?;
        let mut pending = PendingMessages::new(topic.id);
        copy.to.delete(Family::Meta, Meta::TopicCounts(topic.id).key());
        each_pending(&self.rows, topic.id, |id, state, message| {
            pending.insert(&mut copy.to, id, &state, &message);
            copy.commit_if_large()
        })?;
        pending.save(&mut copy.to);
        for (_, group) in topic.groups.values().filter_map(|&id| self.catalog.get(id)) {
            if self.has_progress {
                copy.readable(Family::Messages, keys::prefixed(keys::kept_runs(group.id)))?;
                continue;
            }
            let Counts { acked, revived, skipped, expired, damaged, .. } = group.counts;
            let counts = Counts { acked, revived, skipped, expired, damaged, ..Default::default() };
            copy.to.put(Family::Meta, Meta::Counts(group.id).key(), &counts);
            for (log, _) in topic.logs(None) {
                copy.to.put(
                    Family::Meta,
                    Meta::Cursor(group.id, log).key(),
                    &Cursor { offset: topic.head(log), ..Default::default() },
                );
            }
        }
        Ok(())
    }
}

fn survey_log(
    rows: &Rows,
    topic: &Topic,
    log: LogId,
    messages: &mut u64,
    findings: &mut Vec<Finding>,
) -> Result<(Head, Tail), StoreError> {
    let (known, mut tail) = (&topic.extents[&log].head, topic.extents[&log].tail);
    let (mut offset, mut lost) = (known.offset, Vec::<(Offsets, StoreError)>::new());
    loop {
        let id = RunId::new(topic.id, log, offset + 1);
        let run = Run::scan(rows, id, 1).and_then(|mut runs| runs.pop().map(|(_, run)| run).transpose());
        let (end, fault) = match run {
            // If the families are not as of one commit, runs may lie past the tail.
            Ok(Some(run)) if run.offsets().start == offset => {
                tail = if run.id.end > tail.offset {
                    Tail { offset: run.id.end, bytes: run.log_bytes, ttls_end: None, ..tail }
                } else {
                    tail
                };
                (run.id.end, check_bodies(rows, &run).err())
            }
            _ if offset >= tail.offset => break,
            other => {
                let end = damage::unreadable_until(rows, id, offset..tail.offset)?.max(offset + 1);
                (end, Some(other.err().unwrap_or_else(damage::missing)))
            }
        };
        match (fault, lost.last_mut()) {
            (None, _) => *messages += end - offset,
            (Some(_), Some((last, _))) if last.end == offset => last.end = end,
            (Some(fault), _) => lost.push((Offsets { start: offset, end }, fault)),
        }
        offset = end;
    }
    let name = &topic.settings.name;
    for &(Offsets { start, end }, ref fault) in
        lost.iter().filter(|(offsets, _)| !known.lost.contains(offsets))
    {
        let problem = damage::named(fault.clone(), name, log, start..end).to_string();
        findings.push(Finding {
            problem,
            topic: Some(name.clone()),
            place: Some((log.queue.0.into(), log.priority, start..end)),
        });
    }
    Ok((Head { lost: lost.into_iter().map(|(offsets, _)| offsets).collect(), ..known.clone() }, tail))
}

fn check_bodies(rows: &Rows, run: &Run) -> Result<(), StoreError> {
    let bodies = run.read_bodies(rows)?.ok_or_else(damage::missing)?;
    run.offsets().try_for_each(|offset| match run.message(offset, &bodies)?.1.view().is_intact() {
        true => Ok(()),
        false => Err(StoreError::Damaged("a body does not match its producer's checksum".into())),
    })
}

/// Those that are intact.
fn each_pending(
    rows: &Rows,
    topic: TopicId,
    mut visit: impl FnMut(u64, Pending, PendingMessage) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    let states = keys::prefixed(Timers::States.prefix(topic));
    let visited = rows.for_each_intact(Family::Pending, states, |key, value| {
        let id = keys::last_number(key).unwrap_or(0);
        match (rows::decode(Family::Pending, key, value), pending::message(rows, topic, id)) {
            (Ok(state), Ok(Some(row))) if row.message.view().is_intact() => {
                visit(id, Pending { bytes: super::run::size(&row.message.view()), ..state }, row)
            }
            _ => Ok(()),
        }
    });
    visited.map(drop)
}

struct Copy<'a> {
    from: &'a Rows,
    to: Rows,
    committer: &'a dyn Committer,
}

impl Copy<'_> {
    /// The survey reports the others.
    fn readable(&mut self, family: Family, range: Range<Key>) -> Result<(), StoreError> {
        let copied = self.from.for_each_intact(family, range, |key, value| {
            self.to.put_bytes(family, key.to_vec(), value);
            self.commit_if_large()
        });
        copied.map(drop)
    }

    /// They are intact. Each is read on its own, as the survey did.
    fn runs(&mut self, topic: TopicId, log: LogId, mut offsets: Range<u64>) -> Result<(), StoreError> {
        while !offsets.is_empty() {
            let (id, _) = Run::scan(self.from, RunId::new(topic, log, offsets.start + 1), 1)?
                .pop()
                .ok_or_else(damage::missing)?;
            for key in [id.header(), id.bodies()] {
                let value = self.from.get_bytes(Family::Messages, &key)?.ok_or_else(damage::missing)?;
                self.to.put_bytes(Family::Messages, key, value);
            }
            self.commit_if_large()?;
            offsets.start = id.end;
        }
        Ok(())
    }

    fn commit_if_large(&mut self) -> Result<(), StoreError> {
        if self.to.open().bytes() < COMMIT_BYTES { Ok(()) } else { self.commit(0) }
    }

    fn commit(&mut self, number: u64) -> Result<(), StoreError> {
        let committed = self.committer.commit(&self.to.seal(number));
        self.to.confirm();
        committed.map_err(|error| StoreError::Failed(error.to_string()))
    }
}
