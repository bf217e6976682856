//! Fair turns, rates and the pauses of keys.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use popq_client::{JobError, Message, PerKey, Rate};
use popq_tests::Cluster;

use super::*;

fn any_key() -> GroupSettings {
    GroupSettings::default().per_key(PerKey::Any)
}

/// Each body's first letter is its key.
async fn send_keyed(client: &Client, bodies: &str) -> Result<()> {
    client
        .send_batch("t", bodies.split(' ').map(|body| Message::new(body.to_owned()).key(&body[..1])))
        .await?;
    Ok(())
}

#[test]
fn the_settings_are_read_back_as_they_were_typed() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let flow = |line: &str| {
        let group = popq(&broker, &format!("group {line} --json")).json().remove(0);
        json!(["fair", "rate", "burst", "key_rate", "key_burst"].map(|field| &group[field]))
    };
    assert_eq!(flow("create t default"), json!([false, null, null, null, null]));
    assert_eq!(
        flow("set t default --fair on --rate 250/s --key-rate 5/m"),
        json!([true, "250/s", 25, "5/m", 1])
    );
    assert_eq!(flow("set t default --rate 1/30s --key-burst 9"), json!([true, "1/30s", 1, "5/m", 9]));
    assert_eq!(
        flow("set t default --fair off --rate none --key-burst default"),
        json!([false, null, null, "5/m", 1])
    );

    popq(&broker, "group set t default --rate 0/s").fails(1, "pause the group");
    popq(&broker, "group set t default --rate 0.5/s").fails(2, "1/30s");
    popq(&broker, "group set t default --burst 3").fails(1, "burst needs a rate");
    popq(&broker, "group pause t default --for 1m").fails(2, "--key");
    Ok(())
}

#[test]
fn commands_say_which_rate_or_pause_a_message_waits_for() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "group create t default --per-key any --key-rate 1/h --json").json();
    let ids =
        ["a", "b"].map(|key| field(&popq(&broker, &format!("send t 1 2 --key {key} --json")).json(), "id"));
    let paused = popq(&broker, "group pause t default --key b --json").json();
    assert_eq!(
        paused,
        [json!({"topic": "t", "group": "default", "key": "b", "paused": true, "paused_until": null})]
    );
    assert_eq!(field(&popq(&broker, "pop t --max 9 --json").json(), "id"), ids[0][..1]);

    let ran = popq(&broker, "pop t");
    ran.fails(0, "1 behind a key that is at its rate");
    ran.fails(0, "2 behind a paused key");
    assert!(popq(&broker, &format!("show {}", ids[0][1])).out.contains("key_rate"));
    assert!(popq(&broker, &format!("show {}", ids[1][0])).out.contains("its key is paused"));
    let of_key =
        |key: &Value| json!(["key", "in_flight", "backlog", "at_rate", "paused"].map(|field| &key[field]));
    let keys = Value::from_iter(popq(&broker, "stats --keys --json").json().iter().map(of_key));
    assert_eq!(keys, json!([["b", 0, 2, false, true], ["a", 1, 1, true, false]]));

    assert_eq!(popq(&broker, "group resume t default --key b --json").json()[0]["paused"], false);
    popq(&broker, "group set t default --key-rate none --rate 1/h --json").json();
    let receipt = field(&popq(&broker, "pop t --max 9 --json").json(), "receipt").remove(0);
    popq(&broker, "pop t").fails(0, "2 ready, but the group is at its rate");
    assert_eq!(popq(&broker, &format!("release {receipt} --pause-key 1h --json")).json()[0]["status"], "ok");
    assert!(popq(&broker, "stats --keys --json").json()[0]["paused_until"].is_string());
    Ok(())
}

#[tokio::test]
async fn a_tenant_that_dumps_a_backlog_starves_no_other() -> Result<()> {
    let (_broker, client) = start().await?;
    client.create_group("t", "default", any_key().fair(true)).await?;
    client.send_batch("t", (0..20_000).map(|_| Message::new("loud").key("loud"))).await?;
    send_keyed(&client, "a b c").await?;
    popq_tests::eventually("all keys are in line", async || {
        Ok((client.deepest_keys("t", "default", 9).await?.len() == 4).then_some(()))
    })
    .await?;

    assert_eq!(texts(&client.consumer("t").pop(6, NOW).await?), ["loud", "a", "b", "c", "loud", "loud"]);
    Ok(())
}

