//! The first start on a data folder of format 1.

use std::{fs, path::Path};

use popq_tests::{Process, copy_folder, eventually};
use tempfile::TempDir;

use super::{
    format::{fixture, is_whole_and_drains},
    *,
};

const SERVE: [&str; 7] = ["serve", "--data", "data", "--listen", "127.0.0.1:0", "--http", "off"];

fn old_folder() -> Result<TempDir> {
    let dir = tempfile::tempdir()?;
    copy_folder(&fixture("format-1"), &dir.path().join("data")).map(|()| dir)
}

fn popq_in(dir: &Path, words: &[&str]) -> Ran {
    run(Command::new(POPQ).current_dir(dir).args(words), b"")
}

fn format(dir: &Path) -> Result<String> {
    Ok(fs::read_to_string(dir.join("data/FORMAT"))?.trim().to_owned())
}

/// strace kills the broker as it is about to make the first such call, then the second, and so on.
#[tokio::test]
async fn a_kill_at_any_point_loses_nothing() -> Result<()> {
    let mut formats = Vec::new();
    for (calls, step) in [("rename,renameat", 2), ("unlinkat", 8), ("fdatasync", 7)] {
        for when in (1..).step_by(step) {
            let (dir, mut strace) = (old_folder()?, Command::new("strace"));
            strace.args(["-D", "-f", "-o", "trace", &format!("--trace={calls}")]);
            strace.arg(format!("--inject={calls}:signal=KILL:when={when}")).arg(POPQ).args(SERVE);
            let mut broker =
                Process::spawn(strace.current_dir(&dir).env("POPQ_LOG", "off").stdout(Stdio::null()))?;
            // The identity is made once the store is open.
            let is_done = || dir.path().join("data/identity").exists();
            let ended = async || Ok((broker.0.try_wait()?.is_some() || is_done()).then_some(()));
            eventually("it is killed or has migrated", ended).await?;
            if is_done() {
                break;
            }
            formats.push((format(dir.path())?, dir.path().join("data/store.migrated").exists()));
            is_whole_and_drains(Broker::on_copy_of(POPQ, &dir.path().join("data"), "")?).await?;
        }
    }
    formats.sort();
    formats.dedup();
    assert_eq!(formats, [("1".into(), true), ("2".into(), false), ("2".into(), true)]);
    Ok(())
}

#[tokio::test]
async fn without_room_it_is_refused_untouched() -> Result<()> {
    if disk::is_on_own_disk("-t tmpfs -o size=16m")? {
        let (dir, other) = (old_folder()?, tempfile::NamedTempFile::new()?);
        fs::write(&other, vec![0; 16 << 20]).unwrap_err();
        other.as_file().set_len(other.as_file().metadata()?.len() - 20_000)?;
        popq_in(dir.path(), &SERVE).fails(1, "its migration needs");
        assert_eq!(format(dir.path())?, "1");
        drop(other);
        is_whole_and_drains(Broker::on_copy_of(POPQ, &dir.path().join("data"), "")?).await?;
    }
    Ok(())
}

#[tokio::test]
async fn damage_stops_it_and_the_old_store_can_be_verified_and_salvaged() -> Result<()> {
    let dir = old_folder()?;
    let verify =
        |more: &[&str]| popq_in(dir.path(), &[&["verify", "--data", "data", "--json"], more].concat());
    let whole = verify(&[]).json()[0]["messages"].as_u64().unwrap();

    let blob = dir.path().join("data/store/000018.blob");
    let mut bytes = fs::read(&blob)?;
    bytes[2000] ^= 1;
    fs::write(blob, bytes)?;
    popq_in(dir.path(), &SERVE).fails(1, "popq verify");
    assert!(format(dir.path())? == "1" && !dir.path().join("data/store.migrated").exists());

    // The fixture has no keys, which a salvage takes along.
    popq_certs::Identity::load_or_create(&dir.path().join("data/identity"))?;
    assert_eq!(verify(&["--salvage", "new"]).lines().pop().unwrap()["messages"], whole - 1);
    let new = Broker::on_copy_of(POPQ, &dir.path().join("new"), "")?;
    assert!(drain(&new.client().await?, "t").await?.contains(&"logged".into()));
    Ok(())
}

/// The release wrote these folders, and was killed. It had been sent `a` to `d`, of 5,000 bytes each, and had leased `a`.
/// Node 2 was stopped before `c`, and the store of node 3 is from then too, so only its log has the last two.
#[tokio::test]
async fn a_cluster_goes_on_from_where_each_of_its_nodes_was() -> Result<()> {
    let (dir, fixture) = (tempfile::tempdir()?, fixture("format-1-cluster"));
    popq_certs::Identity::load_or_create(&dir.path().join("identity"))?;
    let start = |node: u8| {
        let data = dir.path().join(format!("node{node}"));
        copy_folder(&fixture.join(format!("node{node}")), &data)?;
        copy_folder(&dir.path().join("identity"), &data.join("identity"))?;
        Broker::node_on_copy_of(POPQ, &data, &format!("127.91.17.{node}:7373"))
    };
    // Without node 1, node 3 must lead from its log, and node 2 gets the rest from it.
    let nodes = [start(2)?, start(3)?];
    let client = nodes[0].client_builder().call_timeout(LONG).connect().await?;
    assert_eq!(
        client.ack([fs::read_to_string(fixture.join("receipt"))?.trim().parse()?]).await?,
        [Settled::Ok]
    );

    let _first = start(1)?;
    for node in [1, 2, 3] {
        eventually("the lead has moved", async || Ok(client.transfer_lead(Some(node)).await.ok())).await?;
        let popped = client.consumer("t").pop(9, NOW).await?;
        assert_eq!(texts(&popped), ["b", "c", "d"].map(|letter| letter.repeat(5000)));
        client.release(popped.iter().map(Delivery::receipt)).await?;
    }
    Ok(())
}
