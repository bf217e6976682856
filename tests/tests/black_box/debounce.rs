//! Running only the last of a key's messages.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use popq_client::Message;

use super::*;

#[test]
fn each_edit_replaces_the_one_before_through_a_restart_and_the_last_runs() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let first = popq(&broker, "send t v1 --key doc --debounce 1h --json").json();
    assert_eq!(first, [json!({"id": first[0]["id"], "duplicate": false, "replaced": null})]);
    for line in ["other --key other --debounce 1h", "delayed --key doc --delay 1h"] {
        assert_eq!(popq(&broker, &format!("send t {line} --json")).json()[0]["replaced"], Value::Null);
    }
    broker.restart()?;
    let second = popq(&broker, "send t v2 --key doc --debounce 1h --json").json();
    let last = popq(&broker, "send t v3 --key doc --debounce 10ms --json").json();
    assert_eq!(
        [field(&second, "replaced"), field(&last, "replaced")],
        [field(&first, "id"), field(&second, "id")]
    );

    assert_eq!(field(&popq(&broker, "pop t --max 9 --wait 1m --json").json(), "body"), ["v3"]);
    assert_eq!(popq(&broker, "stats --json").json()[0]["scheduled"], 2);
    let replaced = popq(&broker, &format!("wait {} --json", field(&first, "id")[0]));
    assert_eq!((replaced.code, field(&replaced.lines(), "state")), (1, vec!["cancelled".into()]));
    // An edit that comes while the job runs must run too.
    assert_eq!(popq(&broker, "send t v4 --key doc --debounce 1h --json").json()[0]["replaced"], Value::Null);
    Ok(())
}

#[test]
fn the_most_wait_counts_from_the_first_edit() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let due_after = |fields: &str| {
        let line = format!(r#"{{"body": "edit", "key": "doc", {fields}}}"#);
        popq_fed(&broker, "send t --jsonl - --json", line.as_bytes()).json();
        field(&popq(&broker, "find t --scheduled --json").json(), "due_at")
    };
    let capped = r#""debounce": "1h", "debounce_max": "1h""#;
    let first = due_after(capped);
    assert_eq!((first.len(), &due_after(capped)), (1, &first));
    assert!(due_after(r#""debounce": "2h""#) > first);
    Ok(())
}

#[tokio::test]
async fn edits_that_race_leave_one_job() -> Result<()> {
    let (broker, client) = start().await?;
    let clients = [client, broker.client().await?, broker.client().await?];
    let edit = |n: usize| clients[n % 3].send("t", Message::new(n.to_string()).key("doc").debounce(LONG));
    let sent = try_join_all((0..300).map(edit)).await?;

    let replaced = BTreeSet::from_iter(sent.iter().filter_map(|sent| sent.replaced));
    let left = sent.iter().filter(|sent| !replaced.contains(&sent.id)).map(|sent| sent.id.to_string());
    assert_eq!(field(&popq(&broker, "find t --scheduled --json").json(), "id"), Vec::from_iter(left));
    assert_eq!(replaced.len(), 299);
    Ok(())
}

#[test]
fn a_debounce_that_makes_no_sense_is_refused_with_the_cause() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "send t x --debounce 1s").fails(1, "needs a key");
    popq(&broker, "send t x --key= --debounce 1s").fails(1, "needs a key");
    popq(&broker, "send t x --key k --debounce 2s --debounce-max 1s").fails(1, "less than the debounce");
    popq(&broker, "send t x --key k --debounce-max 1s").fails(2, "--debounce <");
    popq(&broker, "send t x --key k --debounce 1s --delay 1s").fails(2, "--delay");
    popq(&broker, "send t x --key k --debounce 1s --hold").fails(2, "--hold");
    let send = |line: &str| popq_fed(&broker, "send t --jsonl -", line.as_bytes());
    send(r#"{"body": "x", "key": "k", "debounce_max": "1s"}"#).fails(1, "without `debounce`");
    send(r#"{"body": "x", "key": "k", "debonce": "1s"}"#).fails(1, "debounce, debounce_max and barrier");
    assert_eq!(popq(&broker, "topic list --json").json(), [] as [Value; 0]);
    Ok(())
}
