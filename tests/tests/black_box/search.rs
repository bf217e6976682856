//! Filters, look-ups and replay.

use popq_client::Message;

use super::*;

#[tokio::test]
async fn one_pop_finds_a_match_behind_a_million_others() -> Result<()> {
    let (_broker, client) = start().await?;
    client.create_group("t", "default", GroupSettings::default().filter("n BETWEEN 5 AND 7")).await?;
    for _ in 0..10 {
        client.send_batch("t", (0..100_000).map(|_| Message::new("").property("n", "50"))).await?;
    }
    client.send("t", Message::new("match").property("n", "6")).await?;

    assert_eq!(texts(&client.consumer("t").pop(9, NOW).await?), ["match"]);
    let stats = client.stats(Some("t"), None).await?.remove(0);
    assert_eq!((stats.skipped, stats.in_flight, stats.ready), (1_000_000, 1, 0));
    Ok(())
}

#[test]
fn an_order_is_found_shown_and_replayed() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "topic create t --index order --compression zstd --retention 7d --max-bytes 1GB --json")
        .json();
    popq(&broker, "group create t default --json").json();
    popq(&broker, "group create t eu --tags eu,uk --filter order>1 --json").json();
    popq(&broker, "group create t bad --filter order>").fails(1, "position 7");
    popq(&broker, "send t a --prop order=4710 --tag eu --json").json();
    popq(&broker, "send t b --prop order=4711 --json").json();
    popq(&broker, "group create t late --from now --json").json();
    popq(&broker, "pop t --max 2 --invisible 1h --json").json();
    assert_eq!(field(&popq(&broker, "pop t --group eu --max 2 --ack --json").json(), "body"), ["a"]);

    let found = popq(&broker, "find t --prop order=4711 --since 1h --json").json();
    assert_eq!(found, popq(&broker, "find t --queue 0 --offset 1 --json").json());
    let shown = popq(&broker, &format!("show {} --json", field(&found, "id")[0])).json().remove(0);
    let groups = shown["groups"].as_array().unwrap();
    assert_eq!(
        (&shown["body"], field(groups, "state").join(" ")),
        (&json!("b"), "in_flight skipped skipped".into())
    );
    assert!(groups[0]["client"].as_str().unwrap().starts_with("popq-under-test["), "{shown}");
    assert_eq!(popq(&broker, "stats t --group default --json").json()[0]["holds_oldest"], true);

    popq(&broker, "group seek t late --to oldest").fails(2, "add --yes");
    popq(&broker, "group seek t late --to oldest --yes --json").json();
    assert_eq!(field(&popq(&broker, "pop t --group late --max 9 --json").json(), "body"), ["a", "b"]);
    popq(&broker, "show 0000000000000001").fails(1, "there is no message");
    Ok(())
}

#[test]
fn messages_are_found_by_their_state_for_one_group() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    for line in [
        "group create t default",
        "group create t audit",
        "send t done dead retrying",
        "send t in_flight blocked --key k",
    ] {
        popq(&broker, &format!("{line} --json")).json();
    }
    let receipts = field(&popq(&broker, "pop t --max 9 --invisible 1h --json").json(), "receipt");
    for (verb, receipt) in ["ack", "reject", "nack --delay 1h"].into_iter().zip(receipts) {
        popq(&broker, &format!("{verb} {receipt} --json")).json();
    }
    popq(&broker, "send t ready --json").json();

    let find = |flags: &str| popq(&broker, &format!("find t {flags} --json")).json();
    for state in ["done", "dead", "retrying", "in_flight", "blocked", "ready"] {
        let found = find(&format!("--state {state}"));
        assert_eq!([field(&found, "body"), field(&found, "state")], [[state]; 2]);
    }
    assert_eq!(field(&find("--state unfinished"), "body"), ["retrying", "in_flight", "blocked", "ready"]);
    assert_eq!(find("--state unfinished --group audit").len(), 6);
    popq(&broker, "find t --state finished").fails(2, "unfinished");
    popq(&broker, "find t --state ready --group adit").fails(1, r#""adit""#);
    Ok(())
}

#[tokio::test]
async fn following_shows_new_messages_once_and_makes_no_group() -> Result<()> {
    let (broker, client) = start().await?;
    client.send("t", Message::new("first").key("k")).await?;
    let path = broker.dir().join("followed");
    let mut follow = broker.popq();
    follow.args("find t --key k --follow --limit 3 --json".split(' ')).stdout(std::fs::File::create(&path)?);
    let mut following = popq_tests::Process::spawn(&mut follow)?;
    logged(&path, "first").await?;
    for body in ["second", "third"] {
        client.send_batch("t", [Message::new("of another key"), Message::new(body).key("k")]).await?;
        logged(&path, body).await?;
    }

    assert!(following.0.wait()?.success());
    let text = std::fs::read_to_string(path)?;
    let lines = text.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    assert_eq!(field(&lines, "body"), ["first", "second", "third"]);
    assert!(client.groups("t").await?.is_empty());
    assert_eq!(drain(&client, "t").await?.len(), 5);
    Ok(())
}

#[test]
fn a_dry_run_counts_what_a_new_filter_would_skip_and_changes_nothing() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let group = popq(&broker, "group create t default --json").json();
    popq(&broker, "send t a b c --prop version=7 --json").json();
    popq(&broker, "send t d e --prop version=6 --tag eu --json").json();

    for (flag, count) in
        [("--filter version=7", 2), ("--filter verison=7", 5), ("--tags eu", 3), ("--fair on", 0)]
    {
        let lines = popq(&broker, &format!("group set t default {flag} --dry-run --json")).json();
        assert_eq!(lines[0]["would_skip"], count, "{flag}");
    }
    popq(&broker, "group set t default --tags eu --dry-run")
        .fails(0, "3 waiting message(s) would be skipped");
    popq(&broker, "group set t audit --tags eu --dry-run").fails(1, r#""audit""#);
    assert_eq!(popq(&broker, "group list t --json").json(), group);

    // With no terminal, nobody is asked.
    popq(&broker, "group set t default --tags eu --json").json();
    assert_eq!(field(&popq(&broker, "pop t --max 9 --json").json(), "body"), ["d", "e"]);
    Ok(())
}
