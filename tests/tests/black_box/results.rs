//! The results of jobs, and waiting for them.

use futures_util::future::try_join_all;
use popq_client::{Ending, Job, JobError};

use super::*;

/// Sends one message to `t`, and gives its id.
fn send(broker: &Broker, line: &str) -> String {
    field(&popq(broker, &format!("send t {line} --json")).json(), "id").remove(0)
}

/// Pops one message of `t`, and gives its receipt.
fn lease(broker: &Broker) -> String {
    field(&popq(broker, "pop t --invisible 1h --json").json(), "receipt").remove(0)
}

#[test]
fn a_wait_says_how_each_message_has_ended_and_succeeds_only_if_all_were_acked() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "group create t default --tags mine --json").json();
    let [skipped, acked, dead, dropped, pending, expired, cancelled] = [
        "a",
        "b --tag mine",
        "c --tag mine",
        "d --tag mine",
        "e --tag mine",
        "f --tag mine --ttl 1ms",
        "g --delay 1h",
    ]
    .map(|line| send(&broker, line));
    popq(&broker, &format!("ack {} --result 42 --json", lease(&broker))).json();
    popq(&broker, &format!("reject {} --error broken --json", lease(&broker))).json();
    popq(&broker, &format!("drop t {dropped} --yes --json")).json();
    popq(&broker, &format!("cancel {cancelled} --json")).json();

    let line = json!({"id": acked, "group": "default", "state": "acked", "result": "42", "error": null});
    assert_eq!(popq(&broker, &format!("wait {acked} --json")).json(), [line]);
    assert_eq!(popq(&broker, &format!("show {acked} --json")).json()[0]["groups"][0]["result"], "42");
    for (id, state, error) in [
        (&skipped, "skipped", None),
        (&dead, "dead", Some("broken")),
        (&dropped, "dropped", None),
        (&expired, "expired", None),
        (&cancelled, "cancelled", None),
    ] {
        let ran = popq(&broker, &format!("wait {id} --json"));
        ran.fails(1, "1 message(s) were not acked");
        assert_eq!(
            ran.lines(),
            [json!({"id": id, "group": "default", "state": state, "result": null, "error": error})]
        );
    }
    popq_fed(&broker, "wait -", b"").fails(1, "no ids to wait for");
    let ran = popq_fed(&broker, "wait - --for 50ms --json", format!("{pending}\r\n{acked}\r\n").as_bytes());
    ran.fails(1, "1 message(s) were not acked");
    assert_eq!(field(&ran.lines(), "state"), ["acked", "pending"]);
    popq(&broker, &format!("wait {acked} --group audit")).fails(1, r#""audit""#);
    Ok(())
}

#[tokio::test]
async fn a_result_has_up_to_64_kib_of_any_bytes() -> Result<()> {
    let (broker, client) = start().await?;
    client.send_batch("t", ["large", "binary"]).await?;
    let jobs = client.consumer("t").invisible(LONG).pop(2, NOW).await?;
    assert_eq!(jobs[0].ack_with_result(vec![7_u8; 65_537]).await.unwrap_err().kind(), ErrorKind::Limit);
    assert_eq!(client.wait(jobs[0].id(), NOW).await?.state, Ending::Pending);

    jobs[0].ack_with_result(vec![7_u8; 65_536]).await?;
    assert!(client.wait(jobs[0].id(), NOW).await?.result.unwrap() == vec![7_u8; 65_536]);
    jobs[1].ack_with_result(vec![0xff_u8]).await?;
    assert_eq!(popq(&broker, &format!("wait {} --json", jobs[1].id())).json()[0]["result_base64"], "/w==");
    Ok(())
}

