//! What is measured, on which brokers, and the goals.

use serde_json::json;

use crate::{
    brokers::Side,
    results::{
        Bound::{AtLeast, AtMost},
        Figures, Measured, Row,
    },
    works::{
        cycle::{BATCHES, Cycle, LARGE, SMALL},
        latency, scale,
        traffic::Clients,
    },
};

pub const HEADLINES: [(&str, &str); 3] =
    [("one-call-128B", "128 B"), ("one-call-1KiB", "1 KiB"), ("one-call-16KiB", "16 KiB")];

const FEW: Clients = Clients { count: 4, ..BATCHES };
/// As ordinary programs work: each connection waits for one call before it makes the next.
const ONE_CALL: Clients = Clients { tasks: 1, ..BATCHES };
const HUGE: Cycle =
    Cycle { messages: 60_000, size: 16 << 10, clients: Clients { batch: 10, ..ONE_CALL }, ..SMALL };
const SINGLE: Cycle = Cycle { clients: Clients { count: 1, tasks: 64, batch: 1 }, ..SMALL };
const CLUSTERS: [Side; 2] = [Side::PopqCluster, Side::RabbitMqCluster];
const LOSSY: [Side; 2] = [Side::PopqRelayed(0.01), Side::PopqRelayed(0.0)];

/// Each with popq's goals: its rate over that of the best peer that syncs, and of the best that does not.
const BESIDE_PEERS: [(&str, Cycle, Option<f64>, Option<f64>); 11] = [
    (HEADLINES[0].0, Cycle { clients: ONE_CALL, ..SMALL }, Some(3.0), Some(2.0)),
    (HEADLINES[1].0, Cycle { clients: ONE_CALL, ..LARGE }, Some(2.5), Some(1.5)),
    (HEADLINES[2].0, HUGE, Some(1.5), None),
    ("cycle-128B", SMALL, Some(3.0), None),
    ("cycle-1KiB", LARGE, Some(2.5), None),
    ("4-clients-128B", Cycle { clients: FEW, ..SMALL }, Some(2.0), None),
    ("4-clients-1KiB", Cycle { clients: FEW, ..LARGE }, Some(2.0), None),
    ("at-once-128B", Cycle { at_once: true, ..SMALL }, Some(2.5), None),
    ("at-once-1KiB", Cycle { at_once: true, ..LARGE }, Some(2.5), None),
    ("single-64-tasks", SINGLE, Some(2.0), None),
    (
        "single-64-connections",
        Cycle { clients: Clients { count: 64, tasks: 1, batch: 1 }, ..SMALL },
        None,
        None,
    ),
];

#[derive(clap::Args)]
pub struct Plan {
    /// Only the works whose name holds one of these [default: all]
    works: Vec<String>,
    /// Runs of each broker on each work. They alternate, and the median counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    pub runs: u8,
    /// Only the brokers whose name holds one of these, as in popq,Redis [default: all]
    #[arg(long, value_delimiter = ',')]
    brokers: Vec<String>,
    /// How long the steady load lasts
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(2..=60))]
    minutes: u32,
}

fn is_chosen(name: &str, chosen: &[String]) -> bool {
    chosen.is_empty() || chosen.iter().any(|part| name.contains(part))
}

impl Plan {
    pub fn has(&self, work: &str) -> bool {
        is_chosen(work, &self.works)
    }

    pub fn takes(&self, side: Side) -> bool {
        is_chosen(&side.name(), &self.brokers)
    }

    /// Hands each row to `report` as soon as it is measured.
    pub async fn run(&self, report: &mut impl FnMut(Row) -> anyhow::Result<()>) -> anyhow::Result<()> {
        self.beside_peers(report).await?;
        self.latency(report).await?;
        self.at_scale(report).await?;
        let others: [(_, _, &[Side]); 4] = [
            ("loss-cycle", SMALL, &LOSSY),
            ("contended-keys", Cycle { messages: 300_000, ..SMALL }, &[Side::PopqKeyed(1000), Side::Popq]),
            ("cluster-128B", SMALL, &CLUSTERS),
            ("cluster-1KiB", Cycle { clients: ONE_CALL, ..LARGE }, &CLUSTERS),
        ];
        for (work, cycle, sides) in others.into_iter().filter(|(work, ..)| self.has(work)) {
            report(self.on_brokers(work, sides, async |side| cycle.run(side).await).await?)?;
        }
        if self.has("loss-latency") {
            report(self.on_brokers("loss-latency", &LOSSY, latency::run).await?)?;
        }
        Ok(())
    }

