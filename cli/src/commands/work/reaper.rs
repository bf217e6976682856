//! A process that ends the running commands, with their children, when `popq work` dies.
//!
//! It reads `+GROUP` and `-GROUP` lines from a pipe, whose end tells it that the worker is gone.

use std::{
    collections::HashSet,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};

/// How often a process group that is ending is looked for.
pub const LOOK_EVERY: Duration = Duration::from_millis(5);

pub struct Reaper(Child);

impl Reaper {
    pub fn start(kill_after: Duration) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        // In a group of its own, so that what kills the worker's group spares it.
        command
            .args(["work-reaper", &kill_after.as_millis().to_string()])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0);
        command.spawn().map(Self)
    }

    pub fn watch(&self, group: Pid) {
        self.tell('+', group);
    }

    pub fn forget(&self, group: Pid) {
        self.tell('-', group);
    }

    fn tell(&self, change: char, group: Pid) {
        let line = format!("{change}{}\n", group.as_raw_nonzero());
        let _ = self.0.stdin.as_ref().map(|mut pipe| pipe.write_all(line.as_bytes()));
    }
}

/// Asks all processes of the group to end, also those that are stopped. Says whether it has any.
pub fn terminate(group: Pid) -> bool {
    kill_process_group(group, Signal::TERM).and_then(|()| kill_process_group(group, Signal::CONT)).is_ok()
}

/// The reaper process itself.
pub fn reap(kill_after: Duration) {
    let mut groups = HashSet::new();
    for line in io::stdin().lines().map_while(Result::ok) {
        // To the system, group 1 would mean every process.
        match line.parse::<i32>() {
            Ok(group @ 2..) => groups.insert(group),
            Ok(group) => groups.remove(&group.saturating_neg()),
            Err(_) => false,
        };
    }
    let mut left =
        Vec::from_iter(groups.into_iter().filter_map(Pid::from_raw).filter(|&group| terminate(group)));
    let began = Instant::now();
    while !left.is_empty() && began.elapsed() < kill_after {
        std::thread::sleep(LOOK_EVERY);
        left.retain(|&group| test_kill_process_group(group).is_ok());
    }
    for group in left {
        let _ = kill_process_group(group, Signal::KILL);
    }
}
