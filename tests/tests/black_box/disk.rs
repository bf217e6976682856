//! Giving space back, and a disk that is full.

use popq_tests::eventually;

use super::*;

const MIB: u64 = 1 << 20;

#[tokio::test]
async fn retention_gives_space_back_though_another_topic_shares_the_files() -> Result<()> {
    let (broker, client) = start().await?;
    client.create_topic("t", TopicSettings::default().retention(ms(1))).await?;
    let (passing, staying) = (random_bodies(1000, 1000), random_bodies(2, 5000));
    for _ in 0..100 {
        client
            .send_batch(
                "t",
                passing.iter().enumerate().map(|(n, body)| {
                    popq_client::Message::new(body.clone())
                        .key(rand::random::<u64>().to_string() + &n.to_string())
                }),
            )
            .await?;
        client.send_batch("stays", staying.clone()).await?;
    }
    assert!(broker.store_bytes()? > 95 * MIB);
    assert_eq!(drain(&client, "t").await?.len(), 100_000);

    eventually("the space is back", async || Ok((broker.store_bytes()? < 6 * MIB).then_some(()))).await?;
    assert_eq!(drain(&client, "stays").await?.len(), 200);
    Ok(())
}

#[tokio::test]
async fn a_worker_whose_output_has_no_room_gives_its_job_back() -> Result<()> {
    let (_broker, client) = start().await?;
    client.create_topic("out", TopicSettings::default().max_bytes(1)).await?;
    client.send("t", "a").await?;
    let report = client.worker("t").max_jobs(1).run(|job| async move {
        job.send_on_ack("out", "b");
        Ok(())
    });
    assert_eq!(report.await?.released, 1);

    client.retry_now("t", "default").await?;
    assert_eq!(client.consumer("t").pop(1, NOW).await?[0].attempt(), 1);
    Ok(())
}

#[tokio::test]
async fn a_job_that_waits_for_its_retry_keeps_only_its_own_room() -> Result<()> {
    let (mut broker, client) = start().await?;
    client.create_topic("t", TopicSettings::default().max_bytes(MIB)).await?;
    let (consumer, mut waiting) = (client.consumer("t"), Vec::new());
    // Ten times the topic's size passes through it, and a job of every tenth batch stays.
    for round in 0..100 {
        client.send_batch("t", random_bodies(100, 1000)).await?;
        let mut batch = consumer.pop(100, NOW).await?;
        if round % 10 == 0 {
            let job = batch.remove(round);
            job.release_after(Duration::from_secs(3600)).await?;
            waiting.push(job.message().body().clone());
        }
        client.ack(batch.iter().map(popq_client::Delivery::receipt)).await?;
    }
    broker.restart()?;
    client.retry_now("t", "default").await?;
    assert_eq!(drain(&client, "t").await?, waiting);
    broker.stop()?;
    assert!(broker.popq().arg("verify").arg("--data").arg(broker.data()).output()?.status.success());
    Ok(())
}

