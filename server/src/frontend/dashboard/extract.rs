//! How a call of the dashboard's API gets its session and parameters, and gives its answer or refusal as JSON.

use std::sync::Arc;

use axum::{
    Json,
    extract::{FromRequestParts, Query},
    http::{header, request::Parts},
    response::{IntoResponse, Response},
};
use popq_engine::PassId;
use popq_protocol::wire::{Code, Refusal};
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    auth::{Pass, Token},
    clock::wall_ms,
    frontend::http::{Calls, Request, status_of},
    router::Router,
};

pub type Answer = Result<Response, Refused>;

pub struct Refused(Refusal);

impl From<Refusal> for Refused {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl IntoResponse for Refused {
    fn into_response(self) -> Response {
        #[derive(Serialize)]
        struct Failure {
            error: String,
        }
        (status_of(&self.0), Json(Failure { error: self.0.message })).into_response()
    }
}

pub fn refuse(refusal: Refusal) -> Response {
    Refused(refusal).into_response()
}

pub fn invalid(message: impl Into<String>) -> Refused {
    Refused(Refusal::new(Code::Invalid, message))
}

/// The response keeps the memory of the latest of its `calls` claimed until it is written.
pub fn json(calls: Calls, view: &impl Serialize) -> Answer {
    let body = serde_json::to_vec(view).map_err(|error| Refusal::new(Code::Storage, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], calls.body(body)).into_response())
}

fn whole_request(parts: &Parts) -> Result<&Request, Refused> {
    parts.extensions.get::<Arc<Request>>().map(Arc::as_ref).ok_or_else(|| invalid("the request was not read"))
}

/// Checks a link or session, or a token's own secret.
pub fn admit(router: &Router, pass: Pass, shown: &str) -> Result<(Token, Option<PassId>), Refusal> {
    let tokens = router.access.tokens();
    let (token, pass) = router.access.by_pass(&tokens, pass, shown, wall_ms())?;
    // The page would take "try again" for a broker that is away.
    let checked = token.iter().try_for_each(|token| tokens.check(token, wall_ms()));
    checked.map_err(|refusal| Refusal::new(Code::Unauthenticated, refusal.message))?;
    Ok((token, pass))
}

pub fn calls_of(router: &Arc<Router>, request: &Request, token: Token, pass: Option<PassId>) -> Calls {
    Calls::new(
        router,
        router.sessions.for_request(token, pass, &format!("dashboard@{}", request.peer)),
        request.first_id(),
    )
}

/// The calls of a request that has shown a session. They are made with the rights of its token.
pub struct SignedIn(pub Calls);

impl FromRequestParts<Arc<Router>> for SignedIn {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, router: &Arc<Router>) -> Result<Self, Refused> {
        let request = whole_request(parts)?;
        let signed_out =
            || Refusal::new(Code::Unauthenticated, "sign in with the link that `popq dashboard` prints");
        let (token, pass) = admit(router, Pass::Session, request.bearer().ok_or_else(signed_out)?)?;
        Ok(Self(calls_of(router, request, token, pass)))
    }
}

/// The parameters in a request's URL.
pub struct Parameters<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Parameters<T> {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refused> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(parameters)| Self(parameters))
            .map_err(|fault| invalid(fault.body_text()))
    }
}

/// The JSON in a request's body, which has been read whole.
pub struct Payload<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Payload<T> {
    type Rejection = Refused;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refused> {
        Json::from_bytes(&whole_request(parts)?.body)
            .map(|Json(payload)| Self(payload))
            .map_err(|fault| invalid(fault.body_text()))
    }
}
