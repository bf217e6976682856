//! The random calls.

use popq_protocol::wire::{self, DeadAction, PutMode, request::Call, settlement::Action};
use rand::{RngExt, seq::IndexedRandom};

use super::World;
use crate::{
    calls::{self, ACK, RELEASE},
    time::ms,
};

impl World {
    pub fn send(&mut self, topic: &str) -> Call {
        let message = |world: &mut Self| {
            let size =
                if world.random.random_ratio(1, 100) { 50_000 } else { world.random.random_range(0..20) };
            let mut body = vec![0; size];
            world.random.fill(&mut body[..]);
            let tag = world.one_of(&[None, None, Some("x"), Some("y")]).map(String::from);
            let key = world.one_of(&["k", "k", "l", "m", "n", "o", "p"]);
            let dedup_id = world.random.random_range(0..40).to_string();
            let due = world.due();
            wire::Message {
                body: body.into(),
                properties: tag.iter().map(|tag| (tag.clone(), size.to_string())).collect(),
                key: world.random.random_ratio(1, 3).then(|| key.into()),
                tag,
                priority: world.one_of(&[0, 0, 0, 0, 1, 9]),
                ttl_ms: world.random.random_ratio(1, 12).then(|| world.one_of(&[50, 3000])),
                dedup_id: world.random.random_ratio(1, 12).then_some(dedup_id),
                due: world.random.random_ratio(1, 12).then_some(due),
                hold: world.random.random_ratio(1, 30),
                ..Default::default()
            }
        };
        let count = self.one_of(&[1, 1, 2, 5, 20]);
        Call::Send(wire::Send::new(topic, (0..count).map(|_| message(self))))
    }

    /// Many messages of one key, and a few of others among them.
    pub fn flood(&mut self, topic: &str) -> Call {
        let messages = (0..24).map(|number| calls::keyed(self.one_of(&["k", "k", "k", "l", "m"]), number));
        Call::Send(wire::Send::new(topic, messages))
    }

    fn due(&mut self) -> wire::Due {
        let ahead_ms = self.one_of(&[-5, 1, 30, 300, 2000, 100_000]);
        let at = calls::at(self.broker.now().wall_ms.saturating_add_signed(ahead_ms));
        self.one_of(&[at, calls::after(ms(ahead_ms.unsigned_abs()))])
    }

    pub fn token(&mut self, topic: &str) -> Call {
        let rights =
            Some(wire::Rights { send: vec![topic.into()], pop: vec!["b".into()], ..Default::default() });
        let name = String::from(self.one_of(&["one", "two"]));
        let create = Call::CreateToken(wire::CreateToken { name: name.clone(), rights });
        self.one_of(&[
            create,
            Call::RevokeToken(wire::RevokeToken { name }),
            Call::ListTokens(wire::ListTokens {}),
        ])
    }

    pub fn look_up(&mut self, topic: &str) -> Call {
        let recent = &self.ids[self.ids.len().saturating_sub(40)..];
        match (self.random.random_range(0..8), recent.choose(&mut self.random)) {
            (0, _) => Call::ListGroups(wire::ListGroups { topic: topic.into() }),
            (1, _) => Call::Backup(wire::Backup::default()),
            (2, _) | (_, None) => Call::ListTopics(Default::default()),
            (_, Some(&id)) => Call::Show(wire::Show { id }),
        }
    }

    /// One that reads the store when it is answered.
    pub fn query(&mut self, topic: &str, group: &str) -> Call {
        let (topic, key) = (topic.to_owned(), Some(self.one_of(&["k", "p"]).into()));
        let find = Call::Find(wire::Find { topic: topic.clone(), key, max: 100, ..Default::default() });
        self.one_of(&[
            find,
            Call::DeepKeys(wire::DeepKeys { topic, group: group.into(), max: 3, ..Default::default() }),
        ])
    }

    pub fn ack_late(&mut self, topic: &str, group: &str) -> Call {
        let recent = &self.delivered[self.delivered.len().saturating_sub(60)..];
        let ids = recent.sample(&mut self.random, 5).chain(self.ids.last()).copied().collect();
        Call::AckLate(wire::AckLate { topic: topic.into(), group: Some(group.into()), ids })
    }

    pub fn decide(&mut self, topic: &str) -> Call {
        let reschedule = wire::decide::Action::Reschedule(self.due());
        let action = self.one_of(&[calls::CANCEL, calls::COMMIT, calls::COMMIT, reschedule]);
        if self.random.random_ratio(1, 4) {
            return calls::decide_by_key(action, topic, self.one_of(&["k", "l"]));
        }
        let recent = &self.ids[self.ids.len().saturating_sub(12)..];
        calls::decide(action, recent.sample(&mut self.random, 3).copied().chain([7]))
    }

    pub fn set_topic(&mut self, topic: &str) -> Call {
        let settings = wire::TopicSettings {
            retention_ms: Some(self.one_of(&[0, 3000, 3_600_000])),
            compression: Some(self.one_of(&[0, 1, 2])),
            index: calls::names(self.one_of(&[&[][..], &["x"]])),
            ..Default::default()
        };
        calls::set_topic(topic, settings)
    }

    pub fn set_per_key(&mut self, topic: &str, group: &str) -> Call {
        use wire::KeyMode::{Any, Limited, Once, Ordered};
        let per_key = calls::per_key(self.one_of(&[Ordered, Once, Limited, Any]), self.one_of(&[1, 3]));
        set_group(topic, group, wire::GroupSettings { per_key: Some(per_key), ..usual() })
    }

