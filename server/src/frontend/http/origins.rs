//! Keeping other sites' pages out. A browser lets any page send requests here, loopback included.

use std::net::IpAddr;

use axum::http::uri::Authority;

use super::exchange::Request;
use crate::listen::authority_of;

/// How this broker is reached.
#[derive(Clone)]
pub struct Origins {
    is_tls: bool,
    is_loopback: bool,
    /// The setting `http_url`.
    url: Option<String>,
}

/// Gives a URL as a browser writes it: without a last slash, or its scheme's usual port.
fn plain_url(url: &str) -> String {
    let url = url.trim_end_matches('/');
    url.strip_suffix(if url.starts_with("https:") { ":443" } else { ":80" }).unwrap_or(url).to_owned()
}

pub fn is_from_a_browser(request: &Request) -> bool {
    request.header("origin").or(request.header("sec-fetch-site")).is_some()
}

impl Origins {
    pub fn new(is_tls: bool, is_loopback: bool, http_url: Option<&str>) -> Self {
        Self { is_tls, is_loopback, url: http_url.map(plain_url) }
    }

    pub fn configured_url(&self) -> Option<&str> {
        self.url.as_deref()
    }

    /// Whether only this machine can send requests. With `http_url`, a proxy may bring anybody here.
    pub fn is_local_only(&self) -> bool {
        self.is_loopback && self.url.is_none()
    }

    fn is_own_url(&self, authority: &Authority) -> bool {
        self.url.as_deref().and_then(authority_of).is_some_and(|own| own == *authority)
    }

    /// Gives the broker's URL as the request's client knows it, which is `own_url` unless it has used another name.
    pub fn base_url(&self, request: &Request, own_url: Option<&String>) -> String {
        match host(request) {
            Some(host) if !self.is_own_url(&host) => {
                format!("{}://{host}", if self.is_tls { "https" } else { "http" })
            }
            _ => own_url.cloned().unwrap_or_default(),
        }
    }

    /// A site can have its own name lead to loopback, and is then the same origin to a browser.
    pub fn is_for_another_name(&self, request: &Request) -> bool {
        let is_local = |host: &Authority| {
            let name = host.host().to_ascii_lowercase();
            name == "localhost"
                || name.ends_with(".localhost")
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        };
        self.is_loopback
            && !self.is_tls
            && host(request).is_some_and(|host| !is_local(&host) && !self.is_own_url(&host))
    }

    /// Following a link to the dashboard's page is no request of the page that has the link.
    pub fn is_from_another_site(&self, request: &Request) -> bool {
        let is_own = |origin| {
            authority_of(origin)
                .is_some_and(|origin| self.is_own_url(&origin) || Some(origin) == host(request))
        };
        let follows_link = (&*request.method, &*request.path, &*request.query) == ("GET", "/", "")
            && request.header("sec-fetch-dest") == Some("document");
        !request.headers("origin").all(is_own)
            || !(follows_link
                || matches!(request.header("sec-fetch-site"), None | Some("same-origin" | "none")))
    }
}

fn host(request: &Request) -> Option<Authority> {
    request.header("host")?.parse().ok()
}
