//! Files that are damaged, cut short or deleted: nothing is served damaged or dropped in silence.

use std::{
    fs,
    path::{Path, PathBuf},
};

use super::*;

/// A broker that was killed with 200 commits of one message each in its log, and none in its tables.
async fn killed(size: usize) -> Result<(Broker, Vec<Vec<u8>>)> {
    let ((mut broker, client), bodies) = (start().await?, random_bodies(200, size));
    for body in &bodies {
        client.send("t", body.clone()).await?;
    }
    broker.process.kill();
    Ok((broker, bodies))
}

/// Gives the last of the files that hold `body`, its bytes, and where in them the body starts.
fn find_in(broker: &Broker, ending: &str, body: &[u8]) -> Result<(PathBuf, Vec<u8>, usize)> {
    for path in broker.store_files(ending)?.into_iter().rev() {
        let bytes = fs::read(&path)?;
        if let Some(at) = bytes.windows(body.len().min(16)).position(|part| body.starts_with(part)) {
            return Ok((path, bytes, at));
        }
    }
    anyhow::bail!("no {ending} file holds the body")
}

/// Flips a bit of `body` in the file that holds it, and names that file.
pub fn flip_in(broker: &Broker, ending: &str, body: &[u8]) -> Result<PathBuf> {
    let (path, mut bytes, at) = find_in(broker, ending, body)?;
    bytes[at] ^= 1;
    Ok(fs::write(&path, bytes).map(|()| path)?)
}

fn name(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

fn cut(path: &Path, length: impl Fn(u64) -> u64) -> Result<()> {
    Ok(fs::File::options().write(true).open(path)?.set_len(length(path.metadata()?.len()))?)
}

fn is_refused_untouched(broker: &Broker, cause: &str) -> Result<()> {
    let files = || -> Result<Vec<_>> {
        broker
            .store_files("")?
            .into_iter()
            .filter(|path| !path.ends_with("RESERVE"))
            .map(|path| Ok((fs::read(&path)?, path)))
            .collect()
    };
    let before = files()?;
    let refused = popq(broker, "serve --data data --listen 127.0.0.1:0");
    refused.fails(1, cause);
    refused.fails(1, "popq verify");
    popq(broker, "verify --data data").fails(1, "the store is damaged");
    assert!(before == files()?, "the evidence was changed");
    Ok(())
}

/// What a broker on the salvaged folder delivers.
async fn salvaged(broker: &Broker) -> Result<Vec<popq_client::Bytes>> {
    popq(broker, "verify --data data --salvage new").fails(1, "popq serve --data new");
    popq(broker, "verify --data new --json").json();
    let new = Broker::on_copy_of(POPQ, &broker.dir().join("new"), "")?;
    drain(&new.client().await?, "t").await
}

#[tokio::test]
async fn a_log_with_a_flipped_bit_is_refused_and_salvaged_up_to_there() -> Result<()> {
    for damaged in [100, 199] {
        let (broker, bodies) = killed(100).await?;
        let log = flip_in(&broker, ".seg", &bodies[damaged])?;
        is_refused_untouched(&broker, name(&log))?;
        assert!(salvaged(&broker).await? == bodies[..damaged]);
    }
    Ok(())
}

#[tokio::test]
async fn a_log_that_is_cut_short_or_deleted_is_refused() -> Result<()> {
    let (broker, bodies) = killed(100).await?;
    let (log, _, at) = find_in(&broker, ".seg", &bodies[199])?;
    cut(&log, |_| at as u64)?;
    is_refused_untouched(&broker, "commits 200 to 200 were confirmed and are missing")?;
    assert!(salvaged(&broker).await? == bodies[..199]);

    fs::remove_file(log)?;
    is_refused_untouched(&broker, "commits 1 to 200")
}

#[tokio::test]
async fn an_older_segment_that_is_cut_short_or_deleted_is_refused_though_the_newest_is_whole() -> Result<()> {
    // After a kill the segment is to be replayed. After a stop the tables only refer to it.
    for is_killed in [true, false] {
        let (mut broker, client) = start().await?;
        while broker.store_files(".seg")?.len() < 2 {
            client.send_batch("t", random_bodies(1, 100_000)).await?;
        }
        client.send("t", "last").await?;
        if is_killed {
            broker.process.kill()
        } else {
            broker.stop()?
        }
        let log = broker.store_files(".seg")?.remove(0);

        cut(&log, |length| length / 2)?;
        is_refused_untouched(&broker, name(&log))?;
        fs::remove_file(&log)?;
        is_refused_untouched(&broker, name(&log))?;
        if !is_killed {
            assert_eq!(salvaged(&broker).await?.last().unwrap(), "last");
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_torn_last_write_that_nobody_was_told_of_opens_by_itself() -> Result<()> {
    let (mut broker, client) = start().await?;
    let side_file = broker.data().join("store/CONFIRMED");
    client.send("t", "confirmed").await?;
    let confirmed = fs::read(&side_file)?;
    client.send("t", "torn").await?;
    broker.process.kill();
    // As if the power had failed in the middle of that write.
    let (log, mut bytes, at) = find_in(&broker, ".seg", b"torn")?;
    bytes[at..].fill(0);
    fs::write(log, bytes)?;
    fs::write(side_file, confirmed)?;

    popq(&broker, "verify --data data --json").json();
    broker.restart()?;
    assert_eq!(drain(&client, "t").await?, ["confirmed"]);
    Ok(())
}

#[tokio::test]
async fn a_flipped_bit_in_a_table_or_an_old_segment_costs_only_its_block_and_is_reported() -> Result<()> {
    for (size, ending) in [(500, ".sst"), (5000, ".seg")] {
        let (mut broker, bodies) = killed(size).await?;
        broker.restart()?;
        broker.stop()?;
        flip_in(&broker, ending, &bodies[100])?;
        let found = popq(&broker, "verify --data data --json").lines();
        let [first, last] =
            ["first_offset", "last_offset"].map(|name| found[0][name].as_u64().unwrap() as usize);
        assert!(found[0]["topic"] == "t" && (first..=last).contains(&100) && last - first < 20, "{found:?}");
        let intact = [&bodies[..first], &bodies[last + 1..]].concat();
        assert!(salvaged(&broker).await? == intact);

        broker.restart()?;
        let client = broker.client().await?;
        assert!(drain(&client, "t").await? == intact);
        let dead = popq(&broker, "dead list t --json").json();
        assert!(dead.len() == last + 1 - first && dead[0]["damaged"] == true);
        assert!(
            dead[0]["error"].as_str().unwrap().contains(&format!("topic \"t\", queue 0, offset {first}"))
        );
        client.send("t", "more").await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_deleted_table_segment_or_side_file_is_refused_by_name() -> Result<()> {
    let (mut broker, _) = killed(5000).await?;
    broker.restart()?;
    broker.stop()?;
    for path in
        [broker.store_files(".sst")?, broker.store_files(".seg")?, broker.store_files("CONFIRMED")?].concat()
    {
        let (name, bytes) = (name(&path), fs::read(&path)?);
        fs::remove_file(&path)?;
        popq(&broker, "serve --data data --listen 127.0.0.1:0").fails(1, name);
        assert_eq!(popq(&broker, "verify --data data").code, 1);
        fs::write(&path, bytes)?;
    }
    assert_eq!(popq(&broker, "verify --data data --json").json()[0]["messages"], 200);
    Ok(())
}
