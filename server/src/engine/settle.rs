//! Settling and extending leases.

use std::time::Duration;

use popq_protocol::{
    Receipt, limits,
    wire::{self, Code, Refusal, Status, reply::Answer, settlement},
};

use super::{
    Engine, Now,
    ending::Ending,
    leases::{Checkpoint, stored_outcomes},
    receipt::LeaseId,
    send::Seen,
};
use crate::store::{keys::RequestId, rows::Outcome};

#[derive(Clone, Copy)]
enum Action<'a> {
    End(Ending<'a>),
    Extend { invisible: Duration, start: bool },
}

/// One receipt of a request.
struct Item<'a> {
    lease: LeaseId,
    action: Action<'a>,
    /// Its place among the request's receipts.
    position: usize,
    /// Its settlement's place in the request.
    settlement: usize,
}

/// A request that is being applied.
struct Settling<'a> {
    settle: &'a wire::Settle,
    repeat: bool,
    seen: Seen,
    statuses: Vec<i32>,
}

impl Engine {
    pub(super) fn settle(
        &mut self,
        settle: wire::Settle,
        request: Option<RequestId>,
        now: Now,
    ) -> Result<Answer, Refusal> {
        let count = settle.settlements.iter().map(|settlement| settlement.each_receipt().len()).sum();
        limits::at_most("the number of receipts in one request", count, limits::MAX_BATCH)?;
        let mut items = self.items(&settle, count)?;

        // Ending a lease twice is harmless. But a late repeat of an extend could cut a later one short.
        let extends = items.iter().any(|item| matches!(item.action, Action::Extend { .. }));
        let request = request.filter(|_| extends);
        let repeat = self.recall(request)?.is_some();
        let seen = self.prepare_sends_of_acks(&settle, &items, now)?;

        let statuses = vec![Status::LeaseLost.into(); count];
        let mut settling = Settling { settle: &settle, repeat, seen, statuses };
        items.sort_by_key(|item| item.lease.checkpoint);
        for items in items.chunk_by(|a, b| a.lease.checkpoint == b.lease.checkpoint) {
            let id = items[0].lease.checkpoint;
            if let Some(checkpoint) = self.leases.take(id) {
                self.settle_live(checkpoint, items, &mut settling, now);
                continue;
            }
            let outcomes =
                stored_outcomes(&self.rows, id).map_err(|error| Refusal::from(error).maybe_applied())?;
            for item in items {
                settling.statuses[item.position] =
                    item.after(outcomes.get(usize::from(item.lease.index)).copied()).into();
            }
        }
        if !repeat {
            self.remember(request, Answer::Settled(wire::Settled::default()));
        }
        Ok(Answer::Settled(wire::Settled { statuses: settling.statuses }))
    }

    /// Only leases that are still held need room: the others send nothing, and may be repeats.
    fn prepare_sends_of_acks(
        &mut self,
        settle: &wire::Settle,
        items: &[Item],
        now: Now,
    ) -> Result<Seen, Refusal> {
        self.check_sends(&settle.settlements.iter().flat_map(sends).collect::<Vec<_>>(), now)?;
        let mut is_held = |lease: LeaseId| {
            self.leases.get(lease.checkpoint).is_some_and(|checkpoint| {
                checkpoint.lease(lease.index).is_some_and(|lease| lease.outcome == Outcome::Held)
                    && self.catalog.owner(checkpoint).is_some()
            })
        };
        let sending: Vec<_> = items
            .iter()
            .filter(|item| matches!(item.action, Action::End(Ending::AckedWithSends)) && is_held(item.lease))
            .collect();
        let prepared = self.prepare_sends(
            &sending.iter().flat_map(|item| sends(&settle.settlements[item.settlement])).collect::<Vec<_>>(),
            now,
        );
        for item in
            sending.iter().filter(|_| prepared.as_ref().is_err_and(|refusal| refusal.code() == Code::NoRoom))
        {
            if let Some(mut checkpoint) = self.leases.take(item.lease.checkpoint) {
                checkpoint.excuse(item.lease.index);
                self.leases.store(checkpoint, &mut self.rows, &mut self.forget);
            }
        }
        prepared
    }

