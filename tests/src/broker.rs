//! A real broker process on loopback, with a temporary data folder.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use popq_client::{Client, GroupStats};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Process, eventually};

/// Dropping it ends the process and removes its data.
pub struct Broker {
    /// The `popq serve` process.
    pub process: Process,
    /// Where it listens.
    pub addr: String,
    /// Where it serves HTTP, since its last start.
    pub http: String,
    binary: PathBuf,
    dir: TempDir,
}

impl Broker {
    /// Starts the `popq` at `binary`, with the default settings.
    pub fn start(binary: impl Into<PathBuf>) -> anyhow::Result<Self> {
        Self::with_settings(binary, "")
    }

    /// Starts it with `settings` as its settings file.
    pub fn with_settings(binary: impl Into<PathBuf>, settings: &str) -> anyhow::Result<Self> {
        Self::prepared(binary, settings, &any_addr(), |_| Ok(()))
    }

    /// Starts it on a copy of the data folder `data`.
    pub fn on_copy_of(binary: impl Into<PathBuf>, data: &Path, settings: &str) -> anyhow::Result<Self> {
        Self::prepared(binary, settings, &any_addr(), |dir| copy_folder(data, &dir.join("data")))
    }

    /// Starts it on a copy of a node's data folder, at that node's address.
    pub fn node_on_copy_of(binary: impl Into<PathBuf>, data: &Path, addr: &str) -> anyhow::Result<Self> {
        Self::prepared(binary, "", addr, |dir| copy_folder(data, &dir.join("data")))
    }

