//! What the inputs and outputs of many actions have in common.
//!
//! Every field of an input is optional to serde, so that a missing one gets SQS's own error.

use std::{collections::BTreeMap, ops::RangeInclusive};

use popq_protocol::quoted;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::error::{Error, Kind, invalid};

pub type Texts = BTreeMap<String, String>;

/// The input of an action that names only its queue.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct OfQueue {
    pub queue_url: Option<String>,
}

/// The output of an action that has nothing to say.
#[derive(Serialize)]
pub struct Nothing {}

/// A number that may be absent, or come as text, as all do in the query protocol.
#[derive(Default, Deserialize)]
pub struct Number(Option<Value>);

impl Number {
    pub fn within(&self, name: &str, range: RangeInclusive<u64>) -> Result<Option<u64>, Error> {
        let text =
            self.0.as_ref().map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        text.map(|text| number_in(name, &text, range).map_err(invalid)).transpose()
    }
}

pub fn required<'a>(name: &str, text: &'a Option<String>) -> Result<&'a str, Error> {
    text.as_deref().filter(|text| !text.is_empty()).ok_or_else(|| missing(name))
}

pub fn missing(name: &str) -> Error {
    Kind::MissingParameter.says(format!("the request must have {name}"))
}

pub fn number_in(name: &str, text: &str, range: RangeInclusive<u64>) -> Result<u64, String> {
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| {
        format!(
            "{name} is {}; it must be a whole number from {} to {}",
            quoted(text),
            range.start(),
            range.end()
        )
    })
}

/// Checks a group id, a deduplication id or the id of a receive attempt.
pub fn label<'a>(name: &str, text: &'a Option<String>) -> Result<Option<&'a str>, Error> {
    match text.as_deref() {
        Some(text)
            if !(1..=128).contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) =>
        {
            Err(invalid(format!("{name} must be 1 to 128 letters, digits and punctuation marks")))
        }
        text => Ok(text),
    }
}
