//! The `popq` command line. For a library, see `popq-client` and `popq-server`.

mod commands;
mod confirm;
mod examples;
mod failure;
mod globals;
mod input;
mod output;
mod suggestions;
mod values;

use std::{io::IsTerminal, process::ExitCode, time::Duration};

use clap::{CommandFactory, FromArgMatches, Parser};
use commands::Command;
use globals::{Globals, LogFormat};
use output::Output;
use tokio::runtime::{Builder, Runtime};
use tracing_appender::non_blocking::NonBlockingBuilder;
use tracing_subscriber::EnvFilter;

/// A message broker for fleets of workers.
///
/// Run `popq serve` in one terminal; the other commands then find it with no set-up.
#[derive(Parser)]
#[command(name = "popq", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    globals: Globals,
}

/// All of the binary. It is here so that the tests' package can build its own copy.
#[doc(hidden)]
pub fn main() -> ExitCode {
    let matches = command().get_matches();
    let Cli { command, globals } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    // openraft reports every lost heartbeat as an error. It speaks if POPQ_LOG names it.
    let wanted = std::env::var("POPQ_LOG").ok().filter(|wanted| !wanted.is_empty());
    let filter =
        EnvFilter::builder().parse_lossy(format!("openraft=off,{}", wanted.as_deref().unwrap_or("info")));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_ansi(std::io::stderr().is_terminal());
    // A reader of stderr that stalls costs log lines, and holds up no commit and no renewal.
    let (stderr, flush_logs) =
        NonBlockingBuilder::default().buffered_lines_limit(4096).finish(std::io::stderr());
    let logs = logs.with_writer(stderr).log_internal_errors(false);
    match globals.log_format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.with_ansi(false).json().flatten_event(true).init(),
    }

    let (is_busy, mut out) = (command.is_busy(), Output::new(globals.json));
    let outcome = runtime(is_busy).map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.run(
            &globals,
            &suggestions::Names::of(&matches),
            self::command,
            &mut out,
        ));
        // RocksDB aborts a process that exits while it works. A client waits for nothing, since a
        // name look-up may hang.
        runtime.shutdown_timeout(Duration::from_secs(if is_busy { 10 } else { 0 }));
        outcome
    });
    drop(flush_logs);
    if let Some(summary) = out.summary.take() {
        out.note(&summary);
    }
    drop(out);
    outcome.map_or_else(|error| failure::report(&error, globals.log_format), |()| ExitCode::SUCCESS)
}

fn command() -> clap::Command {
    examples::add(Cli::command())
}

fn runtime(busy: bool) -> std::io::Result<Runtime> {
    if !busy {
        return Builder::new_current_thread().enable_all().build();
    }
    // The other cores are for the engine, its writer and RocksDB, or for the broker under a bench.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    Builder::new_multi_thread().worker_threads(cores.div_ceil(2)).enable_all().build()
}
