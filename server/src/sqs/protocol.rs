//! The two ways in which a request comes and its answer goes.

use serde_json::{Value, json};

use super::{
    error::{Error, Kind, invalid},
    query, xml,
};
use crate::http::{Calls, Request, Response};

const JSON: &str = "application/x-amz-json-1.0";
const XML: &str = "text/xml; charset=utf-8";
/// Far more than any action has. A short value takes thirty times its bytes in memory.
pub const MOST_VALUES: usize = 4096;

#[derive(Clone, Copy)]
pub enum Protocol {
    Json,
    Query,
}

impl Protocol {
    pub fn of(request: &Request) -> Self {
        if request.header("x-amz-target").is_some() { Self::Json } else { Self::Query }
    }

    /// The action, and its parameters as the JSON protocol has them.
    pub fn read(self, request: &Request) -> Result<(String, Value), Error> {
        let (action, input) = match self {
            Self::Json => {
                let action =
                    request.header("x-amz-target").map(|target| target.trim_start_matches("AmazonSQS."));
                (action.map(str::to_owned), json_object(&request.body)?)
            }
            Self::Query => {
                let input = query::parameters(request)?;
                (input["Action"].as_str().map(str::to_owned), input)
            }
        };
        Ok((
            action.ok_or_else(|| Kind::MissingAction.says("the request names no action of the SQS API"))?,
            input,
        ))
    }

    pub fn success(self, request: &Request, action: &str, output: &Value, calls: Calls) -> Response {
        let id = request_id(request);
        let response = match self {
            Self::Json => Response::new(200, JSON, calls.body(output.to_string())),
            Self::Query => Response::new(200, XML, calls.body(xml::result(action, output, &id))),
        };
        response.with("x-amzn-requestid", &id)
    }

    pub fn failure(self, request: &Request, Error { kind, message }: &Error) -> Response {
        let (id, code) = (request_id(request), kind.code());
        let fault = if kind.is_senders_fault() { "Sender" } else { "Receiver" };
        let response = match self {
            Self::Json => {
                let body =
                    json!({"__type": format!("com.amazonaws.sqs#{}", kind.name()), "message": message});
                Response::new(kind.status(), JSON, body.to_string())
                    .with("x-amzn-query-error", &format!("{code};{fault}"))
            }
            Self::Query => Response::new(kind.status(), XML, xml::error(fault, &code, message, &id)),
        };
        let response = if *kind == Kind::NotNow { response.with("retry-after", "1") } else { response };
        response.with("x-amzn-requestid", &id)
    }
}

fn json_object(body: &[u8]) -> Result<Value, Error> {
    if body.is_empty() {
        return Ok(json!({}));
    }
    if count_values(body) > MOST_VALUES {
        return Err(too_many_values());
    }
    match serde_json::from_slice(body) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(invalid("the request's body must be a JSON object")),
        Err(error) => Err(invalid(format!("the request's body is not JSON: {error}"))),
    }
}

/// About how many values the JSON has, before any is built.
fn count_values(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

pub fn too_many_values() -> Error {
    invalid(format!("the request has more than {MOST_VALUES} parameters"))
}

fn request_id(request: &Request) -> String {
    // The real one would let its client guess those of others.
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &request.first_id);
    let hex = crate::broker::hex(&digest.as_ref()[..16]);
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

#[test]
fn values_are_counted_outside_strings_only() {
    assert_eq!(count_values(br#"{"a": "[,{\",", "b": [1, 2]}"#), 4);
}
