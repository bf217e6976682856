//! The segment files: making them, reading values from them, and using them again.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use parking_lot::Mutex;
use popq_engine::rows::StoreError;

use super::{
    blocks::{Aligned, BlockWriter},
    files::{File, Folder, Mode, Via, cannot, open_existing},
    layout::{BLOCK, Place, SegmentHeader, segment_id, segment_name},
};

/// The ending of a file that is no segment yet, or no longer. A start deletes those.
const SPARE: &str = ".spare";
const MAX_SPARES: usize = 2;
/// The most segments that are kept open for reading.
const MAX_OPEN: usize = 64;
/// Smaller values are read through the page cache, which then has their neighbours too.
const DIRECT_READ_BYTES: usize = 32 << 10;

pub struct Segments {
    folder: Arc<dyn Folder>,
    next_id: AtomicU64,
    /// The one that was read last comes last.
    open: Mutex<VecDeque<(u64, Arc<dyn File>)>>,
    /// The names and lengths of files that wait to be used again.
    spares: Mutex<Vec<(String, u64)>>,
}

/// A segment that is durable, and has nothing but its header.
pub(super) struct NewSegment {
    pub header: SegmentHeader,
    pub file: Arc<dyn File>,
    pub length: u64,
    /// Up to here its blocks have been written before, so a write to them changes nothing else of the file.
    pub used_blocks_end: u64,
}

/// A segment that is being filled with values that outlive the segments in which they were.
pub struct KeptSegment<'a> {
    pub id: u64,
    writer: BlockWriter<'a>,
}

fn list(folder: &dyn Folder) -> Result<Vec<String>, StoreError> {
    folder.list().map_err(cannot("list", "the store's folder"))
}

/// The ids of the segments in a folder, in order.
pub(super) fn ids(folder: &dyn Folder) -> Result<Vec<u64>, StoreError> {
    let mut ids = Vec::from_iter(list(folder)?.iter().filter_map(|name| segment_id(name)));
    ids.sort_unstable();
    Ok(ids)
}

impl Segments {
    pub fn new(folder: Arc<dyn Folder>) -> Result<Self, StoreError> {
        let next_id = ids(&*folder)?.last().map_or(1, |last| last.saturating_add(1)).into();
        Ok(Self { folder, next_id, open: Mutex::default(), spares: Mutex::default() })
    }

    /// Fails unless the segment is there, and reaches `end`.
    pub fn check(&self, id: u64, end: u64) -> Result<(), StoreError> {
        let name = segment_name(id);
        match open_existing(&*self.folder, &name)?.length().map_err(cannot("read", &name))? {
            length if length >= end => Ok(()),
            length => Err(StoreError::Damaged(format!(
                "its file {name} is cut short, from {end} bytes to {length}"
            ))),
        }
    }

    /// Whether a backup shares the segment's file, so that removing it would free nothing.
    pub fn is_shared(&self, id: u64) -> bool {
        self.file(id).is_ok_and(|file| file.is_linked().unwrap_or(false))
    }

    /// Deletes the spare files, and the segments that are not needed.
    pub fn remove_strays(&self, is_needed: impl Fn(u64) -> bool) -> Result<(), StoreError> {
        let is_stray = |name: &String| segment_id(name).map_or(name.ends_with(SPARE), |id| !is_needed(id));
        let remove = |name: String| self.folder.remove(&name).map_err(cannot("delete", &name));
        list(&*self.folder)?.into_iter().filter(is_stray).try_for_each(remove)
    }

    /// Cuts off what follows `end`.
    pub fn trim(&self, id: u64, end: u64) -> Result<(), StoreError> {
        let name = segment_name(id);
        let trim = |file: Arc<dyn File>| if file.length()? > end { file.truncate(end) } else { Ok(()) };
        self.folder.open(&name, Mode::Write).and_then(trim).map_err(cannot("trim", &name))
    }

    /// Gives a value, unless it is damaged, or its segment has been removed.
    pub fn read(&self, place: Place) -> Result<Bytes, StoreError> {
        match self.read_as_it_is(place)? {
            (bytes, true) => Ok(bytes),
            (_, false) => Err(StoreError::Damaged(format!(
                "the {} bytes at {} of its file {} do not match their checksum",
                place.length,
                place.offset,
                segment_name(place.segment)
            ))),
        }
    }

    /// Gives what lies at a place, and whether that is intact.
    pub fn read_as_it_is(&self, place: Place) -> Result<(Bytes, bool), StoreError> {
        let (file, length) = (self.file(place.segment)?, place.length as usize);
        let read = |via| {
            let bytes = file.read(place.offset.into(), length, via);
            let bytes = bytes.map_err(|error| cannot("read", &segment_name(place.segment))(error))?;
            let is_intact = bytes.len() == length && crc_fast::crc32_iscsi(&bytes) == place.checksum;
            Ok((bytes, is_intact))
        };
        // Writes go past the cache, so only the device can show that a value is damaged.
        match (length < DIRECT_READ_BYTES).then(|| read(Via::Cache)).transpose()? {
            Some((bytes, true)) => Ok((bytes, true)),
            _ => read(Via::Device),
        }
    }

