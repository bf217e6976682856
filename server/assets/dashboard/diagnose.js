// A diagnosis says in plain words why a group's messages do or do not move.

import { count, duration, plural, rate, sentence, visible } from './format.js';
import { backlog, recent } from './timeline.js';

/**
 * @import { Stats, Worker } from './api.js'
 * @import { Sample } from './timeline.js'
 */

/**
 * @typedef {keyof typeof LEVELS} Level
 * @typedef {{level: Level, title: string, detail: string, advice?: string, command?: string}} Finding
 * @typedef {object} Evidence
 * @property {Stats} stats
 * @property {Sample[]} samples
 * @property {ReturnType<typeof recent>} lately
 * @property {Worker[]} workers It is empty where they are unknown, so no rule may conclude anything from that.
 * @typedef {(evidence: Evidence) => Finding | false} Rule
 */

/** The levels come worst first, each with its label. */
export const LEVELS = { stuck: 'Stuck', warn: 'Check', note: 'Note', ok: 'OK' };

// This is long enough that the pause between two batches is not taken for a fault.
const LATELY_MS = 30_000;
const TREND_MS = 10_000;

/** @param {Level} level */
export const rank = (level) => Object.keys(LEVELS).indexOf(level);

/** @param {number} n */
const messagesAre = (n) => plural(n, 'message is', 'messages are');

/**
 * These are blocked by other messages of their keys, and neither by a rate nor by a pause.
 * @param {Stats} stats
 */
const behindOthers = (stats) => stats.blocked - stats.key_limited - stats.key_paused;

/** @param {Evidence} evidence */
const nothingAcked = ({ lately }) => lately.span >= LATELY_MS && lately.acked === 0;

/** @param {Worker[]} workers */
const goneHolders = (workers) => workers.filter((worker) => worker.connected === false && worker.in_flight > 0);

/** @param {Worker[]} workers */
const heldBy = (workers) => workers.reduce((sum, worker) => sum + worker.in_flight, 0);

/** @type {Rule} */
const backgroundStuck = ({ stats }) =>
  typeof stats.stuck === 'string' && {
    level: 'stuck',
    title: 'Background work is stuck',
    detail: visible(sentence(stats.stuck)),
    advice: 'The broker keeps trying, and goes on by itself once the cause is fixed.',
  };

/** @type {Rule} */
const noGroup = ({ stats }) =>
  stats.group === null && {
    level: stats.ready ? 'warn' : 'note',
    title: 'No group yet',
    detail: stats.ready
      ? `${messagesAre(stats.ready)} kept until a first pop makes the group “default”.`
      : 'The first pop makes the group “default”.',
  };

/** @type {Rule} */
const paused = ({ stats }) =>
  stats.paused && {
    level: backlog(stats) ? 'stuck' : 'warn',
    title: 'Paused',
    detail: backlog(stats) ? `${messagesAre(backlog(stats))} waiting, and pops get none.` : 'Pops get nothing.',
    advice: 'Sends and settles go on. Resume the group to deliver again.',
    command: `popq group resume ${stats.topic} ${stats.group}`,
  };

/** @type {Rule} */
function noWorker({ stats, lately, workers }) {
  const someoneWorks = stats.in_flight > heldBy(goneHolders(workers));
  const unattended = stats.ready > 0 && !stats.waiting && !someoneWorks && !lately.popped && !stats.at_rate;
  const age = stats.oldest_ready_age_ms ?? 0;
  return (
    unattended && !stats.paused && stats.group !== null && {
      // A consumer that polls may be about to come.
      level: age >= TREND_MS ? 'stuck' : 'warn',
      title: 'No worker',
      detail: `${messagesAre(stats.ready)} ready, and nobody pops.`,
      advice: 'Start a worker, or check that yours name this topic and group and can reach the broker by UDP.',
      command: `popq work ${stats.topic} --group ${stats.group} -- COMMAND`,
    }
  );
}

/** @type {Rule} */
function holderGone({ stats, workers }) {
  const gone = goneHolders(workers);
  const held = heldBy(gone);
  return (
    held > 0 && {
      level: held >= stats.in_flight && behindOthers(stats) > 0 ? 'stuck' : 'warn',
      title: 'Held by a disconnected worker',
      detail: `${messagesAre(held)} leased to ${plural(gone.length, 'client that has', 'clients that have')} gone.`,
      advice: 'Each comes back at its deadline, unless its receipt is used first. Shorter leases come back sooner.',
    }
  );
}

/** @type {Rule} */
function atLimit(evidence) {
  const { stats } = evidence;
  return (
    stats.ready > 0 && stats.in_flight >= (stats.max_in_flight || Infinity) && {
      level: nothingAcked(evidence) ? 'stuck' : 'warn',
      title: 'At max_in_flight',
      detail: `${messagesAre(stats.ready)} ready, but the limit of ${count(stats.max_in_flight ?? 0)} in flight is reached.`,
      advice: 'More workers will not help. Settle sooner, or raise the limit.',
      command: `popq group set ${stats.topic} ${stats.group} --max-in-flight N`,
    }
  );
}