    /// `prepare` may put a `data` folder in the folder that it is given.
    pub(crate) fn prepared(
        binary: impl Into<PathBuf>,
        settings: &str,
        listen: &str,
        prepare: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<Self> {
        let (binary, dir) = (binary.into(), tempfile::Builder::new().prefix("popq-").tempdir()?);
        std::fs::write(dir.path().join("settings.toml"), settings)?;
        prepare(dir.path())?;
        let (process, addr, http) = serve(serve_command(&binary, listen), dir.path())?;
        Ok(Self { process, addr, http, binary, dir })
    }

    /// Kills it with SIGKILL if it runs, and starts it again on the same data and address.
    pub fn restart(&mut self) -> anyhow::Result<()> {
        self.restart_with(|_| {})
    }

    /// As [`restart`](Self::restart), and from then on it is the `popq` at `binary`.
    pub fn upgrade(&mut self, binary: &Path) -> anyhow::Result<()> {
        self.binary = binary.into();
        self.restart()
    }

    /// As [`restart`](Self::restart), with its command changed.
    pub fn restart_with(&mut self, change: impl FnOnce(&mut Command)) -> anyhow::Result<()> {
        self.process.kill();
        let mut command = serve_command(&self.binary, &self.addr);
        change(&mut command);
        (self.process, _, self.http) = serve(command, self.dir.path())?;
        Ok(())
    }

    /// As [`restart`](Self::restart), and from then on it logs at `level` into the file that this gives.
    pub fn restart_logging(&mut self, level: &str) -> anyhow::Result<PathBuf> {
        let path = self.dir().join("log");
        let file = std::fs::File::create(&path)?;
        self.restart_with(|command| _ = command.env("POPQ_LOG", level).stderr(file))?;
        Ok(path)
    }

    /// Stops it with SIGTERM, which must succeed.
    pub fn stop(&mut self) -> anyhow::Result<()> {
        self.process.signal(Signal::TERM)?;
        let status = self.process.0.wait()?;
        ensure!(status.success(), "the broker ended with {status}");
        Ok(())
    }

    /// A folder for any files, which holds the data folder too.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Its data folder.
    pub fn data(&self) -> PathBuf {
        self.dir().join("data")
    }

    /// The files of its store whose names end so, oldest first.
    pub fn store_files(&self, ending: &str) -> anyhow::Result<Vec<PathBuf>> {
        let paths = self.data().join("store").read_dir()?.flatten().map(|entry| entry.path());
        let mut paths: Vec<_> = paths.filter(|path| path.to_string_lossy().ends_with(ending)).collect();
        paths.sort();
        Ok(paths)
    }

    /// The length of all the files of its store, but for the one that only reserves space.
    pub fn store_bytes(&self) -> anyhow::Result<u64> {
        let files = self.store_files("")?.into_iter().filter(|path| !path.ends_with("RESERVE"));
        Ok(files.filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum())
    }

    /// Its `admin.toml`.
    pub fn profile(&self) -> PathBuf {
        self.data().join("admin.toml")
    }

    /// A new client, with the default settings.
    pub async fn client(&self) -> anyhow::Result<Client> {
        Ok(self.client_builder().connect().await?)
    }

    /// Says how to connect to it, whatever the environment holds.
    pub fn client_builder(&self) -> popq_client::ClientBuilder {
        Client::builder().profile(self.profile()).addr(&self.addr)
    }

    /// The command line, set up to use this broker.
    pub fn popq(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command.env("POPQ_PROFILE", self.profile()).env_remove("POPQ_ADDR").stdin(Stdio::null());
        command
    }

    /// Waits until the counts of the topic's first group are as `wanted`.
    pub async fn stats_when(
        &self,
        topic: &str,
        wanted: impl Fn(&GroupStats) -> bool,
    ) -> anyhow::Result<GroupStats> {
        let (client, mut last) = (self.client().await?, None);
        let found = eventually("the counts are as wanted", async || {
            last = client.stats(None, None).await?.into_iter().find(|stats| stats.topic == topic);
            Ok(last.clone().filter(&wanted))
        });
        let found = found.await;
        client.close().await;
        found.with_context(|| format!("last counts: {last:?}"))
    }
}

/// With all that is in it.
pub fn copy_folder(from: &Path, to: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(to)?;
    for entry in from.read_dir()? {
        let name = entry?.file_name();
        let (from, to) = (from.join(&name), to.join(&name));
        if from.is_dir() { copy_folder(&from, &to)? } else { std::fs::copy(from, to).map(drop)? }
    }
    Ok(())
}

/// While a broker is down, any other socket on its IP address could be given its port. Linux
/// routes all of 127/8 to loopback, so there each broker gets an address to itself.
pub(crate) fn any_addr() -> String {
    if cfg!(target_os = "linux") {
        format!(
            "127.{}.{}.{}:0",
            rand::random_range(1..255),
            rand::random::<u8>(),
            rand::random_range(1..255)
        )
    } else {
        "127.0.0.1:0".into()
    }
}

fn serve_command(binary: &Path, listen: &str) -> Command {
    let mut command = Command::new(binary);
    command.args(["serve", "--json", "--listen", listen, "--data", "data", "--config", "settings.toml"]);
    command.args(["--http", "127.0.0.1:0"]).env("POPQ_LOG", "error");
    command
}

fn serve(mut command: Command, dir: &Path) -> anyhow::Result<(Process, String, String)> {
    let mut process = Process::spawn(command.current_dir(dir).stdin(Stdio::null()).stdout(Stdio::piped()))?;
    let (mut output, (tell, told)) =
        (process.0.stdout.take().context("no output")?, std::sync::mpsc::channel());
    std::thread::spawn(move || tell.send((BufReader::new(&mut output).lines().next(), output)));
    let (line, output) = told.recv_timeout(crate::waiting::PATIENCE).context("the broker's start hangs")?;
    process.0.stdout = Some(output);
    let line = line.context("the broker did not start")??;
    let ready: Value = serde_json::from_str(&line).context("the broker did not start")?;
    let addr = |name: &str| ready[name].as_str().map(str::to_owned).context("the broker named no address");
    Ok((process, addr("listen")?, addr("http")?))
}
