//! Signs of life.
//!
//! QUIC acknowledges what it receives, so a sender knows that its peer is there even while a ping is stuck behind
//! megabytes. TCP does not show its acknowledgements, and a forwarder would send its own. So the first stream of a
//! connection carries single bytes that stand in for them.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use tokio::time::{sleep, timeout};

use super::{
    socket::Traffic,
    stream::{Receiving, Sending},
};

const ANSWER_WITHIN: Duration = Duration::from_millis(200);
/// A silence is counted in this many steps, so that a process that was frozen does not blame its peer.
const LOOKS: u32 = 4;

pub struct Pulse {
    /// It answers when it has received this much, and has written nothing since.
    pub answers_bytes: u64,
    /// With a value, it is never silent for longer.
    pub keep_alive: Option<Duration>,
    /// It ends when the peer has been silent for this long.
    pub silence: Duration,
}

impl Pulse {
    /// Ends when the connection should.
    pub async fn run(self, traffic: &Traffic, (sending, mut receiving): (Sending, Receiving)) {
        tokio::select! {
            biased;
            () = async { while let Ok(Some(_)) = receiving.chunk().await {} } => {}
            () = self.answer(traffic, sending) => {}
            () = self.silence(traffic) => {}
        }
    }

    async fn answer(&self, traffic: &Traffic, mut sending: Sending) {
        loop {
            match self.keep_alive {
                Some(time) => sleep(time).await,
                None => {
                    traffic.has_received.notified().await;
                    sleep(ANSWER_WITHIN).await;
                    if traffic.unanswered_bytes.load(Relaxed) < self.answers_bytes {
                        continue;
                    }
                }
            }
            let _ = timeout(ANSWER_WITHIN, sending.write_some(&mut Bytes::from_static(&[0]))).await;
        }
    }

    async fn silence(&self, traffic: &Traffic) {
        let mut silent_looks = 0;
        while silent_looks < LOOKS {
            let before = traffic.received_bytes.load(Relaxed);
            sleep(self.silence / LOOKS).await;
            silent_looks = if traffic.received_bytes.load(Relaxed) == before { silent_looks + 1 } else { 0 };
        }
    }
}
