//! Messages that the broker sends again and again.

use std::time::SystemTime;

use popq_client::{Schedule, ScheduleInfo};
use popq_tests::{Cluster, eventually};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// Sets the schedule `s` of topic `t`, and gives its first due time.
async fn each_second(client: &Client) -> Result<SystemTime> {
    let schedule = Schedule::every(SECOND).allow_overlap(true);
    Ok(client.set_schedule("t", "s", schedule, "tick").await?.next_at.unwrap())
}

async fn schedule_when(client: &Client, wanted: impl Fn(&ScheduleInfo) -> bool) -> Result<ScheduleInfo> {
    let check = async || Ok(client.schedules(Some("t")).await?.pop().filter(&wanted));
    eventually("the schedule is as wanted", check).await
}

/// Waits until the schedule has run once more than it has now.
async fn one_more_run(client: &Client) -> Result<ScheduleInfo> {
    let before = schedule_when(client, |_| true).await?.runs;
    schedule_when(client, |info| info.runs > before).await
}

/// Pauses the schedule. Each second from `first` on must have sent one message, or be counted as missed.
async fn assert_each_time_once(client: &Client, first: SystemTime) -> Result<()> {
    let (info, mut due_ms) = (client.pause_schedule("t", "s").await?, Vec::new());
    for delivery in client.consumer("t").pop(1000, NOW).await? {
        let properties = delivery.message().properties();
        assert_eq!(properties["popq.schedule"], "s");
        let due_at = humantime::parse_rfc3339(&properties["popq.due_at"])?;
        due_ms.push(due_at.duration_since(first)?.as_millis() as u64);
    }
    assert!(due_ms.is_sorted_by(|a, b| a < b) && due_ms.iter().all(|due| due % 1000 == 0), "{due_ms:?}");
    assert_eq!((due_ms.len() as u64, info.skipped), (info.runs, 0));
    assert_eq!(due_ms.last().unwrap() / 1000 + 1, info.runs + info.missed, "{due_ms:?} {info:?}");
    Ok(())
}

#[test]
fn a_schedule_is_set_run_paused_resumed_and_deleted() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let schedule = |line: &str| popq(&broker, &format!("schedule {line} --json")).json().remove(0);
    let line = "set t hourly --every 1h report --key k --tag g --prop a=1 --priority 3";
    let set = schedule(line);
    let expected = json!({
        "topic": "t", "schedule": "hourly", "cron": null, "zone": null, "every_ms": 3_600_000, "overlap": "skip",
        "paused": false, "next_at": set["next_at"].as_str().unwrap(), "last_at": null, "last_id": null,
        "runs": 0, "skipped": 0, "missed": 0,
    });
    assert_eq!(set, expected);
    assert_eq!([schedule(line), schedule("list"), schedule("list t")], [0; 3].map(|_| expected.clone()));
    assert_eq!(schedule("next t hourly --count 1"), json!({"at": set["next_at"]}));

    let ran = schedule("run t hourly");
    assert_eq!((&ran["runs"], &ran["next_at"]), (&json!(1), &set["next_at"]));
    let popped = popq(&broker, "pop t --json").json().remove(0);
    assert_eq!(
        json!(["id", "body", "key", "tag", "priority", "properties"].map(|name| &popped[name])),
        json!([ran["last_id"], "report", "k", "g", 3, {"a": "1", "popq.schedule": "hourly", "popq.due_at": ran["last_at"]}])
    );

    let paused = schedule("pause t hourly");
    assert_eq!((&paused["paused"], &paused["next_at"]), (&json!(true), &Value::Null));
    assert_eq!(schedule(line), paused, "a deploy must not undo a pause");
    let resumed = schedule("resume t hourly");
    assert!(resumed["paused"] == false && resumed["next_at"].is_string(), "{resumed}");
    assert_eq!(schedule("delete t hourly")["deleted"], true);
    popq(&broker, "schedule run t hourly").fails(1, r#"topic "t" has no schedule "hourly""#);
    Ok(())
}

