//! Who may make which call. Every command of every front end passes [`Engine::authorize`].

use std::{collections::BTreeSet, sync::Arc};

use popq_protocol::{
    MessageId, quoted,
    wire::{self, Code, DeadAction, PutMode, Refusal, TokenInfo, request::Call},
};

use super::{
    Engine, ids,
    receipt::LeaseId,
    settle::sends,
    tokens::{FIRST_TOKEN, PassId},
};
use crate::store::{
    Family, StoreError,
    keys::{self, CheckpointId, TopicId},
    rows,
};

#[derive(Clone, Debug)]
pub struct Caller {
    /// For people.
    pub client: Arc<str>,
    /// `None`: the token in `admin.toml`, or the broker itself.
    pub token: Option<Arc<TokenInfo>>,
    /// The dashboard link or session that stands in for the token.
    pub pass: Option<PassId>,
    /// Whether its sends and pops may make a missing topic.
    pub makes_topics: bool,
}

#[derive(Clone, Copy)]
pub enum Right {
    Send,
    Pop,
    Manage,
    /// Counts and settings. Whoever may pop has it too.
    Monitor,
}

impl Caller {
    /// The token, unless it may do everything.
    fn limited(&self) -> Option<(&str, &wire::Rights)> {
        static NONE: wire::Rights = wire::Rights {
            send: Vec::new(),
            pop: Vec::new(),
            manage: Vec::new(),
            monitor: Vec::new(),
            admin: false,
        };
        let token = self.token.as_ref()?;
        Some((&*token.name, token.rights.as_ref().unwrap_or(&NONE))).filter(|(_, rights)| !rights.admin)
    }

    pub fn may(&self, right: Right, topic: &str) -> bool {
        let Some((_, rights)) = self.limited() else { return true };
        let patterns = match right {
            Right::Send => &rights.send[..],
            Right::Pop => &rights.pop,
            Right::Manage => &[],
            Right::Monitor if self.may(Right::Pop, topic) => return true,
            Right::Monitor => &rights.monitor,
        };
        patterns.iter().chain(&rights.manage).any(|pattern| matches(pattern, topic))
    }

    /// Whether it may know of the topic.
    pub fn sees(&self, topic: &str) -> bool {
        self.may(Right::Send, topic) || self.may(Right::Monitor, topic)
    }

    pub fn is_admin(&self) -> bool {
        self.limited().is_none()
    }

    pub fn token_name(&self) -> &str {
        self.token.as_ref().map_or(FIRST_TOKEN, |token| &token.name)
    }

    /// Dead letters that move are sent in its name.
    fn may_forward(&self, settings: Option<&wire::GroupSettings>) -> Result<(), Refusal> {
        match settings.map_or("", |settings| settings.dead_letter_topic()) {
            "" => Ok(()),
            topic => self.needs(Right::Send, topic),
        }
    }

    pub fn needs(&self, right: Right, topic: &str) -> Result<(), Refusal> {
        if self.may(right, topic) {
            Ok(())
        } else {
            Err(self.lacks(right, &format!("topic {}", quoted(topic))))
        }
    }

    fn lacks(&self, right: Right, what: &str) -> Refusal {
        let right = match right {
            Right::Send => "send",
            Right::Pop => "pop",
            Right::Manage => "manage",
            Right::Monitor => "monitor or pop",
        };
        self.forbidden(&format!("the {right} right on {what}"))
    }

    fn forbidden(&self, lacking: &str) -> Refusal {
        let name = self.limited().map_or("", |(name, _)| name);
        Refusal::new(Code::Forbidden, format!("token {name:?} lacks {lacking}"))
    }
}

