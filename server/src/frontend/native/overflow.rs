//! Warning of a UDP buffer that is too small.
//!
//! Most Linux machines grant far less than QUIC asks for, and under most loads that does no harm. So the broker
//! warns only once its socket has dropped packets. Other systems do not say whether it has.

use std::{fs, io, net::UdpSocket, time::Duration};

use popq_transport::quic::SOCKET_BUFFER_BYTES;

const LOOK_EVERY: Duration = Duration::from_secs(10);
/// Fewer drops than this between two looks cost next to nothing.
const HARMFUL_DROPS: u64 = 100;

/// A socket whose buffer the system has clamped.
pub struct Clamped {
    buffer_bytes: usize,
    inode: String,
    drops: u64,
}

impl Clamped {
    pub fn of(socket: &UdpSocket) -> io::Result<Option<Self>> {
        // Linux doubles the size, to make room for its own bookkeeping.
        let buffer_bytes = socket2::SockRef::from(socket).recv_buffer_size()? / 2;
        let inode = rustix::fs::fstat(socket)?.st_ino.to_string();
        Ok((buffer_bytes < SOCKET_BUFFER_BYTES).then_some(Self { buffer_bytes, inode, drops: 0 }))
    }

    /// Ends after one warning, or when the socket is gone.
    pub async fn watch(mut self) {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let Ok((Some(warning), looked)) = tokio::task::spawn_blocking(move || (self.look(), self)).await
            else {
                return;
            };
            match warning {
                Some(warning) => return tracing::warn!("{warning}"),
                None => self = looked,
            }
        }
    }

    /// Gives `None` if the system does not list the socket, and otherwise any warning that is due.
    fn look(&mut self) -> Option<Option<String>> {
        let tables = ["udp", "udp6"]
            .map(|name| fs::read_to_string(format!("/proc/self/net/{name}")).unwrap_or_default());
        let mut lines = tables.iter().flat_map(|table| table.lines());
        let own = lines.find(|line| line.split_whitespace().nth(9) == Some(&self.inode))?;
        let drops: u64 = own.split_whitespace().nth(12)?.parse().ok()?;
        let dropped = drops.saturating_sub(std::mem::replace(&mut self.drops, drops));
        Some((dropped >= HARMFUL_DROPS).then(|| {
            format!(
                "{dropped} packets were dropped, since the system limits UDP buffers to {} KiB; calls are slower for it, so run `sysctl -w net.core.rmem_max={SOCKET_BUFFER_BYTES} net.core.wmem_max={SOCKET_BUFFER_BYTES}` and restart",
                self.buffer_bytes >> 10
            )
        }))
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_small_buffer_gets_a_warning_once_it_has_overflowed() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&socket).set_recv_buffer_size(16 << 10).unwrap();
    let mut clamped = Clamped::of(&socket).unwrap().unwrap();
    assert_eq!(clamped.look(), Some(None));

    (0..1000).for_each(|_| drop(socket.send_to(&[0; 1200], socket.local_addr().unwrap())));
    let warning = clamped.look().flatten().unwrap();
    assert!(warning.contains("to 16 KiB") && warning.contains("net.core.rmem_max=4194304"), "{warning}");
    drop(socket);
    assert_eq!(clamped.look(), None);
}