    fn file(&self, id: u64) -> Result<Arc<dyn File>, StoreError> {
        let mut open = self.open.lock();
        let file = match open.iter().rposition(|(other, _)| *other == id).and_then(|at| open.remove(at)) {
            Some((_, file)) => file,
            None => open_existing(&*self.folder, &segment_name(id))?,
        };
        if open.len() == MAX_OPEN {
            open.pop_front();
        }
        open.push_back((id, file.clone()));
        Ok(file)
    }

    /// Makes a segment of values, which have `bytes` in all at most. Gives its id and its length once it is durable.
    pub fn keep(
        &self,
        bytes: u64,
        fill: impl FnOnce(&mut KeptSegment) -> Result<(), StoreError>,
    ) -> Result<(u64, u64), StoreError> {
        let end_after = |position: u64| (position + size_of::<u32>() as u64).next_multiple_of(BLOCK);
        let NewSegment { header, file, .. } = self.create(None, None, end_after(BLOCK + bytes))?;
        let mut buffer = Aligned::for_writing();
        let writer = BlockWriter::new(&*file, Via::Device, &mut buffer, BLOCK, header.digest(BLOCK));
        let mut kept = KeptSegment { id: header.id, writer };
        let filled = fill(&mut kept).and_then(|()| {
            let end = end_after(kept.writer.position());
            let finished = kept.writer.finish(end).and_then(|()| file.sync_data());
            finished.map(|()| (header.id, end)).map_err(cannot("write", &segment_name(header.id)))
        });
        filled.inspect_err(|_| _ = self.folder.remove(&segment_name(header.id)))
    }

    /// Makes a segment for frames. It has `least` bytes or more, and `wanted` if it is new and there is room.
    pub(super) fn begin(&self, follows: u64, least: u64, wanted: u64) -> Result<NewSegment, StoreError> {
        let spare = {
            let mut spares = self.spares.lock();
            let fitting = spares.iter().position(|&(_, length)| length >= least.max(wanted / 2));
            fitting.map(|at| spares.swap_remove(at))
        };
        match spare {
            Some((name, length)) => self.create(Some(follows), Some(name), length),
            None if wanted > least => {
                self.create(Some(follows), None, wanted).or_else(|_| self.create(Some(follows), None, least))
            }
            None => self.create(Some(follows), None, least),
        }
    }

    /// The file gets a segment's name only when its header is durable.
    fn create(
        &self,
        follows: Option<u64>,
        spare: Option<String>,
        length: u64,
    ) -> Result<NewSegment, StoreError> {
        let header = SegmentHeader { id: self.next_id.fetch_add(1, SeqCst), salt: rand::random(), follows };
        let used_blocks_end = if spare.is_some() { length } else { BLOCK };
        let (draft, name) = (spare.unwrap_or_else(|| spare_name(header.id)), segment_name(header.id));
        let create = || -> io::Result<_> {
            let (file, mut block) = (self.folder.open(&draft, Mode::Write)?, Aligned::new(BLOCK as usize));
            file.allocate(length)?;
            block.as_mut().write_all(&header.encode())?;
            file.write(0, block.as_mut(), Via::Device)?;
            file.sync_all()?;
            self.folder.rename(&draft, &name)?;
            self.folder.sync().map(|()| NewSegment { header, file, length, used_blocks_end })
        };
        create()
            .inspect_err(|_| [&draft, &name].into_iter().for_each(|name| _ = self.folder.remove(name)))
            .map_err(cannot("make", &name))
    }

    /// Takes away a segment that nothing refers to. With `reuse` its file may become a later segment's, unless
    /// a backup shares it.
    pub fn remove(&self, id: u64, reuse: bool) -> Result<(), StoreError> {
        let name = segment_name(id);
        let remove = || {
            if reuse && self.spares.lock().len() < MAX_SPARES {
                let file = self.folder.open(&name, Mode::Read)?;
                if !file.is_linked()? {
                    let spare = (spare_name(id), file.length()?);
                    return self.folder.rename(&name, &spare.0).map(|()| self.spares.lock().push(spare));
                }
            }
            self.folder.remove(&name)
        };
        let removed = remove().map_err(cannot("delete", &name));
        self.open.lock().retain(|(other, _)| *other != id);
        removed
    }

    /// Deletes the spare files that are shorter than `least`.
    pub fn drop_spares(&self, least: u64) -> Result<(), StoreError> {
        let spares = Vec::from_iter(self.spares.lock().extract_if(.., |(_, length)| *length < least));
        spares.iter().try_for_each(|(name, _)| self.folder.remove(name).map_err(cannot("delete", name)))
    }
}

fn spare_name(id: u64) -> String {
    format!("{id:010}{SPARE}")
}

impl KeptSegment<'_> {
    /// Adds a value that has this checksum, and gives its place.
    pub fn push(&mut self, value: &[u8], checksum: u32) -> Result<Place, StoreError> {
        let (offset, length) = (self.writer.position() as u32, value.len() as u32);
        self.writer.write_all(value).map_err(|error| cannot("write", &segment_name(self.id))(error))?;
        Ok(Place { segment: self.id, offset, length, checksum })
    }
}