impl Engine {
    /// A list of all topics is not refused: it leaves out those that the caller has no right on.
    pub(super) fn authorize(&self, caller: &Caller, call: &Call) -> Result<(), Refusal> {
        use Right::{Manage, Monitor, Pop, Send};
        // Revoking a token that had been given the cluster's keys would end nothing.
        if let Call::Cluster(wire::Cluster { action: Some(wire::cluster::Action::Add(_)) }) = call
            && caller.token.is_some()
        {
            let message = "a new node gets the cluster's keys, so only the token in admin.toml may add one";
            return Err(Refusal::new(Code::Forbidden, message));
        }
        if caller.limited().is_none() {
            return Ok(());
        }
        match call {
            Call::Send(wire::Send { topic, .. }) | Call::Ask(wire::Ask { topic, .. }) => {
                caller.needs(Send, topic)
            }
            Call::Decide(decide) => {
                decide.of_key.iter().try_for_each(|of_key| caller.needs(Send, &of_key.topic))?;
                // More are refused whoever asks.
                let mut ids = decide.ids.iter().take(popq_protocol::limits::MAX_DECISIONS);
                ids.try_for_each(|&id| self.authorize_id(caller, Send, id))
            }
            Call::Settle(settle) => self.authorize_settle(caller, settle),
            Call::Show(show) => self.authorize_id(caller, Pop, show.id),
            Call::Pop(wire::Pop { topic, .. })
            | Call::Find(wire::Find { topic, .. })
            | Call::DeepKeys(wire::DeepKeys { topic, .. })
            | Call::Workers(wire::Workers { topic, .. })
            | Call::AckLate(wire::AckLate { topic, .. }) => caller.needs(Pop, topic),
            Call::ListGroups(wire::ListGroups { topic })
            | Call::Stats(wire::Stats { topic: Some(topic), .. }) => caller.needs(Monitor, topic),
            Call::Dead(dead) => {
                let only_looks = matches!(dead.action(), DeadAction::List | DeadAction::ListBriefly);
                caller.needs(if only_looks { Pop } else { Manage }, &dead.topic)
            }
            // A worker declares its group, but must not undo an operator's pause.
            Call::PutGroup(put) => {
                let pauses = put.settings.as_ref().is_some_and(|settings| settings.paused.is_some());
                caller.needs(
                    if put.mode() == PutMode::Declare && !pauses { Pop } else { Manage },
                    &put.topic,
                )?;
                caller.may_forward(put.settings.as_ref())
            }
            Call::PutTopic(put) => {
                // Whoever may send and pop could make the topic by using it, and declare its group.
                // Of a topic that is there, only what has no bearing on keeping its messages may change.
                let settings = put.settings.clone().unwrap_or_default();
                let others = wire::TopicSettings {
                    notes: Default::default(),
                    drop_notes: Vec::new(),
                    dedup_window_ms: None,
                    line_delay_ms: None,
                    ..settings.clone()
                };
                let makes_queue = put.default_group.as_ref().is_some_and(|group| group.paused.is_none())
                    && match put.mode() {
                        PutMode::Create => self.rules.auto_create && caller.may(Send, &put.topic),
                        PutMode::Adopt if settings == Default::default() => true,
                        PutMode::Adopt => others == Default::default() && caller.may(Send, &put.topic),
                        PutMode::Set | PutMode::Declare => false,
                    }
                    && caller.may(Pop, &put.topic);
                caller.needs(if makes_queue { Pop } else { Manage }, &put.topic)?;
                caller.may_forward(put.default_group.as_ref())
            }
            Call::DeleteTopic(wire::DeleteTopic { topic })
            | Call::DeleteGroup(wire::DeleteGroup { topic, .. })
            | Call::RetryNow(wire::RetryNow { topic, .. })
            | Call::Seek(wire::Seek { topic, .. }) => caller.needs(Manage, topic),
            Call::Backup(_)
            | Call::Cluster(_)
            | Call::CreateToken(_)
            | Call::ListTokens(_)
            | Call::ConfirmTokens(_)
            | Call::RevokeToken(_) => Err(caller.forbidden("the admin right")),
            Call::Stats(_)
            | Call::ListTopics(_)
            | Call::SignIn(_)
            | Call::SignOut(_)
            | Call::Hello(_)
            | Call::Ping(_) => Ok(()),
        }
    }

    /// The refusal does not name the topic.
    fn authorize_id(&self, caller: &Caller, right: Right, id: u64) -> Result<(), Refusal> {
        match self.is_denied(caller, right, ids::topic_of(&self.rows, id)?) {
            true => Err(caller.lacks(right, &format!("the topic of message {}", MessageId::from_wire(id)))),
            false => Ok(()),
        }
    }

    fn authorize_settle(&self, caller: &Caller, settle: &wire::Settle) -> Result<(), Refusal> {
        let mut seen = BTreeSet::new();
        for settlement in &settle.settlements {
            sends(settlement).iter().try_for_each(|send| caller.needs(Right::Send, &send.topic))?;
            for receipt in settlement.each_receipt() {
                if let Some(lease) = LeaseId::from_receipt(receipt, self.state.epoch)
                    && seen.insert(lease.checkpoint)
                    && self.is_denied(caller, Right::Pop, self.topic_of_checkpoint(lease.checkpoint)?)
                {
                    return Err(caller.lacks(Right::Pop, &format!("the topic of receipt {receipt}")));
                }
            }
        }
        Ok(())
    }

    fn topic_of_checkpoint(&self, id: CheckpointId) -> Result<Option<TopicId>, StoreError> {
        if let Some(checkpoint) = self.leases.get(id) {
            return Ok(Some(checkpoint.group.topic));
        }
        Ok(self.rows.get::<rows::Outcomes>(Family::Acks, &keys::outcomes(id))?.map(|row| TopicId(row.topic)))
    }

    /// What belongs to no topic can touch none.
    fn is_denied(&self, caller: &Caller, right: Right, topic: Option<TopicId>) -> bool {
        topic
            .and_then(|id| self.catalog.topic(id))
            .is_some_and(|topic| !caller.may(right, &topic.settings.name))
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    inner.is_some_and(|inner| {
        middle.split('*').try_fold(inner, |rest, part| Some(rest.split_once(part)?.1)).is_some()
    })
}

#[test]
fn a_star_matches_anything_and_nothing_else_does() {
    for (pattern, yes, no) in [
        ("a", &["a"][..], &["", "ab", "ba", "A"][..]),
        ("*", &["", "a.b"], &[]),
        ("a.*", &["a.", "a.b.c"], &["a", "ab", "ba.b"]),
        ("ab*ba", &["abba", "ab-ba"], &["aba", "abbab"]),
        ("*a*b**c", &["abc", "-a-a-b-c"], &["bac", "abcd", "ac"]),
    ] {
        assert!(
            yes.iter().all(|name| matches(pattern, name)) && !no.iter().any(|name| matches(pattern, name)),
            "{pattern}"
        );
    }
}
