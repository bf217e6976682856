// The timeline keeps the last minutes of every group's counters, from which rates and trends follow.

/** @import { Stats } from './api.js' */

/**
 * @typedef {typeof COUNTERS[number]} Counter
 * @typedef {Record<Counter | 'at' | 'span' | 'backlog' | 'in_flight', number>} Sample
 *   A counter's field is its rise in the `span` ms before `at`. A span of 0 follows a gap.
 */

const COUNTERS = /** @type {const} */ (['sent', 'popped', 'acked', 'failed', 'revived', 'expired', 'skipped', 'dropped']);
export const KEPT_MS = 300_000;
// Actions and changes of page poll out of turn. Leaving those out bounds the number of samples.
const CLOSEST_MS = 900;
const GAP_MS = 15_000;
// Workers pop in batches, so the rate between two polls is mostly noise.
const SMOOTH_MS = 5000;

/** @param {Stats} stats */
export const backlog = (stats) => stats.ready + stats.blocked + stats.retrying;

/** @param {{topic: string, group: string | null}} name */
export const nameOf = ({ topic, group }) => `${topic}/${group ?? ''}`;

export class Timeline {
  /** @type {Map<string, {last: Stats, samples: Sample[]}>} */
  #groups = new Map();

  /**
   * @param {number} at
   * @param {Stats[]} groups
   */
  record(at, groups) {
    for (const stats of groups) {
      const known = this.#groups.get(nameOf(stats));
      // The broker's clock can be set back, and another node has another clock.
      const samples = known?.samples.filter((sample) => sample.at <= at && sample.at >= at - KEPT_MS) ?? [];
      const span = at - (samples.at(-1)?.at ?? -Infinity);
      if (span < CLOSEST_MS) continue;
      // Totals go back with a restart, a restore or a group made again. The rise is then unknown.
      const last = known?.last ?? stats;
      const follows = span <= GAP_MS && COUNTERS.every((counter) => stats[counter] >= last[counter]);
      const sample = /** @type {Sample} */ ({ at, span: follows ? span : 0 });
      for (const counter of COUNTERS) sample[counter] = follows ? stats[counter] - last[counter] : 0;
      samples.push(Object.assign(sample, { backlog: backlog(stats), in_flight: stats.in_flight }));
      this.#groups.set(nameOf(stats), { last: stats, samples });
    }
    for (const [name, { samples }] of this.#groups) {
      if (Math.abs(at - samples[samples.length - 1].at) > KEPT_MS) this.#groups.delete(name);
    }
  }

  /** @param {Stats} stats */
  of(stats) {
    return this.#groups.get(nameOf(stats))?.samples ?? [];
  }

  /** @param {Stats[]} groups */
  sum(groups) {
    /** @type {Map<number, Sample>} */
    const totals = new Map();
    // Every group of a topic reports the same sends, so only the one known longest counts.
    /** @type {Map<string, Sample[]>} */
    const senders = new Map();
    for (const stats of groups) {
      const samples = this.of(stats);
      if (samples.length > (senders.get(stats.topic)?.length ?? 0)) senders.set(stats.topic, samples);
      for (const sample of samples) {
        const total = totals.get(sample.at);
        if (!total) {
          totals.set(sample.at, { ...sample, sent: 0 });
          continue;
        }
        total.span = Math.max(total.span, sample.span);
        total.backlog += sample.backlog;
        total.in_flight += sample.in_flight;
        for (const counter of COUNTERS) if (counter !== 'sent') total[counter] += sample[counter];
      }
    }
    for (const samples of senders.values()) {
      for (const { at, sent } of samples) /** @type {Sample} */ (totals.get(at)).sent += sent;
    }
    return [...totals.values()].sort((a, b) => a.at - b.at);
  }
}

/**
 * The result sums up about `ms` before the sample `end`, or the time since a gap. Its `span` says
 * how long that was, and its `backlog` is the change.
 * @param {Sample[]} samples
 * @param {number} ms
 */
export function recent(samples, ms, end = samples.length - 1) {
  const total = { span: 0, backlog: 0, sent: 0, popped: 0, acked: 0, failed: 0, revived: 0, expired: 0, skipped: 0, dropped: 0 };
  for (let index = end; index > 0 && samples[index].span > 0 && total.span < ms; index--) {
    total.span += samples[index].span;
    total.backlog += samples[index].backlog - samples[index - 1].backlog;
    for (const counter of COUNTERS) total[counter] += samples[index][counter];
  }
  return total;
}

/**
 * @param {Sample[]} samples
 * @param {Counter} counter
 */
export function perSecond(samples, counter, end = samples.length - 1) {
  const total = recent(samples, SMOOTH_MS, end);
  return total.span ? (total[counter] * 1000) / total.span : null;
}
