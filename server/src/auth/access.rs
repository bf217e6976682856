//! Checking a token. A token's secret is its name and an HMAC of its row, so the store holds no secret.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::{
    constant_time::verify_slices_are_equal,
    digest::{SHA256, digest},
    hmac,
};
use popq_engine::{Caller, FIRST_TOKEN, Tokens};
use popq_protocol::wire::{Code, Refusal, TokenInfo};
use tokio::sync::watch;

use crate::clock::wall_ms;

const PREFIX: &str = "popq_";

/// `None` is the token in `admin.toml`.
pub type Token = Option<Arc<TokenInfo>>;

pub struct Access {
    admin_token: String,
    key: hmac::Key,
    tokens: watch::Sender<Tokens>,
}

impl Access {
    pub fn new(admin_token: &str, token_key: &[u8]) -> Self {
        let (key, tokens) = (hmac::Key::new(hmac::HMAC_SHA256, token_key), watch::Sender::default());
        Self { admin_token: admin_token.to_owned(), key, tokens }
    }

    /// Gives the place where the engine puts the tokens whenever a change of them is confirmed.
    pub fn token_sink(&self) -> watch::Sender<Tokens> {
        self.tokens.clone()
    }

    /// The tokens that the engine last confirmed. On a node that does not lead they are out of date.
    pub fn tokens(&self) -> Tokens {
        self.tokens.borrow().clone()
    }

    pub fn secret(&self, token: Option<&TokenInfo>) -> String {
        let Some(TokenInfo { name, serial, created_at_ms, rotated_at_ms, .. }) = token else {
            return self.admin_token.clone();
        };
        let rotation = if *rotated_at_ms > 0 { format!(" {rotated_at_ms}") } else { String::new() };
        let signed = format!("{name} {serial} {created_at_ms}{rotation}");
        format!("{PREFIX}{name}_{}", hex::encode(hmac::sign(&self.key, signed.as_bytes())))
    }

    /// A secret to mix into its request ids, so that no token can be given the answer to another's request.
    pub fn id_mask(&self, caller: &Caller) -> u128 {
        let tag = |token: &TokenInfo| hmac::sign(&self.key, &token.serial.to_be_bytes());
        caller
            .token
            .as_deref()
            .map_or(0, |token| tag(token).as_ref().iter().fold(0, |mask, &byte| mask << 8 | u128::from(byte)))
    }

    /// The token whose secret this is.
    pub fn by_secret(&self, tokens: &Tokens, shown: &str) -> Result<Token, Refusal> {
        if is_same(shown, &self.admin_token) {
            return Ok(None);
        }
        let name = shown.strip_prefix(PREFIX).and_then(|rest| rest.rsplit_once('_')).unwrap_or_default().0;
        self.by_signature(tokens, name, shown, str::to_owned)
    }

    /// The token of this name, if `shown` is what `sign` makes of its secret. For its secret before, while that
    /// still works, it gives the token as it was then.
    pub fn by_signature(
        &self,
        tokens: &Tokens,
        name: &str,
        shown: &str,
        sign: impl Fn(&str) -> String,
    ) -> Result<Token, Refusal> {
        let refusal = || Refusal::new(Code::Unauthenticated, "the broker does not accept this token");
        if name == FIRST_TOKEN {
            return is_same(shown, &sign(&self.admin_token)).then_some(None).ok_or_else(refusal);
        }
        // As much work if there is no such token, or no old secret.
        let token = tokens.named(name).cloned().unwrap_or_default();
        let old = Arc::new(TokenInfo { rotated_at_ms: token.old_rotated_at_ms, ..TokenInfo::clone(&token) });
        let works = |of: &Arc<TokenInfo>| {
            is_same(shown, &sign(&self.secret(Some(of)))) && wall_ms() < tokens.works_until_ms(of)
        };
        [token, old].into_iter().find(works).map(Some).ok_or_else(refusal)
    }

    /// Completes when the caller's token is revoked, or its secret has run out.
    pub async fn revoked(&self, caller: &Caller) {
        let Some(token) = &caller.token else { return std::future::pending().await };
        let mut tokens = self.tokens.subscribe();
        loop {
            let left_ms @ 1.. = tokens.borrow_and_update().works_until_ms(token).saturating_sub(wall_ms())
            else {
                return;
            };
            let _ = tokio::time::timeout(Duration::from_millis(left_ms), tokens.changed()).await;
        }
    }
}

/// The time that it takes says nothing about `secret`, not even its length.
fn is_same(shown: &str, secret: &str) -> bool {
    let [shown, secret] = [shown, secret].map(|text| digest(&SHA256, text.as_bytes()));
    verify_slices_are_equal(shown.as_ref(), secret.as_ref()).is_ok()
}
