//! The tasks that call the handler, one for each unit of concurrency.

use std::{any::Any, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::{Job, JobError, job_queue::JobQueue};
use crate::trace;

/// The jobs of one call of the handler. However that ends, they get their verdicts.
struct Turn<'a> {
    job_queue: &'a JobQueue,
    jobs: &'a mut Vec<Job>,
    started: Instant,
    result: Option<Result<(), JobError>>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.job_queue.finish(self.jobs, self.started, self.result.as_ref());
    }
}

pub async fn run<F>(job_queue: Arc<JobQueue>, handler: Arc<impl Fn(&[Job]) -> F>)
where
    F: Future<Output = Result<(), JobError>>,
{
    let mut jobs = Vec::new();
    loop {
        let started = job_queue.start(&mut jobs).await;
        let mut turn = Turn { job_queue: &job_queue, jobs: &mut jobs, started, result: None };
        let jobs = &turn.jobs[..];
        let work = async {
            match jobs {
                [job] if let Some(parent) = job.traceparent() => {
                    trace::CURRENT.scope(parent.to_owned(), async { handler(jobs).await }).await
                }
                _ => handler(jobs).await,
            }
        };
        // Around the choice and not the handler alone: dropping a cancelled handler can panic too.
        let race = async {
            tokio::select! {
                biased;
                result = work => Some(result),
                () = stopped(jobs, job_queue.options.wind_down) => None,
            }
        };
        let result = AssertUnwindSafe(race.instrument(span(&job_queue, jobs))).catch_unwind().await;
        let result = result.unwrap_or_else(|panic| Some(Err(panic_text(&*panic).into())));
        turn.result = result.map(|result| result.map_err(|error| error.among(jobs.iter().map(Job::id))));
        drop(turn);
        // A handler that never waits must not keep the thread from other tasks.
        tokio::task::coop::consume_budget().await;
    }
}

async fn stopped(jobs: &[Job], wind_down: Duration) {
    any_cancelled(jobs).await;
    if !wind_down.is_zero() {
        Box::pin(tokio::time::sleep(wind_down)).await;
    }
}

async fn any_cancelled(jobs: &[Job]) {
    match jobs {
        [job] => job.cancelled().await,
        _ => {
            jobs.iter().map(Job::cancelled).collect::<FuturesUnordered<_>>().next().await.unwrap_or_default()
        }
    }
}

fn span(job_queue: &JobQueue, jobs: &[Job]) -> Span {
    let (topic, group) = (&*job_queue.options.topic, &*job_queue.options.group);
    match jobs {
        [job] => {
            tracing::info_span!("job", topic, group, id = %job.id(), attempt = job.attempt(), traceparent = job.traceparent())
        }
        _ => tracing::info_span!("batch", topic, group, jobs = jobs.len()),
    }
}

fn panic_text(panic: &(dyn Any + Send)) -> String {
    let text =
        panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    format!("the handler panicked: {}", text.unwrap_or("(no text)"))
}
