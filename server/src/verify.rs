//! Checking a stopped broker's data folder, and salvaging it.

use std::{path::Path, sync::Arc};

use popq_engine::{
    Engine,
    rows::{Commit, Rows, Store},
};
use popq_storage::{DiskStore, Finding, ReadOnly, Survey, Tuning, format1::OldStore};

use crate::{
    config::Config,
    data_dir::{DataDir, FORMAT, StoreFolder},
    error::Error,
    opening::finish_migration,
    replication::add_unapplied,
};

/// What [`verify`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verified {
    /// All that is damaged or missing. Empty if the store is whole.
    pub findings: Vec<Finding>,
    /// How many messages are intact.
    pub messages: u64,
}

/// Reads every row in the data folder of a broker that is stopped, and changes none. With
/// `salvage_to`, which must be missing or empty, it also makes a data folder of what is intact.
///
/// It blocks. It fails if not even the list of topics can be read.
pub fn verify(data: &Path, salvage_to: Option<&Path>) -> Result<Verified, Error> {
    let (config, data) = (Config::new(data), DataDir::lock_existing(data)?);
    let beyond_salvage =
        |cause| data.refused(format!("{cause}; nothing can be salvaged, so restore a backup"));
    finish_migration(&data)?;
    let (store, fault, is_consistent): (Arc<dyn Store>, _, _) = match data.store()? {
        StoreFolder { path, format: FORMAT } => {
            let mut store = ReadOnly::open(&path, &config.tuning()).map_err(beyond_salvage)?;
            let (mut unapplied, is_consistent) = (Commit::default(), store.is_consistent);
            let fault = store.fault.take().or(add_unapplied(&store, &mut unapplied).err());
            (Arc::new(Rows::under(Arc::new(store), unapplied)), fault, is_consistent)
        }
        StoreFolder { path, .. } => {
            let mut store = OldStore::open(&path).map_err(beyond_salvage)?;
            let (fault, is_consistent) = (store.fault.take(), store.is_consistent);
            (Arc::new(store), fault, is_consistent)
        }
    };
    let survey = Survey::of(store.clone(), is_consistent).map_err(beyond_salvage)?;

    let mut findings: Vec<Finding> = fault.iter().map(|fault| fault.to_string().into()).collect();
    findings.extend(survey.findings.iter().cloned());
    if findings.is_empty() {
        findings
            .extend(Engine::load(store, &config.rules()?, 0, 0).err().map(|fault| fault.to_string().into()));
    }
    if let Some(path) = salvage_to {
        DataDir::create(path, &data.identity_files()?)?.make_store(|folder| {
            DiskStore::create(folder)?;
            let new = Arc::new(DiskStore::open(folder, Tuning { is_patient: false, ..config.tuning() })?);
            survey.salvage(new.clone(), rand::random())?;
            new.close()
        })?;
    }
    Ok(Verified { findings, messages: survey.messages })
}
