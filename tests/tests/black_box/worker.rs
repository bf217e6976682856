//! `Worker`, in the test's own process.

use std::sync::{Arc, Mutex};

use anyhow::Context;
use futures_util::TryStreamExt;
use popq_client::{Job, JobError, LeasePolicy, LeaseState, Message, Worker};
use popq_server::TestClient;
use popq_tests::{Relay, Weather, eventually};
use tokio::sync::{Notify, mpsc, oneshot};

use super::*;

async fn client_with(bodies: &[&str], settings: GroupSettings) -> Result<TestClient> {
    let client = popq_server::test_client().await.map_err(anyhow::Error::from_boxed)?;
    client.create_group("t", "default", settings).await?;
    client.send_batch("t", bodies.iter().copied()).await?;
    Ok(client)
}

/// It leaves the test process's signals alone.
fn worker(client: &Client) -> Worker {
    client.worker("t").shutdown_on(std::future::pending::<()>())
}

async fn dead(client: &Client) -> Result<Vec<(String, u32, String)>> {
    let letters = client
        .dead_letters("t")
        .list()
        .map_ok(|letter| (letter.message.text().unwrap().to_owned(), letter.attempts, letter.error));
    Ok(letters.try_collect().await?)
}

fn attempts(count: u32) -> GroupSettings {
    GroupSettings::default().max_attempts(count).backoff(NOW..=NOW)
}

#[tokio::test]
async fn what_a_handler_returns_settles_its_job() -> Result<()> {
    let client = client_with(
        &["ok", "error", "panic", "reject", "json", "hang", "send", "later", "snooze"],
        attempts(2),
    )
    .await?;
    let handler = |job: Job| async move {
        match job.text()? {
            "ok" => {}
            "error" => Err(std::io::Error::other("refused")).context("cannot connect")?,
            "panic" => panic!("at attempt {}", job.attempt()),
            "reject" => return Err(JobError::reject("never")),
            "json" => job.json::<()>().context("in a wrapper")?,
            "hang" => std::future::pending().await,
            "send" => job.send_on_ack("no such name", "x"),
            "later" => return Err(JobError::retry_after(LONG, "not yet")),
            _ => return Err(JobError::snooze(LONG)),
        }
        Ok(())
    };
    let report = worker(&client).concurrency(9).timeout(ms(2000)).max_jobs(13).run(handler).await?;

    assert_eq!((report.acked, report.nacked, report.rejected, report.released, report.lost), (1, 9, 2, 1, 0));
    let expected = [
        ("error", 2, "cannot connect: refused"),
        ("panic", 2, "the handler panicked: at attempt 2"),
        ("reject", 1, "never"),
        ("json", 1, "in a wrapper: the body cannot be decoded: expected value at line 1 column 1"),
        ("hang", 2, "timed out after 2s"),
        ("send", 2, "its ack's messages cannot be sent: the topic name \"no such name\""),
    ];
    let dead = dead(&client).await?;
    assert_eq!(dead.len(), expected.len());
    assert!(
        dead.iter()
            .zip(expected)
            .all(|(dead, (body, attempts, error))| (&*dead.0, dead.1) == (body, attempts)
                && dead.2.starts_with(error)),
        "{dead:?}"
    );
    client.retry_now("t", "default").await?;
    assert_eq!(
        client.consumer("t").pop(9, NOW).await?.iter().map(Delivery::attempt).collect::<Vec<_>>(),
        [2, 1]
    );
    Ok(())
}

#[tokio::test]
async fn one_bad_message_does_not_take_its_batch_with_it() -> Result<()> {
    let client = client_with(&["1", "2", "oops", "3", "13", "4", "-1"], attempts(3)).await?;
    let handler = |jobs: Vec<Job>| async move {
        for job in &jobs {
            match job.json::<i32>()? {
                13 => return Err("unlucky".into()),
                -1 => job.fail(JobError::reject("negative")),
                _ => {}
            }
        }
        Ok(())
    };
    let run = worker(&client).shutdown_on(eventually_counted(&client, 7)).run_batches(10, handler);

    assert_eq!(run.await?.acked, 4);
    assert_eq!(dead(&client).await?.iter().map(|(body, ..)| body).collect::<Vec<_>>(), ["oops", "13", "-1"]);
    Ok(())
}

