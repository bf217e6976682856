//! What nodes store and tell each other. They are Protocol Buffers of popq's own, so that they
//! outlast a change of openraft's types. Never change or reuse a tag.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use openraft::{BasicNode, EntryPayload, impls::leader_id_adv::LeaderId};
use parking_lot::Mutex;
use popq_engine::rows::{Commit, Family, Store, StoreError, meta};
use prost::{Message, Oneof, encoding::encode_varint};

use super::{
    proposal::{Proposal, decode, newer},
    types,
};
use crate::data_dir::FORMAT;

#[derive(Clone, Copy, Message)]
pub struct LogId {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(uint64, tag = "2")]
    node: u64,
    #[prost(uint64, tag = "3")]
    index: u64,
}

impl From<types::LogId> for LogId {
    fn from(id: types::LogId) -> Self {
        Self { term: id.leader_id.term, node: id.leader_id.node_id, index: id.index }
    }
}

impl From<LogId> for types::LogId {
    fn from(LogId { term, node, index }: LogId) -> Self {
        Self::new(LeaderId { term, node_id: node }, index)
    }
}

#[derive(Clone, Copy, Message)]
pub struct Vote {
    #[prost(uint64, tag = "1")]
    term: u64,
    #[prost(uint64, tag = "2")]
    node: u64,
    #[prost(bool, tag = "3")]
    committed: bool,
}

