//! Copying a whole store to a node that the log cannot bring up to date: its tables and segments,
//! one after the other on one stream.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use popq_engine::rows::StoreError;
use popq_storage::DiskStore;
use popq_transport::{Reader, Writer};
use tempfile::TempDir;
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncWriteExt, BufWriter},
};

use super::{
    formats::{self, Applied},
    types::Types,
};

pub type Snapshot = openraft::type_config::alias::SnapshotOf<Types, Data>;

const BUFFER_BYTES: usize = 1 << 20;

pub enum Data {
    /// When it is sent it may be further on than its meta says, which Raft allows for.
    Live(Arc<DiskStore>),
    Received(Folder, Box<Applied>),
}

/// Where copies lie while they travel: beside the store, so that they are links, and can take its place.
#[derive(Clone)]
pub struct Scratch(PathBuf);

/// A copy of a store, which is deleted when this is dropped.
pub struct Folder(TempDir);

impl Scratch {
    /// Deletes what an earlier start has left.
    pub fn new(data: &Path) -> io::Result<Self> {
        let path = data.join("snapshots");
        let _ = std::fs::remove_dir_all(&path);
        std::fs::create_dir(&path).map(|()| Self(path))
    }

    fn folder(&self) -> io::Result<Folder> {
        tempfile::tempdir_in(&self.0).map(Folder)
    }
}

impl Data {
    /// It blocks.
    pub fn into_folder(self, scratch: &Scratch) -> Result<(Folder, Applied), StoreError> {
        match self {
            Self::Received(folder, applied) => Ok((folder, *applied)),
            Self::Live(store) => {
                let folder = scratch.folder().map_err(|cause| StoreError::Failed(cause.to_string()))?;
                let copy = store.copy(&folder.store())?;
                let applied = formats::applied(&copy)?.unwrap_or_default();
                copy.close().map(|()| (folder, applied))
            }
        }
    }
}

impl Folder {
    pub fn store(&self) -> PathBuf {
        self.0.path().join("store")
    }

    pub fn file_lengths(&self) -> io::Result<BTreeMap<String, u64>> {
        let mut lengths = BTreeMap::new();
        for entry in self.store().read_dir()? {
            let entry = entry?;
            lengths.insert(entry.file_name().to_string_lossy().into_owned(), entry.metadata()?.len());
        }
        Ok(lengths)
    }

    pub async fn send(&self, names: impl Iterator<Item = &String>, stream: &mut Writer) -> io::Result<()> {
        for name in names {
            let mut file = File::open(self.store().join(name)).await?;
            while let mut part = Vec::with_capacity(BUFFER_BYTES)
                && file.read_buf(&mut part).await? > 0
            {
                stream.write(part.into()).await?;
            }
        }
        Ok(())
    }

    /// It is durable when this returns.
    pub async fn receive(
        scratch: &Scratch,
        lengths: &BTreeMap<String, u64>,
        stream: &mut Reader,
    ) -> io::Result<Self> {
        let folder = scratch.folder()?;
        tokio::fs::create_dir(folder.store()).await?;
        for (name, &length) in lengths {
            if Path::new(name).file_name() != Some(name.as_ref()) {
                return Err(io::Error::other(format!("a snapshot has no file like {name:?}")));
            }
            let mut file =
                BufWriter::with_capacity(BUFFER_BYTES, File::create_new(folder.store().join(name)).await?);
            let mut left = length;
            while left > 0 {
                stream.has_more().await?.then_some(()).ok_or(io::ErrorKind::UnexpectedEof)?;
                let part = stream.take(left.try_into().unwrap_or(usize::MAX));
                file.write_all(&part).await?;
                left -= part.len() as u64;
            }
            file.flush().await?;
            file.get_ref().sync_all().await?;
        }
        File::open(folder.store()).await?.sync_all().await?;
        Ok(folder)
    }
}