/** @type {Rule} */
function blocked(evidence) {
  const { stats, lately } = evidence;
  const headsFail = !stats.in_flight && stats.retrying > 0;
  // Keys that hold messages back while every worker is busy cost nothing.
  const harmless = stats.ready > 0 || (lately.acked > 0 && !stats.waiting);
  const still = nothingAcked(evidence) || (headsFail && !lately.acked);
  return (
    behindOthers(stats) > 0 && {
      level: harmless ? 'note' : still ? 'stuck' : 'warn',
      title: 'Blocked behind keys',
      detail: `${messagesAre(behindOthers(stats))} behind an earlier one of the same key${headsFail ? ', which is in backoff' : ''}.`,
      advice:
        'A key moves on when the message that has it is acked, dies or is dropped. ' +
        (stats.may_read ? 'Open one of the deepest keys to see which that is.' : 'A token with the pop right can see which that is.'),
    }
  );
}

/** @type {Rule} */
const atRate = ({ stats }) =>
  stats.at_rate && !stats.paused && {
    level: 'note',
    title: 'At its rate',
    detail: `${messagesAre(stats.ready)} ready, and the group’s rate allows no more leases for now.`,
    advice: 'More workers will not help. Raise the rate if what they call can take it.',
    command: `popq group set ${stats.topic} ${stats.group} --rate N/s`,
  };

/** @type {Rule} */
const keysAtRate = ({ stats }) =>
  stats.key_limited > 0 && {
    level: 'note',
    title: 'Keys at their rate',
    detail: `${messagesAre(stats.key_limited)} waiting for the rate per key. Other keys go on.`,
    advice: 'More workers will not help those keys.',
    command: `popq group set ${stats.topic} ${stats.group} --key-rate N/s`,
  };

/** @type {Rule} */
const keysPaused = ({ stats }) =>
  stats.paused_keys > 0 && {
    level: stats.key_paused > 0 ? 'warn' : 'note',
    title: 'Paused keys',
    detail: `${plural(stats.paused_keys, 'key is', 'keys are')} paused, with ${plural(stats.key_paused, 'message')} waiting. Other keys go on.`,
    advice: 'A pause for a time ends by itself. Any other lasts until its key is resumed.',
    command: `popq group resume ${stats.topic} ${stats.group} --key K`,
  };

/** @type {Rule} */
const inBackoff = ({ stats, lately }) =>
  stats.retrying > 0 && !stats.ready && !stats.in_flight && !lately.acked && {
    level: 'stuck',
    title: 'All in backoff',
    detail: `${messagesAre(stats.retrying)} waiting for another attempt, and nothing else is ready.`,
    advice: 'Once the cause is fixed, retry now to skip the wait.',
    command: `popq group retry-now ${stats.topic} ${stats.group}`,
  };

/** @type {Rule} */
const damaged = ({ stats }) =>
  stats.damaged > 0 && {
    level: 'warn',
    title: 'Damage on disk',
    detail: `${plural(stats.damaged, 'message')} could not be read, and the group went on without.`,
    advice: 'The broker’s log names the offsets. Stop it and verify the store soon, since damage can stall writes.',
    command: 'popq verify --data DIR',
  };

/** @type {Rule} */
const leasesRunOut = ({ lately }) =>
  lately.revived > 0 && {
    level: 'warn',
    title: 'Leases are running out',
    detail: `${plural(lately.revived, 'lease')} ran out in the last ${duration(lately.span)}.`,
    advice: 'Workers die, hang, or take longer than their lease. Each time counts as an attempt, and the work may be done twice.',
  };

/** @type {Rule} */
const failing = ({ stats, lately }) =>
  lately.failed >= 5 && lately.failed > lately.acked && {
    level: 'warn',
    title: 'Most attempts fail',
    detail: `${count(lately.failed)} failed and ${count(lately.acked)} succeeded in the last ${duration(lately.span)}.`,
    advice: stats.may_read
      ? 'Search for a message that is retrying, or look at the dead letters, to see the error.'
      : 'A token with the pop right can see the errors.',
  };

/** @type {Rule} */
const notFinishing = ({ stats, lately }) =>
  stats.in_flight > 0 && lately.span >= LATELY_MS && !(lately.popped + lately.acked + lately.failed) && {
    level: backlog(stats) ? 'warn' : 'note',
    title: 'Nothing is finishing',
    detail: `${messagesAre(stats.in_flight)} in flight, and none was settled in the last ${duration(LATELY_MS)}.`,
    advice: 'The jobs are long, or their workers hang.',
  };

