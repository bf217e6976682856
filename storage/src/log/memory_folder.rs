//! A folder in memory that fails on demand and can lose power, for tests and fuzzing.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    files::{File, Folder, Mode, Via},
    layout::BLOCK,
};

/// A write is torn between any two of these.
const SECTOR: usize = 512;

#[derive(Clone, Default)]
pub struct MemoryFolder(Arc<Mutex<State>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This step and all later ones fail, as if the machine had stopped.
    Halt,
    /// This step fails with EIO. If it is a sync, what it was to write is dropped, but stays in the cache.
    Io,
    /// This step fails with ENOSPC. If it is a write, half of it is done.
    NoSpace,
}

#[derive(Default)]
struct State {
    files: Vec<Content>,
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    /// The names as they were after each change since the last sync.
    unsynced_names: Vec<BTreeMap<String, usize>>,
    /// How many changes and syncs were tried.
    steps: u64,
    fault: Option<(u64, Fault)>,
}

#[derive(Clone, Default)]
struct Content {
    cached: Vec<u8>,
    durable: Vec<u8>,
    /// The sectors that were written since the last sync.
    dirty: Vec<usize>,
}

struct MemoryFile(MemoryFolder, usize);

impl MemoryFolder {
    pub fn steps(&self) -> u64 {
        self.0.lock().steps
    }

    /// Makes a step fail, after `steps` more have worked.
    pub fn fail_after(&self, steps: u64, fault: Fault) {
        let mut state = self.0.lock();
        state.fault = Some((state.steps + steps, fault));
    }

    /// Gives the folder as a start finds it after a power cut. `survives` decides for each sector and length that
    /// was not synced. Names change in their order, so it is asked about those until it says no.
    pub fn after_power_cut(&self, mut survives: impl FnMut() -> bool) -> Self {
        let state = self.0.lock();
        let names = state.unsynced_names.iter().take_while(|_| survives()).last();
        let (mut after, names) = (State::default(), names.unwrap_or(&state.durable_names));
        for (name, &index) in names {
            let mut file = state.files[index].clone();
            let length = if survives() { file.cached.len() } else { file.durable.len() };
            file.dirty.retain(|_| survives());
            file.write_back(length);
            after.names.insert(name.clone(), after.files.len());
            after.files.push(Content { cached: file.durable.clone(), ..file });
        }
        after.durable_names = after.names.clone();
        Self(Arc::new(after.into()))
    }

    /// Lets a test look at a file, or damage it.
    pub fn edit<T>(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>) -> T) -> Option<T> {
        let mut state = self.0.lock();
        let index = *state.names.get(name)?;
        let file = &mut state.files[index];
        let outcome = edit(&mut file.cached);
        file.durable = file.cached.clone();
        Some(outcome)
    }

    /// The length of all its files.
    pub fn bytes(&self) -> usize {
        let state = self.0.lock();
        state.names.values().map(|&index| state.files[index].cached.len()).sum()
    }
}

impl State {
    fn step(&mut self) -> io::Result<()> {
        self.steps += 1;
        match self.fault {
            Some((at, Fault::Halt)) if self.steps > at => Err(io::Error::other("the machine has stopped")),
            Some((at, Fault::Io)) if self.steps == at + 1 => Err(rustix::io::Errno::IO.into()),
            Some((at, Fault::NoSpace)) if self.steps == at + 1 => Err(rustix::io::Errno::NOSPC.into()),
            _ => Ok(()),
        }
    }

    fn change_names(
        &mut self,
        change: impl FnOnce(&mut BTreeMap<String, usize>) -> Option<()>,
    ) -> io::Result<()> {
        self.step()?;
        change(&mut self.names).ok_or(io::ErrorKind::NotFound)?;
        self.unsynced_names.push(self.names.clone());
        Ok(())
    }
}

