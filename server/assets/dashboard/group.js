// One group: its diagnosis, workers, keys, dead letters and settings, and what can be done to it.

import * as api from './api.js';
import { charts, nameOf } from './chart.js';
import { LEVELS, diagnose } from './diagnose.js';
import { badge, card, confirmed, facts, h, keyLink, messageLink, quoted, remark, table } from './dom.js';
import { bytes, count, duration, period, plural, relative, sentence } from './format.js';

/**
 * @import { Finding } from './diagnose.js'
 * @import { App, Page } from './main.js'
 */

// The summary of dead letters is a scan, so it is asked for sparingly.
const SCANS_APART_MS = 5000;

/**
 * @param {App} app
 * @param {URLSearchParams} query
 * @returns {Page}
 */
export function groupPage(app, query) {
  const name = { topic: query.get('topic') ?? '', group: query.get('group') ?? '' };
  /** The group, or why it cannot be shown. @type {api.Group | string | undefined} */
  let group;
  /** @type {api.Dead | string | undefined} */
  let dead;
  let scan = { of: '', endedAt: -Infinity, running: false };
  let busy = false;

  /** @param {api.Overview} overview */
  async function refresh({ groups }) {
    group = await api.group(name).catch(api.refusal);
    if (typeof group === 'string') return;
    // An overview that is cut short may leave this group out.
    if (!groups.some((stats) => nameOf(stats) === nameOf(name))) app.timeline.record(group.now_ms, [group.stats]);
    // Not awaited, so that a long scan does not hold up the counts.
    if (group.stats.may_read) void scanDead(group.stats);
  }

  /** @param {api.Stats} stats */
  async function scanDead(stats) {
    if (!stats.dead) {
      dead = undefined;
      scan.of = '';
    }
    const of = String(stats.dead);
    if (!stats.dead || of === scan.of || scan.running || performance.now() - scan.endedAt < SCANS_APART_MS) return;
    const mine = (scan = { of, endedAt: Infinity, running: true });
    try {
      const found = await api.dead(name);
      if (scan === mine) dead = found;
    } catch (error) {
      if (!(error instanceof api.ApiError)) throw error;
      if (scan === mine) dead = error.message;
      mine.of = '';
    }
    Object.assign(mine, { endedAt: performance.now(), running: false });
    app.redraw();
  }

  /** @param {() => Promise<string>} action Says what it did. */
  async function act(action) {
    if (busy) return;
    busy = true;
    await app.act(action);
    busy = false;
    app.redraw();
  }

  /** @param {boolean} paused */
  const setPaused = (paused) =>
    act(() => api.pause(name, paused).then(() => `${paused ? 'Paused' : 'Resumed'} ${name.topic} / ${name.group}.`));

  const retryNow = () => act(() => api.retryNow(name).then(() => 'Messages in backoff are ready again.'));

  /**
   * The count and the fence come from one summary, so a later scan changes neither the question nor its effect.
   * @param {api.Dead} summary
   * @param {api.DeadError} [chosen] One of its errors. Without it, all its letters are meant.
   */
  async function redrive({ as_of, total }, chosen) {
    const [letters, error] = chosen ? [chosen.count, chosen.error ?? ''] : [total, null];
    const explanation = [
      h('p', {}, `They go back to ${name.topic} / ${name.group} alone, behind what is ready, and start again at attempt 1.`),
      error !== null && h('pre', { tabindex: 0 }, errorText(error)),
      h('p.quiet', {}, 'Letters that died after these were counted stay dead.'),
    ];
    if (busy || !(await confirmed(`Redrive ${plural(letters, 'dead letter')}?`, explanation, 'Redrive'))) return;
    // The button that has the focus is about to go.
    document.getElementById('dead-letters')?.focus();
    await act(async () => {
      const { redriven, complete } = await api.redrive(name, error, as_of);
      // As many may die again at once, which leaves the count the same.
      scan = { of: '', endedAt: -Infinity, running: false };
      return `Redrove ${plural(redriven, 'dead letter')}.${complete ? '' : ' More may be left: redrive again for those.'}`;
    });
  }

  /**
   * Not `disabled` while busy, which would drop the focus.
   * @param {string} label
   * @param {() => unknown} onclick
   */
  const button = (label, onclick) => h('button', { onclick, 'aria-disabled': busy && 'true' }, label);

  /** @param {api.Group} group */
  function deadLetters({ stats, now_ms }) {
    if (!stats.dead) return card('Dead letters', null, remark('None.'));
    if (!stats.may_read) return card('Dead letters', null, withheld('their errors'));
    if (typeof dead !== 'object') return card('Dead letters', null, remark(dead ? quoted(sentence(dead)) : 'Counting…'));
    const summary = dead;
    const all = stats.may_manage && button('Redrive all', () => redrive(summary));
    /** @type {[string, string?][]} */
    const columns = [['Error', 'wide'], ['Count', 'number'], ['Last died', 'number'], ['Examples', 'examples']];
    if (stats.may_manage) columns.push(['Action', 'action']);
    const rows = summary.errors.map((tally) => ({
      key: tally.error ?? '',
      cells: [
        h('div.error', {}, errorText(tally.error)),
        count(tally.count),
        relative(tally.last_died_at_ms, now_ms),
        h('div.ids', {}, tally.ids.map(messageLink)),
        ...(stats.may_manage ? [button('Redrive', () => redrive(summary, tally))] : []),
      ],
    }));
    const listed = summary.errors.reduce((sum, tally) => sum + tally.count, 0);
    const partial = !summary.complete || (rows.length >= 100 && listed < stats.dead);
    const rest = partial && remark(`These are ${count(listed)} of ${count(stats.dead)}. `, h('code', {}, 'popq dead list'), ' reads all.');
    return card('Dead letters', all, table(columns, rows), rest);
  }

  function view() {
    const title = h('h1', {}, quoted(name.topic), h('span.quiet', {}, ' / '), quoted(name.group));
    if (typeof group !== 'object') {
      return [h('div.heading', {}, title), h('div.card', {}, remark(group ? quoted(sentence(group)) : 'Loading…'))];
    }
    const { stats } = group;
    const samples = app.timeline.of(stats);
    const actions = stats.may_manage
      ? h('div.actions', {}, button('Retry now', retryNow), button(stats.paused ? 'Resume' : 'Pause', () => setPaused(!stats.paused)))
      : h('p.quiet', {}, `This token may ${stats.may_read ? 'look' : 'monitor'}, but not manage.`);
    return [
      h('div.heading', {}, title, actions),
      h('ul.findings', { 'aria-label': 'Diagnosis' }, diagnose(stats, samples, group.workers).map(finding)),
      counts(stats),
      charts(samples, app.redraw),
      workers(group),
      deadLetters(group),
      h('div.columns.thirds', {}, keys(group), settings(group.settings), totals(stats)),
    ];
  }

  return { title: `${name.topic} / ${name.group}`, refresh, view };
}

