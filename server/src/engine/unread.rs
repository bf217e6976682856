//! Answers whose bodies are still to be read, which happens off the engine's thread.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use popq_protocol::{
    Receipt, limits,
    wire::{self, Code, Refusal, reply::Answer, settlement::Action},
};

use super::{Run, damage, receipt::LeaseId};
use crate::store::{
    StoreError,
    keys::{CheckpointId, RunId},
    rows::{Origin, Span},
};

/// Messages that lie far apart each need a whole run read. One answer may need this much.
const MAX_RUN_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub struct Unread {
    pub picks: Picks,
    pub form: Form,
}

/// A run's bodies, or the damage that is in their place.
pub type RunBodies = Result<Bytes, StoreError>;

pub struct Read {
    pub answer: Answer,
    /// Makes dead letters of the leases whose bodies are damaged. The answer lacks them.
    pub rejects: Option<wire::Settle>,
}

/// The answer, but for its messages.
#[derive(Debug)]
pub enum Form {
    Popped {
        topic: String,
        popped: wire::Popped,
        epoch: u64,
        isolates: bool,
    },
    /// The picks have the indexes of their letters.
    Dead(wire::DeadPage),
    Shown(Box<wire::Shown>),
}

/// The messages of one answer.
#[derive(Debug, Default)]
pub struct Picks {
    pieces: Vec<Piece>,
    runs: Vec<Arc<Run>>,
    run_numbers: BTreeMap<RunId, usize>,
    run_bytes: usize,
    weight: usize,
    count: u32,
}

/// Neighbours both in the answer and in a run.
#[derive(Debug)]
struct Piece {
    run: usize,
    span: Span,
    /// Of its first message, in their checkpoint or on their page.
    index: u16,
}

impl Picks {
    /// Adds as many of the span's messages as fit an answer, and says how many. The first always does.
    pub fn add(&mut self, run: &Arc<Run>, span: Span, index: u16) -> u32 {
        let known = self.run_numbers.get(&run.id).copied();
        if known.is_none() && self.run_bytes + run.bodies_bytes() > MAX_RUN_BYTES {
            return 0;
        }
        let fitting = (span.offset..span.end()).take_while(|&offset| {
            self.weight += run.weight(offset);
            self.weight <= limits::MAX_BATCH_WEIGHT
        });
        let count = fitting.count() as u32;
        if count > 0 {
            let run = known.unwrap_or_else(|| {
                self.run_bytes += run.bodies_bytes();
                self.run_numbers.insert(run.id, self.runs.len());
                self.runs.push(run.clone());
                self.runs.len() - 1
            });
            match self.pieces.last_mut() {
                Some(last)
                    if last.run == run
                        && last.span.is_continued_by(&span)
                        && u32::from(last.index) + last.span.count == u32::from(index) =>
                {
                    last.span.count += count;
                }
                _ => self.pieces.push(Piece { run, span: Span { count, ..span }, index }),
            }
            self.count += count;
        }
        count
    }

    /// Counts bytes that the answer holds beside its messages.
    pub fn add_weight(&mut self, bytes: usize) {
        self.weight += bytes;
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> + Clone {
        self.pieces.iter().map(|piece| piece.span)
    }
}

impl Unread {
    pub fn runs(&self) -> &[Arc<Run>] {
        &self.picks.runs
    }

    /// When each message became ready that a pop gives its first attempt, in Unix milliseconds.
    pub fn first_popped_since_ms(&self) -> impl Iterator<Item = u64> {
        let is_pop = matches!(self.form, Form::Popped { .. });
        self.picks.pieces.iter().filter(move |piece| is_pop && piece.span.attempt == 1).flat_map(|piece| {
            (piece.span.offset..piece.span.end())
                .map(|offset| self.picks.runs[piece.run].entry(offset).ready_at_ms)
        })
    }

    /// About the memory that the answer needs.
    pub fn bytes(&self) -> usize {
        self.picks.run_bytes.max(self.length())
    }

    /// At least that of its frame.
    pub fn length(&self) -> usize {
        self.picks.weight.min(limits::MAX_BATCH_WEIGHT)
    }

