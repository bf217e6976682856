//! Signature Version 4. The access key is a token's name, and the secret key its secret.

use aws_lc_rs::{
    digest::{SHA256, digest},
    hmac,
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use popq_engine::Tokens;

use super::error::{Error, Kind};
use crate::{
    auth::{Access, Token},
    frontend::http::Request,
};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
/// This limit is AWS's. For this long, a request that was overheard can be sent again.
const MOST_SKEW_MS: u64 = 15 * 60_000;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_PATH: &AsciiSet = &ESCAPED.remove(b'/');

/// What a request's `Authorization` says.
#[derive(Clone, Copy)]
pub struct Signed<'a> {
    key: &'a str,
    /// Like `20260131/eu-west-1/sqs/aws4_request`.
    scope: &'a str,
    pub region: &'a str,
    headers: &'a str,
    signature: &'a str,
}

impl<'a> Signed<'a> {
    pub fn of(request: &'a Request) -> Result<Self, Error> {
        let header = request.header("authorization").ok_or_else(|| {
            Kind::MissingAuthenticationToken.says(
                "the request has no Authorization header, and presigned URLs are not supported; `popq token create --aws` prints credentials",
            )
        })?;
        Self::parse(header).ok_or_else(|| {
            Kind::IncompleteSignature
                .says("the Authorization header is not one of Signature Version 4 for sqs")
        })
    }

    fn parse(header: &'a str) -> Option<Self> {
        let parts = header.strip_prefix(ALGORITHM)?;
        let part = |name| parts.split(',').find_map(|part| part.trim().strip_prefix(name));
        let (key, scope) = part("Credential=")?.split_once('/')?;
        let (_day, region) = scope.strip_suffix("/sqs/aws4_request")?.split_once('/')?;
        let is_region =
            region.len() <= 64 && region.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        is_region.then_some(Self {
            key,
            scope,
            region,
            headers: part("SignedHeaders=")?,
            signature: part("Signature=")?,
        })
    }

    pub fn verify(
        self,
        access: &Access,
        tokens: &Tokens,
        request: &Request,
        now_ms: u64,
    ) -> Result<Token, Error> {
        // Each name brings its header's values into the text that is signed.
        if !self.headers.split(';').is_sorted_by(|a, b| a < b) {
            return Err(
                Kind::IncompleteSignature.says("the signed headers must be in order, each named once")
            );
        }
        // The action must not be open to change.
        let mut must_be_signed =
            ["host", "x-amz-target"].into_iter().filter(|name| request.header(name).is_some());
        if let Some(name) = must_be_signed.find(|name| !self.headers.split(';').any(|signed| signed == *name))
        {
            return Err(Kind::IncompleteSignature.says(format!("the header {name} must be signed")));
        }
        let date = request.header("x-amz-date").unwrap_or_default();
        let at_ms = unix_ms(date).filter(|_| date.get(..8) == self.scope.get(..8));
        let at_ms = at_ms.ok_or_else(|| {
            Kind::IncompleteSignature
                .says("X-Amz-Date must be like 20260131T235959Z, on the day of the credential")
        })?;
        if at_ms.abs_diff(now_ms) > MOST_SKEW_MS {
            let seconds = at_ms.abs_diff(now_ms) / 1000;
            return Err(Kind::SignatureDoesNotMatch.says(format!(
                "Signature expired: X-Amz-Date is {seconds} s off the broker's clock, and may be 15 minutes"
            )));
        }
        let text =
            format!("{ALGORITHM}\n{date}\n{}\n{}", self.scope, sha256(self.canonical(request).as_bytes()));
        let sign = |secret: &str| {
            let parts = self.scope.split('/').chain([&*text]);
            hex::encode(parts.fold(format!("AWS4{secret}").into_bytes(), |key, part| {
                hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes()).as_ref().to_vec()
            }))
        };
        // It does not say which is wrong, or anybody could ask which tokens there are.
        access.by_signature(tokens, self.key, self.signature, sign).map_err(|_| {
            Kind::SignatureDoesNotMatch.says("the signature does not match: the access key or its secret is wrong or revoked, or the request was changed")
        })
    }

    fn canonical(&self, request: &Request) -> String {
        let escaped = |text: &str| {
            percent_encode(&Vec::from_iter(percent_decode_str(&text.replace('+', " "))), ESCAPED).to_string()
        };
        let pairs = request
            .query
            .split('&')
            .filter(|pair| !pair.is_empty())
            .map(|pair| pair.split_once('=').unwrap_or((pair, "")));
        let mut pairs = Vec::from_iter(pairs.map(|(name, value)| [escaped(name), escaped(value)]));
        pairs.sort();
        let query = Vec::from_iter(pairs.iter().map(|pair| pair.join("="))).join("&");
        let header = |name| {
            let values =
                request.headers(name).map(|value| Vec::from_iter(value.split_ascii_whitespace()).join(" "));
            format!("{name}:{}\n", Vec::from_iter(values).join(","))
        };
        let (path, headers) = (
            percent_encode(request.path.as_bytes(), ESCAPED_IN_PATH),
            String::from_iter(self.headers.split(';').map(header)),
        );
        format!("{}\n{path}\n{query}\n{headers}\n{}\n{}", request.method, self.headers, sha256(&request.body))
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

fn unix_ms(date: &str) -> Option<u64> {
    let time = jiff::civil::DateTime::strptime("%Y%m%dT%H%M%SZ", date).ok()?;
    jiff::tz::Offset::UTC.to_timestamp(time).ok()?.as_millisecond().try_into().ok()
}