/// Completes when this many are acked or dead.
fn eventually_counted(client: &Client, count: u64) -> impl Future<Output = ()> + Send + use<> {
    let client = client.clone();
    async move {
        while client
            .stats(Some("t"), None)
            .await
            .unwrap()
            .iter()
            .all(|stats| stats.acked + stats.dead < count)
        {
            tokio::time::sleep(ms(10)).await;
        }
    }
}

#[tokio::test]
async fn leases_are_renewed_while_handlers_block_the_runtime() -> Result<()> {
    let client = client_with(&["a"], attempts(1)).await?;
    let handler = |_| async {
        std::thread::sleep(ms(5000));
        Ok(())
    };
    assert_eq!(worker(&client).invisible(ms(2000)).max_jobs(1).run(handler).await?.acked, 1);
    Ok(())
}

#[tokio::test]
async fn with_slow_jobs_it_holds_no_more_than_it_runs_even_after_fast_ones() -> Result<()> {
    let client = client_with(&[["fast"; 5000], ["slow"; 5000]].concat(), attempts(1)).await?;
    let (started, mut starts) = mpsc::unbounded_channel();
    let handler = move |job: Job| {
        let started = started.clone();
        async move {
            if job.text()? == "slow" {
                started.send(())?;
                std::future::pending::<()>().await;
            }
            Ok(())
        }
    };
    let running = tokio::spawn(worker(&client).concurrency(4).run(handler));
    let stats = async |wanted| {
        Ok(client
            .stats(None, None)
            .await?
            .pop()
            .filter(|stats| (stats.acked, stats.in_flight, stats.ready) == wanted))
    };
    eventually("it holds four", async || stats((5000, 4, 4996)).await).await?;

    // Dropping it gives those back too, and none has used its one attempt.
    running.abort();
    eventually("it holds none", async || stats((5000, 0, 5000)).await).await?;
    assert_eq!(starts.recv_many(&mut Vec::new(), 100).await, 4);
    Ok(())
}

#[tokio::test]
async fn fast_jobs_come_in_batches_from_a_distant_broker_too() -> Result<()> {
    const JOBS: usize = 500;
    let broker = Broker::start(POPQ)?;
    broker.client().await?.send_batch("t", ["a"; JOBS]).await?;
    let relay = Relay::start(&broker.addr).await?;
    relay.set_weather(Weather { delay: ms(60), ..Default::default() });
    let client = broker.client_builder().addr(&relay.addr).connect().await?;
    let (fences, mut seen) = mpsc::unbounded_channel();
    let handler = move |job: Job| std::future::ready(fences.send(job.fence()).map_err(Into::into));
    assert_eq!(worker(&client).max_jobs(JOBS as u64).run(handler).await?.acked, JOBS as u64);

    let pops: std::collections::BTreeSet<_> = std::iter::from_fn(|| seen.try_recv().ok()).collect();
    assert!(pops.len() < JOBS / 4, "{} pops", pops.len());
    Ok(())
}

#[tokio::test]
async fn a_shutdown_waits_out_its_grace_and_then_releases() -> Result<()> {
    let client = client_with(&["finishes", "hangs", "unstarted"], attempts(1)).await?;
    let (all_started, told) = (Arc::new(tokio::sync::Barrier::new(3)), Arc::new(Notify::new()));
    let (barrier, telling) = (all_started.clone(), told.clone());
    let handler = move |job: Job| {
        let (barrier, told) = (barrier.clone(), telling.clone());
        async move {
            barrier.wait().await;
            if job.text()? == "finishes" {
                tokio::time::sleep(ms(1000)).await;
            } else {
                job.cancelled().await;
                told.notify_one();
            }
            Ok(())
        }
    };
    let report = worker(&client)
        .concurrency(2)
        .grace(ms(3000))
        .shutdown_on(async move { all_started.wait().await })
        .run(handler)
        .await?;

    told.notified().await;
    assert_eq!((report.acked, report.released), (1, 1));
    let left = client.consumer("t").pop(9, NOW).await?;
    assert_eq!((texts(&left), left[0].attempt()), (vec!["hangs", "unstarted"], 1));
    Ok(())
}

