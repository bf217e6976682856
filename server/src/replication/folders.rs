//! Preparing the data folders of nodes, and opening one.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use popq_certs::{Identity, Profile, files};
use popq_engine::rows::{Commit, Committer, StoreError};
use popq_protocol::limits;
use popq_storage::{DiskStore, Tuning};
use quinn::Endpoint;

use super::{
    format1::copy_old_log,
    formats::{self, Applied, LogId, Membership, Own},
    log::Log,
    machine::{Machine, add_unapplied},
    maintenance,
    node::Node,
    peers::Peers,
    records::{self, Edits},
    snapshot::Scratch,
};
use crate::{
    config::Config,
    data_dir::{DataDir, IdentityFiles},
    error::Error,
    listen::listen_addr,
    opening::{finish_migration, hold_tokens, open_store},
};

/// A node's data folder, to start a broker on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prepared {
    /// The node's id.
    pub node: u64,
    /// The `host:port` at which the others and clients reach it.
    pub addr: String,
    /// The folder.
    pub data: PathBuf,
}

/// Makes a data folder in `dir` for a node at each of `addrs`, and `admin.toml`. With `from`, the data
/// folder of a single broker that is stopped, they start with its messages and tokens. It blocks.
pub fn init(dir: &Path, addrs: &[String], from: Option<&Path>) -> Result<Vec<Prepared>, Error> {
    limits::one_to("the number of nodes", addrs.len() as u64, limits::MAX_NODES as u64)
        .map_err(|refusal| Error::Setting(refusal.message))?;
    for (index, addr) in addrs.iter().enumerate() {
        popq_certs::check_addr(addr)?;
        if addrs[..index].contains(addr) {
            return Err(Error::Setting(format!("two nodes have the address {addr}")));
        }
    }
    DataDir::check_empty(dir)?;
    let source = from.map(open_single).transpose()?;
    // A node that has outlived its cluster may lack the last commits, and a revocation with them.
    let is_restore = source.as_ref().is_some_and(|(_, opened)| opened.node.is_some());
    files::create_private_dir(dir)?;
    let identity = match &source {
        Some((data, _)) => data.identity_files()?,
        None => new_identity(dir)?,
    };

    // They start as if from one snapshot. So no log holds all that a store has, and whoever joins gets a copy.
    let (members, first): (BTreeMap<_, _>, _) =
        ((1..).zip(addrs.iter().cloned()).collect(), Some(LogId::default()));
    let membership = Membership::of_voters(members.clone());
    let applied =
        Applied { id: first, membership_id: first, membership, load: 0, last_node: addrs.len() as u64 };
    let fill = |folder: &Path| {
        let store = Arc::new(match &source {
            Some((_, opened)) => {
                let (copy, mut unapplied) = (opened.store.copy(folder)?, Commit::default());
                add_unapplied(&*opened.store, &mut unapplied)?;
                copy.commit(&unapplied).map(|()| copy)?
            }
            None => create(folder)?,
        });
        if is_restore {
            hold_tokens(&store)?;
        }
        let mut commit = Commit::default();
        formats::set_applied(&mut commit, &applied);
        store.commit(&commit).map(|()| store)
    };
    let cluster = rand::random();
    let prepare = |(node, addr)| {
        prepare(&dir.join(format!("node{node}")), Own { node, addr, cluster }, &identity, fill)
    };
    let nodes = members.into_iter().map(prepare).collect::<Result<Vec<_>, _>>()?;
    DataDir::lock(&nodes[0].data)?
        .identity()?
        .admin_profile(addrs.to_vec())
        .save(&dir.join(Profile::ADMIN_FILE))?;
    // A backup stays one.
    if let Some((data, OpenStore { store, is_unserved_copy: false, .. })) = source {
        // If it is ever used after all, it cannot know which tokens the cluster has revoked.
        hold_tokens(&store).map_err(|cause| data.failed(cause))?;
        data.hand_over()?;
    }
    Ok(nodes)
}

/// Checks that `data` is missing or an empty folder, as [`join`] needs.
pub fn check_vacant(data: &Path) -> Result<(), Error> {
    DataDir::check_empty(data)
}

/// Makes the data folder of a node that a running cluster has just added. It blocks.
pub fn join(
    data: &Path,
    cluster: u64,
    node: u64,
    addr: &str,
    identity: &BTreeMap<String, String>,
) -> Result<Prepared, Error> {
    prepare(data, Own { node, addr: addr.to_owned(), cluster }, identity, |folder| {
        create(folder).map(Arc::new)
    })
}

