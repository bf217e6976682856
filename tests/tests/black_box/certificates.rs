//! A certificate of the operator's own.

use std::{
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use popq_tests::{Process, eventually};
use rustix::process::Signal;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

/// Writes a new authority's certificate, and gives what issues `own.pem` and `own.key` under it, valid
/// from an hour ago until the time that it is given.
fn authority(dir: &Path) -> Result<impl Fn(SystemTime) -> Result<Vec<u8>>> {
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    params.distinguished_name.push(rcgen::DnType::CommonName, "an authority");
    let ca = rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate()?)?;
    std::fs::write(dir.join("ca.pem"), ca.pem())?;
    Ok(move |until: SystemTime| {
        let (key, mut params) =
            (rcgen::KeyPair::generate()?, rcgen::CertificateParams::new(["queue.example".into()])?);
        (params.not_before, params.not_after) = ((SystemTime::now() - HOUR).into(), until.into());
        let certificate = params.signed_by(&key, &ca)?;
        std::fs::write(dir.join("own.pem"), certificate.pem())?;
        std::fs::write(dir.join("own.key"), key.serialize_pem())?;
        Ok(certificate.der().to_vec())
    })
}

fn settings(dir: &Path, name: &str) -> String {
    let [chain, key, ca] = ["own.pem", "own.key", "ca.pem"].map(|name| dir.join(name));
    format!("tls_cert = {chain:?}\ntls_key = {key:?}\ntls_ca = {ca:?}\ntls_name = {name:?}")
}

/// The certificate that the broker shows over QUIC, and the one over TCP.
async fn shown(broker: &Broker) -> Result<[Vec<u8>; 2]> {
    use popq_transport::quic;
    use quinn::{crypto::rustls::QuicClientConfig, rustls};
    let profile = popq_certs::Profile::load(&broker.profile())?;
    let tls = std::sync::Arc::new(popq_certs::client_tls(&profile.ca)?);
    let config = quinn::ClientConfig::new(std::sync::Arc::new(QuicClientConfig::try_from(tls.clone())?));
    let endpoint = quic::endpoint(quic::bind("127.0.0.1:0".parse()?)?, Default::default(), None)?;
    let over_quic = endpoint.connect_with(config, broker.addr.parse()?, &profile.server_name)?.await?;
    let chain =
        over_quic.peer_identity().unwrap().downcast::<Vec<rustls::pki_types::CertificateDer>>().unwrap();

    let mut over_tcp = rustls::ClientConnection::new(tls, profile.server_name.try_into()?)?;
    over_tcp.complete_io(&mut std::net::TcpStream::connect(&broker.addr)?)?;
    Ok([chain[0].to_vec(), over_tcp.peer_certificates().unwrap()[0].to_vec()])
}

#[tokio::test]
async fn it_is_served_if_a_client_would_trust_it_and_replaced_while_the_broker_runs() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let issue = authority(dir.path())?;
    issue(SystemTime::now() + HOUR)?;
    let broker = Broker::with_settings(POPQ, &settings(dir.path(), "queue.example"))?;
    broker.client().await?.send("t", "a").await?;

    let renewed = issue(SystemTime::now() + HOUR)?;
    eventually("the new certificate is shown", async || {
        Ok((shown(&broker).await? == [renewed.clone(), renewed.clone()]).then_some(()))
    })
    .await?;

    std::fs::write(broker.dir().join("bad.toml"), settings(dir.path(), "other.example"))?;
    popq(&broker, "serve --data other --listen 127.0.0.1:0 --config bad.toml").fails(1, "other.example");
    Ok(())
}

#[tokio::test]
async fn its_end_is_announced_and_a_worker_outlasts_it() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let (issue, worker_log) = (authority(dir.path())?, dir.path().join("worker.log"));
    let until = SystemTime::now() + HOUR;
    issue(until)?;
    let mut broker = Broker::with_settings(POPQ, &settings(dir.path(), "queue.example"))?;
    let mut work = broker.popq();
    work.args(["work", "t", "--max-jobs", "1", "--call-timeout", "2s", "--", "true"]);
    let mut worker = Process::spawn(work.stderr(std::fs::File::create(&worker_log)?))?;
    broker.stats_when("t", |stats| stats.waiting == 1).await?;
    let exported = http::metric(&broker.http, "popq_certificate_expiry_timestamp_seconds")?;
    assert_eq!(exported, Some(until.duration_since(UNIX_EPOCH)?.as_secs() as f64));

    // The worker must connect anew, and only after the end.
    worker.freeze()?;
    let log = eventually("the broker starts before its certificate ends", async || {
        issue(SystemTime::now() + ms(4000))?;
        Ok(broker.restart_logging("warn").ok())
    })
    .await?;
    logged(&log, "the certificate expired at").await?;
    // Clients still take it during its last second.
    eventually("it is refused", async || Ok(raw::connect(&broker).await.err())).await?;
    worker.signal(Signal::CONT)?;
    logged(&worker_log, "certificate has expired").await?;

    issue(SystemTime::now() + HOUR / 6)?;
    logged(&broker.restart_logging("warn")?, "the certificate expires at").await?;
    popq(&broker, "send t a --json").json();
    assert!(worker.0.wait()?.success());
    Ok(())
}