#[tokio::test]
async fn a_handler_whose_lease_is_lost_is_told_and_cancelled() -> Result<()> {
    let client = client_with(&["a"], attempts(1)).await?;
    let (seen, admin) = (Arc::new(Mutex::new(None)), client.clone());
    let seeing = seen.clone();
    let handler = move |job: Job| {
        let (admin, seen) = (admin.clone(), seeing.clone());
        async move {
            admin.delete_group("t", "default").await?;
            job.lost().await;
            *seen.lock().unwrap() = Some(job.lease());
            std::future::pending().await
        }
    };
    assert_eq!(worker(&client).invisible(ms(2000)).max_jobs(1).run(handler).await?.lost, 1);
    assert_eq!(*seen.lock().unwrap(), Some(LeaseState::Lost));
    Ok(())
}

#[tokio::test]
async fn out_of_reach_a_job_goes_on_in_doubt_unless_the_policy_is_strict() -> Result<()> {
    for (policy, outcome) in [(LeasePolicy::CancelWhenLost, (1, 0)), (LeasePolicy::Strict, (0, 1))] {
        let mut broker = Broker::with_settings(POPQ, "revive_grace = '5m'")?;
        let relay = Relay::start(&broker.addr).await?;
        let client = broker.client_builder().addr(&relay.addr).connect().await?;
        client.send("t", "a").await?;
        let ((jobs, mut job), finish) = (mpsc::unbounded_channel(), Arc::new(Notify::new()));
        let finishing = finish.clone();
        let running = tokio::spawn(worker(&client).invisible(ms(2000)).lease_policy(policy).max_jobs(1).run(
            move |job| {
                let (sent, finish) = (jobs.send(job), finishing.clone());
                async move {
                    finish.notified().await;
                    Ok(sent?)
                }
            },
        ));
        let job: Job = job.recv().await.context("no job")?;
        broker.process.kill();

        eventually("the lease is in doubt", async || Ok((job.lease() == LeaseState::InDoubt).then_some(())))
            .await?;
        match policy {
            LeasePolicy::Strict => job.cancelled().await,
            _ => finish.notify_one(),
        }
        broker.restart()?;
        let report = running.await??;
        assert_eq!((report.acked, report.released), outcome);
    }
    Ok(())
}