    /// Changes whether the group is fair, its rate, or its rate per key.
    pub fn set_flow(&mut self, topic: &str, group: &str) -> Call {
        let (count, period_ms, burst) = self.one_of(&[
            (0, 0, 0),
            (0, 0, 0),
            (0, 0, 0),
            (1, 900, 0),
            (1, 900, 0),
            (25, 1000, 0),
            (10, 1000, 8),
            (1, 2000, 2),
        ]);
        let (rate, burst) = (calls::rate(count, ms(period_ms)), Some(burst));
        let settings = match self.random.random_range(0..5) {
            0 => wire::GroupSettings { rate, burst, ..usual() },
            1 | 2 => wire::GroupSettings { key_rate: rate, key_burst: burst, ..usual() },
            _ => wire::GroupSettings { fair: Some(self.random.random_ratio(2, 3)), ..usual() },
        };
        set_group(topic, group, settings)
    }

    pub fn pause_key(&mut self, topic: &str, group: &str) -> Call {
        let time = self.one_of(&[None, Some(0), Some(0), Some(300), Some(5000)]);
        calls::pause_key_of(topic, group, self.one_of(&["k", "l"]), time.map(ms))
    }

    pub fn pop(&mut self, topic: &str, group: &str) -> wire::Pop {
        wire::Pop {
            topic: topic.into(),
            group: Some(group.into()),
            max: self.one_of(&[1, 1, 3, 10, 100]),
            invisible_ms: self.one_of(&[None, Some(100), Some(700), Some(3000), Some(20_000)]),
            wait_ms: self.one_of(&[0, 0, 60_000]),
            queue: self.one_of(&[None, None, None, Some(0)]),
            isolates: self.random.random(),
            ..Default::default()
        }
    }

    pub fn create_group(&mut self, topic: &str, group: &str) -> Call {
        let (max_attempts, backoff_min_ms, backoff_max_ms) =
            (Some(self.one_of(&[0, 2, 4])), Some(200), Some(3000));
        // The model knows that only this group filters, and how.
        let filter = (group == "other").then(|| "x IS NULL OR x < 10".into());
        calls::put_group(
            topic,
            group,
            PutMode::Create,
            wire::GroupSettings {
                max_attempts,
                backoff_min_ms,
                backoff_max_ms,
                filter,
                max_age_ms: Some(self.one_of(&[0, 0, 0, 20_000])),
                dead_letter_topic: Some(self.one_of(&["", "", "letters"]).into()),
                ..Default::default()
            },
        )
    }

    pub fn dead(&mut self, topic: &str, group: &str) -> wire::Dead {
        use DeadAction::{List, ListBriefly, Purge, Redrive};
        wire::Dead {
            topic: topic.into(),
            group: Some(group.into()),
            error: self.one_of(&[None, None, Some("bad".into())]),
            key: self.one_of(&[None, None, Some("k".into())]),
            max: self.one_of(&[3, 4096]),
            ..calls::dead(self.one_of(&[List, ListBriefly, Redrive, Redrive, Purge]))
        }
    }

    pub fn settle(&mut self) -> Call {
        let settlements = (0..self.random.random_range(1..3)).map(|_| {
            let action = match self.random.random_range(0..12) {
                0..6 => ACK,
                6 => calls::ack_and_send("out", [calls::message("x"), calls::message("y")]),
                7 => self.one_of(&[
                    RELEASE,
                    RELEASE,
                    calls::release(ms(400)),
                    calls::release_and_pause_key(ms(600)),
                ]),
                8 => calls::nack(self.one_of(&[None, None, Some(ms(0)), Some(ms(700))]), "a bad day"),
                9 => self.one_of(&[calls::reject("bad input"), calls::nack(None, "timeout")]),
                _ => Action::Extend(wire::Extend {
                    will_release: false,
                    invisible_ms: self.one_of(&[100, 4000]),
                    start: self.random.random(),
                }),
            };
            let mut receipts = Vec::new();
            for _ in 0..self.one_of(&[1, 4, 30]).min(self.held.len()) {
                // Mostly recent ones, or nearly every lease would run out.
                let index = self.held.len() - 1 - self.random.random_range(0..self.held.len().min(20));
                let extends = matches!(action, Action::Extend(_));
                receipts.push(if extends { self.held[index].clone() } else { self.held.remove(index) });
            }
            self.settled.extend(receipts.iter().cloned());
            receipts.extend(self.settled.sample(&mut self.random, 2).cloned());
            if matches!(&action, Action::Ack(ack) if !ack.sends.is_empty()) {
                receipts.truncate(1);
            }
            wire::Settlement::new(action, receipts)
        });
        Call::Settle(wire::Settle {
            settlements: settlements.filter(|settlement| !settlement.receipts.is_empty()).collect(),
        })
    }
}

/// The model expects these settings in every change of a group.
pub fn usual() -> wire::GroupSettings {
    wire::GroupSettings {
        invisible_ms: Some(2000),
        max_in_flight: Some(1_000_000),
        paused: Some(false),
        once_for_ms: Some(2000),
        ..Default::default()
    }
}

pub fn set_group(topic: &str, group: &str, settings: wire::GroupSettings) -> Call {
    calls::put_group(topic, group, PutMode::Set, settings)
}
