//! When a schedule is due. All times are in Unix milliseconds.

use croner::{
    Cron,
    parser::{CronParser, FixedTimeRule, Seconds, Year},
};
use jiff::{
    Timestamp, ZonedDateTime,
    tz::{TimeZone, TimeZoneDatabase},
};
use popq_protocol::{
    limits, quoted,
    wire::{Code, Refusal, ScheduleSettings},
};

/// Counting the due times of a cron expression takes a step for each, so no more than these are counted at once.
const MOST_COUNTED: usize = 20_000;

pub enum Calendar {
    Every(u64),
    Cron(Box<Cron>, TimeZone),
}

fn invalid(message: String) -> Refusal {
    Refusal::new(Code::Invalid, message)
}

impl Calendar {
    /// The zones are those that were built into the broker, so that all nodes agree, and no host needs zone files.
    pub fn of(settings: &ScheduleSettings) -> Result<Self, Refusal> {
        let cron = match (&settings.cron, settings.every_ms, &settings.zone) {
            (Some(cron), None, _) => cron,
            (None, Some(every_ms), None) => return limits::every(every_ms).map(|_| Self::Every(every_ms)),
            (None, Some(_), Some(_)) => return Err(invalid("only a schedule with `cron` has a zone".into())),
            _ => return Err(invalid("a schedule has either `cron` or `every`".into())),
        };
        limits::at_most("the cron expression's size in bytes", cron.len(), limits::MAX_LABEL_BYTES)?;
        let parser =
            CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed).sloppy_ranges(true);
        let parsed = parser.fixed_time_rule(FixedTimeRule::NoWildcard).build().parse(cron).map_err(|fault| {
            let form = concat!(
                r#"it has five fields, like "30 2 * * MON-FRI", or six with seconds first, or is like "@daily"; "#,
                "a range goes upwards, and `zone` and `every` are settings of their own"
            );
            invalid(format!("the cron expression {} is not valid ({fault}); {form}", quoted(cron)))
        })?;
        check_steps(cron)?;
        let zone = settings.zone.as_deref().unwrap_or("UTC");
        let found = TimeZoneDatabase::bundled().get(zone).ok().filter(|zone| !zone.is_unknown());
        let unknown = || {
            invalid(format!("there is no time zone {}; a zone is like Europe/Berlin or UTC", quoted(zone)))
        };
        Ok(Self::Cron(parsed.into(), found.ok_or_else(unknown)?))
    }

    /// The name of its zone, as the database of zones spells it.
    pub fn zone(&self) -> Option<&str> {
        if let Self::Cron(_, zone) = self { zone.iana_name() } else { None }
    }

    /// Gives the first due time after `time_ms`. A schedule with a fixed time between runs has one at `anchor_ms`.
    pub fn after(&self, time_ms: u64, anchor_ms: u64) -> Option<u64> {
        match self {
            Self::Every(every_ms) => {
                let into_period = (time_ms % every_ms + every_ms - anchor_ms % every_ms) % every_ms;
                time_ms.checked_add(every_ms - into_period)
            }
            Self::Cron(cron, zone) => {
                unix_ms(cron.find_next_occurrence(&second_of(time_ms, zone)?, false).ok()?)
            }
        }
    }

    /// Of the due times from `due_ms` up to `now_ms`, gives the last, and how many come before it.
    pub fn catch_up(&self, due_ms: u64, now_ms: u64) -> (u64, u64) {
        let (cron, zone) = match self {
            Self::Every(every_ms) => {
                let missed = now_ms.saturating_sub(due_ms) / every_ms;
                return (due_ms + missed * every_ms, missed);
            }
            Self::Cron(cron, zone) => (cron, zone),
        };
        let passed =
            std::iter::successors(Some(due_ms), |&ms| self.after(ms, due_ms).filter(|&next| next <= now_ms));
        let (missed, mut last_ms) = passed.take(MOST_COUNTED + 1).enumerate().last().unwrap_or((0, due_ms));
        if missed == MOST_COUNTED {
            let latest = second_of(now_ms, zone)
                .and_then(|now| unix_ms(cron.find_previous_occurrence(&now, true).ok()?));
            last_ms = latest.unwrap_or(last_ms).clamp(last_ms, now_ms);
        }
        (last_ms, missed as u64)
    }
}