impl Content {
    fn write_back(&mut self, length: usize) {
        self.durable.resize(length, 0);
        for sector in self.dirty.drain(..) {
            let bytes = sector * SECTOR..((sector + 1) * SECTOR).min(length).min(self.cached.len());
            if let Some(written) = self.cached.get(bytes.clone()) {
                self.durable[bytes].copy_from_slice(written);
            }
        }
    }
}

impl Folder for MemoryFolder {
    fn list(&self) -> io::Result<Vec<String>> {
        Ok(self.0.lock().names.keys().cloned().collect())
    }

    fn open(&self, name: &str, mode: Mode) -> io::Result<Arc<dyn File>> {
        let mut state = self.0.lock();
        if mode == Mode::Write && !state.names.contains_key(name) {
            let index = state.files.len();
            state.files.push(Content::default());
            state.change_names(|names| names.insert(name.into(), index).is_none().then_some(()))?;
        }
        Ok(Arc::new(MemoryFile(self.clone(), *state.names.get(name).ok_or(io::ErrorKind::NotFound)?)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.lock().change_names(|names| names.remove(from).map(|index| _ = names.insert(to.into(), index)))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.lock().change_names(|names| names.remove(name).map(drop))
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.0.lock();
        state.step()?;
        (state.durable_names, state.unsynced_names) = (state.names.clone(), Vec::new());
        Ok(())
    }
}

impl MemoryFile {
    fn change(&self, change: impl FnOnce(&mut Content)) -> io::Result<()> {
        let mut state = self.0.0.lock();
        state.step().map(|()| change(&mut state.files[self.1]))
    }
}

impl File for MemoryFile {
    fn length(&self) -> io::Result<u64> {
        Ok(self.0.0.lock().files[self.1].cached.len() as u64)
    }

    fn is_linked(&self) -> io::Result<bool> {
        Ok(false)
    }

    fn allocate(&self, length: u64) -> io::Result<()> {
        self.change(|file| file.cached.resize(file.cached.len().max(length as usize), 0))
    }

    fn truncate(&self, length: u64) -> io::Result<()> {
        self.change(|file| file.cached.truncate(length as usize))
    }

    fn read(&self, offset: u64, length: usize, via: Via) -> io::Result<Bytes> {
        let state = self.0.0.lock();
        let file = &state.files[self.1];
        let bytes = if via == Via::Device && file.dirty.is_empty() { &file.durable } else { &file.cached };
        let rest = bytes.get(offset as usize..).unwrap_or_default();
        Ok(Bytes::copy_from_slice(&rest[..length.min(rest.len())]))
    }

    /// It is as strict as a device whose sectors have 4 KiB.
    fn write(&self, offset: u64, bytes: &[u8], via: Via) -> io::Result<()> {
        let alignment = offset | bytes.len() as u64 | bytes.as_ptr().addr() as u64;
        if via == Via::Device && !alignment.is_multiple_of(BLOCK) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let mut state = self.0.0.lock();
        let (outcome, start) = (state.step(), offset as usize);
        let end = start
            + match &outcome {
                Ok(()) => bytes.len(),
                Err(error) if error.kind() == io::ErrorKind::StorageFull => bytes.len() / 2 / SECTOR * SECTOR,
                Err(_) => 0,
            };
        let file = &mut state.files[self.1];
        file.cached.resize(file.cached.len().max(end), 0);
        file.cached[start..end].copy_from_slice(&bytes[..end - start]);
        file.dirty.extend(start / SECTOR..end.div_ceil(SECTOR));
        outcome
    }

    fn sync_data(&self) -> io::Result<()> {
        let mut state = self.0.0.lock();
        let (outcome, is_halt) = (state.step(), matches!(state.fault, Some((_, Fault::Halt))));
        let file = &mut state.files[self.1];
        match outcome {
            Ok(()) => file.write_back(file.cached.len()),
            Err(_) if is_halt => {}
            Err(_) => file.dirty.clear(),
        }
        outcome
    }

    fn sync_all(&self) -> io::Result<()> {
        self.sync_data()
    }
}
