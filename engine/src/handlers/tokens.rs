//! Making, listing, confirming and revoking tokens, and ending a dashboard pass.

use popq_protocol::{
    limits,
    wire::{self, Code, Refusal, TokenInfo, reply::Answer},
};

use crate::{
    access::{Caller, Tokens},
    rows::expiring,
    transaction::Transaction,
};

/// The answer has no secret yet. The server adds that.
pub fn create(
    tokens: &mut Tokens,
    tx: &mut Transaction,
    name: String,
    rights: wire::Rights,
    caller: &Caller,
) -> Result<Answer, Refusal> {
    let (rights, conflict) = (Some(rights), |message| Err(Refusal::new(Code::Conflict, message)));
    let token = match tokens.named(&name) {
        // An admin could otherwise learn any token's secret, leave no trace, and keep it after being revoked.
        Some(known) if caller.token.is_some() && known.created_by != caller.token_name() => {
            return conflict(format!(
                "token {name:?} exists, and only the token that made it or the one in admin.toml is given its secret again"
            ));
        }
        Some(known) if known.rights == rights => TokenInfo::clone(known),
        Some(_) => return conflict(format!("token {name:?} exists with other rights; revoke it first")),
        None => {
            limits::at_most("the number of tokens", tokens.iter().len() + 1, limits::MAX_TOKENS)?;
            let (serial, created_by) = (tx.take_number(), caller.token_name().to_owned());
            let token = TokenInfo {
                name,
                rights,
                created_at_ms: tx.now.wall_ms,
                serial,
                created_by,
                unconfirmed: false,
            };
            tokens.put(&mut tx.rows, token.clone());
            token
        }
    };
    Ok(Answer::Issued(wire::Issued { token: Some(token), ..Default::default() }))
}

pub fn list(tokens: &Tokens) -> Answer {
    Answer::Tokens(wire::Tokens { tokens: tokens.iter().map(|token| TokenInfo::clone(token)).collect() })
}

pub fn confirm(tokens: &mut Tokens, tx: &mut Transaction) -> Answer {
    let confirmed =
        tokens.unconfirmed().map(|token| TokenInfo { unconfirmed: false, ..TokenInfo::clone(token) });
    let confirmed = Vec::from_iter(confirmed);
    confirmed.iter().for_each(|token| tokens.put(&mut tx.rows, token.clone()));
    Answer::Tokens(wire::Tokens { tokens: confirmed })
}

pub fn revoke(tokens: &mut Tokens, tx: &mut Transaction, name: &str) -> Result<Answer, Refusal> {
    match tokens.remove(&mut tx.rows, name) {
        true => Ok(Answer::Deleted(wire::Deleted {})),
        false => Err(Refusal::new(Code::NotFound, format!("there is no token {name:?}"))),
    }
}

pub fn sign_out(tx: &mut Transaction, caller: &Caller) -> Result<Answer, Refusal> {
    let pass =
        caller.pass.ok_or_else(|| Refusal::new(Code::Invalid, "a token cannot sign out; revoke it"))?;
    tx.put_marker(expiring::ended_pass(pass.id), 0, pass.lasts);
    Ok(Answer::Deleted(wire::Deleted {}))
}
