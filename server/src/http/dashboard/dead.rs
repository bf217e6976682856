//! Dead letters by their error.

use std::{cmp::Reverse, collections::HashMap};

use popq_protocol::{
    limits,
    wire::{self, Code, DeadAction, Refusal, request::Call},
};
use serde_json::{Value, json};

use super::{api::Chosen, views};
use crate::http::Calls;

/// A page looks at about 1,000 letters.
const MOST_PAGES: u16 = 100;
const MOST_ERRORS: usize = 100;
/// Errors that hold ids are all different. Past this many, a new one is left out.
const MOST_ERRORS_COUNTED: usize = 2000;
const IDS_EACH: usize = 5;

#[derive(Default)]
struct Tally {
    count: u64,
    last_died_at_ms: u64,
    ids: Vec<String>,
}

fn briefly(topic: String, group: String) -> wire::Dead {
    let (action, max) = (DeadAction::ListBriefly.into(), limits::MAX_BATCH as u32);
    wire::Dead { topic, group: Some(group), action, max, ..Default::default() }
}

pub async fn by_error(calls: &mut Calls, topic: String, group: String) -> Result<Value, Refusal> {
    let (mut list, mut errors, mut has_all) = (briefly(topic, group), HashMap::<String, Tally>::new(), true);
    let mut total = 0;
    for _ in 0..MOST_PAGES {
        let page: wire::DeadPage = calls.call(Call::Dead(list.clone())).await?;
        (total, list.as_of) = (total + page.letters.len(), page.as_of);
        for letter in page.letters {
            if errors.len() == MOST_ERRORS_COUNTED && !errors.contains_key(&letter.error) {
                has_all = false;
                continue;
            }
            let tally = errors.entry(letter.error).or_default();
            (tally.count, tally.last_died_at_ms) =
                (tally.count + 1, tally.last_died_at_ms.max(letter.died_at_ms));
            tally.ids.extend((tally.ids.len() < IDS_EACH).then(|| views::id(letter.id)));
        }
        list.cursor = page.next;
        if list.cursor.is_none() {
            break;
        }
    }
    let mut errors = Vec::from_iter(errors);
    errors.sort_by(|(a, of_a), (b, of_b)| (Reverse(of_a.count), a).cmp(&(Reverse(of_b.count), b)));
    let row = |(error, tally): (String, Tally)| json!({"error": error, "count": tally.count, "last_died_at_ms": tally.last_died_at_ms, "ids": tally.ids});
    Ok(
        json!({"as_of": list.as_of, "total": total, "complete": has_all && list.cursor.is_none(), "errors": Vec::from_iter(errors.into_iter().take(MOST_ERRORS).map(row))}),
    )
}

/// The engine chooses by a part of the error, which would take more than the page has shown.
pub async fn redrive(
    calls: &mut Calls,
    Chosen { topic, group, error, as_of, .. }: Chosen,
) -> Result<Value, Refusal> {
    calls.caller().needs(crate::engine::Right::Manage, &topic)?;
    as_of.ok_or_else(|| Refusal::new(Code::Invalid, "`as_of` is missing"))?;
    let (mut list, mut redriven) = (wire::Dead { error: error.clone(), as_of, ..briefly(topic, group) }, 0);
    for _ in 0..MOST_PAGES {
        let page: wire::DeadPage = calls.call(Call::Dead(list.clone())).await?;
        let chosen =
            page.letters.iter().filter(|letter| error.as_ref().is_none_or(|error| *error == letter.error));
        let ids = Vec::from_iter(chosen.map(|letter| letter.id));
        if !ids.is_empty() {
            let redrive = wire::Dead { action: DeadAction::Redrive.into(), ids, ..list.clone() };
            redriven += calls.call::<wire::DeadPage>(Call::Dead(redrive)).await?.letters.len();
        }
        list.cursor = page.next;
        if list.cursor.is_none() {
            break;
        }
    }
    Ok(json!({"redriven": redriven, "complete": list.cursor.is_none()}))
}
