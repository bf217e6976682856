//! Tokens.

use std::os::unix::fs::PermissionsExt;

use popq_certs::Profile;
use popq_client::Rights;

use super::*;

#[test]
fn a_token_does_what_its_rights_say_through_a_restart_until_it_is_revoked() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let create = "token create mailer --send mail.* --pop mail.out --out mailer.toml --json";
    assert_eq!(popq(&broker, create).json()[0]["send"], json!(["mail.*"]));
    let path = broker.dir().join("mailer.toml");
    let first = Profile::load(&path)?;
    assert_eq!(path.metadata()?.permissions().mode() & 0o777, 0o600);
    broker.restart()?;
    popq(&broker, create).json();
    assert!(Profile::load(&path)? == first);
    popq(&broker, "token create mailer --admin --out x").fails(1, "exists with other rights");

    let as_mailer = |line: &str| popq(&broker, &format!("--profile mailer.toml {line}"));
    as_mailer("send mail.out hello --json").json();
    assert_eq!(field(&as_mailer("pop mail.out --ack --json").json(), "body"), ["hello"]);
    as_mailer("send bills x").fails(1, "token \"mailer\" lacks the send right on topic \"bills\"");
    as_mailer("token list").fails(1, "lacks the admin right");
    as_mailer("backup copy").fails(1, "lacks the admin right");

    popq(&broker, "token revoke mailer --json").json();
    assert_eq!(popq(&broker, "token list --json").json(), [] as [Value; 0]);
    popq(&broker, &create.replace("mailer.toml", "new.toml")).json();
    as_mailer("send mail.out x").fails(1, "does not accept this token");
    Ok(())
}

#[tokio::test]
async fn revoking_a_token_ends_its_waiting_pop_and_its_worker() -> Result<()> {
    let (broker, admin) = start().await?;
    let path = broker.dir().join("worker.toml");
    admin.create_token("worker", Rights::default().pop("t")).await?.save_profile(&path)?;
    let client = broker.client_builder().profile(path).connect().await?;
    let consumer = client.consumer("t");
    let worker = client.worker("t").shutdown_on(std::future::pending::<()>()).run(async |_| Ok(()));

    let (popped, worked, revoked) = tokio::join!(consumer.pop(1, LONG), worker, async {
        broker.stats_when("t", |stats| stats.waiting == 2).await?;
        anyhow::Ok(admin.revoke_token("worker").await?)
    });
    revoked?;
    assert_eq!([popped.unwrap_err().kind(), worked.unwrap_err().kind()], [ErrorKind::Unauthenticated; 2]);
    Ok(())
}

#[test]
fn no_secret_is_in_a_log_or_in_the_store() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let log = broker.restart_logging("trace")?;
    let mut seen = String::new();
    for line in [
        "token create one --send * --out one.toml",
        "--profile one.toml send t x",
        "token list",
        "token revoke one",
        "--profile one.toml send t x",
    ] {
        let ran =
            run(broker.popq().current_dir(broker.dir()).env("POPQ_LOG", "trace").args(line.split(' ')), b"");
        seen += &(ran.out + &ran.err);
    }
    broker.stop()?;
    for path in broker.store_files("")?.into_iter().filter(|path| !path.ends_with("RESERVE")).chain([log]) {
        seen += &String::from_utf8_lossy(&std::fs::read(path)?);
    }

    assert!(seen.contains("refused a connection") && seen.contains("TRACE"));
    for profile in [broker.profile(), broker.dir().join("one.toml")] {
        let token = Profile::load(&profile)?.token;
        assert!(!seen.contains(&token[token.len() - 32..]));
    }
    Ok(())
}

#[tokio::test]
async fn a_monitoring_token_reads_counts_and_no_message() -> Result<()> {
    let (broker, client) = start().await?;
    let id = client.send("t", "secret").await?.id;
    popq(&broker, "token create prometheus --monitor * --out monitor.toml --json").json();
    let as_monitor = |line: &str| popq(&broker, &format!("--profile monitor.toml {line}"));

    assert_eq!(as_monitor("stats --json").json()[0]["ready"], 1);
    for line in ["pop t", "find t", "dead list t", &format!("show {id}"), "send t x"] {
        as_monitor(line).fails(1, "token \"prometheus\" lacks the");
    }
    let bearer =
        format!("authorization: Bearer {}", Profile::load(&broker.dir().join("monitor.toml"))?.token);
    let (_, metrics) = http::ask(&broker.http, "GET /metrics", &[&bearer], "")?;
    assert!(metrics.contains("popq_topic_sent_total{topic=\"t\"} 1"), "{metrics}");
    Ok(())
}

