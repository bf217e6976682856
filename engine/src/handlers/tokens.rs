//! Making, listing, confirming, rotating and revoking tokens, and ending a dashboard pass.

use std::time::Duration;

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
        Some(known) if !may_know_the_secret(caller, known) => {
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
                ..Default::default()
            };
            tokens.put(&mut tx.rows, token.clone());
            token
        }
    };
    Ok(Answer::Issued(wire::Issued { token: Some(token), ..Default::default() }))
}

/// An admin could otherwise learn any token's secret, and keep it after being revoked.
fn may_know_the_secret(caller: &Caller, token: &TokenInfo) -> bool {
    caller.token.is_none() || token.created_by == caller.token_name()
}

/// As for [`create`], the server adds the secret.
pub fn rotate(
    tokens: &mut Tokens,
    tx: &mut Transaction,
    name: &str,
    overlap: Duration,
    caller: &Caller,
) -> Result<Answer, Refusal> {
    let known = tokens.named(name).ok_or_else(|| no_such_token(name))?;
    if !may_know_the_secret(caller, known) {
        let message =
            format!("only the token that made token {name:?}, or the one in admin.toml, may rotate it");
        return Err(Refusal::new(Code::Forbidden, message));
    }
    let now_ms = tx.now.wall_ms;
    let token = TokenInfo {
        // No secret comes again, even if the clock has stepped back.
        rotated_at_ms: now_ms.max(known.rotated_at_ms + 1),
        old_rotated_at_ms: known.rotated_at_ms,
        old_until_ms: if overlap.is_zero() { 0 } else { now_ms + overlap.as_millis() as u64 },
        ..TokenInfo::clone(known)
    };
    tokens.put(&mut tx.rows, token.clone());
    Ok(Answer::Issued(wire::Issued { token: Some(token), ..Default::default() }))
}

fn no_such_token(name: &str) -> Refusal {
    Refusal::new(Code::NotFound, format!("there is no token {name:?}"))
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
        false => Err(no_such_token(name)),
    }
}

pub fn sign_out(tx: &mut Transaction, caller: &Caller) -> Result<Answer, Refusal> {
    let pass =
        caller.pass.ok_or_else(|| Refusal::new(Code::Invalid, "a token cannot sign out; revoke it"))?;
    tx.put_marker(expiring::ended_pass(pass.id), 0, pass.lasts);
    Ok(Answer::Deleted(wire::Deleted {}))
}
