//! A node's maintenance: trimming its log, and as the leader giving votes to learners that have caught up.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use openraft::ChangeMembers;
use tokio::time::{Instant, sleep, timeout};

use super::{
    blocking::blocking,
    node::{Metrics, Node, is_in_reach, replicated},
};

const EVERY: Duration = Duration::from_millis(500);
/// After a kill, a node's tables are as they were last flushed until it has heard from a leader. It checks tokens by them.
const FLUSH_EVERY: Duration = Duration::from_secs(10);
/// Entries go after this long, however few there are.
const OLDEST: Duration = Duration::from_secs(24 * 3600);
/// The log is trimmed in about this many steps.
const STEPS: u64 = 8;

/// Where the log ended at some time.
struct LogEnd {
    index: u64,
    appended_bytes: u64,
    at: Instant,
}

pub async fn run(node: Arc<Node>, wanted_log_bytes: u64) {
    let index = node
        .raft
        .with_raft_state(|state| state.log_ids.last().map_or(0, |last| last.index))
        .await
        .unwrap_or(0);
    let (mut ends, mut last_end) =
        (VecDeque::from([LogEnd { index, appended_bytes: 0, at: Instant::now() }]), u64::MAX);
    let mut flushed_at = Instant::now();
    while node.raft.with_raft_state(|_| ()).await.is_ok() {
        let (metrics, appended_bytes) = (node.metrics(), node.log.appended_bytes());
        let index = metrics.last_log_index.unwrap_or(0);
        // The entries keep the room of their bodies, finished or not.
        let (store, is_short) = (node.machine.store.clone(), node.machine.store.is_short_of_space());
        let log_bytes = if is_short { wanted_log_bytes / (2 * STEPS) } else { wanted_log_bytes };
        let is_past = |end: &LogEnd, part: u64| {
            appended_bytes - end.appended_bytes > log_bytes / part || end.at.elapsed() > OLDEST / part as u32
        };
        if ends.back().is_none_or(|last| last.index < index && is_past(last, STEPS)) {
            ends.push_back(LogEnd { index, appended_bytes, at: Instant::now() });
        }
        // Beyond this, a copy of the store is the cheaper way to catch up.
        let copy_bytes = blocking(move || store.readings().map(|of| of.table_bytes + of.live_log_bytes));
        let most_held = match copy_bytes.await {
            Ok(copy_bytes) if !is_short => log_bytes.saturating_mul(4).saturating_add(copy_bytes),
            _ => 0,
        };
        let needed_from = needed_from(&node, &metrics);
        let may_go =
            |end: &LogEnd| end.index < needed_from || appended_bytes - end.appended_bytes > most_held;
        let old = ends.iter().take_while(|end| is_past(end, 1) && may_go(end)).count();
        if let Some(last) = old.checked_sub(1).map(|last| ends[last].index) {
            if metrics.snapshot.is_some_and(|durable| durable.index >= last) {
                let _ = node.raft.trigger().purge_log(last).await;
                ends.drain(..old);
            } else {
                let _ = node.raft.trigger().snapshot().await;
            }
        }
        if metrics.snapshot < metrics.last_applied && flushed_at.elapsed() > FLUSH_EVERY {
            flushed_at = Instant::now();
            let _ = node.raft.trigger().snapshot().await;
        }
        promote(&node, &metrics, std::mem::replace(&mut last_end, index)).await;
        sleep(EVERY).await;
    }
}

/// A leader keeps what a node that is in reach has yet to get, or that might never catch up.
fn needed_from(node: &Node, metrics: &Metrics) -> u64 {
    if node.network.copying.receiver_count() > 0 {
        return 0;
    }
    let others = metrics.membership_config.nodes().map(|(&id, _)| id).filter(|&id| id != metrics.id);
    others.filter(|&id| is_in_reach(metrics, id)).map(|id| replicated(metrics, id)).min().unwrap_or(u64::MAX)
}

/// This also finishes a change of members that an earlier leader left halfway.
async fn promote(node: &Node, metrics: &Metrics, caught_up_at: u64) {
    let membership = metrics.membership_config.membership();
    let ready: BTreeSet<_> = membership
        .learner_ids()
        .filter(|&id| is_in_reach(metrics, id) && replicated(metrics, id) > caught_up_at)
        .collect();
    if *node.leads.borrow()
        && (!ready.is_empty() || membership.get_joint_config().len() > 1)
        && let Ok(_turn) = node.changing.try_lock()
        && let Ok(Ok(_)) =
            timeout(10 * EVERY, node.raft.change_membership(ChangeMembers::AddVoterIds(ready.clone()), false))
                .await
    {
        ready.iter().for_each(|node| tracing::info!(node, "a learner has caught up, and now votes"));
    }
}
