//! Making one connection.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use popq_certs::Profile;
use quinn::{
    ClientConfig, ConnectionError, EndpointConfig, TransportErrorCode,
    crypto::rustls::QuicClientConfig,
    rustls::{AlertDescription, pki_types::ServerName},
};
use tokio::{
    net::lookup_host,
    task::JoinSet,
    time::{Instant, timeout_at},
};

use super::{failure::Failure, session::Session};
use crate::{Error, ErrorKind};

const MOST_NAMES: usize = 64;

enum Step {
    Resolved(Vec<SocketAddr>),
    Connected(Arc<Session>),
}

#[derive(Clone)]
pub struct Dialer {
    pub profile: Arc<Profile>,
    config: ClientConfig,
    /// Whether a node of a cluster that does not lead will do.
    pub any_node: bool,
    /// The nodes that the last leader named, which the profile may lack.
    nodes: Arc<Mutex<Vec<String>>>,
}

impl Dialer {
    pub fn new(profile: Profile) -> Result<Self, Error> {
        let invalid = |cause: &dyn ToString| Error::new(ErrorKind::Profile, cause.to_string());
        if profile.addrs.is_empty() {
            return Err(invalid(&"the profile has no address in `addrs`"));
        }
        profile
            .addrs
            .iter()
            .try_for_each(|addr| popq_certs::check_addr(addr))
            .map_err(|cause| invalid(&cause))?;
        ServerName::try_from(&*profile.server_name)
            .map_err(|_| invalid(&"the profile's `server_name` is not a host name"))?;
        let tls = popq_certs::client_tls(&profile.ca).map_err(|cause| invalid(&cause))?;
        let mut config =
            ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).map_err(|cause| invalid(&cause))?));
        config.transport_config(popq_transport::transport_config(0).into());
        Ok(Self { profile: Arc::new(profile), config, any_node: false, nodes: Arc::default() })
    }

    pub fn addrs(&self) -> String {
        self.profile.addrs.join(", ")
    }

    /// Tries all addresses at once, for `patience`. Names are looked up afresh.
    pub async fn dial(&self, patience: Duration) -> Result<Arc<Session>, Failure> {
        let (mut tries, mut tried, mut failure) = (JoinSet::new(), BTreeSet::new(), Failure::Passing(None));
        let mut names = [self.profile.addrs.clone(), self.nodes().clone()].concat();
        let mut until = Instant::now() + patience;
        loop {
            for name in names.drain(..).filter(|name| tried.len() < MOST_NAMES && tried.insert(name.clone()))
            {
                tries.spawn(async {
                    Ok(Step::Resolved(lookup_host(name).await.map_err(Failure::passing)?.collect()))
                });
            }
            let Ok(Some(outcome)) = timeout_at(until, tries.join_next()).await else { return Err(failure) };
            match outcome.map_err(Failure::passing).flatten() {
                Ok(Step::Resolved(addrs)) => {
                    until = until.max(Instant::now() + patience);
                    for (addr, dialer) in addrs.into_iter().map(|addr| (addr, self.clone())) {
                        tries.spawn(async move { dialer.connect(addr).await.map(Step::Connected) });
                    }
                }
                Ok(Step::Connected(session)) => {
                    self.nodes().clone_from(&session.nodes);
                    return Ok(session);
                }
                Err(next) => {
                    if let Failure::NotLeader(leader) = &next {
                        // A leader that is alive is not much slower than the others.
                        until = until.min(Instant::now() + patience / 4);
                        names.extend(leader.clone());
                    }
                    failure = std::cmp::max_by_key(failure, next, Failure::weight);
                }
            }
        }
    }

    fn nodes(&self) -> MutexGuard<'_, Vec<String>> {
        self.nodes.lock()
    }

    /// A socket per connection, so a new one also survives a change of network.
    async fn connect(self, addr: SocketAddr) -> Result<Arc<Session>, Failure> {
        let local: IpAddr = match addr.ip() {
            IpAddr::V4(ip) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(ip) if ip.is_loopback() => ip.into(),
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let endpoint = popq_transport::endpoint((local, 0).into(), EndpointConfig::default(), None)
            .map_err(Failure::passing)?;
        let connecting =
            endpoint.connect_with(self.config, addr, &self.profile.server_name).map_err(Failure::passing)?;
        let connection = connecting.await.map_err(|error| handshake_failure(addr, error))?;
        Session::greet(endpoint, connection, &self.profile.token, self.any_node).await
    }
}

fn handshake_failure(addr: SocketAddr, error: ConnectionError) -> Failure {
    let is_tls_alert = |code| (0x100..0x200).contains(&u64::from(code));
    match error {
        // The broker takes a renewed one as it runs, so this is worth waiting out.
        ConnectionError::TransportError(error)
            if error.code == TransportErrorCode::crypto(AlertDescription::CertificateExpired.into()) =>
        {
            Failure::passing(format!("its certificate has expired, or is not yet valid: {}", error.reason))
        }
        ConnectionError::TransportError(error) if is_tls_alert(error.code) => {
            let message =
                format!("the profile's CA does not vouch for the broker at {addr} ({})", error.reason);
            Failure::Lasting(Error::new(ErrorKind::Untrusted, message))
        }
        ConnectionError::ConnectionClosed(close) if is_tls_alert(close.error_code) => {
            let message = format!("the server at {addr} does not speak popq ({})", close.error_code);
            Failure::Lasting(Error::new(ErrorKind::Protocol, message))
        }
        ConnectionError::ConnectionClosed(close)
            if close.error_code == TransportErrorCode::CONNECTION_REFUSED =>
        {
            Failure::passing("too many clients are connecting at once")
        }
        error => Failure::passing(error),
    }
}
