// The first page: every group, worst first.

import * as api from './api.js';
import { charts, nameOf, perSecond, recent, sparkline } from './chart.js';
import { LEVELS, diagnose, rank } from './diagnose.js';
import { badge, card, groupHref, h, remark, table } from './dom.js';
import { compact, count, duration, plural, rate } from './format.js';

/**
 * @import { Stats, Worker } from './api.js'
 * @import { Sample } from './chart.js'
 * @import { Finding } from './diagnose.js'
 * @import { App, Page } from './main.js'
 * @typedef {{stats: Stats, samples: Sample[], findings: Finding[]}} Row
 */

const ROWS_AT_ONCE = 100;
// Who holds a group's messages takes a call per group, so only a few suspects are asked about.
const SUSPECTS_PER_POLL = 3;
const WORKERS_FRESH_MS = 10_000;

/** @type {[string, string?][]} */
const COLUMNS = [
  ['Status', 'status'], ['Topic and group', 'name'], ['Diagnosis', 'wide'], ['Ready', 'number'],
  ['Blocked', 'number'], ['In flight', 'number'], ['Retrying', 'number'], ['Dead', 'number'],
  ['Unmatched', 'number'], ['Oldest', 'number'], ['Acks/s', 'number'], ['Backlog', 'trend'],
];

/**
 * @param {App} app
 * @param {URLSearchParams} query
 * @returns {Page}
 */
export function overviewPage(app, query) {
  let filter = query.get('filter') ?? '';
  let limit = ROWS_AT_ONCE;
  /** @type {Map<string, {at: number, workers: Worker[]}>} */
  let holders = new Map();

  /** @param {api.Overview} overview */
  async function refresh({ groups, now_ms }) {
    const suspects = groups.filter((stats) => stats.may_read && stats.in_flight && !recent(app.timeline.of(stats), 5000).acked);
    const names = new Set(suspects.map(nameOf));
    holders = new Map([...holders].filter(([name]) => names.has(name)));
    /** @param {Stats} stats */
    const askedAt = (stats) => holders.get(nameOf(stats))?.at ?? 0;
    const due = suspects.filter((stats) => Math.abs(now_ms - askedAt(stats)) >= WORKERS_FRESH_MS);
    for (const stats of due.sort((a, b) => askedAt(a) - askedAt(b)).slice(0, SUSPECTS_PER_POLL)) {
      // It is refused if the group has just been deleted.
      const group = await api.workers({ topic: stats.topic, group: stats.group ?? '' }).catch(api.refusal);
      holders.set(nameOf(stats), { at: now_ms, workers: typeof group === 'string' ? [] : group.workers });
    }
  }

  /** @param {Event} event */
  function onFilter(event) {
    filter = /** @type {HTMLInputElement} */ (event.target).value;
    history.replaceState(null, '', filter ? `#/?${new URLSearchParams({ filter })}` : '#/');
    app.redraw();
  }

  function showMore() {
    limit += ROWS_AT_ONCE;
    app.redraw();
  }

  /** @param {api.Overview} overview */
  function view({ groups, truncated }) {
    if (!groups.length) return firstSteps();
    const words = filter.toLowerCase().split(/\s+/);
    const chosen = groups.filter((stats) => words.every((word) => nameOf(stats).toLowerCase().includes(word)));
    const rows = chosen.map((stats) => {
      const samples = app.timeline.of(stats);
      return { stats, samples, findings: diagnose(stats, samples, holders.get(nameOf(stats))?.workers) };
    });
    // The sort is stable and goes by level alone, so rows stay put while their numbers change.
    rows.sort((a, b) => rank(a.findings[0].level) - rank(b.findings[0].level));
    const topics = new Set(chosen.map((stats) => stats.topic)).size;
    const named = chosen.filter((stats) => stats.group !== null).length;
    const scope = `${plural(topics, 'topic')}, ${plural(named, 'group')}${filter.trim() ? ' that match the filter' : ''}`;
    return [
      h(
        'div.heading',
        {},
        h('div', {}, h('h1', {}, verdict(rows)), h('p.quiet', {}, scope)),
        h('input.filter', {
          type: 'search',
          'aria-label': 'Filter by name',
          'aria-keyshortcuts': '/',
          placeholder: 'Filter by name  ( / )',
          spellcheck: 'false',
          value: query.get('filter'),
          oninput: onFilter,
        }),
      ),
      charts(app.timeline.sum(chosen), app.redraw),
      rows.length > 0 &&
        card(
          'Groups',
          h('span.quiet', {}, 'worst first'),
          list(rows.slice(0, limit)),
          rows.length > limit && remark(h('button', { onclick: showMore }, `Show more (${count(rows.length - limit)} left)`)),
        ),
      truncated && remark(`Only the first ${count(groups.length)} groups are here. `, h('code', {}, 'popq stats'), ' lists all.'),
    ];
  }

  return { title: 'Groups', refresh, view };
}

/** @param {Row[]} rows */
function verdict(rows) {
  const [stuck, warned] = ['stuck', 'warn'].map((level) => rows.filter((row) => row.findings[0].level === level).length);
  if (!rows.length) return 'No name matches';
  if (!stuck) return warned ? plural(warned, 'group needs a look', 'groups need a look') : 'Nothing is stuck';
  const others = warned ? `, and ${plural(warned, 'needs', 'need')} a look` : '';
  return plural(stuck, 'group is stuck', 'groups are stuck') + others;
}

/** @param {number} n */
const number = (n) => h('span', { class: n ? null : 'zero', title: count(n) }, n < 1e6 ? count(n) : compact(n));

/**
 * Few groups have unmatched messages, so their column is there only while one does.
 * @param {Row[]} rows
 */
function list(rows) {
  const withUnmatched = rows.some(({ stats }) => stats.unmatched > 0);
  const columns = COLUMNS.filter(([name]) => withUnmatched || name !== 'Unmatched');
  return table(columns, rows.map((each) => row(each, withUnmatched)));
}

/**
 * @param {Row} row
 * @param {boolean} withUnmatched
 */
function row({ stats, samples, findings: [worst, ...others] }, withUnmatched) {
  const { topic, group, oldest_ready_age_ms: age } = stats;
  const acks = perSecond(samples, 'acked');
  return {
    key: nameOf(stats),
    cells: [
      badge(worst.level, LEVELS[worst.level]),
      group === null
        ? h('b', {}, topic)
        : h('a', { href: groupHref(topic, group) }, h('b', {}, topic), ' ', h('span.group', {}, group)),
      [
        h('b', {}, worst.title),
        others.map(({ level, title }) => [' ', h('span.also', { class: level }, title)]),
        h('p.quiet', {}, worst.detail),
      ],
      ...[stats.ready, stats.blocked, stats.in_flight, stats.retrying, stats.dead].map(number),
      ...(withUnmatched ? [number(stats.unmatched)] : []),
      h('span', { class: age === null ? 'zero' : null }, age === null ? '–' : duration(age)),
      h('span', { class: acks ? null : 'zero' }, acks === null ? '–' : rate(acks)),
      sparkline(samples),
    ],
  };
}

function firstSteps() {
  return h(
    'section.card.alone',
    {},
    h('h1', {}, 'No topics yet'),
    h('p', {}, 'Topics that this token may pop or monitor appear here. The first send makes one:'),
    h('pre', {}, 'popq send emails hello\npopq work emails -- cat'),
  );
}
