//! Stores that were written by a release, which every later one must open and drain.

use std::path::PathBuf;

use super::*;

pub fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "fixtures", name].iter().collect()
}

fn lines(broker: &Broker, lines: &str) -> Vec<Value> {
    lines.split(';').flat_map(|line| popq(broker, &format!("{} --json", line.trim())).json()).collect()
}

/// Never run it again for a format that is released: add a folder for the next one.
#[tokio::test]
#[ignore = "it writes the fixture"]
async fn write_the_fixture() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let settle = |topic: &str, how: &str| {
        let receipts = field(&lines(&broker, &format!("pop {topic} --invisible 12h")), "receipt");
        lines(&broker, &format!("{how} {}", receipts[0]));
    };
    lines(&broker, "topic create trimmed --retention 0s; send trimmed gone kept-dead");
    ["ack", "reject --error old"].into_iter().for_each(|how| settle("trimmed", how));
    broker.stats_when("trimmed", |stats| stats.topic_bytes == 0).await?;

    lines(&broker, "topic create t --queues 2 --retention 3650d --dedup-window 3650d --index p --compression zstd;
        group create t default --per-key once --once-for 3650d --filter skip\tIS\tNULL; send t acked --key done --dedup-id d");
    settle("t", "ack");
    lines(&broker, "send t filtered --prop skip=1; send t redriven dead");
    ["reject", "reject --error bad"].into_iter().for_each(|how| settle("t", how));
    lines(&broker, "send t retrying --key k; send t blocked --key k; send t leased returned");
    ["nack --delay 30d --error slow", "extend --invisible 12h", "release"]
        .into_iter()
        .for_each(|how| settle("t", how));
    lines(
        &broker,
        "dead redrive t --limit 1; group create t late --from now; send t urgent --priority 9 --tag g --prop p=1",
    );
    lines(
        &broker,
        &format!("send t {}; topic set t --compression lz4; send t {}", "z".repeat(500), "l".repeat(500)),
    );
    lines(&broker, &format!("topic set t --compression none; send t {}", "b".repeat(5000)));
    lines(
        &broker,
        "send t scheduled --key s --delay 3650d; send t held --key h --hold; send t fired --delay 1ms",
    );
    lines(&broker, "send t cancelled --key c --hold; cancel --topic t --key c");
    lines(&broker, "token create mailer --send t --pop t* --out mailer.toml");
    broker.stats_when("t", |stats| stats.scheduled == 1).await?;
    // A gap, which lies behind a message that waits for its retry.
    let finished = vec!["f".repeat(200); 8].join(" ");
    lines(&broker, &format!("topic create thinned --retention 0s; send thinned waiting {finished}"));
    settle("thinned", "nack --delay 30d");
    (0..8).for_each(|_| settle("thinned", "ack"));
    broker.stats_when("thinned", |stats| stats.topic_bytes < 100).await?;
    lines(
        &broker,
        "topic create jobs --retention 3650d; barrier create jobs all --then ended; send jobs answered open --barrier all;
        send jobs bad --key bad --barrier all; barrier close jobs all; drop jobs --key bad --yes",
    );
    settle("jobs", "ack --result 42");
    lines(
        &broker,
        "send jobs edit --key doc --debounce 3000d; schedule set jobs yearly --cron @yearly --zone Europe/Berlin tick;
        schedule pause jobs yearly",
    );
    // Tables from a stop, and after them a commit that only the log has.
    broker.stop()?;
    broker.restart()?;
    lines(&broker, "send t logged");
    broker.process.kill();

    let fixture = fixture("format-2");
    let _ = std::fs::remove_dir_all(&fixture);
    std::fs::create_dir_all(fixture.join("store"))?;
    std::fs::copy(broker.data().join("FORMAT"), fixture.join("FORMAT"))?;
    for path in broker.store_files("")? {
        let name = path.file_name().unwrap().to_str().unwrap();
        if !["LOG", "OPTIONS", "LOCK", "RESERVE"].iter().any(|unneeded| name.starts_with(unneeded)) {
            let mut bytes = std::fs::read(&path)?;
            if name.ends_with(".seg") {
                bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).unwrap().next_multiple_of(4096));
            }
            std::fs::write(fixture.join("store").join(name), bytes)?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_store_of_format_1_opens_whole_and_drains() -> Result<()> {
    is_whole_and_drains(Broker::on_copy_of(POPQ, &fixture("format-1"), "")?).await
}

#[tokio::test]
async fn a_store_of_format_2_opens_whole_and_drains() -> Result<()> {
    let broker = Broker::on_copy_of(POPQ, &fixture("format-2"), "")?;
    lines(&broker, "group create thinned new; group retry-now thinned default");
    assert_eq!(
        field(&lines(&broker, "pop thinned --max 9; pop thinned --max 9 --group new"), "body"),
        ["waiting"; 2]
    );
    assert_eq!(
        lines(&broker, &format!("wait {}", field(&lines(&broker, "find jobs"), "id")[0]))[0]["result"],
        "42"
    );
    assert!(lines(&broker, "send jobs edit --key doc --debounce 3000d")[0]["replaced"].is_string());
    assert_eq!(lines(&broker, "schedule run jobs yearly; schedule list jobs")[1]["zone"], "Europe/Berlin");
    let client = broker.client().await?;
    assert_eq!(drain(&client, "jobs").await?, ["open", "tick"]);
    let counts: Value = serde_json::from_str(&field(&lines(&broker, "pop ended --wait 30s"), "body")[0])?;
    assert_eq!([&counts["acked"], &counts["dropped"]], [2, 1]);
    is_whole_and_drains(broker).await
}

/// The broker runs on a copy of a fixture.
pub async fn is_whole_and_drains(mut broker: Broker) -> Result<()> {
    let client = broker.client().await?;
    // Its time may have come by now.
    client.reschedule_by_key("t", "s", NOW).await?;
    let stats = client.stats(Some("t"), Some("default")).await?.remove(0);
    assert_eq!(
        [stats.acked, stats.skipped, stats.dead, stats.retrying, stats.blocked, stats.in_flight, stats.held],
        [1; 7]
    );
    assert_eq!(field(&lines(&broker, "dead list t; dead list trimmed"), "error"), ["bad", "old"]);
    assert_eq!(
        field(&lines(&broker, "find t --prop p=1; find t --key k"), "body"),
        ["urgent", "retrying", "blocked"]
    );
    assert_eq!(lines(&broker, "token list")[0]["pop"], json!(["t*"]));
    assert_eq!(lines(&broker, "send t again --dedup-id d")[0]["duplicate"], true);
    lines(
        &broker,
        "send t again --key done; commit --topic t --key h; group retry-now t default; dead redrive t --all; dead redrive trimmed --all",
    );

    let (z, l, b) = ("z".repeat(500), "l".repeat(500), "b".repeat(5000));
    let expected = [
        "urgent",
        "retrying",
        "returned",
        "redriven",
        &z,
        &l,
        &b,
        "fired",
        "logged",
        "scheduled",
        "held",
        "dead",
    ];
    assert_eq!(drain(&client, "t").await?, expected.map(String::from));
    assert_eq!(drain(&client, "trimmed").await?, ["kept-dead"]);
    assert_eq!(client.stats(Some("t"), Some("default")).await?[0].skipped, 3);
    assert_eq!(lines(&broker, "pop t --group late")[0]["body"], "urgent");
    broker.stop()?;
    assert_eq!(lines(&broker, "verify --data data")[0]["problems"], 0);
    Ok(())
}