/// Runs the calling test again in a mount namespace of its own, where the temporary folder is what `mount` makes of
/// these arguments. Says whether this is that second run, which does the work.
pub fn is_on_own_disk(mount: &str) -> Result<bool> {
    if std::env::var_os("POPQ_OWN_DISK").is_some() {
        return Ok(true);
    }
    let folder = tempfile::tempdir()?;
    let on_own_disk = |command: &[&std::ffi::OsStr]| {
        Command::new("unshare")
            .args(["-rm", "sh", "-c", &format!(r#"mount {mount} none "$TMPDIR" && exec "$@""#), "sh"])
            .args(command)
            .env("TMPDIR", folder.path())
            .env("POPQ_OWN_DISK", "1")
            .output()
    };
    let needs =
        "this test needs `unshare -rm` to mount a file system; CONTRIBUTING.md says how to allow that";
    let tried = on_own_disk(&["true".as_ref()]).expect(needs);
    assert!(tried.status.success(), "{needs}: {}", String::from_utf8_lossy(&tried.stderr));
    let (program, test) = (std::env::current_exe()?, std::thread::current());
    let ran = on_own_disk(&[
        program.as_ref(),
        "--exact".as_ref(),
        test.name().unwrap().as_ref(),
        "--test-threads=2".as_ref(),
    ])?;
    let (out, err) = (String::from_utf8(ran.stdout)?, String::from_utf8(ran.stderr)?);
    assert!(ran.status.success() && out.contains("1 passed"), "{out}{err}");
    Ok(false)
}

/// ramfs has neither direct I/O nor preallocation.
#[tokio::test]
async fn it_runs_on_a_file_system_without_direct_io() -> Result<()> {
    if is_on_own_disk("-t ramfs")? {
        let ((mut broker, client), bodies) = (start().await?, random_bodies(100, 50_000));
        for batch in bodies.chunks(10) {
            client.send_batch("t", batch.to_vec()).await?;
        }
        broker.restart()?;
        assert!(drain(&client, "t").await? == bodies);
    }
    Ok(())
}

#[tokio::test]
async fn a_full_disk_takes_as_much_again_as_was_acked_though_another_topic_lies_between() -> Result<()> {
    if !is_on_own_disk("-t tmpfs -o size=128m")? {
        return Ok(());
    }
    let broker = Broker::start(POPQ)?;
    let (client, bodies) =
        (broker.client_builder().call_timeout(LONG).connect().await?, random_bodies(30, 5000));
    let send = async |topic, count: usize| match client.send_batch(topic, bodies[..count].to_vec()).await {
        Ok(sent) => Ok(sent.len()),
        Err(error) if error.kind() == ErrorKind::NoRoom => Ok(0),
        Err(error) => Err(error),
    };
    let (mut larger, mut smaller, mut again) = (0, 0, 0);
    while let count @ 1.. = send("larger", 30).await? {
        (larger, smaller) = (larger + count, smaller + send("smaller", 10).await?);
    }
    assert!(larger > 10_000 && drain(&client, "larger").await?.len() == larger, "{larger}");
    eventually("as much is taken again", async || {
        while let count @ 1.. = send("larger", 30).await? {
            again += count;
        }
        Ok((again > larger * 9 / 10).then_some(()))
    })
    .await?;
    let kept = drain(&client, "smaller").await?;
    assert!(kept.len() == smaller && kept.chunks(10).all(|batch| batch == &bodies[..10]));
    Ok(())
}

#[tokio::test]
async fn on_a_full_disk_sends_are_refused_and_resume_and_nothing_is_lost() -> Result<()> {
    if !is_on_own_disk("-t tmpfs -o size=96m")? {
        return Ok(());
    }
    let broker = Broker::start(POPQ)?;
    let (client, bodies) =
        (broker.client_builder().call_timeout(LONG).connect().await?, random_bodies(100, 1000));
    let send = async || match client.send_batch("t", bodies.clone()).await {
        Ok(sent) => Ok(Some(sent.len())),
        Err(error) if error.kind() == ErrorKind::NoRoom && error.to_string().contains("disk") => Ok(None),
        Err(error) => Err(anyhow::Error::from(error)),
    };
    // Three times what the disk holds passes through it.
    for round in 0..6 {
        let mut sent = 0;
        while sent < 30_000 {
            sent += eventually("there is room", send).await?;
        }
        while let Some(count) = send().await? {
            sent += count;
        }
        // Something else takes the rest of it too.
        let other = broker.dir().join("other");
        if round == 5 {
            std::fs::write(&other, vec![0; 96 * MIB as usize]).unwrap_err();
        }
        let drained = drain(&client, "t").await?;
        assert!(drained.len() == sent && drained.chunks(100).all(|batch| batch == bodies));
        let _ = std::fs::remove_file(other);
    }
    eventually("there is room", send).await.map(drop)
}
