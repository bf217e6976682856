//! Ending messages that are not to run.

use popq_client::{Job, JobError, Message};
use tokio::sync::Notify;

use super::*;

#[tokio::test]
async fn the_bad_jobs_are_dropped_for_one_group_and_stay_so_after_a_kill() -> Result<()> {
    let (mut broker, client) = start().await?;
    for group in ["default", "audit"] {
        client.create_group("t", group, GroupSettings::default()).await?;
    }
    let job = |n: usize| {
        Message::new(n.to_string()).property("version", if n.is_multiple_of(6) { "6" } else { "7" })
    };
    let sent = client.send_batch("t", (0..12_000).map(job)).await?;
    let bad = sent.iter().enumerate().filter(|(n, _)| !n.is_multiple_of(6));
    let bad = Vec::from_iter(bad.map(|(_, sent)| sent.id.to_string()));

    for (flag, status) in [("--dry-run", "would_drop"), ("--yes", "ok")] {
        let lines = popq(&broker, &format!("drop t --filter version=7 {flag} --json")).json();
        assert!(field(&lines, "id") == bad && lines.iter().all(|line| line["status"] == status), "{flag}");
    }
    broker.restart()?;
    let counts = |group: &str| {
        let stats = popq(&broker, &format!("stats t --group {group} --json")).json().remove(0);
        json!(["ready", "dropped", "skipped"].map(|name| &stats[name]))
    };
    assert_eq!([counts("default"), counts("audit")], [json!([2000, 10_000, 0]), json!([12_000, 0, 0])]);
    assert!(drain(&broker.client().await?, "t").await? == Vec::from_iter(numbers(12_000).step_by(6)));
    Ok(())
}

#[tokio::test]
async fn a_drop_that_was_counted_first_leaves_what_is_sent_meanwhile() -> Result<()> {
    let (_broker, client) = start().await?;
    client.send_batch("t", ["a", "b"]).await?;
    let mut choice = client.drop_messages("t");
    assert_eq!(choice.count_and_pin().await?, 2);
    client.send_batch("t", [Message::new("c"), Message::new("d").delay(LONG)]).await?;
    assert_eq!(choice.run(|_| {}).await?, 2);
    assert_eq!(drain(&client, "t").await?, ["c"]);
    Ok(())
}

#[test]
fn messages_are_chosen_by_id_key_tag_or_property_and_scheduled_ones_too() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let [acked, plain, keyed, tagged, marked, later, rest] =
        ["a", "b", "c --key k", "d --tag g", "e --prop p=1", "f --key late --delay 1h", "g"]
            .map(|line| field(&popq(&broker, &format!("send t {line} --json")).json(), "id").remove(0));
    popq(&broker, "pop t --ack --json").json();

    let ran = popq(&broker, &format!("drop t {plain} {acked} --yes --json"));
    ran.fails(1, "1 of the ids given");
    assert_eq!(
        ran.lines(),
        [json!({"id": plain, "status": "ok"}), json!({"id": acked, "status": "not_found"})]
    );
    for (flag, id) in [
        ("--key k", keyed),
        ("--tag g", tagged),
        ("--prop p=1", marked),
        ("--key late", later),
        ("--all", rest),
    ] {
        assert_eq!(
            field(&popq(&broker, &format!("drop t {flag} --yes --json")).json(), "id"),
            [id],
            "{flag}"
        );
    }
    let stats = popq(&broker, "stats --json").json().remove(0);
    assert_eq!(
        json!(["ready", "scheduled", "acked", "dropped"].map(|name| &stats[name])),
        json!([0, 0, 1, 6])
    );
    assert_eq!(popq(&broker, &format!("show {plain} --json")).json()[0]["groups"][0]["state"], "dropped");
    assert_eq!(popq(&broker, "pop t --json").json(), [] as [Value; 0]);
    Ok(())
}

#[test]
fn a_slip_or_a_token_that_does_not_manage_the_topic_drops_nothing() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "send t a --prop version=7 --json").json();
    popq(&broker, "token create app --send t --pop t --out app.toml --json").json();
    popq(&broker, "drop t --all").fails(2, "add --yes");
    popq(&broker, "drop t --yes").fails(2, "--all");
    popq(&broker, "drop t --all --key k --yes").fails(2, "--key");
    popq(&broker, "drop t --filter= --yes").fails(2, "it is empty");
    popq(&broker, "drop t --filter version> --yes").fails(1, "position 9");
    popq(&broker, "drop t --group audit --all --yes").fails(1, r#""audit""#);
    popq(&broker, "drop missing --all --yes").fails(1, r#""missing""#);
    popq(&broker, "--profile app.toml drop t --all --yes").fails(1, "lacks the manage right");
    // The second gets an empty standard input.
    for choice in ["--filter verison=7", "-"] {
        assert_eq!(popq(&broker, &format!("drop t {choice} --yes --json")).json(), [] as [Value; 0]);
    }
    assert_eq!(field(&popq(&broker, "pop t --json").json(), "body"), ["a"]);
    Ok(())
}

#[tokio::test]
async fn a_dropped_jobs_key_stays_busy_until_its_worker_has_learnt_of_it() -> Result<()> {
    let (_broker, client) = start().await?;
    client.send_batch("t", ["first", "second"].map(|body| Message::new(body).key("k"))).await?;
    let consumer = client.consumer("t").invisible(LONG);
    let running = consumer.pop(9, NOW).await?.remove(0);
    assert_eq!(client.drop_messages("t").ids([running.id()]).run(|_| {}).await?, 1);
    assert!(consumer.pop(9, NOW).await?.is_empty());

    assert_eq!(running.extend(LONG).await?, Settled::LeaseLost);
    assert_eq!(texts(&consumer.pop(9, NOW).await?), ["second"]);
    Ok(())
}

#[tokio::test]
async fn a_drop_stops_a_running_command_and_its_children() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let (_worker, output) = work::work_with_a_grandchild(&broker, "--max-jobs 1 --invisible 2s").await?;
    assert_eq!(field(&popq(&broker, "drop t --all --yes --json").json(), "status"), ["ok"]);
    work::all_gone(output).await?;
    broker
        .stats_when("t", |stats| {
            (stats.dropped, stats.in_flight, stats.ready, stats.retrying) == (1, 0, 0, 0)
        })
        .await
        .map(drop)
}

#[tokio::test]
async fn a_drop_stops_a_running_handler() -> Result<()> {
    static STARTED: Notify = Notify::const_new();
    let (broker, client) = start().await?;
    client.send("t", "export").await?;
    let worker = client.worker("t").invisible(ms(2000)).timeout(LONG).max_jobs(1);
    let working = worker.shutdown_on(std::future::pending::<()>()).run(|_: Job| {
        STARTED.notify_one();
        std::future::pending::<Result<(), JobError>>()
    });
    let dropping = async {
        STARTED.notified().await;
        client.drop_messages("t").run(|_| {}).await
    };
    let (report, dropped) = tokio::try_join!(working, dropping)?;

    assert_eq!((dropped, report.lost, report.acked, report.nacked), (1, 1, 0, 0));
    broker.stats_when("t", |stats| (stats.dropped, stats.in_flight, stats.ready) == (1, 0, 0)).await.map(drop)
}
