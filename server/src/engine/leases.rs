//! The live checkpoints, in order of deadline, and their rows.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use popq_protocol::limits::MAX_BATCH;

use super::{Tick, catalog::Group, forget::Forget, per_key::MessageKey};
use crate::store::{
    Family, Rows, StoreError,
    keys::{self, CheckpointId, GroupId, TopicId},
    rows::{self, Outcome, Span},
};

#[derive(Default)]
pub struct Leases {
    live: BTreeMap<CheckpointId, Checkpoint>,
    by_due: BTreeSet<(Tick, CheckpointId)>,
    by_group: BTreeSet<(GroupId, CheckpointId)>,
}

/// One pop, while any of its leases is held.
pub struct Checkpoint {
    pub id: CheckpointId,
    pub group: GroupId,
    /// Who popped it.
    pub client: Arc<str>,
    /// See [`Pop::defers_death`](popq_protocol::wire::Pop::defers_death).
    pub defers_death: bool,
    leases: Vec<Lease>,
    /// When the revive scanner looks at it.
    due: Tick,
    deadlines_changed: bool,
    outcomes_changed: bool,
}

pub struct Lease {
    /// Of one message.
    pub span: Span,
    /// Its message's, while it is held.
    pub key: Option<MessageKey>,
    pub deadline: Tick,
    pub outcome: Outcome,
    /// If this lease runs out, its message is not to blame: it is a suspect that its worker has yet
    /// to start, or there was no room for the sends of its ack.
    pub unstarted: bool,
}

/// The message of a lease that has ended.
pub struct Unleased {
    pub span: Span,
    pub key: Option<MessageKey>,
}

impl Checkpoint {
    pub fn new(
        id: CheckpointId,
        group: GroupId,
        client: Arc<str>,
        spans: impl Iterator<Item = Span> + Clone,
        deadline: Tick,
    ) -> Self {
        let mut leases = Vec::with_capacity(spans.clone().map(|span| span.count as usize).sum());
        for span in spans {
            leases.extend(span.singles().map(|span| Lease {
                span,
                key: None,
                deadline,
                outcome: Outcome::Held,
                unstarted: false,
            }));
        }
        Self {
            id,
            group,
            client,
            defers_death: false,
            leases,
            due: deadline,
            deadlines_changed: true,
            outcomes_changed: false,
        }
    }

    pub fn load(rows: &Rows, key: &[u8], row: &rows::Checkpoint) -> Result<Self, StoreError> {
        let damaged = |fault| rows::damaged(Family::Checkpoints, key, fault);
        let id = CheckpointId(keys::last_number(key).ok_or_else(|| damaged("its key is too short"))?);
        let last_deadline = row.deadlines_us.last().ok_or_else(|| damaged("it has no deadline"))?;
        let count = row.spans.iter().try_fold(0, |count: u32, span| {
            span.offset.checked_add(span.count.into()).and(count.checked_add(span.count))
        });
        count
            .filter(|&count| count as usize <= MAX_BATCH)
            .ok_or_else(|| damaged("it has more leases than a pop"))?;
        let group = GroupId { topic: TopicId(row.topic), number: row.group };
        let mut checkpoint = Self::new(
            id,
            group,
            row.client.as_str().into(),
            row.spans.iter().copied(),
            Tick::from_micros(*last_deadline),
        );
        (checkpoint.deadlines_changed, checkpoint.defers_death) = (false, row.defers_death);
        for (lease, &deadline) in checkpoint.leases.iter_mut().zip(&row.deadlines_us) {
            lease.deadline = Tick::from_micros(deadline);
        }
        for (lease, outcome) in checkpoint.leases.iter_mut().zip(stored_outcomes(rows, id)?) {
            lease.outcome = outcome;
        }
        for &index in &row.unstarted {
            checkpoint
                .leases
                .get_mut(index as usize)
                .ok_or_else(|| damaged("it has no such lease"))?
                .unstarted = true;
        }
        Ok(checkpoint)
    }

    pub fn lease(&self, index: u16) -> Option<&Lease> {
        self.leases.get(usize::from(index))
    }

    /// The leases that are still held, with their indexes.
    pub fn held(&self) -> impl Iterator<Item = (u16, &Lease)> {
        (0..).zip(&self.leases).filter(|(_, lease)| lease.outcome == Outcome::Held)
    }

    pub fn set_key(&mut self, index: u16, key: MessageKey) {
        self.leases[usize::from(index)].key = Some(key);
    }

    pub fn await_start_of_suspects(&mut self, max_attempts: u32) {
        self.leases.iter_mut().for_each(|lease| lease.unstarted = lease.span.is_suspect(max_attempts));
    }

    pub fn excuse(&mut self, index: u16) {
        self.leases[usize::from(index)].unstarted = true;
        self.deadlines_changed = true;
    }

    pub fn extend(&mut self, index: u16, deadline: Tick, start: bool) {
        let lease = &mut self.leases[usize::from(index)];
        lease.deadline = deadline;
        lease.unstarted &= !start;
        self.deadlines_changed = true;
    }

