//! openraft's calls, as requests to another node.

use std::{io, sync::Arc, time::Duration};

use openraft::{
    BasicNode, RaftNetworkFactory, RaftNetworkV2,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::RPCOption,
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, SnapshotResponse, TransferLeaderRequest,
        TransferLeaderResponse, VoteRequest, VoteResponse,
    },
};
use tokio::sync::watch;

use super::{
    blocking::blocking,
    elections::Voting,
    formats::{Kind, Reply, Request},
    peers::{Peers, read_reply},
    snapshot::{Data, Scratch, Snapshot},
    types::{Types, Vote},
};

/// How long the log is still kept for a node that has got a copy, and how long a failed one is not tried again.
const AFTER_A_COPY: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Network {
    pub cluster: u64,
    /// It has a receiver for each copy of the store that is on its way, or has just arrived.
    pub copying: watch::Sender<()>,
    pub peers: Arc<Peers>,
    /// These connections carry copies of the store. They outlast a silence, which would make a copy start over.
    pub patient_peers: Arc<Peers>,
    pub voting: Voting,
    pub scratch: Scratch,
}

/// One other node.
pub struct Link {
    network: Network,
    node: u64,
    addr: String,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, node: u64, known: &BasicNode) -> Link {
        Link { network: self.clone(), node, addr: known.addr.clone() }
    }
}

impl Link {
    fn request(&self, kind: Kind, vote: Vote) -> Request {
        Request { kind: kind.into(), vote: vote.into(), ..Request::for_node(self.node, self.network.cluster) }
    }

    async fn call(&self, request: Request) -> Result<Reply, RPCError<Types>> {
        self.network.peers.call(&self.addr, &request).await.map_err(|error| Unreachable::new(&error).into())
    }

    async fn ask_for_vote(
        &self,
        kind: Kind,
        asking: VoteRequest<Types>,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let reply = self
            .call(Request { log_id: asking.last_log_id.map(Into::into), ..self.request(kind, asking.vote) })
            .await?;
        Ok(VoteResponse::new(
            Vote::from(reply.vote.unwrap_or_default()),
            reply.log_id.map(Into::into),
            reply.yes,
        ))
    }

    async fn send_store(&self, vote: Vote, data: Data) -> io::Result<Reply> {
        let Network { peers, patient_peers, scratch, .. } = self.network.clone();
        // A checkpoint flushes the store, so none is made for a node that is away.
        peers.call(&self.addr, &self.request(Kind::Status, vote)).await?;
        let copying = self.network.copying.subscribe();
        let (folder, applied) = blocking(move || data.into_folder(&scratch)).await?;
        let request = Request {
            applied: Some(applied),
            file_lengths: folder.file_lengths()?,
            ..self.request(Kind::Snapshot, vote)
        };
        tracing::info!(
            node = self.node,
            bytes = request.file_lengths.values().sum::<u64>(),
            "sending a copy of the store"
        );
        let sending = async {
            let (mut send, mut recv) = patient_peers.begin(&self.addr, &request).await?;
            let mut reply = std::pin::pin!(read_reply(&mut recv));
            // A refusal comes first, and may leave the write waiting for ever.
            let sent = tokio::select! {
                reply = &mut reply => return reply,
                sent = folder.send(request.file_lengths.keys(), &mut send) => sent,
            };
            drop(send);
            reply.await.and_then(|reply| sent.map(|()| reply))
        };
        let reply = sending.await;
        let rest = tokio::spawn(async move {
            tokio::time::sleep(AFTER_A_COPY).await;
            drop(copying);
        });
        if let Err(error) = &reply {
            tracing::warn!(node = self.node, %error, "a copy of the store did not arrive");
            let _ = rest.await;
        }
        reply
    }
}

/// No call has a timeout of its own: a large one takes its time, and a silent node loses its connection.
impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Data;

    async fn append_entries(
        &mut self,
        append: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<Types>, RPCError<Types>> {
        let request = Request {
            log_id: append.prev_log_id.map(Into::into),
            entries: append.entries.iter().map(Into::into).collect(),
            committed: append.leader_commit.map(Into::into),
            ..self.request(Kind::Append, append.vote)
        };
        Ok(match self.call(request).await? {
            Reply { vote: Some(higher), .. } => AppendEntriesResponse::HigherVote(higher.into()),
            Reply { yes: true, .. } => AppendEntriesResponse::Success,
            Reply { yes: false, .. } => AppendEntriesResponse::Conflict,
        })
    }

    async fn pre_vote(
        &mut self,
        asking: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_for_vote(Kind::PreVote, asking).await
    }

    async fn vote(
        &mut self,
        asking: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let _voting = self.network.voting.begin();
        self.ask_for_vote(if asking.leadership_transfer { Kind::VoteForHeir } else { Kind::Vote }, asking)
            .await
    }

    async fn transfer_leader(
        &mut self,
        transfer: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let (heir, log_id) = (*transfer.to_node_id(), transfer.last_log_id().map(|&id| id.into()));
        self.call(Request { heir, log_id, ..self.request(Kind::Transfer, *transfer.from_leader()) })
            .await
            .map(|_| Ok(()))
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancelled: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            closed = cancelled => Err(closed.into()),
            sent = self.send_store(vote, snapshot.snapshot) => match sent {
                Ok(reply) => Ok(SnapshotResponse::new(reply.vote.unwrap_or_default().into())),
                Err(error) => Err(Unreachable::new(&error).into()),
            },
        }
    }
}