/** @param {string | null} error */
const errorText = (error) => (error ? quoted(error) : h('span.quiet', {}, 'No error was given'));

/** @param {string} what */
const withheld = (what) => remark(`This token may only monitor. It needs the pop right to see ${what}.`);

/** @param {Finding} finding */
function finding({ level, title, detail, advice, command }) {
  return h(
    'li',
    { key: title, class: level },
    badge(level, LEVELS[level]),
    h(
      'div',
      {},
      h('p', {}, h('b', {}, `${title}.`), ' ', detail),
      (advice || command) && h('p.quiet', {}, advice, ' ', command && h('code', {}, command)),
    ),
  );
}

/** @param {api.Stats} stats */
function counts(stats) {
  const age = stats.oldest_ready_age_ms;
  /** @type {[string, number, string][]} */
  const tiles = [
    ['Ready', stats.ready, age === null ? 'for a pop' : `oldest ${duration(age)}`],
    ['Blocked', stats.blocked, 'behind a key'],
    ['In flight', stats.in_flight, plural(stats.waiting, 'pop waits', 'pops wait')],
    ['Retrying', stats.retrying, 'in backoff'],
    ['Scheduled', stats.scheduled, stats.held ? `and ${count(stats.held)} held` : 'not yet due'],
    ['Dead', stats.dead, 'until redriven'],
  ];
  if (stats.unmatched) tiles.push(['Unmatched', stats.unmatched, 'to be skipped']);
  return h(
    'dl.card.tiles',
    {},
    tiles.map(([label, n, hint]) =>
      h('div', {}, h('dt', {}, label), h('dd.big', { class: n ? null : 'zero' }, count(n)), h('dd.quiet', {}, hint)),
    ),
  );
}

