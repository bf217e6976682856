//! Messages that the broker sends again and again.

use std::time::{Duration, SystemTime};

use popq_protocol::{
    MessageId,
    wire::{self, Act, reply::Answer, request::Call, schedule::Action},
};

use crate::{
    Client, Error, Message,
    time::{millis, system_time, unix_ms},
};

/// When a schedule runs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Schedule {
    /// Its cron expression, if it has one.
    pub cron: Option<String>,
    /// The IANA name of the time zone of that. Default: UTC.
    pub zone: Option<String>,
    /// The time between its runs, if it has no cron expression.
    pub every: Option<Duration>,
    /// Whether it runs even while the message of its last run is unfinished. Default: false.
    pub allows_overlap: bool,
}

impl Schedule {
    /// The expression has cron's five fields, or six with seconds first, or is like `@daily`. A fixed time of day runs
    /// once on the days that clocks change: right after the gap, or at the first of the two.
    pub fn cron(expression: impl Into<String>) -> Self {
        Self { cron: Some(expression.into()), ..Self::default() }
    }

    /// The time is at least 1 s. The first run comes that long after the schedule is set.
    pub fn every(time: Duration) -> Self {
        Self { every: Some(time), ..Self::default() }
    }

    /// Sets [`zone`](#structfield.zone).
    pub fn zone(self, name: impl Into<String>) -> Self {
        Self { zone: Some(name.into()), ..self }
    }

    /// Sets [`allows_overlap`](Self::allows_overlap).
    pub fn allow_overlap(self, allows_overlap: bool) -> Self {
        Self { allows_overlap, ..self }
    }
}

/// A schedule, and what it has done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScheduleInfo {
    /// Its topic.
    pub topic: String,
    /// Its name.
    pub name: String,
    /// When it runs.
    pub schedule: Schedule,
    /// What it sends. Only a token that may pop the topic is told.
    pub message: Option<Message>,
    /// Whether it is paused.
    pub paused: bool,
    /// When it is next due, unless it is paused.
    pub next_at: Option<SystemTime>,
    /// When its last run was due.
    pub last_at: Option<SystemTime>,
    /// The message of that run.
    pub last_id: Option<MessageId>,
    /// How many messages it has sent.
    pub runs: u64,
    /// How many runs it has left out, since the last one's message was unfinished.
    pub skipped: u64,
    /// How many due times have passed while the broker was down, or the topic full.
    pub missed: u64,
}

/// Each due time of a schedule sends exactly one message, with the properties `popq.schedule` and `popq.due_at`.
///
/// ```no_run
/// # async fn run(client: popq_client::Client) -> Result<(), popq_client::Error> {
/// let nightly = popq_client::Schedule::cron("30 2 * * *").zone("Europe/Berlin");
/// client.set_schedule("reports", "nightly", nightly, "sales").await?;
/// # Ok(())
/// # }
/// ```
impl Client {
    /// Makes a schedule, and its topic if that is missing, or replaces its settings. What is already in force changes
    /// nothing, so every deploy can call this. The message's body has up to 64 KiB.
    pub async fn set_schedule(
        &self,
        topic: &str,
        name: &str,
        schedule: Schedule,
        message: impl Into<Message>,
    ) -> Result<ScheduleInfo, Error> {
        self.act_on_schedule(topic, name, set(schedule, message.into(), false)).await
    }

    /// Gives what [`set_schedule`](Self::set_schedule) would, and changes nothing.
    pub async fn preview_schedule(
        &self,
        topic: &str,
        name: &str,
        schedule: Schedule,
        message: impl Into<Message>,
    ) -> Result<ScheduleInfo, Error> {
        self.act_on_schedule(topic, name, set(schedule, message.into(), true)).await
    }

    /// The schedule sends nothing until it is resumed. The times that pass meanwhile are not made up for.
    pub async fn pause_schedule(&self, topic: &str, name: &str) -> Result<ScheduleInfo, Error> {
        self.act_on_schedule(topic, name, Action::Pause(Act {})).await
    }