#[tokio::test]
async fn a_link_signs_in_once_and_a_session_stays_ended_after_signing_out() -> Result<()> {
    let (mut broker, client) = start().await?;
    let link = client.dashboard_link().await?.url;
    let ticket = json!({"ticket": link.split_once("#ticket=").unwrap().1}).to_string();
    let as_json = "content-type: application/json";
    let sign_in = |broker: &Broker| http::ask(&broker.http, "POST /api/session", &[as_json], &ticket);
    let session: Value = serde_json::from_str(&sign_in(&broker)?.1)?;
    let bearer = format!("authorization: Bearer {}", session["session"].as_str().unwrap());
    let look = |broker: &Broker| http::ask(&broker.http, "GET /api/overview", &[&bearer], "");
    assert_eq!((sign_in(&broker)?.0, look(&broker)?.0), (401, 200));

    assert_eq!(http::ask(&broker.http, "POST /api/sign-out", &[&bearer, as_json], "{}")?.0, 200);
    broker.restart()?;
    assert_eq!((sign_in(&broker)?.0, look(&broker)?.0), (401, 401));
    Ok(())
}

#[tokio::test]
async fn a_token_is_not_given_the_answer_to_anothers_request() -> Result<()> {
    use popq_protocol::{
        frame,
        wire::{self, reply::Answer, request::Call},
    };
    let (broker, admin) = start().await?;
    let path = broker.dir().join("other.toml");
    admin.create_token("other", Rights::default().send("t")).await?.save_profile(&path)?;
    let other = raw::session_of(&broker, &path).await?;
    let with_same_id =
        |call| frame::encode(None, &wire::Request { id: vec![7; 16].into(), turn: 0, call: Some(call) });

    let rights = Some(wire::Rights { admin: true, ..Default::default() });
    raw::exchange(
        &raw::session(&broker).await?,
        &with_same_id(Call::CreateToken(wire::CreateToken { name: "new".into(), rights }))?,
    )
    .await?;
    let answer =
        raw::exchange(&other, &with_same_id(Call::Send(wire::Send::new("t", [Default::default()])))?).await?;
    assert!(matches!(answer, Answer::Sent(_)), "{answer:?}");
    Ok(())
}

#[test]
fn a_rotated_token_keeps_its_name_and_its_old_secret_works_for_the_overlap() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    let made = popq(&broker, "token create mailer --send t --out old.toml --aws --json").json().remove(0);
    assert_eq!([made.get("rotated_at"), made.get("old_secret_until")], [Some(&Value::Null); 2]);
    for path in ["data", "missing/new.toml"] {
        popq(&broker, &format!("token rotate mailer --overlap 0s --out {path}")).fails(1, "cannot write");
        assert_eq!(popq(&broker, "token list --json").json()[0]["rotated_at"], Value::Null);
    }
    let rotated = popq(&broker, "token rotate mailer --out new.toml --aws --json").json().remove(0);
    for name in ["name", "send", "created_at", "AWS_ACCESS_KEY_ID"] {
        assert_eq!(rotated[name], made[name]);
    }
    assert_ne!(rotated["AWS_SECRET_ACCESS_KEY"], made["AWS_SECRET_ACCESS_KEY"]);
    let [from, until] = ["rotated_at", "old_secret_until"]
        .map(|name| humantime::parse_rfc3339(rotated[name].as_str().unwrap()).unwrap());
    assert_eq!(until.duration_since(from)?, Duration::from_secs(3600));

    broker.restart()?;
    let send_as = |profile: &str| popq(&broker, &format!("--profile {profile}.toml send t x --json"));
    send_as("old").json();
    send_as("new").json();
    popq(&broker, "--profile old.toml token rotate mailer --out stolen.toml")
        .fails(1, "lacks the admin right");
    popq(&broker, "token rotate miler --out x.toml").fails(1, r#"there is no token "miler""#);

    popq(&broker, "token rotate mailer --overlap 0s --out newest.toml --json").json();
    send_as("newest").json();
    for profile in ["old", "new"] {
        send_as(profile).fails(1, "does not accept this token");
    }
    Ok(())
}

#[tokio::test]
async fn an_old_secrets_connection_ends_with_the_overlap_and_its_job_can_still_be_acked() -> Result<()> {
    let (broker, admin) = start().await?;
    let [old, new] = ["old.toml", "new.toml"].map(|name| broker.dir().join(name));
    admin.create_token("worker", Rights::default().pop("t")).await?.save_profile(&old)?;
    admin.send("t", "running").await?;
    let client = broker.client_builder().profile(old).connect().await?;
    let consumer = client.consumer("t").invisible(LONG);
    let running = consumer.pop(1, NOW).await?;

    let (popped, rotated) = tokio::join!(consumer.pop(1, LONG), async {
        broker.stats_when("t", |stats| stats.waiting == 1).await?;
        anyhow::Ok(admin.rotate_token("worker", ms(200)).await?)
    });
    let rotated = rotated?;
    assert_eq!(popped.unwrap_err().kind(), ErrorKind::Unauthenticated);
    assert!(std::time::SystemTime::now() >= rotated.info.old_secret_until.unwrap());

    rotated.save_profile(&new)?;
    broker.client_builder().profile(new).connect().await?.ack([running[0].receipt()]).await?;
    assert_eq!(admin.stats(Some("t"), None).await?[0].acked, 1);
    Ok(())
}
