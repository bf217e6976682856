//! Making, listing, confirming, rotating and revoking tokens.

use std::{
    path::Path,
    time::{Duration, SystemTime},
};

use popq_certs::Profile;
use popq_protocol::wire::{self, reply::Answer, request::Call};

use crate::{Client, Error, ErrorKind};

/// What a token may do. A pattern is a topic's name in which `*` matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Rights {
    /// Where it may send, and cancel, commit and reschedule.
    pub send: Vec<String>,
    /// Where it may pop, settle, look up and declare groups.
    pub pop: Vec<String>,
    /// Where it may do everything.
    pub manage: Vec<String>,
    /// Where it may read counts and settings, and nothing else.
    pub monitor: Vec<String>,
    /// Whether it may do everything everywhere, tokens and backups too.
    pub admin: bool,
}

impl Rights {
    /// Adds to [`send`](#structfield.send).
    pub fn send(mut self, pattern: impl Into<String>) -> Self {
        self.send.push(pattern.into());
        self
    }

    /// Adds to [`pop`](#structfield.pop).
    pub fn pop(mut self, pattern: impl Into<String>) -> Self {
        self.pop.push(pattern.into());
        self
    }

    /// Adds to [`manage`](#structfield.manage).
    pub fn manage(mut self, pattern: impl Into<String>) -> Self {
        self.manage.push(pattern.into());
        self
    }

    /// Adds to [`monitor`](#structfield.monitor).
    pub fn monitor(mut self, pattern: impl Into<String>) -> Self {
        self.monitor.push(pattern.into());
        self
    }

    /// Sets [`admin`](#structfield.admin).
    pub fn admin(self) -> Self {
        Self { admin: true, ..self }
    }
}

/// A token, without its secret.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenInfo {
    /// Its name.
    pub name: String,
    /// What it may do.
    pub rights: Rights,
    /// When it was made.
    pub created_at: SystemTime,
    /// The name of the token that made it, if that is known. The one in `admin.toml` is `admin`.
    pub created_by: Option<String>,
    /// Whether it comes from a restored store, and waits for [`Client::confirm_tokens`].
    pub unconfirmed: bool,
    /// When it was last [given a new secret](Client::rotate_token).
    pub rotated_at: Option<SystemTime>,
    /// When the secret that it had before that stops working, or has stopped. Without an overlap there is no such time.
    pub old_secret_until: Option<SystemTime>,
}

/// A token with its secret, which `Debug` leaves out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IssuedToken {
    /// Its name and rights.
    pub info: TokenInfo,
    /// Where the broker serves the SQS API, if it does.
    pub http_url: Option<String>,
    profile: Profile,
}

/// A link that signs a browser in to the dashboard. `Debug` leaves out the URL.
#[derive(Clone)]
#[non_exhaustive]
pub struct DashboardLink {
    /// The first to open it in time gets the rights of the token that asked for it.
    pub url: String,
    /// When it runs out.
    pub expires_at: SystemTime,
}

impl std::fmt::Debug for DashboardLink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DashboardLink").field("expires_at", &self.expires_at).finish_non_exhaustive()
    }
}

impl Client {
    /// A link to the dashboard, with the rights of this client's token.
    pub async fn dashboard_link(&self) -> Result<DashboardLink, Error> {
        match self.call(Call::SignIn(wire::SignIn {})).await? {
            Answer::Link(link) => {
                Ok(DashboardLink { url: link.url, expires_at: crate::time::system_time(link.expires_at_ms) })
            }
            _ => Err(Error::unexpected_answer()),
        }
    }
}

impl IssuedToken {
    /// For the SQS API this is the secret access key, and the token's name the access key id.
    pub fn secret(&self) -> &str {
        &self.profile.token
    }

    /// Writes a profile with this token and the client's addresses, readable by its owner alone.
    pub fn save_profile(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        self.profile.save(path.as_ref()).map_err(|cause| Error::new(ErrorKind::System, cause))
    }
}

/// These need the admin right.
impl Client {
    /// Makes a token. If one of that name has these rights, it is given again, but only to the token
    /// that made it and to the one in `admin.toml`.
    pub async fn create_token(&self, name: &str, rights: Rights) -> Result<IssuedToken, Error> {
        let Rights { send, pop, manage, monitor, admin } = rights;
        let create = wire::CreateToken {
            name: name.into(),
            rights: Some(wire::Rights { send, pop, manage, monitor, admin }),
        };
        self.issue(Call::CreateToken(create)).await
    }

    /// Gives a token a new secret, under the same name and rights. The present one works for `overlap` more, of up to
    /// 30 days, and any before that stops now. Only the token that made it and the one in `admin.toml` may do this.
    pub async fn rotate_token(&self, name: &str, overlap: Duration) -> Result<IssuedToken, Error> {
        self.issue(Call::RotateToken(wire::RotateToken {
            name: name.into(),
            overlap_ms: crate::time::millis(overlap),
        }))
        .await
    }

    async fn issue(&self, call: Call) -> Result<IssuedToken, Error> {
        let Answer::Issued(wire::Issued { token: Some(token), secret, http_url }) = self.call(call).await?
        else {
            return Err(Error::unexpected_answer());
        };
        Ok(IssuedToken {
            info: info(token),
            http_url,
            profile: Profile { token: secret, ..self.0.link.profile().clone() },
        })
    }

    /// All tokens, by name, but for the one in `admin.toml`.
    pub async fn tokens(&self) -> Result<Vec<TokenInfo>, Error> {
        self.call_for_tokens(Call::ListTokens(wire::ListTokens {})).await
    }

    /// Lets the tokens of a restored broker work again, and gives those that waited for it. First revoke
    /// any that were revoked after its backup was made.
    pub async fn confirm_tokens(&self) -> Result<Vec<TokenInfo>, Error> {
        self.call_for_tokens(Call::ConfirmTokens(wire::ConfirmTokens {})).await
    }

    async fn call_for_tokens(&self, call: Call) -> Result<Vec<TokenInfo>, Error> {
        match self.call(call).await? {
            Answer::Tokens(list) => Ok(list.tokens.into_iter().map(info).collect()),
            _ => Err(Error::unexpected_answer()),
        }
    }

    /// Ends a token and its connections. What it has popped comes back at its deadline.
    pub async fn revoke_token(&self, name: &str) -> Result<(), Error> {
        self.call(Call::RevokeToken(wire::RevokeToken { name: name.into() })).await.map(drop)
    }
}

fn info(token: wire::TokenInfo) -> TokenInfo {
    let wire::Rights { send, pop, manage, monitor, admin } = token.rights.unwrap_or_default();
    TokenInfo {
        name: token.name,
        rights: Rights { send, pop, manage, monitor, admin },
        created_by: Some(token.created_by).filter(|name| !name.is_empty()),
        unconfirmed: token.unconfirmed,
        rotated_at: Some(token.rotated_at_ms).filter(|&ms| ms > 0).map(crate::time::system_time),
        old_secret_until: Some(token.old_until_ms).filter(|&ms| ms > 0).map(crate::time::system_time),
        created_at: crate::time::system_time(token.created_at_ms),
    }
}
