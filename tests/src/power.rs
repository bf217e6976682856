//! Power cuts. SIGKILL leaves the page cache intact, so the broker runs under strace, and what its
//! system calls show was never synced is then taken out of its files.

use std::{
    collections::HashMap,
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;

use crate::{Broker, eventually};

/// A broker's system calls since a start.
pub struct Trace(PathBuf);

/// A file that was made while it was traced. RocksDB only appends, and its files are counted in bytes.
/// A segment has its length from the start, and is counted in writes.
#[derive(Default)]
struct Appended {
    written: u64,
    synced: u64,
    /// Whether its folder has been synced since.
    is_named: bool,
    /// Where each write to a segment went.
    blocks: Vec<Range<u64>>,
}

/// What a call makes true if it succeeds. A sync covers only what was there when it began.
enum Effect {
    Creates,
    Writes(PathBuf),
    WritesAt(PathBuf, u64),
    Syncs(PathBuf, u64),
    Names(Vec<PathBuf>),
    /// Two folders have changed places, so these are the files under their new names.
    Swaps(Vec<(PathBuf, Appended)>),
}

impl Trace {
    /// Restarts the broker. `tampering` is what strace does to its `fdatasync` calls, like `delay_enter=5ms`.
    pub fn start(broker: &mut Broker, tampering: &str) -> anyhow::Result<Self> {
        Self::start_for(broker, tampering, None)
    }

    /// As [`start`](Self::start). With `only`, it sees and tampers with the calls on that file alone.
    pub fn start_for(broker: &mut Broker, tampering: &str, only: Option<&Path>) -> anyhow::Result<Self> {
        let path = broker.dir().join("trace");
        broker.restart_with(|command| {
            let mut traced = Command::new("strace");
            // With -D the child is the broker itself.
            traced.args([
                "-D",
                "-f",
                "--seccomp-bpf",
                "-y",
                "-s0",
                "-e",
                "trace=openat,write,pwrite64,fsync,fdatasync,renameat2",
            ]);
            traced.args(only.into_iter().flat_map(|file| [Path::new("-P"), file]));
            traced.arg(format!("--inject=fdatasync:{tampering}")).arg("-o").arg(&path);
            traced.arg(command.get_program()).args(command.get_args()).env("POPQ_LOG", "off");
            *command = traced;
        })?;
        Ok(Self(path))
    }

    /// How often a file in the folder `name` has been synced so far.
    pub fn syncs_in(&self, name: &str) -> anyhow::Result<usize> {
        let (trace, folder) = (fs::read_to_string(&self.0)?, format!("/{name}/"));
        Ok(trace.lines().filter(|line| line.contains("sync(") && line.contains(&folder)).count())
    }

    /// Kills the broker, and keeps `share` of each file's unsynced end. Says how many bytes it took away.
    pub async fn cut_power(self, broker: &mut Broker, share: f64) -> anyhow::Result<u64> {
        let pid = broker.process.0.id().to_string();
        broker.process.kill();
        let trace = eventually("strace has written all", async || {
            let trace = fs::read_to_string(&self.0)?;
            let is_end = |line: &str| line.split_whitespace().take(3).eq([&pid, "+++", "killed"]);
            Ok(trace.lines().any(is_end).then_some(trace))
        });
        let mut taken = 0;
        for (path, file) in appended(&trace.await?)? {
            let Ok(length) = path.metadata().map(|found| found.len()) else { continue };
            if !file.blocks.is_empty() {
                let segment = File::options().write(true).open(path)?;
                for Range { start, end } in &file.blocks[file.synced as usize..] {
                    let lost = (start + ((end - start) as f64 * share) as u64).min(length)..length.min(*end);
                    segment.write_all_at(&vec![0; (lost.end - lost.start) as usize], lost.start)?;
                    taken += lost.end - lost.start;
                }
                continue;
            }
            let unsynced = length.checked_sub(file.synced);
            let unsynced =
                unsynced.with_context(|| format!("{} is not the file that was traced", path.display()))?;
            let kept = if file.is_named { file.synced + (unsynced as f64 * share) as u64 } else { 0 };
            if file.is_named {
                File::options().write(true).open(path)?.set_len(kept)?
            } else {
                fs::remove_file(path)?
            }
            taken += length - kept;
        }
        Ok(taken)
    }
}

fn appended(trace: &str) -> anyhow::Result<HashMap<PathBuf, Appended>> {
    let (mut files, mut under_way) = (HashMap::<PathBuf, Appended>::new(), HashMap::new());
    for (thread, line) in trace.lines().filter_map(|line| line.split_once(' ')) {
        if let Some((call, arguments)) =
            line.trim_start().split_once('(').filter(|(call, _)| !call.starts_with('<'))
        {
            let path = path_in(arguments).unwrap_or_default();
            let names: Vec<_> = arguments.split('"').skip(1).step_by(2).map(Path::new).collect();
            // A call that gives a name to another file may take effect and never return. So what was
            // known under that name is forgotten as the call begins.
            let effect = match (call, files.get(&path)) {
                ("openat", _) if arguments.contains("O_CREAT") => {
                    files.retain(|file, _| !names.contains(&file.as_path()));
                    Some(Effect::Creates)
                }
                ("renameat2", _) if arguments.contains("RENAME_EXCHANGE") => {
                    Some(Effect::Swaps(take_swapped(&mut files, names[0], names[1])))
                }
                ("write", Some(_)) => Some(Effect::Writes(path)),
                ("pwrite64", _) if path.extension().is_some_and(|ending| ending == "seg") => {
                    let offset = arguments.split(", ").nth(3).and_then(|rest| rest.split([')', ' ']).next());
                    Some(Effect::WritesAt(path, offset.context("no offset")?.parse()?))
                }
                ("fsync" | "fdatasync", Some(file)) => Some(Effect::Syncs(path, file.written)),
                ("fsync" | "fdatasync", None) => Some(Effect::Names(
                    files.keys().filter(|file| file.parent() == Some(&path)).cloned().collect(),
                )),
                _ => None,
            };
            under_way.insert(thread, effect);
        }
        let Some((_, result)) = line.rsplit_once(" = ") else { continue };
        let number = result.split([' ', '<']).next().and_then(|number| number.parse::<u64>().ok());
        match under_way.remove(thread).flatten().zip(number) {
            Some((Effect::Creates, _)) => files.extend(
                path_in(result).filter(|path| holds_rows(path)).map(|path| (path, Appended::default())),
            ),
            Some((Effect::Writes(path), bytes)) => files.get_mut(&path).context("no file")?.written += bytes,
            Some((Effect::WritesAt(path, offset), bytes)) => {
                let segment = files.entry(path).or_default();
                segment.blocks.push(offset..offset + bytes);
                segment.written += 1;
            }
            Some((Effect::Syncs(path, bytes), _)) => files.get_mut(&path).context("no file")?.synced = bytes,
            Some((Effect::Names(paths), _)) => {
                paths.into_iter().for_each(|path| files.entry(path).or_default().is_named = true)
            }
            Some((Effect::Swaps(swapped), _)) => files.extend(swapped),
            None => {}
        }
    }
    Ok(files)
}

/// A node that gets a copy of the store swaps it with its own, whose files may have the same names.
fn take_swapped(
    files: &mut HashMap<PathBuf, Appended>,
    one: &Path,
    other: &Path,
) -> Vec<(PathBuf, Appended)> {
    let swapped = |file: &Path| {
        let moved = |from, to: &Path| Some(to.join(file.strip_prefix(from).ok()?));
        moved(one, other).or_else(|| moved(other, one))
    };
    let taken = files.extract_if(|file, _| swapped(file).is_some());
    taken.filter_map(|(path, file)| Some((swapped(&path)?, file))).collect()
}

/// strace shows a descriptor as `7</its/path>`.
fn path_in(text: &str) -> Option<PathBuf> {
    Some(text.split_once('<')?.1.split_once('>')?.0.into())
}

fn holds_rows(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("MANIFEST") || name.ends_with(".sst")
}

#[test]
fn a_name_that_passes_to_another_file_takes_none_of_its_history() {
    let written = r#"1 openat(AT_FDCWD</d>, "/d/store/7.sst", O_WRONLY|O_CREAT|O_TRUNC, 0644) = 5</d/store/7.sst>
1 write(5</d/store/7.sst>, ""..., 900) = 900
1 fdatasync(5</d/store/7.sst>) = 0
1 openat(AT_FDCWD</d>, "/d/new/7.sst", O_WRONLY|O_CREAT|O_EXCL, 0644) = 6</d/new/7.sst>
1 write(6</d/new/7.sst>, ""..., 40) = 40
1 fsync(6</d/new/7.sst>) = 0
"#;
    let synced = |last: &str| {
        appended(&format!("{written}{last}"))
            .unwrap()
            .get(Path::new("/d/store/7.sst"))
            .map(|file| file.synced)
    };
    let swap = r#"1 renameat2(AT_FDCWD</d>, "/d/new", AT_FDCWD</d>, "/d/store", RENAME_EXCHANGE)"#;
    assert_eq!(synced(""), Some(900));
    assert_eq!(synced(&format!("{swap} = 0")), Some(40));
    assert_eq!(synced(&format!("{swap} = ?")), None);
    assert_eq!(
        synced(r#"1 openat(AT_FDCWD</d>, "/d/store/7.sst", O_WRONLY|O_CREAT|O_TRUNC, 0644) = ?"#),
        None
    );
}