    /// Ends a held lease, and gives its message.
    pub fn end(&mut self, index: u16, outcome: Outcome) -> Unleased {
        let lease = &mut self.leases[usize::from(index)];
        debug_assert_eq!(lease.outcome, Outcome::Held);
        lease.outcome = outcome;
        self.outcomes_changed = true;
        Unleased { span: lease.span, key: lease.key.take() }
    }

    pub fn earliest_deadline(&self) -> Option<Tick> {
        self.held().map(|(_, lease)| lease.deadline).min()
    }

    fn row(&self) -> rows::Checkpoint {
        let mut deadlines_us: Vec<_> = self.leases.iter().map(|lease| lease.deadline.as_micros()).collect();
        while matches!(deadlines_us[..], [.., before, last] if before == last) {
            deadlines_us.pop();
        }
        let spans = Span::joined(self.leases.iter().map(|lease| lease.span));
        let unstarted =
            self.held().filter(|(_, lease)| lease.unstarted).map(|(index, _)| index.into()).collect();
        rows::Checkpoint {
            topic: self.group.topic.0,
            group: self.group.number,
            spans,
            deadlines_us,
            unstarted,
            client: self.client.to_string(),
            defers_death: self.defers_death,
            keyed: self.leases.iter().any(|lease| lease.key.is_some()),
        }
    }

    fn outcomes_row(&self) -> rows::Outcomes {
        let outcomes = self.leases.iter().map(|lease| lease.outcome.into()).collect();
        rows::Outcomes { topic: self.group.topic.0, group: self.group.number, outcomes }
    }
}

/// What became of a checkpoint's leases. Empty if none has ended, or if that is forgotten.
pub fn stored_outcomes(rows: &Rows, id: CheckpointId) -> Result<Vec<Outcome>, StoreError> {
    let key = keys::outcomes(id);
    let row: rows::Outcomes = rows.get(Family::Acks, &key)?.unwrap_or_default();
    let outcomes = row.outcomes.into_iter().map(Outcome::try_from).collect::<Result<_, _>>();
    outcomes.map_err(|fault| rows::damaged(Family::Acks, &key, fault))
}

impl Leases {
    pub fn is_empty(&self) -> bool {
        self.live.is_empty()
    }

    pub fn get(&self, id: CheckpointId) -> Option<&Checkpoint> {
        self.live.get(&id)
    }

    /// Its checkpoints that are not void.
    pub fn of_group<'a>(&'a self, group: &Group) -> impl Iterator<Item = &'a Checkpoint> + use<'a> {
        let ids = (group.id, CheckpointId(group.counts.seek_fence))..=(group.id, CheckpointId(u64::MAX));
        self.by_group.range(ids).map(|(_, id)| &self.live[id])
    }

    /// The checkpoint that the revive scanner looks at next, and when.
    pub fn next_due(&self) -> Option<(Tick, CheckpointId)> {
        self.by_due.first().copied()
    }

    /// Takes a checkpoint out, to be changed and then [stored](Self::store) again.
    pub fn take(&mut self, id: CheckpointId) -> Option<Checkpoint> {
        let checkpoint = self.live.remove(&id)?;
        self.by_due.remove(&(checkpoint.due, id));
        self.by_group.remove(&(checkpoint.group, id));
        Some(checkpoint)
    }

    /// Writes what has changed. A checkpoint with no lease left is closed, and only its outcomes
    /// stay, for a while.
    pub fn store(&mut self, mut checkpoint: Checkpoint, rows: &mut Rows, forget: &mut Forget) {
        let id = checkpoint.id;
        if std::mem::take(&mut checkpoint.outcomes_changed) && !planted!(WritesNoAck) {
            rows.put(Family::Acks, keys::outcomes(id), &checkpoint.outcomes_row());
        }
        let Some(deadline) = checkpoint.earliest_deadline() else {
            rows.delete(Family::Checkpoints, keys::checkpoint(id));
            return forget.outcomes_later(id);
        };
        if std::mem::take(&mut checkpoint.deadlines_changed) && !planted!(WritesNoCheckpoint) {
            rows.put(Family::Checkpoints, keys::checkpoint(id), &checkpoint.row());
        }
        self.schedule(checkpoint, deadline);
    }

    /// Puts in a checkpoint that was loaded.
    pub fn schedule_at_deadline(&mut self, checkpoint: Checkpoint) {
        let due = checkpoint.earliest_deadline().unwrap_or_default();
        self.schedule(checkpoint, due);
    }

    /// Puts in a checkpoint whose rows are up to date.
    pub fn schedule(&mut self, checkpoint: Checkpoint, due: Tick) {
        self.by_due.insert((due, checkpoint.id));
        self.by_group.insert((checkpoint.group, checkpoint.id));
        self.live.insert(checkpoint.id, Checkpoint { due, ..checkpoint });
    }
}
