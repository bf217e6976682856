//! The profile file.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use popq_protocol::quoted;
use serde::{Deserialize, Serialize};

use crate::{Error, files};

/// The data folder of a broker that is given none, if the user has a home.
pub fn default_data_dir() -> Option<PathBuf> {
    Some(dirs::data_local_dir()?.join("popq"))
}

/// Checks that `addr` has the form `host:port`.
pub fn check_addr(addr: &str) -> Result<(), Error> {
    match addr.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
        Some((host, Ok(1..))) if !host.is_empty() && !host.contains(['/', ' ']) => Ok(()),
        _ => Err(Error::invalid(
            format!("the address {}", quoted(addr)),
            "it must be host:port, like 127.0.0.1:7373",
        )),
    }
}

/// What carries a connection to a broker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
#[non_exhaustive]
pub enum Transport {
    /// QUIC, or TCP where UDP does not pass.
    #[default]
    Auto,
    /// QUIC, over UDP.
    Quic,
    /// TLS over TCP.
    Tcp,
}

impl FromStr for Transport {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.trim().to_ascii_lowercase() {
            "auto" => Ok(Self::Auto),
            "quic" => Ok(Self::Quic),
            "tcp" => Ok(Self::Tcp),
            _ => Err("the transport is auto, quic or tcp"),
        }
    }
}

impl TryFrom<String> for Transport {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// All that a client needs. Unknown keys are ignored, so that a newer broker's profiles work.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// Where the broker listens, as `host:port`.
    pub addrs: Vec<String>,
    /// The name that the broker's certificate must carry, whatever the route to it.
    pub server_name: String,
    /// Without a value, it is [`Transport::Auto`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub transport: Option<Transport>,
    /// The secret that the client shows.
    pub token: String,
    /// The authority that signed the broker's certificate, as PEM.
    pub ca: String,
}

impl Profile {
    /// The name of the administrator's profile in a data folder.
    pub const ADMIN_FILE: &str = "admin.toml";

    /// Reads a profile.
    pub fn load(path: &Path) -> Result<Self, Error> {
        files::read_toml(path)
    }

    /// Writes the profile, readable by its owner alone.
    pub fn save(&self, path: &Path) -> Result<(), Error> {
        let keys = toml::to_string(self).map_err(|cause| Error::invalid("the profile", cause))?;
        let text = format!("# A popq profile. Whoever can read it can use its token.\n{keys}");
        files::write_private(path, text.as_bytes())
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profile")
            .field("addrs", &self.addrs)
            .field("server_name", &self.server_name)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(bytes: &[u8]) -> Result<Profile, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Profile::load(file.path())
    }

    const TEXT: &str =
        "addrs = ['a:1']\nserver_name = 'popq'\ntoken = 'sesame'\nca = '''\nx\n'''\nlater = 1\n";

    #[test]
    fn reads_what_windows_saves() {
        let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [TEXT.as_bytes(), windows.as_bytes(), &utf16] {
            let profile = load(bytes).unwrap();
            assert_eq!((&*profile.token, profile.ca.trim()), ("sesame", "x"));
        }
    }

    #[test]
    fn the_transport_is_read_in_any_case_and_a_wrong_one_is_named() {
        let with = |line| load(format!("{line}\n{TEXT}").as_bytes()).map(|profile| profile.transport);
        assert_eq!((with("").unwrap(), with("transport = 'TCP'").unwrap()), (None, Some(Transport::Tcp)));
        let error = with("transport = 'udp'").unwrap_err().to_string();
        assert!(error.contains("line 1") && error.contains("auto, quic or tcp"), "{error}");
    }

    #[test]
    fn the_token_is_never_shown() {
        assert!(!format!("{:?}", load(TEXT.as_bytes()).unwrap()).contains("sesame"));
        let error = load(TEXT.replace("'sesame'", "'sesame").as_bytes()).unwrap_err().to_string();
        assert!(error.contains("line 3") && !error.contains("sesame"), "{error}");
    }
}
