//! Who is being served.

use std::{net::SocketAddr, sync::Arc};

use dashmap::DashMap;
use popq_protocol::{
    limits,
    wire::{self, Refusal, reply::Answer},
};
use popq_transport::SMALL_FRAME_BYTES;

use super::{Broker, Budget, Claim, Served, Token};
use crate::{
    engine::{Caller, PassId},
    store::StoreError,
};

const MAX_NAME_BYTES: usize = 128;

/// The sessions of connections, counted by client.
pub type Connected = DashMap<Arc<str>, usize>;

/// Proof that a valid token was shown. No call is served without one.
pub struct Session {
    pub caller: Caller,
    pub(super) id_mask: u128,
    pub budget: Budget,
    listed_in: Option<Arc<Connected>>,
}

impl Broker {
    /// For a connection. A token that is unconfirmed is let in, so that its workers start and then wait.
    pub fn open_session(&self, hello: &wire::Hello, peer: SocketAddr) -> Result<Session, Refusal> {
        let standby = self.node.as_ref().filter(|_| !self.is_serving());
        let token = match (standby, self.access.by_secret(&self.access.tokens(), &hello.token)) {
            (None, token) => token?,
            // Only the leader knows which other tokens there are.
            (Some(_), Ok(None)) if hello.any_node => None,
            (Some(node), _) => {
                return Err(Refusal { leader: node.leader_addr(), ..StoreError::NotLeader.into() });
            }
        };
        let name = &hello.client[..hello.client.floor_char_boundary(MAX_NAME_BYTES)];
        let mut session = self.session(token, &format!("{name}@{peer}"), self.budget.for_another_client());
        *self.connected.entry(session.caller.client.clone()).or_default() += 1;
        (session.caller.makes_topics, session.listed_in) = (true, Some(self.connected.clone()));
        Ok(session)
    }

    /// For one HTTP request, with what [`Access`](super::Access) has given. It makes no topic by using it.
    ///
    /// A client can open any number of connections, so all requests of one token count as one client's.
    pub fn request_session(&self, token: Token, pass: Option<PassId>, client: &str) -> Session {
        // Revoked tokens leave theirs behind.
        if self.token_budgets.len() > 2 * limits::MAX_TOKENS {
            self.token_budgets.clear();
        }
        let budget = self.token_budgets.entry(token.as_ref().map(|token| token.serial));
        let budget = budget.or_insert_with(|| self.budget.for_another_client()).for_another_request();
        let mut session = self.session(token, client, budget);
        session.caller.pass = pass;
        session
    }

    /// For a front end's own look-ups, with every right.
    pub fn own_session(&self, client: &str) -> Session {
        self.session(None, client, self.budget.for_another_client())
    }

    fn session(&self, token: Token, client: &str, budget: Budget) -> Session {
        let caller = Caller { client: client.into(), token, pass: None, makes_topics: false };
        Session { id_mask: self.access.id_mask(&caller), caller, budget, listed_in: None }
    }

    /// Completes when the session's token is revoked.
    pub async fn revoked(&self, session: &Session) {
        self.access.revoked(&session.caller).await;
    }

    /// One that was killed counts until its connection has timed out.
    pub fn is_connected(&self, client: &str) -> bool {
        self.connected.contains_key(client)
    }

    pub fn connections(&self) -> usize {
        self.connected.iter().map(|entry| *entry.value()).sum()
    }
}

impl Session {
    /// `look_up` is what was claimed for the answer before it was built.
    pub(super) async fn hold(&self, answer: Answer, look_up: Option<Claim>) -> Served {
        let memory = match look_up.as_ref().map(|_| answer.encoded_len()) {
            Some(bytes @ ..=SMALL_FRAME_BYTES) => self.budget.claim_reply(bytes, bytes).await,
            _ => look_up,
        };
        Served { answer, memory }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(connected) = &self.listed_in {
            connected.remove_if_mut(&self.caller.client, |_, count| {
                *count -= 1;
                *count == 0
            });
        }
    }
}