/// A step starts anew with its field, so `*/90` in the minutes would run hourly.
fn check_steps(cron: &str) -> Result<(), Refusal> {
    let sizes = [(7, "days"), (12, "months"), (31, "days"), (24, "hours"), (60, "minutes"), (60, "seconds")];
    for (field, (size, unit)) in cron.split_whitespace().rev().zip(sizes) {
        let mut steps = field.split(',').filter_map(|part| part.split_once('/')?.1.parse::<u16>().ok());
        if let Some(step) = steps.find(|&step| step > size) {
            return Err(invalid(format!(
                "a cron expression cannot step by {step} {unit}, as its field has only {size}; use `every` for that"
            )));
        }
    }
    Ok(())
}

fn second_of(time_ms: u64, zone: &TimeZone) -> Option<ZonedDateTime> {
    Some(Timestamp::from_second((time_ms / 1000).cast_signed()).ok()?.to_zoned_datetime(zone.clone()))
}

fn unix_ms(time: ZonedDateTime) -> Option<u64> {
    time.timestamp().as_millisecond().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ms(time: &str) -> u64 {
        time.parse::<Timestamp>().unwrap().as_millisecond() as u64
    }

    fn cron(cron: &str, zone: &str) -> Result<Calendar, Refusal> {
        Calendar::of(&ScheduleSettings {
            cron: Some(cron.into()),
            zone: Some(zone.into()),
            ..Default::default()
        })
    }

    fn runs(calendar: &Calendar, from: &str) -> [u64; 3] {
        let mut time_ms = ms(from);
        [(); 3].map(|()| {
            *[calendar.after(time_ms, 0).unwrap()].iter().inspect(|&&next| time_ms = next).next().unwrap()
        })
    }

    #[test]
    fn a_fixed_time_runs_once_on_the_days_that_clocks_change() {
        let nightly = cron("30 2 * * *", "Europe/Berlin").unwrap();
        let spring = ["2027-03-27T02:30+01", "2027-03-28T03:00+02", "2027-03-29T02:30+02"];
        assert_eq!(runs(&nightly, "2027-03-27T00:00Z"), spring.map(ms));
        let autumn = ["2027-10-30T02:30+02", "2027-10-31T02:30+02", "2027-11-01T02:30+01"];
        assert_eq!(runs(&nightly, "2027-10-30T00:00Z"), autumn.map(ms));
        assert_eq!(nightly.after(ms("2027-10-31T02:10+01"), 0), Some(ms(autumn[2])));
        let twice = ["2027-10-31T02:30+02", "2027-10-31T14:30+01", "2027-11-01T02:30+01"];
        assert_eq!(
            runs(&cron("30 2,14 * * *", "Europe/Berlin").unwrap(), "2027-10-31T00:00Z"),
            twice.map(ms)
        );
    }

    #[test]
    fn catching_up_gives_the_last_due_time_however_many_have_passed() {
        let (due_ms, minutely) = (ms("2027-01-01T00:00Z"), cron("* * * * *", "UTC").unwrap());
        assert_eq!(minutely.catch_up(due_ms, due_ms + 59_999), (due_ms, 0));
        assert_eq!(minutely.catch_up(due_ms, due_ms + 180_000), (due_ms + 180_000, 3));
        assert_eq!(minutely.catch_up(due_ms, ms("2090-01-01T00:00:30Z")), (ms("2090-01-01T00:00Z"), 20_000));
        assert_eq!(Calendar::Every(1000).catch_up(500, 1_000_499), (999_500, 999));
        assert_eq!(
            [0, 499, 500, 7500].map(|ms| Calendar::Every(1000).after(ms, 2500)),
            [500, 500, 1500, 8500].map(Some)
        );
    }

    #[test]
    fn what_is_wrong_is_named() {
        for (expression, zone, cause) in [
            ("30 2 * *", "UTC", "five fields"),
            ("61 2 * * *", "UTC", "is not valid"),
            ("0 0 0 * * * 2030", "UTC", "is not valid"),
            ("@reboot", "UTC", "is not valid"),
            ("*/90 * * * *", "UTC", "cannot step by 90 minutes"),
            ("0 0 1,2-23/36 * * *", "UTC", "cannot step by 36 hours"),
            ("@daily", "Europe/Berln", "no time zone"),
            ("@daily", "Etc/Unknown", "no time zone"),
        ] {
            assert!(cron(expression, zone).err().unwrap().message.contains(cause), "{expression} {zone}");
        }
    }
}
