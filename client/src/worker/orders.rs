//! Being told to stop.

use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stop {
    No,
    Drain,
    /// The worker stops with no more grace.
    Now,
}

/// What the worker is told by its owner and by signals.
pub struct Orders {
    stop: watch::Receiver<Stop>,
    signals: Option<Signals>,
    level: Stop,
}

impl Orders {
    pub fn new(stop: watch::Receiver<Stop>, heeds_signals: bool) -> std::io::Result<Self> {
        Ok(Self { stop, signals: heeds_signals.then(Signals::new).transpose()?, level: Stop::No })
    }

    /// Completes once it has been told at least `level`.
    pub async fn reach(&mut self, level: Stop) {
        while self.level < level {
            let signal = async {
                match &mut self.signals {
                    Some(signals) => signals.next().await,
                    None => std::future::pending().await,
                }
            };
            self.level = tokio::select! {
                () = signal => if self.level == Stop::No { Stop::Drain } else { Stop::Now },
                told = self.stop.wait_for(|told| *told > self.level) => told.map_or(Stop::Now, |told| *told),
            };
        }
    }
}

#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn new() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(not(unix))]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(not(unix))]
impl Signals {
    fn new() -> std::io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
