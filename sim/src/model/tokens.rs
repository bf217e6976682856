//! The audit of tokens. Those of the workload have no pattern but whole names.

use popq_protocol::wire::{self, Code, TokenInfo, reply::Answer, request::Call};

use super::Model;
use crate::node::Reply;

impl Model {
    /// Whether the call was refused for its token, as it must be if and only if that lacks the right.
    pub fn is_denied(&self, token: &TokenInfo, call: &Call, reply: &Reply) -> bool {
        let rights = token.rights.clone().unwrap();
        let expected = match call {
            _ if self.tokens.get(&token.name) != Some(token) => Some(Code::Unauthenticated),
            Call::Send(send) if rights.send.contains(&send.topic) => None,
            Call::Pop(pop) if rights.pop.contains(&pop.topic) => None,
            _ => Some(Code::Forbidden),
        };
        let code = reply.as_ref().err().map(wire::Refusal::code);
        assert_eq!(code.filter(|code| matches!(code, Code::Unauthenticated | Code::Forbidden)), expected);
        expected.is_some()
    }

    pub(super) fn token(&mut self, call: &Call, reply: &Reply) -> bool {
        match (call, reply) {
            (
                Call::CreateToken(create),
                Ok(Some(Answer::Issued(wire::Issued { token: Some(token), .. }))),
            ) => {
                assert!(
                    self.tokens.entry(create.name.clone()).or_insert(token.clone()) == token
                        && token.rights == create.rights
                )
            }
            (Call::CreateToken(create), Err(_)) => {
                assert_ne!(self.tokens[&create.name].rights, create.rights)
            }
            (Call::RevokeToken(revoke), _) => {
                assert_eq!(self.tokens.remove(&revoke.name).is_some(), reply.is_ok())
            }
            (Call::ListTokens(_), Ok(Some(Answer::Tokens(list)))) => {
                assert!(list.tokens.iter().eq(self.tokens.values()));
                return false;
            }
            _ => panic!("{call:?} got {reply:?}"),
        }
        true
    }
}
