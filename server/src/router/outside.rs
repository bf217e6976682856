//! The calls that are served outside the engine, which only checks the caller's rights for them.

use popq_engine::{Command, Response, Target};
use popq_protocol::wire::{self, Code, Refusal, reply::Answer, request::Call};
use popq_storage::Search;

use super::{
    Router,
    sessions::{Served, Session},
    unsupported,
};
use crate::{auth::Pass, clock::wall_ms};

impl Router {
    pub(super) async fn outside(&self, session: &Session, call: Call) -> Result<Served, Refusal> {
        let permit = Command::permit(&call);
        match call {
            Call::Find(find) => self.search(session, permit?, Search::find(find)?).await,
            Call::Backup(backup) => {
                self.permit(session, permit?).await?;
                self.backups.serve(backup).await.map(Served::from)
            }
            Call::Cluster(cluster) => {
                // The status is wanted most when nobody leads, and the first token has every right.
                if !(matches!(cluster.action, Some(wire::cluster::Action::Status(_)))
                    && session.is_first_token())
                {
                    self.permit(session, permit?).await?;
                }
                self.node.as_ref().ok_or_else(no_cluster)?.administer(cluster).await.map(Served::from)
            }
            Call::SignIn(_) => {
                self.permit(session, permit?).await?;
                self.dashboard_link(session).map(Served::from)
            }
            _ => Err(unsupported()),
        }
    }

    async fn search(&self, session: &Session, permit: Command, search: Search) -> Result<Served, Refusal> {
        let look_up = session.budget.claim_for_look_up().await;
        let found = self.shard.search(search, self.permit(session, permit.clone()).await?).await?;
        let answer = match permit.sift(found) {
            Ok(sift) => match self.submit(session.request(sift, None)).await? {
                Response::Answer(answer) => answer,
                _ => return Err(unsupported()),
            },
            Err(found) => Answer::Found(found),
        };
        Ok(session.hold(answer, Some(look_up)).await)
    }

    fn dashboard_link(&self, session: &Session) -> Result<Answer, Refusal> {
        let off = || Refusal::new(Code::Invalid, "this broker serves no dashboard: its `http` is off");
        let (url, (ticket, expires_at_ms)) = (
            self.http_url.get().ok_or_else(off)?,
            self.access.issue(Pass::Ticket, &session.caller.token, wall_ms()),
        );
        Ok(Answer::Link(wire::Link { url: format!("{url}/#ticket={ticket}"), expires_at_ms }))
    }

    /// Has the engine check the caller's rights for a call that is served outside it.
    async fn permit(&self, session: &Session, permit: Command) -> Result<Option<Target>, Refusal> {
        let response = self.submit(session.request(permit, None)).await?;
        Ok(if let Response::Permitted(target) = response { target } else { None })
    }
}

fn no_cluster() -> Refusal {
    Refusal::new(
        Code::Invalid,
        "this broker is a single node; `popq cluster init --from` makes a cluster of its data",
    )
}
