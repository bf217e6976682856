//! The way to the broker: it reconnects, and retries each call under one request id.

mod dial;
mod failure;
mod session;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use dial::Dialer;
use failure::Failure;
use parking_lot::{Mutex, MutexGuard};
use popq_certs::Profile;
use popq_protocol::{
    frame,
    wire::{self, Code, DeadAction, reply::Answer, request::Call},
};
use popq_transport::{SMALL_FRAME_BYTES, UPLOAD_BYTES};
pub use session::Wait;
use session::{Session, Unanswered};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};

use crate::{Error, ErrorKind, error::refused};

const NO_LEADER: &str = "no node leads: a majority of the cluster is down or out of reach";

pub struct Link {
    dialer: Dialer,
    call_timeout: Duration,
    state: Mutex<State>,
    /// Held by the one caller that dials for all.
    dialing: tokio::sync::Mutex<()>,
    /// Request ids count up from a random start, so one client's rows lie together in the store.
    first_request: u128,
    requests: AtomicU64,
    /// A large request holds its part through all its tries, since the broker keeps room for the next.
    upload_bytes: Semaphore,
}

enum State {
    /// With why the last dial failed, unless there was just no answer.
    Down(Option<String>),
    Up(Arc<Session>),
    Closed,
}

pub struct Answered {
    pub answer: Answer,
    /// When the try that was answered began.
    pub asked_at: Instant,
}

/// When a call that keeps failing next says so. A pop that waits would otherwise be silent for minutes.
#[derive(Default)]
struct Complaint(Option<Instant>);

impl Complaint {
    fn note(&mut self, cause: impl std::fmt::Display, every: Duration) {
        let next = Instant::now() + every;
        if *self.0.get_or_insert(next) <= Instant::now() {
            tracing::warn!("trying again: {cause}");
            self.0 = Some(next);
        }
    }
}

impl Link {
    pub fn new(profile: Profile, call_timeout: Duration, any_node: bool) -> Result<Self, Error> {
        let mut dialer = Dialer::new(profile)?;
        dialer.any_node = any_node;
        Ok(Self::with(dialer, call_timeout))
    }

    /// One to the same broker, with a connection of its own.
    pub fn another(&self) -> Self {
        Self::with(self.dialer.clone(), self.call_timeout)
    }

    fn with(dialer: Dialer, call_timeout: Duration) -> Self {
        let (state, dialing) = (Mutex::new(State::Down(None)), tokio::sync::Mutex::new(()));
        Self {
            dialer,
            call_timeout,
            state,
            dialing,
            first_request: rand::random(),
            requests: AtomicU64::new(0),
            upload_bytes: Semaphore::new(UPLOAD_BYTES),
        }
    }

    pub fn profile(&self) -> &Profile {
        &self.dialer.profile
    }

