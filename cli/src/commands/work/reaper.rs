//! A process that sees to it that no process of a command outlives its job for long, even if `popq work` dies.
//!
//! It reads lines like `+GROUP` from a pipe, whose end tells it that the worker is gone.

use std::{
    collections::HashMap,
    io::{self, Write},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::mpsc::{self, RecvTimeoutError},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, getpid, kill_process_group, test_kill_process_group};

/// How often a process group that is ending is looked for.
pub const LOOK_EVERY: Duration = Duration::from_millis(5);
/// It lacks "popq", so that `pkill -9 popq` spares the reaper.
const NAME: &str = "work-reaper";

/// What a line says of its group: that it runs, that it has had its SIGTERM, or that it is gone.
const RUNS: char = '+';
const ENDS: char = '~';
const IS_GONE: char = '-';

pub struct Reaper {
    process: Mutex<Child>,
    pipe: io::PipeWriter,
}

impl Reaper {
    pub fn start(kill_after: Duration) -> io::Result<Self> {
        let (mut command, (lines, pipe)) = (Command::new(std::env::current_exe()?), io::pipe()?);
        // In a group of its own, so that what kills the worker's group spares it.
        command
            .arg0(NAME)
            .args([NAME, &kill_after.as_millis().to_string()])
            .stdin(lines)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0);
        Ok(Self { process: command.spawn()?.into(), pipe })
    }

    /// The command's own process names its group before it runs, so at no moment is it unwatched.
    #[expect(unsafe_code)]
    pub fn watch(&self, command: &mut Command) -> io::Result<()> {
        if self.process.lock().try_wait()?.is_some() {
            return Err(io::Error::other("the process that cleans up after commands was killed"));
        }
        let pipe = self.pipe.try_clone()?;
        // SAFETY: between fork and exec this makes two system calls, and takes no lock and no memory.
        unsafe { command.pre_exec(move || tell(&pipe, RUNS, getpid())) };
        Ok(())
    }

    /// Sends the group its one SIGTERM. The reaper kills what is left of it in time.
    pub fn end(&self, group: Pid) {
        let _ = tell(&self.pipe, if terminate(group) { ENDS } else { IS_GONE }, group);
    }
}

/// The news goes in one write, which a pipe keeps whole.
fn tell(mut pipe: &io::PipeWriter, news: char, group: Pid) -> io::Result<()> {
    let mut line = io::Cursor::new([0; 16]);
    writeln!(line, "{news}{}", group.as_raw_nonzero())?;
    pipe.write_all(&line.get_ref()[..line.position() as usize])
}

/// Asks all processes of the group to end, also those that are stopped. Says whether it has any.
fn terminate(group: Pid) -> bool {
    kill_process_group(group, Signal::TERM).and_then(|()| kill_process_group(group, Signal::CONT)).is_ok()
}

/// The reaper process itself.
pub fn reap(kill_after: Duration) {
    let _ = std::fs::write("/proc/self/comm", NAME);
    let (sender, lines) = mpsc::sync_channel(1024);
    std::thread::spawn(move || {
        io::stdin().lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    let mut groups = Groups { all: HashMap::new(), kill_after };
    loop {
        match lines.recv_timeout(if groups.kill_overdue() { LOOK_EVERY } else { Duration::MAX }) {
            Ok(line) => groups.note(&line),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
    }
    for (&group, since) in groups.all.iter_mut().filter(|(_, since)| since.is_none()) {
        terminate(group);
        *since = Some(Instant::now());
    }
    while groups.kill_overdue() {
        std::thread::sleep(LOOK_EVERY);
    }
}

struct Groups {
    /// With the time of its SIGTERM, once it has had that.
    all: HashMap<Pid, Option<Instant>>,
    kill_after: Duration,
}

impl Groups {
    fn note(&mut self, line: &str) {
        // To the system, group 1 would mean every process.
        let group = line.get(1..).and_then(|number| number.parse().ok()).filter(|&number| number > 1);
        match (line.chars().next(), group.and_then(Pid::from_raw)) {
            (Some(RUNS), Some(group)) => self.all.insert(group, None),
            (Some(ENDS), Some(group)) => self.all.insert(group, Some(Instant::now())),
            (_, group) => group.and_then(|group| self.all.remove(&group)),
        };
    }

    /// Also forgets those that are gone, whose numbers may be used again. Says whether any is still ending.
    fn kill_overdue(&mut self) -> bool {
        self.all.retain(|&group, since| match since {
            None => true,
            Some(since) if since.elapsed() < self.kill_after => test_kill_process_group(group).is_ok(),
            Some(_) => {
                let _ = kill_process_group(group, Signal::KILL);
                false
            }
        });
        self.all.values().any(Option::is_some)
    }
}
