//! The log's files, on the system's file system.

use std::{
    fs, io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use rustix::io::Errno;

use super::{
    blocks::Aligned,
    files::{File, Folder, Mode, Via},
    layout::BLOCK,
};

pub struct OsFolder(pub PathBuf);

struct OsFile {
    cached: fs::File,
    /// The same file with `O_DIRECT`, unless the file system refuses that.
    direct: Option<fs::File>,
}

impl Folder for OsFolder {
    fn list(&self) -> io::Result<Vec<String>> {
        self.0.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    fn open(&self, name: &str, mode: Mode) -> io::Result<Arc<dyn File>> {
        let (path, writes, mut options) = (self.0.join(name), mode == Mode::Write, fs::File::options());
        let cached = options.read(true).write(writes).create(writes).truncate(false).open(&path)?;
        Ok(Arc::new(OsFile { cached, direct: open_direct(options, &path) }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.0.join(from), self.0.join(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.0.join(name))
    }

    fn sync(&self) -> io::Result<()> {
        fs::File::open(&self.0)?.sync_all()
    }
}

#[cfg(target_os = "linux")]
fn open_direct(mut options: fs::OpenOptions, path: &Path) -> Option<fs::File> {
    use std::os::unix::fs::OpenOptionsExt;
    options.create(false).custom_flags(rustix::fs::OFlags::DIRECT.bits().cast_signed()).open(path).ok()
}

#[cfg(not(target_os = "linux"))]
fn open_direct(_: fs::OpenOptions, _: &Path) -> Option<fs::File> {
    None
}

impl OsFile {
    /// Gives `None` if the file system refuses, as it does where a sector is larger than a block.
    fn directly<T>(&self, via: Via, work: impl FnOnce(&fs::File) -> io::Result<T>) -> Option<io::Result<T>> {
        let outcome = self.direct.as_ref().filter(|_| via == Via::Device).map(work)?;
        let is_refused = outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput);
        (!is_refused).then_some(outcome)
    }
}

impl File for OsFile {
    fn length(&self) -> io::Result<u64> {
        Ok(self.cached.metadata()?.len())
    }

    fn is_linked(&self) -> io::Result<bool> {
        Ok(self.cached.metadata()?.nlink() > 1)
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        match rustix::fs::fallocate(&self.cached, rustix::fs::FallocateFlags::empty(), 0, length) {
            Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::NOSYS) => {
                self.cached.set_len(length.max(self.length()?))
            }
            outcome => Ok(outcome?),
        }
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        self.cached.set_len(length)
    }

    fn read(&self, offset: u64, length: usize, via: Via) -> io::Result<Bytes> {
        let read_blocks = |file: &fs::File| {
            let skipped = (offset % BLOCK) as usize;
            let mut blocks = Aligned::new((skipped + length).next_multiple_of(BLOCK as usize));
            let read = fill(file, offset - skipped as u64, blocks.as_mut(), BLOCK as usize)?;
            Ok(blocks.into_bytes().slice(skipped.min(read)..read.min(skipped + length)))
        };
        self.directly(via, read_blocks).unwrap_or_else(|| {
            #[cfg(target_os = "linux")]
            if via == Via::Device {
                rustix::fs::fadvise(&self.cached, 0, None, rustix::fs::Advice::DontNeed)?;
            }
            let mut bytes = vec![0; length];
            let read = fill(&self.cached, offset, &mut bytes, 1)?;
            Ok(Bytes::from(bytes).slice(..read))
        })
    }

    fn write(&self, offset: u64, bytes: &[u8], via: Via) -> io::Result<()> {
        let write = |file: &fs::File| file.write_all_at(bytes, offset);
        self.directly(via, write).unwrap_or_else(|| write(&self.cached))
    }

    /// On macOS this is `F_FULLFSYNC`, which empties the drive's cache too.
    fn sync_data(&self) -> io::Result<()> {
        self.cached.sync_data()
    }

    fn sync_all(&self) -> io::Result<()> {
        self.cached.sync_all()
    }
}

/// Reads until `buffer` is full or the file ends, as it does where a read ends within a `unit`. Gives the length.
fn fill(file: &fs::File, offset: u64, buffer: &mut [u8], unit: usize) -> io::Result<usize> {
    let mut filled = 0;
    while filled < buffer.len() && filled.is_multiple_of(unit) {
        match rustix::io::retry_on_intr(|| {
            rustix::io::pread(file, &mut buffer[filled..], offset + filled as u64)
        })? {
            0 => break,
            read => filled += read,
        }
    }
    Ok(filled)
}