    async fn beside_peers(&self, report: &mut impl FnMut(Row) -> anyhow::Result<()>) -> anyhow::Result<()> {
        const KEYED: Side = Side::PopqKeyed(u64::MAX);
        for (work, cycle, synced, unsynced) in BESIDE_PEERS.into_iter().filter(|(work, ..)| self.has(work)) {
            let mut sides = [&[Side::Popq][..], &Side::SYNCED_PEERS].concat();
            if unsynced.is_some() {
                sides.extend(Side::UNSYNCED_PEERS.into_iter().chain([KEYED]));
            }
            let mut row = self.on_brokers(work, &sides, async |side| cycle.run(side).await).await?;
            let goals = [
                (Side::Popq, Side::SYNCED_PEERS, synced),
                (Side::Popq, Side::UNSYNCED_PEERS, unsynced),
                (KEYED, Side::SYNCED_PEERS, Some(1.0)),
            ];
            for (own, peers, goal) in goals {
                let peers = peers.iter().filter_map(|peer| row.side(&peer.name()));
                let best = peers.max_by(|a, b| a.median("per_s").total_cmp(&b.median("per_s")));
                if let (Some(own), Some(best), Some(goal)) = (row.side(&own.name()), best, goal) {
                    let (what, value) = ratio(own, best, "per_s");
                    row.judge(what, value, AtLeast(goal));
                }
            }
            report(row)?;
        }
        Ok(())
    }

    async fn latency(&self, report: &mut impl FnMut(Row) -> anyhow::Result<()>) -> anyhow::Result<()> {
        if !self.has("send-to-handler") {
            return Ok(());
        }
        let sides = [Side::Popq, Side::Redis, Side::RabbitMq];
        let mut row = self.on_brokers("send-to-handler", &sides, latency::run).await?;
        for (peer, most) in [(Side::Redis, 2.0), (Side::RabbitMq, 1.0)] {
            if let Some((own, peer)) = row.side(&Side::Popq.name()).zip(row.side(&peer.name())) {
                let (what, value) = ratio(own, peer, "p99_ms");
                row.judge(what, value, AtMost(most));
            }
        }
        report(row)
    }

    async fn at_scale(&self, report: &mut impl FnMut(Row) -> anyhow::Result<()>) -> anyhow::Result<()> {
        if self.has("many-consumers") {
            let sides = [1000, 16].map(|count| (format!("{count} connections"), count));
            let mut row = self.measure("many-consumers", &sides, scale::consumers).await?;
            let (what, value) = ratio(&row.sides[0], &row.sides[1], "per_s");
            row.judge(what, value, AtLeast(0.7));
            report(row)?;
        }
        if self.has("backlog") {
            let sides = [10_000_000, 1_000_000].map(|count| (format!("{count} ready"), count));
            let mut row = self.measure("backlog", &sides, scale::backlog).await?;
            let (what, value) = ratio(&row.sides[0], &row.sides[1], "per_s");
            row.judge(what, value, AtLeast(0.7));
            row.judge("peak_mib", row.sides[0].figures["peak_mib"].most, AtMost(512.0));
            let most_s = (2.0 * row.sides[1].median("start_s")).max(2.0);
            row.judge("start_s", row.sides[0].median("start_s"), AtMost(most_s));
            report(row)?;
        }
        if self.has("steady") {
            let (rates, all) = scale::steady(self.minutes).await?;
            let minute =
                |(minute, &rate)| Measured::of(format!("minute {minute}"), &[[("per_s", rate)].into()]);
            let mut row =
                Row { work: "steady", goals: Vec::new(), sides: (1..).zip(&rates).map(minute).collect() };
            let (what, value) = ratio(&row.sides[rates.len() - 1], &row.sides[0], "per_s");
            row.judge(what, value, AtLeast(0.9));
            row.sides.push(Measured::of("all".into(), &[all]));
            report(row)?;
        }
        Ok(())
    }

    async fn on_brokers(
        &self,
        work: &'static str,
        sides: &[Side],
        run: impl AsyncFn(Side) -> anyhow::Result<Figures>,
    ) -> anyhow::Result<Row> {
        let sides: Vec<_> =
            sides.iter().filter(|&&side| self.takes(side)).map(|&side| (side.name(), side)).collect();
        self.measure(work, &sides, run).await
    }

    /// Runs each of the named sides in turn, several times over.
    pub async fn measure<S: Copy>(
        &self,
        work: &'static str,
        sides: &[(String, S)],
        run: impl AsyncFn(S) -> anyhow::Result<Figures>,
    ) -> anyhow::Result<Row> {
        let mut runs = vec![Vec::new(); sides.len()];
        for number in 1..=self.runs {
            for ((name, side), runs) in sides.iter().zip(&mut runs) {
                // Or what the run before has written would hold this one up.
                rustix::fs::sync();
                let figures = run(*side).await.map_err(|error| error.context(format!("{work}: {name}")))?;
                let shown = figures
                    .iter()
                    .map(|(figure, value)| format!(" {figure} {}", json!((value * 100.0).round() / 100.0)));
                eprintln!("{work}, run {number} of {}: {name}:{}", self.runs, shown.collect::<String>());
                runs.push(figures);
            }
        }
        let sides = sides.iter().zip(runs).map(|((name, _), runs)| Measured::of(name.clone(), &runs));
        Ok(Row { work, goals: Vec::new(), sides: sides.collect() })
    }
}

pub fn ratio(own: &Measured, other: &Measured, figure: &str) -> (String, f64) {
    (format!("{figure} of {} over {}", own.name, other.name), own.median(figure) / other.median(figure))
}
