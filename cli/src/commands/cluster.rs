//! `popq cluster`.

use popq_client::{NodeStatus, Role};
use serde_json::json;

use crate::{globals::Globals, output::Output};

#[derive(clap::Subcommand)]
pub enum Cluster {
    /// Prepare a data folder for each node, and admin.toml; no broker need run
    #[cfg(feature = "serve")]
    Init {
        /// Where to put node1, node2, … and admin.toml
        #[arg(long, value_name = "DIR", value_parser = crate::values::path())]
        dir: std::path::PathBuf,
        /// Start with the messages and tokens in this data folder, of a stopped broker or a backup
        #[arg(long, value_name = "DATA", value_parser = crate::values::path())]
        from: Option<std::path::PathBuf>,
        /// Each node's host:port, as the others and clients reach it
        #[arg(value_name = "ADDR", required = true)]
        addrs: Vec<String>,
    },
    /// Say what each node does, and how many commits it is behind
    Status,
    /// Prepare the data folder of a new node, which gets a vote once it runs and has caught up; it needs admin.toml
    #[cfg(feature = "serve")]
    Add {
        /// Its host:port
        addr: String,
        /// Its data folder, which is missing or empty
        #[arg(long, value_name = "DIR", value_parser = crate::values::path())]
        data: std::path::PathBuf,
    },
    /// Take a node out for good
    Remove {
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        node: u64,
    },
    /// Have another node lead
    Transfer {
        /// [default: the one that is furthest on]
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        node: Option<u64>,
    },
}

impl Cluster {
    pub async fn run(self, globals: &Globals, out: &mut Output) -> anyhow::Result<()> {
        let nodes = match self {
            #[cfg(feature = "serve")]
            Self::Init { dir, from, addrs } => {
                popq_server::cluster::init(&dir, &addrs, from.as_deref())?
                    .iter()
                    .for_each(|node| print_prepared(node, out));
                out.note(&format!(
                    "clients connect with {}",
                    dir.join(popq_certs::Profile::ADMIN_FILE).display()
                ));
                return Ok(());
            }
            #[cfg(feature = "serve")]
            Self::Add { addr, data } => {
                popq_server::cluster::check_vacant(&data)?;
                let invited = globals.connect().await?.add_node(&addr).await?;
                print_prepared(
                    &popq_server::cluster::join(
                        &data,
                        invited.cluster,
                        invited.node,
                        &addr,
                        &invited.identity,
                    )?,
                    out,
                );
                return Ok(());
            }
            Self::Status => globals.client().nodes().await?,
            Self::Remove { node } => globals.connect().await?.remove_node(node).await?,
            Self::Transfer { node } => globals.connect().await?.transfer_lead(node).await?,
        };
        let record = |NodeStatus { node, addr, role, lag, .. }: &NodeStatus| {
            let role = match role {
                Role::Leader => "leader",
                Role::Follower => "follower",
                Role::Learner => "learner",
                _ => "unreachable",
            };
            json!({"node": node, "addr": addr, "role": role, "lag": lag})
        };
        out.table(&nodes.iter().map(record).collect::<Vec<_>>(), &[]);
        if !nodes.iter().any(|node| node.role == Role::Leader) {
            out.note("no node leads, so no call is served");
        }
        Ok(())
    }
}

#[cfg(feature = "serve")]
fn print_prepared(
    popq_server::cluster::Prepared { node, addr, data, .. }: &popq_server::cluster::Prepared,
    out: &mut Output,
) {
    let data = data.display().to_string();
    out.line(&json!({"node": node, "addr": addr, "data": data}), || {
        format!("node {node}, on {addr}: popq serve --data {data}")
    });
}