#[test]
fn whoever_may_send_to_the_topic_may_wait() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let id = send(&broker, "a");
    popq(&broker, &format!("ack {} --result secret --json", lease(&broker))).json();
    let wait_as = |name: &str, right: &str| {
        popq(&broker, &format!("token create {name} {right} --out {name}.toml --json")).json();
        popq(&broker, &format!("--profile {name}.toml wait {id} --json"))
    };
    assert_eq!(field(&wait_as("producer", "--send t").json(), "result"), ["secret"]);
    wait_as("neighbour", "--send other").fails(1, r#"token "neighbour" lacks the send right"#);
    wait_as("watcher", "--monitor t").fails(1, r#"token "watcher" lacks the send right"#);
    Ok(())
}

#[tokio::test]
async fn what_a_handler_returns_reaches_the_sender_that_waits() -> Result<()> {
    let (_broker, client) = start().await?;
    let sent = client.send_batch("t", ["21", "no number"]).await?;
    let double = |job: Job| async move {
        let number: u64 = job.json()?;
        Ok::<_, JobError>(json!({"double": 2 * number}))
    };
    let worker = client.worker("t").max_jobs(2).shutdown_on(std::future::pending::<()>());
    let (good, bad, report) = tokio::try_join!(
        client.wait(sent[0].id, LONG),
        client.wait(sent[1].id, LONG),
        worker.run_with_results(double)
    )?;

    assert_eq!((good.state, good.parse_json::<Value>()?), (Ending::Acked, json!({"double": 42})));
    assert_eq!((bad.state, bad.result, report.acked), (Ending::Dead, None, 1));
    assert!(bad.error.unwrap().contains("cannot be decoded"));
    Ok(())
}

#[test]
fn a_command_gives_its_result_in_the_outcome_file() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let ids = [r#"{"result":"text"}"#, r#"{"result":{"pages":[1,2]}}"#, "{}"].map(|body| send(&broker, body));
    assert_eq!(run(&mut work::work(&broker, "--max-jobs 3", r#"cat >"$POPQ_OUTCOME""#), b"").code, 0);

    let results = ids.map(|id| popq(&broker, &format!("wait {id} --json")).json()[0]["result"].clone());
    assert_eq!(results, [json!("text"), json!(r#"{"pages":[1,2]}"#), Value::Null]);
    Ok(())
}

#[tokio::test]
async fn more_waits_than_one_connection_holds_each_get_their_own_result() -> Result<()> {
    const WAITS: usize = popq_protocol::limits::MAX_WAITING_POPS + 100;
    let (broker, client) = start().await?;
    let (sent, worker) = (client.send_batch("t", numbers(WAITS)).await?, broker.client().await?);
    let waits = try_join_all(sent.iter().map(|sent| client.wait(sent.id, LONG)));
    let working = async {
        // Other calls go on meanwhile.
        assert_eq!(client.stats(Some("t"), None).await?[0].ready, WAITS as u64);
        while let jobs = worker.consumer("t").invisible(LONG).pop(500, NOW).await?
            && !jobs.is_empty()
        {
            try_join_all(jobs.iter().map(|job| job.ack_with_result(job.message().body().clone()))).await?;
        }
        Ok::<_, popq_client::Error>(())
    };
    let (outcomes, ()) = tokio::try_join!(waits, working)?;

    for (n, outcome) in outcomes.iter().enumerate() {
        assert_eq!(
            (outcome.id, outcome.state, outcome.parse_json::<usize>()?),
            (sent[n].id, Ending::Acked, n)
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_wait_and_a_result_outlive_a_kill() -> Result<()> {
    let (mut broker, client) = start().await?;
    let sent = client.send_batch("t", ["before", "after"]).await?;
    let (waiter, id) = (client.clone(), sent[1].id);
    let waiting = tokio::spawn(async move { waiter.wait(id, LONG).await });
    client.consumer("t").invisible(LONG).pop(1, NOW).await?[0].ack_with_result("kept").await?;
    broker.restart()?;

    assert_eq!(client.wait(sent[0].id, NOW).await?.result.unwrap(), "kept");
    client.consumer("t").invisible(LONG).pop(1, NOW).await?[0].ack_with_result("awaited").await?;
    assert_eq!(waiting.await??.result.unwrap(), "awaited");
    Ok(())
}
