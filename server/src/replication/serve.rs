//! Answering another node.

use std::{collections::BTreeMap, error::Error, io, sync::Arc, time::Duration};

use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse, TransferLeaderRequest, VoteRequest};
use popq_transport::{Connection, NODE_STREAMS, Reader, Writer};
use prost::Message;
use tokio::sync::MutexGuard;

use super::{
    formats::{Kind, Reply, Request, check_format},
    node::Node,
    peers::{read_frame, write_frame},
    snapshot::{Data, Folder, Snapshot},
};
use crate::data_dir::FORMAT;

/// Raft answers a heartbeat only once all earlier entries are synced. After this long it is answered
/// without Raft, or a slow disk would look like a node that is gone.
const HEARTBEAT_WITHIN: Duration = Duration::from_millis(40);
/// A connection gets more only if it passes requests on.
const STREAMS: u32 = 256;

impl Node {
    /// The connection must have shown a certificate of the cluster's authority.
    pub async fn serve_peer(self: Arc<Self>, connection: Connection) {
        connection.allow_streams(STREAMS);
        connection.admit();
        while let Some((mut send, mut recv)) = connection.accept().await {
            let (node, connection) = (self.clone(), connection.clone());
            tokio::spawn(async move {
                let reply = node.answer(&connection, &send, &mut recv).await;
                drop(recv);
                let reply = reply
                    .unwrap_or_else(|error| Reply { error: Some(error.to_string()), ..Default::default() });
                write_frame(&mut send, vec![Reply { format: Some(FORMAT), ..reply }.encode_to_vec().into()])
                    .await
            });
        }
    }

    /// A later copy ends an earlier one, whose sender may be dead and silent.
    async fn receive_copy(
        &self,
        lengths: &BTreeMap<String, u64>,
        recv: &mut Reader,
    ) -> io::Result<(Folder, MutexGuard<'_, ()>)> {
        self.copies.send_replace(());
        let mut later = self.copies.subscribe();
        let receiving = async {
            let turn = self.receiving.lock().await;
            Ok((Folder::receive(&self.machine.scratch, lengths, recv).await?, turn))
        };
        let received: io::Result<_> = tokio::select! {
            received = receiving => received,
            _ = later.changed() => Err(io::Error::other("another copy of the store is coming in")),
        };
        received.inspect_err(|error| {
            if error.kind() == io::ErrorKind::StorageFull {
                self.fail("its disk has no room for a copy of the store".into());
            }
        })
    }

    async fn answer(
        &self,
        connection: &Connection,
        send: &Writer,
        recv: &mut Reader,
    ) -> Result<Reply, Box<dyn Error + Send + Sync>> {
        let request: Request = read_frame(recv).await?;
        check_format(request.format)?;
        if request.to != self.id {
            return Err(format!("this is node {}, not {}", self.id, request.to).into());
        }
        if request.cluster != self.cluster {
            return Err("this node is of another cluster".into());
        }
        let (vote, log_id, none) = (request.vote.into(), request.log_id.map(Into::into), Reply::default());
        Ok(match Kind::try_from(request.kind)? {
            Kind::Status => self.own_status(),
            Kind::Relay => {
                connection.allow_streams(NODE_STREAMS);
                tokio::select! {
                    relayed = self.relay.answer(request.relayed) => Reply { relayed: relayed.ok_or("it cannot answer that")?, ..none },
                    _ = send.stopped() => none,
                }
            }
            Kind::Append => {
                let is_heartbeat = request.entries.is_empty();
                let entries = request.entries.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
                let append = AppendEntriesRequest {
                    vote,
                    prev_log_id: log_id,
                    entries,
                    leader_commit: request.committed.map(Into::into),
                };
                let vouching = async {
                    tokio::time::sleep(HEARTBEAT_WITHIN).await;
                    self.is_fit() && self.log.agrees_with(vote, log_id)
                };
                let response = tokio::select! {
                    biased;
                    response = self.raft.append_entries(append) => response?,
                    true = vouching, if is_heartbeat => AppendEntriesResponse::Success,
                };
                match response {
                    AppendEntriesResponse::Success => Reply { yes: true, ..none },
                    AppendEntriesResponse::Conflict => none,
                    AppendEntriesResponse::HigherVote(higher) => Reply { vote: Some(higher.into()), ..none },
                    AppendEntriesResponse::PartialSuccess(_) => return Err("only a part was appended".into()),
                }
            }
            kind @ (Kind::PreVote | Kind::Vote | Kind::VoteForHeir) => {
                let asking =
                    VoteRequest { vote, last_log_id: log_id, leadership_transfer: kind == Kind::VoteForHeir };
                let given = if kind == Kind::PreVote {
                    self.raft.pre_vote(asking).await?
                } else {
                    self.raft.vote(asking).await?
                };
                Reply {
                    yes: given.vote_granted,
                    vote: Some(given.vote.into()),
                    log_id: given.last_log_id.map(Into::into),
                    ..none
                }
            }
            Kind::Transfer if request.heir == self.id && !self.is_fit() => {
                return Err("its disk is failing".into());
            }
            Kind::Transfer => {
                self.raft
                    .handle_transfer_leader(TransferLeaderRequest::new(vote, request.heir, log_id))
                    .await??;
                none
            }
            Kind::Snapshot => {
                let applied = request.applied.ok_or("a snapshot must say how far it goes")?;
                let (folder, _turn) = self.receive_copy(&request.file_lengths, recv).await?;
                let snapshot =
                    Snapshot { meta: applied.meta()?, snapshot: Data::Received(folder, applied.into()) };
                let installed = self.raft.install_full_snapshot(vote, snapshot).await?;
                tracing::info!("received a copy of the store");
                Reply { vote: Some(installed.vote.into()), ..none }
            }
        })
    }
}
