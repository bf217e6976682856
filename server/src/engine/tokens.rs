//! Making, listing, confirming and revoking tokens. No secret is stored: `broker::Access` derives each.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use popq_protocol::{
    limits, quoted,
    wire::{self, Code, Refusal, TokenInfo, reply::Answer},
};

use super::{Caller, Engine, Now, Tick, forget};
use crate::store::{
    Family, Rows, StoreError,
    keys::{self, Meta},
    rows,
};

/// The name of the token in `admin.toml`, which is not in the store.
pub const FIRST_TOKEN: &str = "admin";

/// All tokens, as of some moment. Clones are cheap.
#[derive(Clone, Default)]
pub struct Tokens {
    by_name: Arc<BTreeMap<String, Arc<TokenInfo>>>,
    /// That of their store. Passes are signed with it, so none from before a restore works after it.
    pub epoch: u64,
}

/// Names one dashboard link or session.
#[derive(Clone, Copy, Debug)]
pub struct PassId {
    pub id: u128,
    /// For how long at most it could still be shown.
    pub lasts: Duration,
}

impl PassId {
    /// For a node that runs no engine. It blocks.
    pub fn has_ended(self, rows: &Rows) -> Result<bool, StoreError> {
        Ok(rows.get_bytes(Family::Keys, &keys::ended_pass(self.id))?.is_some())
    }
}

impl Tokens {
    /// For a node that runs no engine. It blocks.
    pub fn stored(rows: &Rows) -> Result<Self, StoreError> {
        let state: rows::State = rows.get(Family::Meta, &Meta::State.key())?.unwrap_or_default();
        let mut tokens = Self { epoch: state.epoch, ..Default::default() };
        rows.for_each(Family::Meta, Meta::Token(0).key()..Meta::Token(u64::MAX).key(), |key, value| {
            rows::decode(Family::Meta, key, value).map(|token| tokens.insert(token))
        })?;
        Ok(tokens)
    }

    pub fn named(&self, name: &str) -> Option<&Arc<TokenInfo>> {
        self.by_name.get(name)
    }

    /// Makes each of `tokens` wait for an admin's confirmation, in the rows of a store that is a copy.
    /// The copy cannot know which of them have been revoked since it was made.
    pub fn hold(rows: &mut Rows, tokens: &Self) {
        for token in tokens.by_name.values() {
            let held = TokenInfo { unconfirmed: true, ..TokenInfo::clone(token) };
            rows.put(Family::Meta, Meta::Token(token.serial).key(), &held);
        }
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = &Arc<TokenInfo>> {
        self.by_name.values().filter(|token| token.unconfirmed)
    }

    /// Refuses a token that is revoked. One that is unconfirmed is told to try again, so its workers wait.
    pub fn check(&self, token: &TokenInfo) -> Result<(), Refusal> {
        match self.named(&token.name).filter(|known| known.serial == token.serial) {
            None if !planted!(ServesARevokedToken) => {
                Err(Refusal::new(Code::Unauthenticated, "this token has been revoked"))
            }
            Some(known) if known.unconfirmed => Err(Refusal::new(
                Code::Unavailable,
                "the broker was restored from a copy, and this token waits until an admin runs `popq token confirm`",
            )),
            _ => Ok(()),
        }
    }

    pub fn has(&self, token: &TokenInfo) -> bool {
        self.named(&token.name).is_some_and(|known| known.serial == token.serial)
    }

    /// Whether one is a clone of the other.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.by_name, &other.by_name)
    }

    pub(super) fn insert(&mut self, token: TokenInfo) {
        Arc::make_mut(&mut self.by_name).insert(token.name.clone(), token.into());
    }
}

impl Engine {
    pub fn tokens(&self) -> &Tokens {
        &self.catalog.tokens
    }