#[tokio::test]
async fn workers_together_keep_to_each_keys_rate_and_release_nothing() -> Result<()> {
    let (broker, client) = start().await?;
    client.create_group("t", "default", any_key().key_rate(Rate::per_second(20)).key_burst(1)).await?;
    send_keyed(&client, &["a b c"; 10].join(" ")).await?;
    let started = Instant::now();
    let work = async || {
        let worker = broker.client().await?.worker("t").concurrency(8).max_jobs(15);
        anyhow::Ok(worker.run(async |_| Ok(())).await?)
    };
    let (first, second) = tokio::try_join!(work(), work())?;

    assert!(started.elapsed() >= 9 * ms(50), "{:?}", started.elapsed());
    assert_eq!((first.acked + second.acked, first.released + second.released), (30, 0));
    Ok(())
}

#[tokio::test]
async fn a_handler_pauses_its_key_while_the_others_go_on() -> Result<()> {
    let (_broker, client) = start().await?;
    send_keyed(&client, "a1 a2 b1 b2").await?;
    let (runs, resumer) = (Arc::new(Mutex::new(Vec::new())), client.clone());
    let seen = runs.clone();
    let handle = move |job: popq_client::Job| {
        let (seen, resumer) = (seen.clone(), resumer.clone());
        async move {
            let run = format!("{}/{}", job.message().text()?, job.attempt());
            let is_first = seen.lock().unwrap().is_empty();
            seen.lock().unwrap().push(run.clone());
            if run == "b2/1" {
                while resumer.stats(Some("t"), None).await?[0].paused_keys == 0 {
                    tokio::time::sleep(ms(5)).await;
                }
                resumer.resume_key("t", "default", "a").await?;
            }
            if is_first { Err(JobError::pause_key(LONG)) } else { Ok(()) }
        }
    };
    let report = client.worker("t").concurrency(1).timeout(LONG).max_jobs(5).run(handle).await?;

    assert_eq!((runs.lock().unwrap().join(" "), report.acked), ("a1/1 b1/1 b2/1 a1/1 a2/1".into(), 4));
    Ok(())
}

#[tokio::test]
async fn rates_and_pauses_outlast_a_failover() -> Result<()> {
    let mut cluster = Cluster::start(POPQ, "").await?;
    let client = cluster.client_builder().connect().await?;
    client
        .create_group("t", "default", any_key().key_rate(Rate::per_hour(1)).rate(Rate::per_hour(1)).burst(2))
        .await?;
    client.pause_key("t", "default", "b", Some(LONG)).await?;
    send_keyed(&client, "a1 a2 b1").await?;
    let consumer = client.consumer("t").invisible(LONG);
    assert_eq!(texts(&consumer.pop(9, NOW).await?), ["a1"]);

    let leader = cluster.leader().await?;
    cluster.nodes[leader].process.kill();
    send_keyed(&client, "c1 d1").await?;
    assert_eq!(texts(&consumer.pop(9, NOW).await?), ["c1"]);
    Ok(())
}

#[test]
fn a_worker_is_not_idle_while_jobs_wait_for_a_rate_or_a_timed_pause() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let acked = || popq(&broker, "stats t --json").json()[0]["acked"].clone();
    popq(&broker, "group create t default --rate 1/300ms --json").json();
    popq(&broker, "send t a b c --key k --json").json();
    popq(&broker, "send t d --key timed --json").json();
    popq(&broker, "send t e --key endless --json").json();
    popq(&broker, "group pause t default --key timed --for 2s --json").json();
    popq(&broker, "group pause t default --key endless --json").json();
    popq(&broker, "work t --exit-when-idle 50ms --json -- true").json();
    assert_eq!(acked(), 4);
    Ok(())
}

#[tokio::test]
async fn a_worker_starts_no_job_of_a_key_that_it_has_paused() -> Result<()> {
    let (_broker, client) = start().await?;
    client.create_group("t", "default", any_key()).await?;
    send_keyed(&client, &format!("{}b", "a ".repeat(400))).await?;
    let started = Arc::new(Mutex::new(0));
    let (counter, last) = (started.clone(), Arc::new(tokio::sync::Notify::new()));
    let done = last.clone();
    let handler = move |job: popq_client::Job| {
        let mut count = counter.lock().unwrap();
        *count += 1;
        let is_refused = *count > 100 && job.body() == "a";
        if job.body() == "b" {
            last.notify_one();
        }
        async move { if is_refused { Err(JobError::pause_key(Duration::from_secs(600))) } else { Ok(()) } }
    };
    client.worker("t").shutdown_on(async move { done.notified().await }).run(handler).await?;
    assert_eq!(*started.lock().unwrap(), 102);
    Ok(())
}