impl From<types::Vote> for Vote {
    fn from(vote: types::Vote) -> Self {
        Self { term: vote.leader_id.term, node: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<Vote> for types::Vote {
    fn from(Vote { term, node, committed }: Vote) -> Self {
        Self { leader_id: LeaderId { term, node_id: node }, committed }
    }
}

#[derive(Clone, Message)]
pub struct Membership {
    /// Two while they change.
    #[prost(message, repeated, tag = "1")]
    voters: Vec<Voters>,
    /// The addresses include those of learners.
    #[prost(btree_map = "uint64, string", tag = "2")]
    pub addrs: BTreeMap<u64, String>,
}

#[derive(Clone, Message)]
struct Voters {
    #[prost(uint64, repeated, tag = "1")]
    nodes: Vec<u64>,
}

impl Membership {
    pub fn of_voters(addrs: BTreeMap<u64, String>) -> Self {
        Self { voters: vec![Voters { nodes: addrs.keys().copied().collect() }], addrs }
    }
}

impl From<&types::Membership> for Membership {
    fn from(membership: &types::Membership) -> Self {
        Self {
            voters: membership
                .get_joint_config()
                .iter()
                .map(|nodes| Voters { nodes: nodes.iter().copied().collect() })
                .collect(),
            addrs: membership.nodes().map(|(&id, node)| (id, node.addr.clone())).collect(),
        }
    }
}

impl TryFrom<Membership> for types::Membership {
    type Error = StoreError;

    fn try_from(Membership { voters, addrs }: Membership) -> Result<Self, StoreError> {
        if voters.is_empty() {
            return Ok(Self::default());
        }
        let voters = voters.into_iter().map(|voters| voters.nodes.into_iter().collect()).collect();
        let nodes: BTreeMap<_, _> = addrs.into_iter().map(|(id, addr)| (id, BasicNode { addr })).collect();
        Self::new(voters, nodes)
            .map_err(|fault| StoreError::Damaged(format!("the cluster's members: {fault}")))
    }
}

#[derive(Clone, Message)]
pub struct Entry {
    #[prost(message, required, tag = "1")]
    id: LogId,
    #[prost(oneof = "Payload", tags = "2, 3, 4")]
    payload: Option<Payload>,
}

#[derive(Clone, Oneof)]
enum Payload {
    #[prost(message, tag = "2")]
    Blank(()),
    #[prost(bytes = "bytes", tag = "3")]
    Proposal(Bytes),
    #[prost(message, tag = "4")]
    Membership(Membership),
}

impl From<&types::Entry> for Entry {
    fn from(entry: &types::Entry) -> Self {
        let payload = match &entry.payload {
            EntryPayload::Blank => Payload::Blank(()),
            EntryPayload::Normal(proposal) => Payload::Proposal(proposal.0.clone()),
            EntryPayload::Membership(membership) => Payload::Membership(membership.into()),
        };
        Self { id: entry.log_id.into(), payload: Some(payload) }
    }
}

impl TryFrom<Entry> for types::Entry {
    type Error = StoreError;

    fn try_from(entry: Entry) -> Result<Self, StoreError> {
        let payload = match entry.payload.ok_or_else(|| newer("a kind of entry"))? {
            Payload::Blank(()) => EntryPayload::Blank,
            Payload::Proposal(bytes) => EntryPayload::Normal(Proposal(bytes)),
            Payload::Membership(membership) => EntryPayload::Membership(membership.try_into()?),
        };
        Ok(Self { log_id: entry.id.into(), payload })
    }
}

/// The row of a node's store that is written with every entry.
#[derive(Clone, Message)]
pub struct Applied {
    #[prost(message, optional, tag = "1")]
    pub id: Option<LogId>,
    #[prost(message, optional, tag = "2")]
    pub membership_id: Option<LogId>,
    #[prost(message, required, tag = "3")]
    pub membership: Membership,
    /// The index of the last blank entry. Only an engine that was loaded after it may commit.
    #[prost(uint64, tag = "4")]
    pub load: u64,
    /// The greatest id that a node has had. None is used again.
    #[prost(uint64, tag = "5")]
    pub last_node: u64,
}

impl Applied {
    pub fn meta(&self) -> Result<types::SnapshotMeta, StoreError> {
        let last_membership = types::StoredMembership::new(
            self.membership_id.map(Into::into),
            self.membership.clone().try_into()?,
        );
        Ok(types::SnapshotMeta { last_log_id: self.id.map(Into::into), last_membership })
    }
}

/// The row of a node's store that says who it is.
#[derive(Clone, Message)]
pub struct Own {
    #[prost(uint64, tag = "1")]
    pub node: u64,
    #[prost(string, tag = "2")]
    pub addr: String,
    /// Random. A cluster that is made from another's data has its keys, but not this.
    #[prost(fixed64, tag = "3")]
    pub cluster: u64,
}

/// The first frame of a stream between nodes.
#[derive(Clone, Message)]
pub struct Request {
    /// A node that has another id refuses it, so a new node never stands in for the one that had its address.
    #[prost(uint64, tag = "1")]
    pub to: u64,
    #[prost(message, required, tag = "2")]
    pub vote: Vote,
    #[prost(enumeration = "Kind", tag = "3")]
    pub kind: i32,
    /// In an append this is the id before its entries, and otherwise the sender's last.
    #[prost(message, optional, tag = "4")]
    pub log_id: Option<LogId>,
    #[prost(message, repeated, tag = "5")]
    pub entries: Vec<Entry>,
    #[prost(message, optional, tag = "6")]
    pub committed: Option<LogId>,
    /// For a transfer: who is to lead.
    #[prost(uint64, tag = "7")]
    pub heir: u64,
    /// Only a snapshot has this. The bytes of its files follow the frame.
    #[prost(message, optional, tag = "8")]
    pub applied: Option<Applied>,
    #[prost(btree_map = "string, uint64", tag = "9")]
    pub file_lengths: BTreeMap<String, u64>,
    #[prost(bytes = "bytes", tag = "11")]
    pub relayed: Bytes,
    /// See [`Own::cluster`]. A node of format 1 looks for it under the tag 10, and so refuses every request.
    #[prost(fixed64, tag = "12")]
    pub cluster: u64,
    /// The sender's [format](FORMAT).
    #[prost(uint32, optional, tag = "13")]
    pub format: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, prost::Enumeration)]
pub enum Kind {
    Status = 0,
    Append = 1,
    PreVote = 2,
    Vote = 3,
    /// Asked for by a leader that hands over.
    VoteForHeir = 4,
    Transfer = 5,
    Snapshot = 6,
    /// A client's request, for the leader.
    Relay = 7,
}

#[derive(Message)]
pub struct Reply {
    /// If it is set, nothing else is.
    #[prost(string, optional, tag = "1")]
    pub error: Option<String>,
    /// Whether it takes the entries, gives its vote, or for a status leads.
    #[prost(bool, tag = "2")]
    pub yes: bool,
    /// The answering node's vote. An append gets it only if that is higher.
    #[prost(message, optional, tag = "3")]
    pub vote: Option<Vote>,
    /// Its last, or for a status the last that it has applied.
    #[prost(message, optional, tag = "4")]
    pub log_id: Option<LogId>,
    #[prost(bytes = "bytes", tag = "5")]
    pub relayed: Bytes,
    /// The answering node's [format](FORMAT). An error has it too.
    #[prost(uint32, optional, tag = "6")]
    pub format: Option<u32>,
}

impl Request {
    /// Gives its encoding in parts. The commits of its entries are among those as they are, so none is copied.
    pub fn into_parts(mut self) -> Vec<Bytes> {
        /// The keys of `Request::entries` and of `Payload::Proposal`: a tag, and that a length follows.
        const KEYS: [u8; 2] = [5 << 3 | 2, 3 << 3 | 2];
        let entries = std::mem::take(&mut self.entries);
        let mut parts = vec![self.encode_to_vec().into()];
        for mut entry in entries {
            let mut head = vec![KEYS[0]];
            encode_varint(entry.encoded_len() as u64, &mut head);
            let commit = entry.payload.take_if(|payload| matches!(payload, Payload::Proposal(_)));
            entry.encode_raw(&mut head);
            if let Some(Payload::Proposal(commit)) = commit {
                head.push(KEYS[1]);
                encode_varint(commit.len() as u64, &mut head);
                parts.extend([head.into(), commit]);
            } else {
                parts.push(head.into());
            }
        }
        parts
    }

    /// A request for the node `to`, which asks for its status unless more is set.
    pub fn for_node(to: u64, cluster: u64) -> Self {
        Self { to, cluster, format: Some(FORMAT), ..Default::default() }
    }
}

/// Fails unless another node has this one's format. Those of format 1 do not name theirs.
pub fn check_format(other: Option<u32>) -> Result<(), String> {
    static LOGGED_AT: Mutex<Option<Instant>> = Mutex::new(None);
    let other = other.unwrap_or(1);
    if other == FORMAT {
        return Ok(());
    }
    let fault = format!(
        "a node of format {FORMAT} and one of format {other} cannot work together; stop all nodes, and start them on one release"
    );
    let mut logged_at = LOGGED_AT.lock();
    if logged_at.is_none_or(|at| at.elapsed() > Duration::from_secs(60)) {
        *logged_at = Some(Instant::now());
        tracing::error!("{fault}");
    }
    Err(fault)
}

pub fn applied(store: &dyn Store) -> Result<Option<Applied>, StoreError> {
    store.get(Family::Meta, &meta::raw_applied_key())?.map(decode).transpose()
}

pub fn set_applied(commit: &mut Commit, applied: &Applied) {
    commit.set(Family::Meta, meta::raw_applied_key(), Some(applied.encode_to_vec().into()));
}

#[test]
fn a_request_in_parts_decodes_as_it_was() {
    let payloads =
        [Payload::Proposal(vec![7; 300].into()), Payload::Blank(()), Payload::Proposal(Bytes::new())];
    let entry = |payload| Entry { id: LogId { term: 1, node: 2, index: 3 }, payload: Some(payload) };
    let request = Request { entries: payloads.map(entry).into(), heir: 4, ..Request::for_node(1, 2) };
    let decoded = Request::decode(&request.clone().into_parts().concat()[..]).unwrap();
    assert_eq!(decoded.encode_to_vec(), request.encode_to_vec());
}