    /// Undoes [`pause_schedule`](Self::pause_schedule).
    pub async fn resume_schedule(&self, topic: &str, name: &str) -> Result<ScheduleInfo, Error> {
        self.act_on_schedule(topic, name, Action::Resume(Act {})).await
    }

    /// Sends the schedule's message now, even if it is paused or its last run is unfinished. Its next run stays.
    pub async fn run_schedule(&self, topic: &str, name: &str) -> Result<ScheduleInfo, Error> {
        self.act_on_schedule(topic, name, Action::Run(Act {})).await
    }

    /// Deletes a schedule. The messages that it has sent stay.
    pub async fn delete_schedule(&self, topic: &str, name: &str) -> Result<ScheduleInfo, Error> {
        self.act_on_schedule(topic, name, Action::Delete(Act {})).await
    }

    /// Gives the schedule's first due times after a time, or after now. `count` is at most 1,000.
    pub async fn next_runs(
        &self,
        topic: &str,
        name: &str,
        after: Option<SystemTime>,
        count: u32,
    ) -> Result<Vec<SystemTime>, Error> {
        let action = Action::NextRuns(wire::NextRuns { after_ms: after.map(unix_ms), count });
        Ok(self
            .call_for_schedules(call(topic, name, action))
            .await?
            .runs_ms
            .into_iter()
            .map(system_time)
            .collect())
    }

    /// The schedules of one topic or of all, by topic and name.
    pub async fn schedules(&self, topic: Option<&str>) -> Result<Vec<ScheduleInfo>, Error> {
        let (mut all, mut next) = (Vec::new(), Some(String::new()));
        while let Some(after) = next {
            let page = self
                .call_for_schedules(Call::ListSchedules(wire::ListSchedules {
                    topic: topic.map(Into::into),
                    after,
                }))
                .await?;
            page.schedules.into_iter().try_for_each(|schedule| info(schedule).map(|info| all.push(info)))?;
            next = page.next;
        }
        Ok(all)
    }

    async fn act_on_schedule(&self, topic: &str, name: &str, action: Action) -> Result<ScheduleInfo, Error> {
        info(
            self.call_for_schedules(call(topic, name, action))
                .await?
                .schedules
                .pop()
                .ok_or_else(Error::unexpected_answer)?,
        )
    }

    async fn call_for_schedules(&self, call: Call) -> Result<wire::Schedules, Error> {
        let Answer::Schedules(page) = self.call(call).await? else { return Err(Error::unexpected_answer()) };
        Ok(page)
    }
}

fn call(topic: &str, name: &str, action: Action) -> Call {
    Call::Schedule(wire::Schedule { topic: topic.into(), name: name.into(), action: Some(action) }.into())
}

fn set(Schedule { cron, zone, every, allows_overlap }: Schedule, message: Message, dry_run: bool) -> Action {
    let (body, checksum) = (message.body().clone(), Some(message.view().body_checksum()));
    let message = Some(wire::Message { body, checksum, ..message.labels().clone() });
    let settings =
        wire::ScheduleSettings { cron, zone, every_ms: every.map(millis), allows_overlap, message };
    Action::Set(wire::SetSchedule { settings: Some(settings), dry_run }.into())
}

fn info(of: wire::ScheduleInfo) -> Result<ScheduleInfo, Error> {
    let wire::ScheduleInfo {
        topic,
        name,
        settings,
        paused,
        next_ms,
        last_ms,
        last_id,
        runs,
        skipped,
        missed,
    } = of;
    let wire::ScheduleSettings { cron, zone, every_ms, allows_overlap, message } =
        settings.unwrap_or_default();
    Ok(ScheduleInfo {
        topic,
        name,
        schedule: Schedule { cron, zone, every: every_ms.map(Duration::from_millis), allows_overlap },
        message: message.map(|message| Message::received(0, Some(message))).transpose()?,
        paused,
        next_at: next_ms.map(system_time),
        last_at: last_ms.map(system_time),
        last_id: last_id.map(MessageId::from_wire),
        runs,
        skipped,
        missed,
    })
}
