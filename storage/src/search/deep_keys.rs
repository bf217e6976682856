//! Finding the keys of a group that have the most messages parked behind them.

use std::{cmp::Reverse, collections::BTreeSet};

use popq_engine::{
    Bounds,
    rows::{self, GroupId, Rows, StoreError, key_lines},
};
use popq_protocol::wire;

pub fn page(
    rows: &Rows,
    group: GroupId,
    deep: &wire::DeepKeys,
    bounds: &Bounds,
) -> Result<wire::KeyPage, StoreError> {
    let page = rows.scan(key_lines::from_key(group, &deep.cursor), bounds.search_page_rows)?;
    let mut deepest = BTreeSet::new();
    for (key, row) in &page {
        let blocked: u64 = row.lines.iter().map(|line| line.parked).sum();
        deepest.extend((blocked > 0).then(|| (Reverse(blocked), key_lines::message_key(group, key))));
    }
    let depth =
        |(Reverse(blocked), key)| wire::KeyDepth { key: String::from_utf8_lossy(key).into(), blocked };
    let last = page.get(bounds.search_page_rows - 1).map(|(last, _)| key_lines::message_key(group, last));
    let keys = deepest.into_iter().take(deep.max as usize).map(depth).collect();
    Ok(wire::KeyPage { keys, next: last.map(|last| rows::after(last).into()) })
}
