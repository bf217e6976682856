//! Each mistake gets an error that names its cause.

use popq_certs::Profile;

use super::*;

/// Runs `popq stats` with a changed profile.
fn stats_with(broker: &Broker, change: impl FnOnce(&mut Profile)) -> Result<Ran> {
    let mut profile = Profile::load(&broker.profile())?;
    change(&mut profile);
    profile.save(&broker.dir().join("changed.toml"))?;
    Ok(popq(broker, "stats --profile changed.toml"))
}

#[test]
fn a_broker_that_is_not_there() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    broker.stop()?;
    let help = "is `popq serve` running, and is that port open?";
    let cause = match (transport(), cfg!(target_os = "linux")) {
        (Transport::Tcp, true) => "Connection refused (os error 111)",
        (Transport::Tcp, false) => "Connection refused (os error 61)",
        _ => "no answer in 300ms",
    };
    let error = format!(
        "error: cannot reach the broker at {} ({cause}); the call had no effect\n  {help}\n",
        broker.addr
    );
    popq(&broker, "send t a --call-timeout 300ms").fails(1, &error);
    Ok(())
}

#[test]
fn a_wrong_profile() -> Result<()> {
    let (broker, other) = (Broker::start(POPQ)?, Broker::start(POPQ)?);
    let other = Profile::load(&other.profile())?;
    stats_with(&broker, |profile| profile.ca = other.ca)?
        .fails(1, "the profile's CA does not vouch for the broker");
    stats_with(&broker, |profile| profile.server_name = "other".into())?.fails(1, "not valid for name");
    stats_with(&broker, |profile| profile.ca.clear())?.fails(1, "holds no PEM certificate");
    stats_with(&broker, |profile| profile.addrs = vec!["127.0.0.1".into()])?.fails(1, "it must be host:port");
    stats_with(&broker, |profile| profile.token.clear())?.fails(1, "does not accept this token");
    let wrong_token = stats_with(&broker, |profile| profile.token.clone_from(&other.token))?;
    wrong_token.fails(1, "does not accept this token");
    assert!(!wrong_token.err.contains(&other.token));
    popq(&broker, "stats --profile missing.toml").fails(1, "cannot read missing.toml");
    Ok(())
}

#[test]
fn bad_arguments() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    popq(&broker, "ack nonsense").fails(1, r#"malformed receipt "nonsense""#);
    popq_fed(&broker, "send t --file -", &vec![0; (4 << 20) + 1])
        .fails(1, "the body's size in bytes is 4194305; the limit is 4194304");
    popq(&broker, "send a/b x").fails(1, r#"the topic name "a/b" holds '/'"#);
    popq(&broker, "send t --lines missing.txt").fails(1, "cannot read missing.txt");
    popq(&broker, "pop t --invisible 13h").fails(1, "the invisibility is 13h; it must be from 100ms to 12h");
    popq(&broker, "pop t --wait 6m").fails(1, "the wait is 6m");
    popq(&broker, "pop t --max 0").fails(1, "is 0");
    popq(&broker, "pop t --wait 5").fails(2, "a duration is like");
    popq(&broker, "send t").fails(2, "required");
    popq(&broker, "send t a --prop novalue").fails(2, "NAME=VALUE");
    assert_eq!(popq(&broker, "topic list --json").json().len(), 0);
    Ok(())
}

#[test]
fn a_port_or_a_data_folder_in_use() -> Result<()> {
    let broker = Broker::start(POPQ)?;
    let port_in_use = popq(&broker, &format!("serve --data other --listen {}", broker.addr));
    port_in_use.fails(1, &format!("cannot listen on {} (UDP): Address already in use", broker.addr));
    popq(&broker, "serve --data data --listen 127.0.0.1:0").fails(1, "is in use by another broker");
    // The running broker's profile is untouched.
    popq(&broker, "stats --json").json();
    Ok(())
}

#[test]
fn a_store_that_is_newer_or_missing_is_refused_untouched() -> Result<()> {
    let mut broker = Broker::start(POPQ)?;
    broker.stop()?;
    let (format, store) = (broker.data().join("FORMAT"), broker.data().join("store"));
    let files = || {
        store
            .read_dir()
            .unwrap()
            .map(|file| file.unwrap().file_name())
            .collect::<std::collections::BTreeSet<_>>()
    };
    let (version, before) = (std::fs::read(&format)?, files());
    std::fs::write(&format, "999\n")?;
    popq(&broker, "serve --data data --listen 127.0.0.1:0").fails(1, "it has format 999");
    assert_eq!(files(), before);

    std::fs::write(&format, version)?;
    std::fs::remove_dir_all(&store)?;
    popq(&broker, "serve --data data --listen 127.0.0.1:0").fails(1, "`store` folder is missing");
    assert!(!store.exists());
    Ok(())
}