/** @param {api.Group} group */
function workers({ workers, workers_total, stats, now_ms }) {
  if (!stats.may_read) return card('Workers', null, withheld('the workers'));
  if (!workers.length) return card('Workers', null, remark('No client waits for a message or holds one.'));
  /** @param {api.Lease} lease */
  const lease = ({ id, key, attempt, until_ms }) =>
    h(
      'li',
      { key: id },
      messageLink(id),
      key !== null && h('span', {}, ' key ', keyLink(stats.topic, key)),
      h('span.quiet', {}, ` attempt ${attempt}, ${until_ms > now_ms ? 'runs out' : 'was due'} ${relative(until_ms, now_ms)}`),
    );
  // By name within the disconnected and the rest, so that rows stay put while their counts change.
  const sorted = workers.toSorted(
    (a, b) => Number(b.connected === false) - Number(a.connected === false) || a.client.localeCompare(b.client),
  );
  const rows = sorted.map(({ client, connected, waiting, in_flight, leases }, index) => ({
    key: sorted[index - 1]?.client === client ? `${client} ${index}` : client,
    cells: [
      h('span.id', {}, quoted(client)),
      connected === null ? badge('note', 'SQS') : connected ? badge('ok', 'Connected') : badge('warn', 'Disconnected'),
      count(waiting),
      count(in_flight),
      h(
        'ul.leases',
        {},
        leases.map(lease),
        in_flight > leases.length && h('li.quiet', {}, `and ${count(in_flight - leases.length)} more`),
        !in_flight && h('li.quiet', {}, 'Nothing'),
      ),
    ],
  }));
  const shown = workers_total > workers.length ? `${count(workers.length)} of ` : '';
  return card(
    'Workers',
    h('span.quiet', {}, shown + plural(workers_total, 'client')),
    table([['Client', 'client'], ['State', 'status'], ['Waiting pops', 'number'], ['In flight', 'number'], ['Holds', 'wide']], rows),
  );
}

/** @param {api.Group} group */
function keys({ keys, keys_complete, stats }) {
  if (!stats.may_read) return card('Deepest keys', null, withheld('the keys'));
  const rows = keys.map(({ key, blocked }) => ({ key, cells: [keyLink(stats.topic, key), count(blocked)] }));
  return card(
    'Deepest keys',
    null,
    rows.length > 0 && table([['Key', 'key'], ['Blocked', 'number']], rows),
    keys_complete ? !rows.length && remark('No key holds a message back.') : remark('There are too many keys to look at all.'),
  );
}

/** @param {api.Settings} settings */
function settings(settings) {
  const { per_key, max_attempts, max_age_ms, dead_letter_topic, tags, filter } = settings;
  return card(
    'Settings',
    null,
    facts([
      ['Invisible for', period(settings.invisible_ms)],
      ['Max in flight', count(settings.max_in_flight)],
      ['Max attempts', max_attempts === null ? 'unlimited' : count(max_attempts)],
      ['Backoff', `${period(settings.backoff_min_ms)} to ${period(settings.backoff_max_ms)}`],
      ['Per key', per_key === 'once' ? `once in ${period(settings.once_for_ms)}` : per_key],
      ['Max age', max_age_ms ? period(max_age_ms) : null],
      ['Dead letters go to', dead_letter_topic],
      ['Tags', tags.length > 0 && tags.map((tag, index) => [index > 0 && ', ', quoted(tag)])],
      ['Filter', filter && h('code', {}, quoted(filter))],
    ]),
  );
}

/** @param {api.Stats} stats */
function totals(stats) {
  return card(
    'Totals',
    null,
    facts([
      ['Acked', count(stats.acked)],
      ['Leases that ran out', count(stats.revived)],
      ['Skipped', count(stats.skipped)],
      ['Expired', count(stats.expired)],
      ['Topic’s size', bytes(stats.topic_bytes)],
      ['Needs its oldest message', stats.holds_oldest ? 'yes' : 'no'],
    ]),
  );
}
