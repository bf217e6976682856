//! Nodes whose disks are slow, hang or fail.

use popq_client::Role;
use popq_tests::{Cluster, eventually, power::Trace};

use super::*;

async fn lead_with_the_first(cluster: &Cluster, client: &Client) -> Result<()> {
    cluster.leader().await?;
    eventually("the first node leads", async || Ok(client.transfer_lead(Some(1)).await.ok().map(drop))).await
}

/// Sends until the first node fails its probes, and then until another leads. Gives how many it sent.
async fn send_until_replaced(cluster: &Cluster, client: &Client, bytes: usize) -> Result<usize> {
    let (probe, mut sent) = (|path| http::ask(&cluster.nodes[0].http, path, &[], ""), 0);
    eventually("the first node is not healthy", async || {
        client.send("t", random_bodies(1, bytes).remove(0)).await?;
        sent += 1;
        Ok((probe("GET /healthz")?.0 == 503).then_some(()))
    })
    .await?;
    let (status, reason) = probe("GET /readyz")?;
    assert!(status == 503 && reason.contains("its disk is failing"), "{reason}");
    assert_eq!(http::metric(&cluster.nodes[0].http, "popq_disk_failing")?, Some(1.0));
    cluster.status_when(|nodes| nodes[1..].iter().any(|node| node.role == Role::Leader)).await?;
    Ok(sent)
}

#[tokio::test]
async fn a_leader_that_cannot_write_its_tables_gives_up_the_lead_and_fails_its_probes() -> Result<()> {
    let cluster = Cluster::start_with(POPQ, "memory = '128MiB'", false, None).await?;
    let client = cluster.client_builder().connect().await?;
    lead_with_the_first(&cluster, &client).await?;
    // No file can be made where a folder has its name.
    for number in 0..5000 {
        let _taken = std::fs::create_dir(cluster.nodes[0].data().join(format!("store/{number:06}.sst")));
    }

    let sent = send_until_replaced(&cluster, &client, 200_000).await?;
    assert_eq!(drain(&client, "t").await?.len(), sent);
    Ok(())
}

#[tokio::test]
async fn a_leader_whose_disk_hangs_gives_up_the_lead_and_fails_its_probes() -> Result<()> {
    let mut cluster = Cluster::start_with(POPQ, "", false, None).await?;
    let client = cluster.client_builder().connect().await?;
    Trace::start(&mut cluster.nodes[0], "delay_enter=30s:when=100+")?;
    lead_with_the_first(&cluster, &client).await?;

    let sent = send_until_replaced(&cluster, &client, 10).await?;
    assert_eq!(drain(&client, "t").await?.len(), sent);
    Ok(())
}

#[tokio::test]
async fn a_node_whose_store_fails_one_sync_exits() -> Result<()> {
    let mut cluster = Cluster::start_with(POPQ, "", false, None).await?;
    let client = cluster.client_builder().connect().await?;
    let side_file = cluster.nodes[0].data().join("store/CONFIRMED");
    Trace::start_for(&mut cluster.nodes[0], "error=EIO:when=4", Some(&side_file))?;

    let exit = eventually("it has exited", async || {
        client.send("t", "a").await?;
        Ok(cluster.nodes[0].process.0.try_wait()?)
    });
    assert_eq!(exit.await?.code(), Some(1));
    Ok(())
}

#[tokio::test]
async fn nodes_with_slow_disks_elect_a_leader() -> Result<()> {
    let mut cluster = Cluster::start_with(POPQ, "", false, None).await?;
    cluster.nodes.iter_mut().for_each(|node| node.process.kill());
    std::thread::scope(|scope| {
        let starts =
            cluster.nodes.iter_mut().map(|node| scope.spawn(|| Trace::start(node, "delay_enter=450ms")));
        Vec::from_iter(starts).into_iter().try_for_each(|start| start.join().unwrap().map(drop))
    })?;
    let client = cluster.client_builder().connect().await?;
    client.send("t", "first").await?;

    let leader = cluster.leader().await?;
    cluster.nodes[leader].process.kill();
    client.send("t", "second").await?;
    assert_eq!(drain(&client, "t").await?, ["first", "second"]);
    Ok(())
}
