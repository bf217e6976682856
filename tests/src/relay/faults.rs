//! What a relay is told to do to what passes.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::Duration,
};

use tokio::net::UdpSocket;

const BREAKS_PER_SPELL: u32 = 16;

/// The share of packets, both ways, that meet each fault.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    /// They are dropped. TCP sends them again, so there they and all behind them are late.
    pub lost: f64,
    /// They come twice, which TCP does not show.
    pub repeated: f64,
    /// They are held for up to 30 ms, so others overtake them. TCP does not show that either.
    pub reordered: f64,
    /// Only their start comes. Of TCP's, a tenth as many do, and their connections break there. That happens
    /// only so often in one spell, since a copy of the store starts over at each break and would never arrive.
    pub cut_off: f64,
    /// All are held for this long.
    pub delay: Duration,
    /// Unless it is 0, a TCP connection passes no more bytes a second than this, each way.
    pub bytes_per_second: usize,
}

pub struct Shared {
    pub front: Arc<UdpSocket>,
    pub faults: Mutex<Faults>,
    pub losing_replies: AtomicBool,
    pub request_bytes: AtomicUsize,
}

#[derive(Default)]
pub struct Faults {
    pub weather: Weather,
    /// How many more TCP connections this weather may break.
    pub breaks_left: u32,
    pub unheard: Vec<SocketAddr>,
    pub unanswered: Vec<SocketAddr>,
}

impl Faults {
    pub fn set_weather(&mut self, weather: Weather) {
        (self.weather, self.breaks_left) = (weather, BREAKS_PER_SPELL);
    }

    /// Says whether a TCP connection breaks at this piece.
    pub fn breaks(&mut self) -> bool {
        let breaks = self.breaks_left > 0 && rand::random_bool(self.weather.cut_off / 10.0);
        self.breaks_left -= u32::from(breaks);
        breaks
    }
}

impl Shared {
    pub fn faults(&self) -> MutexGuard<'_, Faults> {
        self.faults.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