    /// The deadline of a call that starts now.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.call_timeout
    }

    /// Tries until `deadline`. A refusal is an error.
    pub async fn call(&self, call: Call, deadline: Instant, wait: Option<&Wait>) -> Result<Answered, Error> {
        let changes = match &call {
            Call::Stats(_)
            | Call::ListTopics(_)
            | Call::ListGroups(_)
            | Call::ListTokens(_)
            | Call::Find(_)
            | Call::Show(_)
            | Call::SignIn(_)
            | Call::DeepKeys(_) => false,
            Call::Cluster(cluster) => !matches!(cluster.action, Some(wire::cluster::Action::Status(_))),
            Call::Dead(dead) => !matches!(dead.action(), DeadAction::List | DeadAction::ListBriefly),
            _ => true,
        };
        let id = self.first_request.wrapping_add(self.requests.fetch_add(1, Ordering::Relaxed).into());
        let request =
            frame::encode(&wire::Request { id: id.to_be_bytes().to_vec().into(), call: Some(call) });
        let request = request.map_err(|error| Error::new(ErrorKind::Limit, error))?;
        let _upload = match request.len() {
            ..=SMALL_FRAME_BYTES => None,
            bytes => {
                let turn =
                    timeout_at(deadline, self.upload_bytes.acquire_many(bytes.min(UPLOAD_BYTES) as u32))
                        .await;
                turn.map_err(|_| self.timed_out())?.ok()
            }
        };

        let (mut maybe_applied, mut pause) = (false, Duration::from_millis(5));
        let mut complaint = Complaint::default();
        let error = loop {
            let session = match self.session(deadline).await {
                Ok(session) => session,
                Err(error) => break error,
            };
            let asked_at = Instant::now();
            let (error, applied) = match timeout_at(deadline, session.exchange(request.clone(), wait)).await {
                Ok(Ok(Answer::Refusal(refusal)))
                    if !matches!(refusal.code(), Code::Unavailable | Code::NotLeader) =>
                {
                    break refused(refusal);
                }
                Ok(Ok(Answer::Refusal(refusal))) => {
                    if refusal.code() == Code::NotLeader {
                        session.retire();
                    }
                    (refused(refusal.clone()), refusal.maybe_applied)
                }
                Ok(Ok(answer)) => return Ok(Answered { answer, asked_at }),
                Ok(Err(Unanswered::Garbled(error))) => break error.or_applied(changes),
                Ok(Err(Unanswered::NotSent)) => (self.timed_out(), false),
                Ok(Err(Unanswered::Lost)) | Err(_) => (self.timed_out(), true),
            };
            maybe_applied |= applied;
            if timeout_at(deadline, sleep(jittered(pause))).await.is_err() || Instant::now() >= deadline {
                break error;
            }
            complaint.note(error, self.call_timeout);
            pause = (pause * 2).min(Duration::from_millis(500));
        };
        Err(error.or_applied(changes && maybe_applied))
    }

    /// The live connection, or a new one.
    pub async fn session(&self, deadline: Instant) -> Result<Arc<Session>, Error> {
        if let Some(session) = self.live()? {
            return Ok(session);
        }
        // Boxed, or every call would carry the kilobytes that dialing needs.
        Box::pin(timeout_at(deadline, self.reconnect())).await.unwrap_or_else(|_| Err(self.unreachable()))
    }

    fn unreachable(&self) -> Error {
        let cause = match &*self.state() {
            State::Down(Some(cause)) => cause.clone(),
            _ => format!("no answer in {:?}", self.call_timeout),
        };
        Error::new(
            ErrorKind::Unreachable,
            format!("cannot reach the broker at {} ({cause})", self.dialer.addrs()),
        )
    }

    async fn reconnect(&self) -> Result<Arc<Session>, Error> {
        let _turn = self.dialing.lock().await;
        // Short tries find a broker soon after it is back. Longer ones suit a slow network.
        let (mut patience, mut complaint) = (Duration::from_secs(1), Complaint::default());
        loop {
            if let Some(session) = self.live()? {
                return Ok(session);
            }
            let (dialed, connected) = match self.dialer.dial(patience).await {
                Ok(session) => (State::Up(session), true),
                Err(Failure::Passing(cause)) => (State::Down(cause), false),
                Err(Failure::NotLeader(_)) => (State::Down(Some(NO_LEADER.into())), false),
                Err(Failure::Lasting(error)) => return Err(error),
            };
            match &mut *self.state() {
                State::Closed => {}
                state => *state = dialed,
            }
            if !connected {
                complaint.note(self.unreachable(), self.call_timeout);
                sleep(jittered(Duration::from_millis(100))).await;
                patience = (patience + Duration::from_millis(250)).min(Duration::from_secs(4));
            }
        }
    }

    fn live(&self) -> Result<Option<Arc<Session>>, Error> {
        match &*self.state() {
            State::Up(session) if session.takes_calls() => Ok(Some(session.clone())),
            State::Up(_) | State::Down(_) => Ok(None),
            State::Closed => Err(Error::closed()),
        }
    }

    pub async fn close(&self) {
        let state = std::mem::replace(&mut *self.state(), State::Closed);
        if let State::Up(session) = state {
            session.close().await;
        }
    }

    pub fn timed_out(&self) -> Error {
        let message =
            format!("the broker at {} did not answer in {:?}", self.dialer.addrs(), self.call_timeout);
        Error::new(ErrorKind::Timeout, message)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

/// So that a fleet does not retry in step.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f32(rand::random_range(0.5..1.5))
}