#[tokio::test]
async fn a_worker_declares_its_group_and_fails_on_one_that_is_missing() -> Result<()> {
    let client = client_with(&["a"], attempts(1)).await?;
    let done = |_| async { Ok(()) };
    assert_eq!(worker(&client).group("g").run(done).await.unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(worker(&client).concurrency(0).run(done).await.unwrap_err().kind(), ErrorKind::Limit);

    for (max_attempts, acked) in [(5, 1), (7, 0)] {
        let declaring = worker(&client).declare_group("g", attempts(max_attempts)).exit_when_idle(ms(50));
        assert_eq!(declaring.run(done).await?.acked, acked);
        assert_eq!(client.groups("t").await?[1].max_attempts, max_attempts.into());
    }
    Ok(())
}

#[tokio::test]
async fn what_a_handler_sends_carries_its_trace_on() -> Result<()> {
    let client = client_with(&[], attempts(1)).await?;
    let parent = format!("00-{}-{}-01", "a".repeat(32), "b".repeat(16));
    client.send("t", Message::json(&[1, 2])?.traceparent(&parent)).await?;
    let ((stop, stopped), sender) = (oneshot::channel::<()>(), client.clone());
    let handler = move |job: Job| {
        let sender = sender.clone();
        async move {
            sender.send("out", "direct").await?;
            job.send_on_ack("out", Message::json(&job.json::<Vec<u8>>()?.len())?);
            Ok(())
        }
    };
    client.worker("t").shutdown_on(stopped).max_jobs(1).run(handler).await?;
    drop(stop);

    let sent = client.consumer("out").pop(9, NOW).await?;
    assert_eq!(texts(&sent), ["direct", "2"]);
    assert!(sent.iter().all(|sent| sent.message().properties()["traceparent"] == parent));
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn handlers_that_block_run_side_by_side() -> Result<()> {
    let (_broker, client) = start().await?;
    client.send_batch("t", numbers(3)).await?;
    let all_here = std::sync::Arc::new(std::sync::Barrier::new(3));
    let worker = client.worker("t").concurrency(3).max_jobs(3).run(move |_| {
        all_here.wait();
        async { Ok(()) }
    });

    assert_eq!(worker.await?.acked, 3);
    Ok(())
}

#[tokio::test]
async fn a_job_that_was_given_back_is_not_held_and_is_cancelled() -> Result<()> {
    let (_broker, client) = start().await?;
    client.send("t", "a").await?;
    let (jobs, mut started) = tokio::sync::mpsc::unbounded_channel();
    let worker = client.worker("t").invisible(LONG).timeout(ms(10)).max_jobs(1).run(move |job| {
        jobs.send(job).unwrap();
        std::future::pending()
    });
    assert_eq!(worker.await?.nacked, 1);

    let job = started.recv().await.unwrap();
    assert_eq!((job.lease(), job.is_cancelled()), (popq_client::LeaseState::Lost, true));
    Ok(())
}

#[tokio::test]
async fn a_suspect_does_not_idle_a_worker_for_as_long_as_its_longest_job() -> Result<()> {
    let (broker, client) = start().await?;
    client.create_group("t", "default", GroupSettings::default().max_attempts(2)).await?;
    client.send_batch("t", ["suspect", "long"]).await?;
    client.consumer("t").invisible(ms(100)).pop(1, NOW).await?;
    broker.stats_when("t", |stats| stats.revived == 1).await?;
    let worker =
        client.worker("t").concurrency(4).invisible(ms(2000)).run(|job| async move {
            if job.text()? == "long" { std::future::pending().await } else { Ok(()) }
        });
    let _worker = tokio::spawn(worker);
    broker.stats_when("t", |stats| stats.ready == 0).await?;
    client.send("t", "fresh").await?;

    assert_eq!(broker.stats_when("t", |stats| stats.acked == 1).await?.dead, 0);
    Ok(())
}

#[tokio::test]
async fn a_worker_keeps_a_pop_in_memory_only_until_its_last_job_is_settled() -> Result<()> {
    let client = client_with(&["quick", "slow"], GroupSettings::default()).await?;
    let ((bodies, mut started), go_on) = (mpsc::unbounded_channel(), Arc::new(Notify::new()));
    let waiting = go_on.clone();
    let _worker = tokio::spawn(worker(&client).concurrency(2).run(move |job| {
        let (bodies, go_on) = (bodies.clone(), waiting.clone());
        async move {
            if job.text()? == "slow" {
                bodies.send(job.body().clone())?;
                go_on.notified().await;
            }
            Ok(())
        }
    }));
    let body = started.recv().await.context("the worker has ended")?;
    assert!(!body.is_unique());
    go_on.notify_one();
    eventually("the pop is freed", async || Ok(body.is_unique().then_some(()))).await
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "reads /proc")]
async fn all_workers_of_a_process_share_one_thread() -> Result<()> {
    let (broker, client) = start().await?;
    let _workers: tokio::task::JoinSet<_> = (0..20).map(|_| worker(&client).run(async |_| Ok(()))).collect();
    broker.stats_when("t", |stats| stats.waiting == 20).await?;
    let names = std::fs::read_dir("/proc/self/task")?.flatten();
    let names = names.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    assert_eq!(names.filter(|name| name.starts_with("popq-worker")).count(), 1);
    Ok(())
}