    /// `bodies` has those of each of the [runs](Self::runs), unless one has been deleted since.
    pub fn answer(self, bodies: Option<&[RunBodies]>) -> Result<Read, Refusal> {
        let answer = match (self.form, bodies) {
            (Form::Popped { popped, .. }, None) => Answer::Popped(again(&popped)),
            (_, None) => {
                return Err(Refusal::new(Code::Unavailable, "the messages moved while they were read"));
            }
            (Form::Popped { topic, popped, epoch, isolates }, Some(bodies)) => {
                return Ok(self.picks.deliver(bodies, &topic, popped, epoch, isolates));
            }
            (Form::Dead(mut page), Some(bodies)) => {
                for (index, _, message) in self.picks.messages(bodies) {
                    page.letters[usize::from(index)].message = message.ok().map(|(_, message)| message);
                }
                Answer::DeadPage(page)
            }
            (Form::Shown(mut shown), Some(bodies)) => {
                for (_, span, message) in self.picks.messages(bodies) {
                    let named =
                        |error| damage::named(error, &shown.topic, span.log(), span.offset..span.end());
                    shown.stored = Some(super::find::stored(span, message.map_err(named)?));
                }
                Answer::Shown(shown)
            }
        };
        Ok(Read { answer, rejects: None })
    }
}

type Picked = (u16, Span, Result<(Origin, wire::Message), StoreError>);

impl Picks {
    fn messages(&self, bodies: &[RunBodies]) -> impl Iterator<Item = Picked> {
        self.pieces.iter().flat_map(move |piece| {
            let (run, bodies) = (&self.runs[piece.run], bodies[piece.run].as_ref());
            let message = move |offset| run.message(offset, bodies.map_err(StoreError::clone)?);
            (piece.index..)
                .zip(piece.span.singles())
                .map(move |(index, span)| (index, span, message(span.offset)))
        })
    }

    fn deliver(
        &self,
        bodies: &[RunBodies],
        topic: &str,
        mut popped: wire::Popped,
        epoch: u64,
        isolates: bool,
    ) -> Read {
        let (checkpoint, count) = (CheckpointId(popped.fence), self.count as usize);
        let (mut packer, mut receipts) = (wire::Packer::with_capacity(count), Vec::with_capacity(count));
        let mut all = wire::Deliveries {
            ids: Vec::with_capacity(count),
            sent_at_ms: Vec::with_capacity(count),
            ..Default::default()
        };
        let mut settlements = Vec::new();
        for piece in &self.pieces {
            let (run, span, before) = (&self.runs[piece.run], piece.span, all.ids.len());
            for (index, offset) in (piece.index..).zip(span.offset..span.end()) {
                let receipt = LeaseId { checkpoint, index }.receipt(epoch);
                let bodies = bodies[piece.run].as_ref().map_err(StoreError::clone);
                match bodies.and_then(|bodies| run.pack(offset, bodies, &mut packer)) {
                    Ok(origin) => {
                        all.ids.push(origin.id);
                        all.sent_at_ms.push(origin.sent_at_ms);
                        receipts.push(receipt);
                    }
                    Err(error) => {
                        let error = damage::named(error, topic, span.log(), run.offsets()).to_string();
                        reject(receipt, error, &mut settlements);
                    }
                }
            }
            all.attempts.resize(all.ids.len(), span.attempt);
            all.queues.resize(all.ids.len(), span.queue);
            if isolates && span.is_suspect(popped.max_attempts) {
                all.suspects.extend(before as u32..all.ids.len() as u32);
            }
        }
        if all.ids.is_empty() {
            popped = again(&popped);
        } else {
            (all.messages, all.receipts) = (Some(packer.finish()), receipts.into_flattened().into());
            popped.deliveries = Some(all.into());
        }
        Read {
            answer: Answer::Popped(popped),
            rejects: (!settlements.is_empty()).then_some(wire::Settle { settlements }),
        }
    }
}

/// In place of an answer of which no message is left.
fn again(popped: &wire::Popped) -> wire::Popped {
    wire::Popped { group_serial: popped.group_serial, ..wire::Popped::pop_again() }
}

fn reject(receipt: [u8; Receipt::BYTES], error: String, settlements: &mut Vec<wire::Settlement>) {
    let settlement = wire::Settlement::new(Action::Reject(wire::Reject { error: error.clone() }), [receipt]);
    if settlements.last().is_none_or(|last| last.action != settlement.action) {
        tracing::error!(%error, "popped messages become dead letters");
    }
    settlements.push(settlement);
}