    /// Checks the whole request. Receipts that this store never gave out are left out.
    fn items<'a>(&self, settle: &'a wire::Settle, count: usize) -> Result<Vec<Item<'a>>, Refusal> {
        let (mut items, mut position) = (Vec::with_capacity(count), 0);
        for (settlement, each) in settle.settlements.iter().enumerate() {
            let action = action(each)?;
            if let bytes @ 1.. = each.receipts.len() % Receipt::BYTES {
                let message = format!("malformed receipt: it has {bytes} bytes, not {}", Receipt::BYTES);
                return Err(Refusal::new(Code::Invalid, message));
            }
            for receipt in each.each_receipt() {
                items.extend(LeaseId::from_receipt(receipt, self.state.epoch).map(|lease| Item {
                    lease,
                    action,
                    position,
                    settlement,
                }));
                position += 1;
            }
        }
        Ok(items)
    }

    /// A lease past its deadline counts as held until the scanner has revived it.
    fn settle_live(
        &mut self,
        mut checkpoint: Checkpoint,
        items: &[Item],
        Settling { settle, repeat, seen, statuses }: &mut Settling,
        now: Now,
    ) {
        let counts = self.catalog.owner(&checkpoint).is_some();
        let mut ended = Vec::with_capacity(items.len());
        for item in items {
            let index = item.lease.index;
            let status = match (checkpoint.lease(index).map(|lease| lease.outcome), item.action) {
                (Some(Outcome::Held), Action::End(ending)) if counts => {
                    ended.push((checkpoint.end(index, ending.outcome()), ending));
                    for send in sends(&settle.settlements[item.settlement]) {
                        self.store_send(send, seen, now);
                    }
                    Status::Ok
                }
                (Some(Outcome::Held), Action::Extend { invisible, start }) if counts => {
                    if !*repeat {
                        checkpoint.extend(index, now.tick + invisible, start);
                    }
                    Status::Ok
                }
                (outcome, _) => item.after(outcome),
            };
            statuses[item.position] = status.into();
        }
        self.finish(checkpoint, ended, now);
    }
}

pub fn sends(settlement: &wire::Settlement) -> &[wire::Send] {
    match &settlement.action {
        Some(settlement::Action::Ack(ack)) => &ack.sends,
        _ => &[],
    }
}

fn action(settlement: &wire::Settlement) -> Result<Action<'_>, Refusal> {
    use settlement::Action::{Ack, Extend, Nack, Reject, Release};
    let delay = |ms| limits::delay("the delay", ms);
    let ending = match &settlement.action {
        Some(Ack(ack)) if ack.sends.is_empty() => Ending::Acked,
        Some(Ack(_)) if settlement.receipts.len() == Receipt::BYTES => Ending::AckedWithSends,
        Some(Ack(_)) => {
            return Err(Refusal::new(Code::Invalid, "an ack that carries sends has exactly one receipt"));
        }
        Some(Release(release)) => Ending::Released { delay: delay(release.delay_ms)? },
        Some(Nack(nack)) => Ending::Nacked {
            delay: nack.delay_ms.map(delay).transpose()?,
            error: limits::kept_error(&nack.error),
        },
        Some(Reject(reject)) => Ending::Rejected { error: limits::kept_error(&reject.error) },
        Some(Extend(extend)) => {
            return Ok(Action::Extend {
                invisible: limits::invisible(extend.invisible_ms)?,
                start: extend.start,
            });
        }
        None => return Err(Refusal::new(Code::Unsupported, "this broker does not know that way to settle")),
    };
    Ok(Action::End(ending))
}

impl Item<'_> {
    /// The answer once the lease is over: `ok` only if what is asked for has happened.
    fn after(&self, outcome: Option<Outcome>) -> Status {
        match (self.action, outcome) {
            (Action::End(ending), Some(outcome)) if ending.outcome() == outcome => Status::Ok,
            (Action::End(Ending::Acked), Some(Outcome::AckedWithSends)) => Status::Ok,
            (_, Some(Outcome::Revived)) if planted!(AcceptsAStaleReceipt) => Status::Ok,
            _ => Status::LeaseLost,
        }
    }
}