#[test]
fn a_schedule_that_cannot_run_is_refused_with_the_cause() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let set =
        |flags: &[&str]| run(broker.popq().args(["schedule", "set", "t", "s", "body"]).args(flags), b"");
    set(&["--cron", "30 2 * *"]).fails(1, "five fields");
    set(&["--cron", "61 2 * * *"]).fails(1, r#""61 2 * * *" is not valid"#);
    set(&["--cron", "0 0 30 2 *"]).fails(1, "is never due");
    set(&["--cron", "@daily", "--zone", "Europe/Berln"]).fails(1, r#"no time zone "Europe/Berln""#);
    set(&["--every", "999ms"]).fails(1, "at least 1s");
    set(&["--every", "1h", "--zone", "UTC"]).fails(2, "--zone");
    set(&["--every", "1h", "--cron", "@daily"]).fails(2, "--cron");
    set(&[]).fails(2, "--every");
    popq_fed(&broker, "schedule set t s --every 1h --file -", &vec![b'x'; 65_537]).fails(1, "65536");
    assert_eq!(popq(&broker, "topic list --json").json(), [] as [Value; 0]);
    Ok(())
}

#[test]
fn a_nightly_run_comes_once_on_both_days_that_berlins_clocks_change_with_no_zone_files() -> Result<()> {
    let (mut broker, no_zones) = (Broker::start(POPQ)?, tempfile::tempdir()?);
    broker.restart_with(|command| _ = command.env("TZDIR", no_zones.path()))?;
    let set = "schedule set t nightly report --zone Europe/Berlin --json --cron";
    let set = run(broker.popq().args(set.split(' ')).arg("30 2 * * *"), b"").json();
    assert_eq!([field(&set, "cron"), field(&set, "zone")], [["30 2 * * *"], ["Europe/Berlin"]]);

    let runs = |from: &str| {
        field(&popq(&broker, &format!("schedule next t nightly --from {from} --count 3 --json")).json(), "at")
    };
    // On the 28th there is no 02:30, and the gap ends at 03:00.
    assert_eq!(
        runs("2027-03-27T00:00:00Z"),
        ["2027-03-27T01:30:00.000Z", "2027-03-28T01:00:00.000Z", "2027-03-29T00:30:00.000Z"]
    );
    // On the 31st there are two.
    assert_eq!(
        runs("2027-10-30T00:00:00Z"),
        ["2027-10-30T00:30:00.000Z", "2027-10-31T00:30:00.000Z", "2027-11-01T01:30:00.000Z"]
    );
    Ok(())
}

#[tokio::test]
async fn a_run_is_left_out_while_the_last_ones_message_is_unfinished() -> Result<()> {
    let (_broker, client) = start().await?;
    client.set_schedule("t", "s", Schedule::every(SECOND), "tick").await?;
    let running = client.consumer("t").invisible(LONG).pop(9, LONG).await?;
    assert_eq!(schedule_when(&client, |info| info.skipped > 0).await?.runs, 1);

    running[0].ack().await?;
    assert_eq!(texts(&client.consumer("t").pop(9, LONG).await?), ["tick"]);
    Ok(())
}

#[tokio::test]
async fn the_times_that_pass_after_a_kill_make_one_run_and_the_rest_are_missed() -> Result<()> {
    let (mut broker, client) = start().await?;
    let first = each_second(&client).await?;
    schedule_when(&client, |info| info.runs > 0).await?;
    broker.process.kill();
    // Two due times pass.
    tokio::time::sleep(ms(2100)).await;
    broker.restart()?;

    let client = broker.client().await?;
    schedule_when(&client, |info| info.runs > 1 && info.missed > 0).await?;
    assert_each_time_once(&client, first).await
}

#[tokio::test]
async fn each_due_time_sends_one_message_through_a_failover() -> Result<()> {
    let mut cluster = Cluster::start(POPQ, "").await?;
    let client = cluster.client_builder().connect().await?;
    let first = each_second(&client).await?;
    let leader = cluster.leader().await?;
    schedule_when(&client, |info| info.runs > 0).await?;
    cluster.nodes[leader].process.kill();

    one_more_run(&client).await?;
    assert_each_time_once(&client, first).await
}

#[tokio::test]
async fn a_schedule_goes_on_in_a_backup_and_in_a_salvaged_store() -> Result<()> {
    let (mut broker, client) = start().await?;
    let (first, bodies) = (each_second(&client).await?, random_bodies(20, 100));
    client.backup(broker.dir().join("backup")).await?;
    for body in &bodies {
        client.send("other", body.clone()).await?;
    }
    broker.process.kill();
    damage::flip_in(&broker, ".seg", &bodies[10])?;
    popq(&broker, "verify --data data --salvage new").fails(1, "popq serve --data new");

    for folder in ["backup", "new"] {
        let copy = Broker::on_copy_of(POPQ, &broker.dir().join(folder), "")?;
        let client = copy.client().await?;
        assert_eq!(one_more_run(&client).await?.message.unwrap().text()?, "tick");
        assert_each_time_once(&client, first).await?;
    }
    Ok(())
}

#[test]
fn only_a_token_that_manages_the_topic_changes_its_schedules() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "token create ops --manage t --out ops.toml --json").json();
    popq(&broker, "token create app --send t --pop t --out app.toml --json").json();
    popq(&broker, "schedule set other hidden --every 1h x --json").json();
    popq(&broker, "--profile ops.toml schedule set t s --every 1h x --json").json();

    let as_app = |line: &str| popq(&broker, &format!("--profile app.toml schedule {line}"));
    assert_eq!(field(&as_app("list --json").json(), "schedule"), ["s"]);
    for line in ["set t s --every 1s x", "pause t s", "resume t s", "run t s", "delete t s"] {
        as_app(line).fails(1, r#"token "app" lacks the manage right on topic "t""#);
    }
    Ok(())
}
