//! The dashboard: its files, and signing in to the API behind it.

mod api;
mod dead;
mod views;

use std::{sync::Arc, time::Duration};

use popq_protocol::wire::{self, Code, Refusal, request::Call};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;

use super::{Calls, Request, Response, route::FAILOVER};
use crate::{
    broker::{Broker, Pass, Token, wall_ms},
    engine::{PassId, Tokens},
    store::{Rocks, Rows},
};

pub const API: &str = "/api/";

const JSON: &str = "application/json";
/// Should a message's text ever become markup, it could still run nothing and reach nobody.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! assets {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../../assets/dashboard/", $name)))),*]
    };
}

const ASSETS: &[(&str, &str)] = assets!(
    "index.html",
    "style.css",
    "icon.svg",
    "main.js",
    "api.js",
    "dom.js",
    "format.js",
    "chart.js",
    "diagnose.js",
    "overview.js",
    "group.js",
    "search.js",
    "nodes.js"
);

/// They hold no data, so they need no token.
pub fn asset(path: &str) -> Option<Response> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, text) = ASSETS.iter().find(|(name, _)| *name == wanted)?;
    let content_type = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some(
        Response::new(200, content_type, *text)
            .with("content-security-policy", POLICY)
            .with("referrer-policy", "same-origin"),
    )
}

pub async fn answer(broker: &Arc<Broker>, request: &Request) -> Response {
    let answering = async {
        if (&*request.method, &*request.path) == ("POST", "/api/session") {
            return sign_in(broker, request).await;
        }
        let shown = request.bearer().ok_or_else(|| {
            Refusal::new(Code::Unauthenticated, "sign in with the link that `popq dashboard` prints")
        })?;
        let (token, pass) = admit(broker, Pass::Session, shown)?;
        answer_call(calls_of(broker, request, token, pass), request).await
    };
    answering.await.unwrap_or_else(|refusal| refuse(&refusal))
}

fn admit(broker: &Broker, pass: Pass, shown: &str) -> Result<(Token, Option<PassId>), Refusal> {
    let tokens = broker.access.tokens();
    let (token, pass) = broker.access.by_pass(&tokens, pass, shown, wall_ms())?;
    // The page would take "try again" for a broker that is away.
    let checked = token.iter().try_for_each(|token| tokens.check(token));
    checked.map_err(|refusal| Refusal::new(Code::Unauthenticated, refusal.message))?;
    Ok((token, pass))
}

fn calls_of(broker: &Arc<Broker>, request: &Request, token: Token, pass: Option<PassId>) -> Calls {
    let session = broker.request_session(token, pass, &format!("dashboard@{}", request.peer));
    Calls::new(broker, session, request.first_id())
}

async fn answer_call(mut calls: Calls, request: &Request) -> Result<Response, Refusal> {
    let answer = api::answer(&mut calls, request).await?;
    Ok(Response::new(200, JSON, calls.body(answer.to_string())))
}

/// How long a request that found no leader is tried again.
pub fn retry_for(request: &Request) -> Duration {
    // The page repeats its own reads.
    if request.method == "GET" { Duration::from_secs(2) } else { FAILOVER }
}

/// What a node can answer without a leader: the list of nodes, to the first token.
pub async fn answer_alone(broker: &Arc<Broker>, store: &Arc<Rocks>, request: &Request) -> Option<Response> {
    let shown = request.bearer().filter(|_| request.path == "/api/nodes")?.to_owned();
    let (access, rows) = (broker.access.clone(), Rows::new(store.clone()));
    let check =
        move || match access.by_pass(&Tokens::stored(&rows).ok()?, Pass::Session, &shown, wall_ms()).ok()? {
            (None, pass) => pass.is_none_or(|pass| matches!(pass.has_ended(&rows), Ok(false))).then_some(()),
            (Some(_), _) => None,
        };
    tokio::task::spawn_blocking(check).await.ok()??;
    answer_call(calls_of(broker, request, None, None), request).await.ok()
}

pub fn refuse(refusal: &Refusal) -> Response {
    Response::new(Response::status_of(refusal), JSON, json!({"error": refusal.message}).to_string())
}

async fn sign_in(broker: &Arc<Broker>, request: &Request) -> Result<Response, Refusal> {
    #[derive(Deserialize)]
    struct SignIn {
        ticket: String,
    }
    let (token, ticket) = admit(broker, Pass::Ticket, body::<SignIn>(request)?.ticket.trim())?;
    // A token's own secret needs no ending. But the commit stores the epoch, if the store is still empty.
    let ticket = ticket.unwrap_or_else(|| Pass::Ticket.new_id());
    let mut calls = calls_of(broker, request, token.clone(), Some(ticket));
    calls.call::<wire::Deleted>(Call::SignOut(wire::SignOut {})).await?;
    let (session, expires_at_ms) = broker.access.issue(Pass::Session, &token, wall_ms());
    Ok(Response::new(200, JSON, json!({"session": session, "expires_at_ms": expires_at_ms}).to_string()))
}

fn body<T: DeserializeOwned>(request: &Request) -> Result<T, Refusal> {
    serde_json::from_slice(&request.body)
        .map_err(|error| Refusal::new(Code::Invalid, format!("the request's body: {error}")))
}
