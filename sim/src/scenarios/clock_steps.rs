//! Finding and seeking by time, when the wall clock has stepped back.

use super::*;

/// The messages 0 to 29 are sent a second apart, but the clock steps back by 15 s before the 20th.
/// Gives the time of the first.
fn stepped() -> (Sim, u64) {
    let mut broker = queue(Default::default());
    let start_ms = broker.now().wall_ms;
    for number in 0..30 {
        broker.wall_offset_ms -= if number == 20 { 15_000 } else { 0 };
        if number == 25 {
            broker.crash(secs(0));
        }
        broker.send([number]);
        broker.advance(secs(1));
    }
    (broker, start_ms)
}

#[test]
fn a_find_by_time_misses_nothing_on_either_side_of_a_step() {
    let (mut broker, start_ms) = stepped();
    let second_of = |number: u64| if number < 20 { number } else { number - 15 };
    for (since, until) in (0..22).flat_map(|since| [(since, since + 3), (since, 99)]) {
        let [since_ms, until_ms] = [since, until].map(|second| Some(start_ms + second * 1000));
        let wanted = Vec::from_iter((0..30).filter(|&number| (since..until).contains(&second_of(number))));
        assert_eq!(find(&mut broker, wire::Find { since_ms, until_ms, ..Default::default() }), wanted);
    }
}

#[test]
fn a_seek_to_a_time_passes_over_no_message_of_that_time_or_later() {
    for second in [3, 12, 17] {
        let (mut broker, start_ms) = stepped();
        broker.call(seek("t", "default", Some(start_ms + second * 1000)));
        assert_eq!(broker.drain(), Vec::from_iter((second..30).map(|number| number.to_string())));
    }
}