fn open_single(path: &Path) -> Result<(DataDir, OpenStore), Error> {
    let data = DataDir::lock_existing(path)?;
    finish_migration(&data)?;
    // Or an empty folder would be given a store.
    data.store()?;
    let opened = OpenStore::of(&data, &Config::new(path))?;
    Ok((data, opened))
}

fn new_identity(dir: &Path) -> Result<IdentityFiles, Error> {
    let scratch = tempfile::tempdir_in(dir)
        .map_err(|cause| Error::Data { path: dir.to_owned(), cause: cause.to_string() })?;
    let path = scratch.path().join("identity");
    Identity::load_or_create(&path)?;
    Ok(Identity::read_files(&path)?)
}

pub(super) fn create(folder: &Path) -> Result<DiskStore, StoreError> {
    DiskStore::create(folder)?;
    DiskStore::open(folder, Tuning::SMALL)
}

fn prepare(
    path: &Path,
    own: Own,
    identity: &IdentityFiles,
    fill: impl FnOnce(&Path) -> Result<Arc<DiskStore>, StoreError>,
) -> Result<Prepared, Error> {
    let data = DataDir::create(path, identity)?;
    data.make_store(|folder| {
        let store = fill(folder)?;
        Edits::default().set_own(&own).write(&store)?;
        store.close()
    })?;
    Ok(Prepared { node: own.node, addr: own.addr, data: path.to_owned() })
}

/// The store of any data folder.
pub struct OpenStore {
    pub store: Arc<DiskStore>,
    pub node: Option<NodeStorage>,
    /// Whether it is a backup or a salvage on which no broker has run.
    pub is_unserved_copy: bool,
}

impl OpenStore {
    pub fn of(data: &DataDir, config: &Config) -> Result<Self, Error> {
        data.check_not_handed_over()?;
        let (failed, looks_unserved) = (|cause| data.failed(cause), data.looks_unserved());
        let store = open_store(data, config.tuning(), copy_old_log)?;
        let node = records::own(&store).map_err(failed)?.map(|own| NodeStorage { own, store: store.clone() });
        Ok(Self { is_unserved_copy: looks_unserved && node.is_none(), store, node })
    }

    /// Fails unless a broker can run on it with these settings.
    pub fn check_servable(&self, data: &DataDir, config: &Config) -> Result<(), Error> {
        match &self.node {
            Some(_) if !config.sync => Err(Error::Setting(
                "sync cannot be off in a cluster: a node that forgets its vote can lose what the others have".into(),
            )),
            None if formats::applied(&*self.store).map_err(|cause| data.failed(cause))?.is_some() => Err(data.refused(
                "it is a node of a cluster, and has lost its vote and its entries; replace the node with `popq cluster remove` and `add`",
            )),
            _ => Ok(()),
        }
    }
}

/// The store of a node that is not yet started.
pub struct NodeStorage {
    own: Own,
    store: Arc<DiskStore>,
}

impl NodeStorage {
    pub fn addr(&self) -> &str {
        &self.own.addr
    }

    /// The addresses of the members, as far as it has applied them.
    pub fn member_addrs(&self) -> Result<Vec<String>, StoreError> {
        Ok(formats::applied(&*self.store)?.unwrap_or_default().membership.addrs.into_values().collect())
    }

    pub fn socket_addr(&self) -> Result<SocketAddr, Error> {
        listen_addr(self.addr()).map_err(|cause| {
            Error::Setting(format!(
                "this node's address is {}, but {cause}; say where with --listen",
                self.addr()
            ))
        })
    }

    pub async fn start(
        self,
        data: &DataDir,
        endpoint: &Endpoint,
        identity: &Arc<Identity>,
        config: &Config,
    ) -> Result<Arc<Node>, Error> {
        let scratch = Scratch::new(data.path()).map_err(|cause| data.refused(cause))?;
        let log = Log::start(self.store.clone(), config.memory().recent_entries())
            .map_err(|cause| data.refused(cause))?;
        let machine = Machine::new(self.store, scratch, log.clone()).map_err(|cause| data.failed(cause))?;
        let peers = Peers::new(endpoint.clone(), identity.clone(), config.transport);
        let node = Node::start(self.own, log, machine, peers, data.identity_files()?).await;
        let node = node.map_err(|cause| data.refused(cause))?;
        tokio::spawn(maintenance::run(node.clone(), config.cluster_log_bytes));
        Ok(node)
    }
}
