//! Backups.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use popq_client::Rights;
use popq_tests::Process;

use super::*;

#[tokio::test]
async fn a_backup_under_load_has_all_that_was_confirmed_before_and_takes_no_old_receipt() -> Result<()> {
    let (broker, client) = start().await?;
    client.send_batch("other", ["acked", "leased"]).await?;
    let leases = client.consumer("other").invisible(LONG).pop(2, NOW).await?;
    leases[0].ack().await?;

    let (confirmed, backup) = (AtomicUsize::new(0), broker.dir().join("backup"));
    let load = async {
        for first in (0..10_000_000).step_by(100) {
            client.send_batch("t", (first..first + 100).map(|n| format!("{n:100}"))).await?;
            confirmed.store(first + 100, SeqCst);
        }
        anyhow::bail!("the backup never ended")
    };
    let backing_up = async {
        let before = popq_tests::eventually("there is load", async || {
            Ok(Some(confirmed.load(SeqCst)).filter(|&count| count >= 20_000))
        })
        .await?;
        client.backup(&backup).await?;
        Ok(before)
    };
    let before = tokio::select! { failed = load => failed, before = backing_up => before }?;

    popq(&broker, "backup backup").fails(1, "it is not empty");
    assert_eq!(popq(&broker, "verify --data backup --json").json()[0]["problems"], 0);
    let restored = Broker::on_copy_of(POPQ, &backup, "")?;
    let client = broker.client_builder().addr(&restored.addr).connect().await?;
    let bodies = drain(&client, "t").await?;
    assert!(bodies.len() >= before && bodies.iter().enumerate().all(|(n, body)| *body == format!("{n:100}")));
    assert_eq!(client.ack([leases[1].receipt()]).await?, [Settled::LeaseLost]);
    restored.stats_when("other", |stats| (stats.acked, stats.in_flight) == (1, 1)).await.map(drop)
}

#[tokio::test]
async fn a_restored_broker_honours_no_token_until_an_admin_confirms_and_workers_wait() -> Result<()> {
    let (broker, admin) = start().await?;
    for name in ["kept", "revoked"] {
        let token = admin.create_token(name, Rights::default().pop("t")).await?;
        token.save_profile(broker.dir().join(format!("{name}.toml")))?;
    }
    admin.send("t", "a").await?;
    admin.backup(broker.dir().join("backup")).await?;
    admin.revoke_token("revoked").await?;

    let mut restored = Broker::on_copy_of(POPQ, &broker.dir().join("backup"), "")?;
    logged(&restored.restart_logging("warn")?, "/data/admin.toml token confirm").await?;
    let holding = |name: &str, line: &str| {
        let mut command = restored.popq();
        command
            .env("POPQ_PROFILE", broker.dir().join(format!("{name}.toml")))
            .env("POPQ_ADDR", &restored.addr);
        command.args(line.split(' ')).args(line.starts_with("work").then_some("true"));
        command
    };
    run(&mut holding("revoked", "pop t --call-timeout 1s"), b"").fails(1, "`popq token confirm`");
    let scraper = popq_certs::Profile::load(&broker.dir().join("revoked.toml"))?.token;
    let (_, metrics) =
        http::ask(&restored.http, "GET /metrics", &[&format!("authorization: Bearer {scraper}")], "")?;
    assert_eq!(
        Vec::from_iter(metrics.lines().filter(|line| !line.starts_with('#'))),
        ["popq_tokens_unconfirmed 2"]
    );
    let log = restored.dir().join("worker.log");
    let mut work = holding("kept", "work t --max-jobs 1 --call-timeout 1s --");
    let mut worker = Process::spawn(work.stderr(std::fs::File::create(&log)?))?;
    logged(&log, "`popq token confirm`").await?;
    assert_eq!(popq(&restored, "stats --json").json()[0]["ready"], 1);

    popq(&restored, "token revoke revoked --json").json();
    assert_eq!(field(&popq(&restored, "token confirm --json").json(), "name"), ["kept"]);
    assert!(worker.0.wait()?.success());
    run(&mut holding("revoked", "pop t"), b"").fails(1, "does not accept this token");
    Ok(())
}

#[test]
fn the_systemd_unit_gives_the_broker_no_folder_that_vanishes() {
    let unit = include_str!("../../../deploy/popq.service");
    let vanishing = ["PrivateTmp=", "DynamicUser=", "TemporaryFileSystem="];
    assert_eq!(unit.lines().find(|line| vanishing.iter().any(|setting| line.starts_with(setting))), None);
}