    /// Refuses a caller whose token or pass no longer stands.
    pub(super) fn authenticate(&self, caller: &Caller, now: Tick) -> Result<(), Refusal> {
        caller.token.iter().try_for_each(|token| self.tokens().check(token))?;
        match caller.pass {
            Some(pass) if forget::mark(&self.rows, &keys::ended_pass(pass.id), now)?.is_some() => {
                Err(Refusal::new(
                    Code::Unauthenticated,
                    "this link has been used, or this session signed out; `popq dashboard` prints a new link",
                ))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn sign_out(&mut self, caller: &Caller, now: Tick) -> Result<Answer, Refusal> {
        let pass =
            caller.pass.ok_or_else(|| Refusal::new(Code::Invalid, "a token cannot sign out; revoke it"))?;
        self.forget.put_mark(&mut self.rows, keys::ended_pass(pass.id), 0, now + pass.lasts);
        Ok(Answer::Deleted(wire::Deleted {}))
    }

    pub(super) fn confirm_tokens(&mut self) -> Answer {
        let confirmed = |token: &Arc<TokenInfo>| TokenInfo { unconfirmed: false, ..TokenInfo::clone(token) };
        let tokens = Vec::from_iter(self.tokens().unconfirmed().map(confirmed));
        tokens.iter().for_each(|token| self.store_token(token));
        Answer::Tokens(wire::Tokens { tokens })
    }

    fn store_token(&mut self, token: &TokenInfo) {
        self.rows.put(Family::Meta, Meta::Token(token.serial).key(), token);
        self.catalog.tokens.insert(token.clone());
    }

    pub(super) fn create_token(
        &mut self,
        create: wire::CreateToken,
        caller: &Caller,
        now: Now,
    ) -> Result<Answer, Refusal> {
        let (name, rights) = (create.name, Some(checked(create.rights.unwrap_or_default())?));
        check_name(&name)?;
        let token = match self.tokens().named(&name) {
            // Or an admin could learn any token's secret, leave no trace, and keep it after being revoked.
            Some(known) if caller.token.is_some() && known.created_by != caller.token_name() => {
                let message = format!(
                    "token {name:?} exists, and only the token that made it or the one in admin.toml is given its secret again"
                );
                return Err(Refusal::new(Code::Conflict, message));
            }
            Some(known) if known.rights == rights => TokenInfo::clone(known),
            Some(_) => {
                let message = format!("token {name:?} exists with other rights; revoke it first");
                return Err(Refusal::new(Code::Conflict, message));
            }
            None => {
                limits::at_most("the number of tokens", self.tokens().by_name.len() + 1, limits::MAX_TOKENS)?;
                let (serial, created_by) = (self.next_number(), caller.token_name().to_owned());
                let token = TokenInfo {
                    name,
                    rights,
                    created_at_ms: now.wall_ms,
                    serial,
                    created_by,
                    unconfirmed: false,
                };
                self.store_token(&token);
                token
            }
        };
        Ok(Answer::Issued(wire::Issued { token: Some(token), ..Default::default() }))
    }

    pub(super) fn list_tokens(&self) -> Answer {
        Answer::Tokens(wire::Tokens {
            tokens: self.tokens().by_name.values().map(|token| TokenInfo::clone(token)).collect(),
        })
    }

    pub(super) fn revoke_token(&mut self, name: &str) -> Result<Answer, Refusal> {
        check_name(name)?;
        let token = self.tokens().named(name);
        let serial =
            token.ok_or_else(|| Refusal::new(Code::NotFound, format!("there is no token {name:?}")))?.serial;
        Arc::make_mut(&mut self.catalog.tokens.by_name).remove(name);
        self.rows.delete(Family::Meta, Meta::Token(serial).key());
        Ok(Answer::Deleted(wire::Deleted {}))
    }
}

fn check_name(name: &str) -> Result<(), Refusal> {
    if name == FIRST_TOKEN {
        let message = "\"admin\" is the token in admin.toml; to replace it, delete identity/admin.token in the data folder and restart the broker";
        return Err(Refusal::new(Code::Invalid, message));
    }
    limits::name("token", name)
}

/// In an order of their own, so that the same rights are equal.
fn checked(mut rights: wire::Rights) -> Result<wire::Rights, Refusal> {
    let lists = [&mut rights.send, &mut rights.pop, &mut rights.manage, &mut rights.monitor];
    let count = lists.iter().map(|patterns| patterns.len()).sum();
    limits::at_most("the number of patterns in one token", count, limits::MAX_PATTERNS)?;
    for patterns in lists {
        if let Some(bad) =
            patterns.iter().find(|pattern| limits::name("", &pattern.replace('*', "_")).is_err())
        {
            let message =
                format!("the pattern {} is not a topic's name in which * stands for anything", quoted(bad));
            return Err(Refusal::new(Code::Invalid, message));
        }
        patterns.sort();
        patterns.dedup();
    }
    if count == 0 && !rights.admin {
        return Err(Refusal::new(
            Code::Invalid,
            "a token needs a right: send, pop, manage, monitor or admin",
        ));
    }
    Ok(rights)
}
