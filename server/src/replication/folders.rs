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
use popq_storage::Rocks;
use quinn::Endpoint;

use super::{
    formats::{self, Applied, LogId, Membership, Own},
    log::Log,
    machine::Machine,
    maintenance,
    node::Node,
    peers::Peers,
    snapshot::Scratch,
};
use crate::{
    config::Config,
    data_dir::{DataDir, IdentityFiles, hold_tokens},
    error::Error,
    listen::listen_addr,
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
    let is_restore = source.as_ref().is_some_and(|(data, _)| data.raft_log().exists());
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
            Some((_, store)) => store.copy(folder)?,
            None => create(folder)?,
        });
        if is_restore {
            hold_tokens(&store)?;
        }
        let mut commit = Commit::default();
        commit.number = store.written();
        formats::set_applied(&mut commit, &applied);
        store.commit(&commit).and_then(|()| store.close())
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
    if let Some((data, store)) = source.filter(|(data, _)| !data.is_unserved_copy()) {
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
    prepare(data, Own { node, addr: addr.to_owned(), cluster }, identity, Rocks::create)
}

fn open_single(path: &Path) -> Result<(DataDir, Arc<Rocks>), Error> {
    let data = DataDir::lock_existing(path)?;
    data.check_not_handed_over()?;
    // Or an empty folder would be given a store.
    data.store()?;
    let store = data.open_store(Config::new(path).tuning())?;
    Ok((data, store))
}

fn new_identity(dir: &Path) -> Result<IdentityFiles, Error> {
    let scratch = tempfile::tempdir_in(dir)
        .map_err(|cause| Error::Data { path: dir.to_owned(), cause: cause.to_string() })?;
    let path = scratch.path().join("identity");
    Identity::load_or_create(&path)?;
    Ok(Identity::read_files(&path)?)
}

pub(super) fn create(folder: &Path) -> Result<Rocks, StoreError> {
    Rocks::create(folder)?;
    Rocks::open(folder, Config::new(folder).tuning())
}

fn prepare(
    path: &Path,
    own: Own,
    identity: &IdentityFiles,
    fill: impl FnOnce(&Path) -> Result<(), StoreError>,
) -> Result<Prepared, Error> {
    let data = DataDir::create(path, identity)?;
    files::create_private_dir(&data.raft_log())?;
    create(&data.raft_log())
        .and_then(|log| Log::set_own(&log, &own).and_then(|()| log.close()))
        .map_err(|cause| data.failed(cause))?;
    data.make_store(fill)?;
    Ok(Prepared { node: own.node, addr: own.addr, data: path.to_owned() })
}

/// The stores of a node that is opened and not yet started.
pub struct NodeStorage {
    own: Own,
    log: Arc<Rocks>,
    store: Arc<Rocks>,
}

impl NodeStorage {
    /// Opens the store of any data folder, and the rest of it if it is a node's.
    pub fn open(data: &DataDir, config: &Config) -> Result<(Arc<Rocks>, Option<Self>), Error> {
        data.check_not_handed_over()?;
        let failed = |cause| data.failed(cause);
        if !data.raft_log().exists() {
            let store = data.open_store(config.tuning())?;
            return match formats::applied(&*store).map_err(failed)? {
                None => Ok((store, None)),
                Some(_) => Err(data.refused("it is a node of a cluster, and its `raft` folder is missing; replace the node with `popq cluster remove` and `add`")),
            };
        }
        if !config.sync {
            return Err(Error::Setting(
                "sync cannot be off in a cluster: a node that forgets its vote can lose what the others have"
                    .into(),
            ));
        }
        let [store_tuning, log_tuning] = config.node_tunings();
        let store = data.open_store(store_tuning)?;
        let log = Rocks::open(&data.raft_log(), log_tuning).map_err(|cause| {
            data.refused(format!(
                "in its `raft` folder {cause}; replace the node with `popq cluster remove` and `add`"
            ))
        })?;
        Ok((store.clone(), Some(Self { own: Log::own(&log).map_err(failed)?, log: log.into(), store })))
    }

    pub fn addr(&self) -> &str {
        &self.own.addr
    }

    pub fn socket_addr(&self) -> Result<SocketAddr, Error> {
        listen_addr(self.addr()).map_err(|cause| {
            Error::Setting(format!(
                "this node's address is {}, but {cause}; say where with --listen",
                self.addr()
            ))
        })
    }

    pub fn log_store(&self) -> Arc<Rocks> {
        self.log.clone()
    }

    pub async fn start(
        self,
        data: &DataDir,
        endpoint: &Endpoint,
        identity: &Arc<Identity>,
        config: &Config,
    ) -> Result<Arc<Node>, Error> {
        let scratch = Scratch::new(data.path()).map_err(|cause| data.refused(cause))?;
        let machine = Machine::new(self.store, scratch).map_err(|cause| data.failed(cause))?;
        let (log, peers) = (
            Log::start(self.log).map_err(|cause| data.refused(cause))?,
            Peers::new(endpoint.clone(), identity.clone()),
        );
        let node = Node::start(self.own, log, machine, peers, data.identity_files()?).await;
        let node = node.map_err(|cause| data.refused(cause))?;
        tokio::spawn(maintenance::run(node.clone(), config.cluster_log_bytes));
        Ok(node)
    }
}
