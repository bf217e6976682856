// Rates, and the diagnoses that take minutes or a damaged disk to arise, from made-up polls.

import assert from 'node:assert/strict';
import { test } from 'node:test';
import { diagnose } from '../../server/assets/dashboard/diagnose.js';
import { duration } from '../../server/assets/dashboard/format.js';
import { Timeline, perSecond } from '../../server/assets/dashboard/timeline.js';

const COUNTS = 'ready unmatched blocked key_limited key_paused in_flight retrying scheduled held dead acked skipped expired dropped damaged revived waiting sent popped failed';
const IDLE = { topic: 't', group: 'g', max_in_flight: 100, stuck: null, may_read: true, ...Object.fromEntries(COUNTS.split(' ').map((name) => [name, 0])) };

/** Polls once a second. `at` gives the stats at each. */
function watch(seconds, at) {
  const timeline = new Timeline();
  for (let second = 0; second <= seconds; second++) timeline.record(second * 1000, [{ ...IDLE, ...at(second) }]);
  const samples = timeline.of(IDLE);
  const findings = diagnose({ ...IDLE, ...at(seconds) }, samples).map(({ level, title }) => `${level}: ${title}`);
  return { timeline, samples, findings };
}

const flow = (second) => ({ popped: 10 * second, acked: 10 * second });

const CASES = {
  'a steady flow': [(s) => ({ ...flow(s), sent: 10 * s, ready: 20 + (s % 3), in_flight: 4 }), 'ok: Flowing'],
  'a consumer that polls': [(s) => ({ ...flow(s), ready: 5 }), 'ok: Flowing'],
  'one burst': [(s) => ({ ...flow(s), ready: s > 38 ? 5000 : 0, in_flight: 4 }), 'ok: Flowing'],
  'slow workers': [(s) => ({ ...flow(s), sent: 30 * s, ready: 20 * s, in_flight: 4 }), 'warn: Backlog is growing'],
  'a backlog that drains': [(s) => ({ ...flow(s), ready: 900 - 10 * s, oldest_ready_age_ms: 1e6 }), 'note: Catching up'],
  'a drop from a steady backlog': [(s) => ({ ...flow(s), ready: s < 30 ? 900 : 400, dropped: s < 30 ? 0 : 500, oldest_ready_age_ms: 1e6 }), 'ok: Flowing'],
  'a drop of everything': [(s) => ({ ready: s < 30 ? 900 : 0, dropped: s < 30 ? 0 : 900 }), 'ok: Idle'],
  'workers that left': [(s) => ({ ...flow(Math.min(s, 5)), ready: 5, oldest_ready_age_ms: 1000 * s }), 'stuck: No worker'],
  'workers that die': [(s) => ({ popped: s, revived: s, in_flight: 1 }), 'warn: Leases are running out'],
  'leases that ran out long ago': [() => ({ revived: 9 }), 'ok: Idle'],
  'a broken handler': [(s) => ({ popped: s, failed: s, in_flight: 1, retrying: 3 }), 'warn: Most attempts fail'],
  'a hung key': [() => ({ in_flight: 1, blocked: 9 }), 'stuck: Blocked behind keys', 'warn: Nothing is finishing'],
  'a failing key': [() => ({ retrying: 1, blocked: 9 }), 'stuck: Blocked behind keys', 'stuck: All in backoff'],
  'a short ttl': [(s) => ({ expired: s }), 'warn: Messages are expiring'],
  'a filter that lets nothing through': [(s) => ({ popped: 5, skipped: s }), 'note: Messages are skipped'],
  'a filter that lets some through': [(s) => ({ ...flow(s), skipped: s }), 'ok: Flowing'],
  'a filter that no pop has tried': [(s) => ({ unmatched: s }), 'note: Messages are skipped'],
  'unmatched messages among ready ones': [() => ({ unmatched: 9, ready: 1, oldest_ready_age_ms: 1e6 }), 'stuck: No worker'],
  'unmatched messages in a flow': [(s) => ({ ...flow(s), unmatched: 9 }), 'ok: Flowing'],
  'a short ttl and no worker': [(s) => ({ expired: s, ready: 3 }), 'warn: No worker', 'warn: Messages are expiring'],
  'letters that cannot move': [() => ({ dead: 1, stuck: 'they cannot move' }), 'stuck: Background work is stuck', 'warn: Dead letters'],
  'damage': [() => ({ damaged: 2, dead: 1 }), 'warn: Damage on disk', 'warn: Dead letters'],
};

for (const [name, [at, ...expected]] of Object.entries(CASES)) {
  test(`diagnosis of ${name}`, () => assert.deepEqual(watch(40, at).findings, expected));
}

test('a worker that has gone is no worker, whatever it holds', () => {
  const stats = { ...IDLE, ready: 5, in_flight: 2, oldest_ready_age_ms: 60_000 };
  const titles = (connected) => diagnose(stats, [], [{ connected, in_flight: 2 }]).map(({ title }) => title);
  assert.deepEqual(titles(false), ['No worker', 'Held by a disconnected worker']);
  assert.deepEqual(titles(true), ['Working']);
});

test('workers that a token may not see are taken neither for gone nor for healthy', () => {
  const stats = { ...IDLE, ready: 5, in_flight: 2, oldest_ready_age_ms: 60_000, may_read: false };
  assert.deepEqual(diagnose(stats, [], []).map(({ level, title }) => `${level}: ${title}`), ['note: In flight']);
});

test('counters that go back leave a gap, and no negative rate', () => {
  const { samples } = watch(5, (second) => flow(second < 3 ? second + 100 : second - 3));
  assert.deepEqual(samples.map((_, index) => perSecond(samples, 'acked', index)), [null, 10, 10, null, 10, 10]);
});

test('a clock that is set back gives no negative rate', () => {
  const { timeline } = watch(20, flow);
  for (const second of [21, 22]) timeline.record((second - 3600) * 1000, [{ ...IDLE, ...flow(second) }]);
  assert.equal(perSecond(timeline.of(IDLE), 'acked'), 10);
});

test('history is bounded, and forgets groups that are gone', () => {
  const { timeline, samples } = watch(1000, flow);
  assert.equal(samples.length, 301);
  timeline.record(2_000_000, []);
  assert.deepEqual(timeline.of(IDLE), []);
});

test('a sum counts a topic’s sends once, and each group’s acks', () => {
  const timeline = new Timeline();
  const groups = (second) => ['a', 'b'].map((group) => ({ ...IDLE, ...flow(second), group, sent: 10 * second }));
  for (const second of [0, 1, 2]) timeline.record(second * 1000, groups(second));
  const sum = timeline.sum(groups(2));
  assert.deepEqual([perSecond(sum, 'sent'), perSecond(sum, 'acked')], [10, 20]);
});

test('durations have their two largest units', () => {
  assert.deepEqual([0, 999, 59_999, 60_000, 5_430_000, 90_000_000].map(duration), ['0ms', '999ms', '59s', '1m', '1h 30m', '1d 1h']);
});