/** @type {Rule} */
function growing({ stats, samples, lately }) {
  // One burst is no trend, so both the last seconds and the time before must show it.
  const last = recent(samples, TREND_MS / 2).backlog;
  const steady = lately.span >= TREND_MS && last > 0 && lately.backlog > last;
  return (
    steady && lately.backlog >= Math.max(10, lately.sent / 10) && lately.popped > 0 && !stats.paused && {
      level: 'warn',
      title: 'Backlog is growing',
      detail: `It rises by ${rate((lately.backlog * 1000) / lately.span)} a second: workers do not keep up.`,
      advice: 'Add workers or raise their concurrency, unless keys, a rate or max_in_flight hold them back.',
    }
  );
}

/** @type {Rule} */
const expiring = ({ lately }) =>
  lately.expired > 0 && {
    level: 'warn',
    title: 'Messages are expiring',
    detail: `${plural(lately.expired, 'message')} grew too old in the last ${duration(lately.span)}.`,
    advice: 'They ended without an ack, because no worker popped and finished them in time.',
  };

/** @type {Rule} */
const deadLetters = ({ stats }) =>
  stats.dead > 0 && {
    level: 'warn',
    title: 'Dead letters',
    detail: `${plural(stats.dead, 'message was', 'messages were')} rejected or ran out of attempts.`,
    advice: 'They stay until they are redriven, purged, or moved to a dead-letter topic.',
  };

/** @type {Rule} */
function catchingUp({ stats, lately }) {
  // What a drop took says nothing about the workers' pace.
  const drained = -lately.backlog - lately.dropped;
  return (
    (stats.oldest_ready_age_ms ?? 0) >= LATELY_MS && lately.span >= TREND_MS && drained > 0 && lately.acked > 0 && {
      level: 'note',
      title: 'Catching up',
      detail: `At this pace the backlog is gone in ${duration((backlog(stats) * lately.span) / drained)}.`,
    }
  );
}

/** @type {Rule} */
function allSkipped({ stats, lately }) {
  const skipped = stats.popped ? lately.skipped : stats.skipped;
  // Unmatched messages are no news while the group has others to deliver.
  const unmatched = backlog(stats) || stats.in_flight ? 0 : stats.unmatched;
  const details = [
    skipped > 0 && `${plural(skipped, 'message was', 'messages were')} passed over, and none delivered.`,
    unmatched > 0 && `${plural(unmatched, 'message')} will be passed over, and none is ready.`,
  ].filter(Boolean);
  return (
    details.length > 0 && !lately.popped && {
      level: 'note',
      title: 'Messages are skipped',
      detail: details.join(' '),
      advice: skipped
        ? 'They fail the group’s tags or filter, their key is already done, or a seek went past them.'
        : 'They fail the group’s tags or filter.',
    }
  );
}

/** @type {Rule} */
const uncommitted = ({ stats }) =>
  stats.held > 0 && {
    level: 'note',
    title: 'Held messages',
    detail: `${messagesAre(stats.held)} invisible until committed.`,
    command: `popq find ${stats.topic} --held`,
  };

/** Within a level, causes come before their effects. */
const RULES = [
  damaged, backgroundStuck, noGroup, paused, noWorker, holderGone, atLimit, keysPaused, atRate, keysAtRate, blocked, inBackoff,
  leasesRunOut, failing, notFinishing, growing, expiring, deadLetters, catchingUp, allSkipped, uncommitted,
];

/**
 * @param {Evidence} evidence
 * @returns {Finding}
 */
function healthy({ stats, lately }) {
  if (lately.acked) return { level: 'ok', title: 'Flowing', detail: 'Messages are being acked.' };
  if (stats.in_flight && !stats.may_read && !lately.popped) {
    return { level: 'note', title: 'In flight', detail: `${messagesAre(stats.in_flight)} leased, and this token may not see to whom.` };
  }
  if (stats.in_flight || backlog(stats)) return { level: 'ok', title: 'Working', detail: 'Workers are taking messages.' };
  const scheduled = stats.scheduled ? `${messagesAre(stats.scheduled)} not yet due.` : 'Nothing is ready.';
  const waiting = stats.waiting ? ` ${plural(stats.waiting, 'pop is', 'pops are')} waiting.` : '';
  return { level: 'ok', title: 'Idle', detail: scheduled + waiting };
}

/**
 * @param {Stats} stats
 * @param {Sample[]} samples
 * @param {Worker[]} [workers]
 * @returns {Finding[]} At least one, worst first.
 */
export function diagnose(stats, samples, workers = []) {
  const evidence = { stats, samples, workers, lately: recent(samples, LATELY_MS) };
  const findings = RULES.flatMap((rule) => rule(evidence) || []);
  return findings.length ? findings.sort((a, b) => rank(a.level) - rank(b.level)) : [healthy(evidence)];
}
