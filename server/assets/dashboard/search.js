// Finds messages by id or key, and says why each is where it is.

import * as api from './api.js';
import { badge, card, facts, groupHref, h, keyLink, messageLink, quoted, remark, table } from './dom.js';
import { bytes, moment, plural, relative, sentence } from './format.js';

/**
 * @import { Child } from './dom.js'
 * @import { App, Page } from './main.js'
 */

const BODY_SHOWN = 4096;
const PREVIEW = 120;
// Where a message is takes a call of its own.
const PLACES_PER_POLL = 20;

/** @type {Record<string, string>} */
const STATE_LEVELS = { dead: 'stuck', blocked: 'warn', retrying: 'warn', expired: 'warn', done: 'ok' };
/** @type {Record<string, string>} */
const DEADLINES = { in_flight: 'Lease runs out', retrying: 'Next attempt' };

/**
 * @param {App} app
 * @param {URLSearchParams} query
 * @returns {Page}
 */
export function searchPage(app, query) {
  const [id, topic, key] = ['id', 'topic', 'key'].map((name) => query.get(name));
  /** Each is an answer, or why there is none. @type {api.Shown | string | undefined} */
  let shown;
  /** @type {api.Found | string | undefined} */
  let found;
  /** Of the messages found, by id. @type {Map<string, api.Shown | string>} */
  const places = new Map();

  async function refresh() {
    // One message is followed as it moves. A key's list can be large, and is read once.
    if (id !== null) shown = await api.message(id).catch(api.refusal);
    else if (topic !== null && key !== null) found ??= await api.find(topic, key).catch(api.refusal);
    if (typeof found !== 'object') return;
    for (const { id } of found.messages.filter(({ id }) => !places.has(id)).slice(0, PLACES_PER_POLL)) {
      places.set(id, await api.message(id).catch(api.refusal));
    }
  }

  /** @param {SubmitEvent} event */
  function submit(event) {
    event.preventDefault();
    const fields = [...new FormData(/** @type {HTMLFormElement} */ (event.target))];
    // A key's spaces are part of it. Around an id or a name they come from pasting.
    const pairs = fields.map(([name, value]) => [name, name === 'key' ? String(value) : String(value).trim()]);
    app.go(`#/search?${new URLSearchParams(pairs)}`);
  }

  /**
   * @param {string} label
   * @param {string} name
   * @param {import('./dom.js').Props} [props]
   */
  function field(label, name, props) {
    const value = query.get(name);
    const input = { key: value ?? '', name, value, required: true, autocomplete: 'off', spellcheck: 'false', ...props };
    return h('label', {}, label, h('input', input));
  }

  /** @param {api.Overview} overview */
  function view({ groups, now_ms }) {
    const topics = [...new Set(groups.filter((stats) => stats.may_read).map((stats) => stats.topic))];
    const answer = shown ?? found;
    return [
      h('div.heading', {}, h('h1', {}, 'Find a message')),
      h(
        'div.columns',
        {},
        h(
          'form.card',
          { onsubmit: submit },
          field('Message id', 'id', { placeholder: '16 hex digits', 'aria-keyshortcuts': '/' }),
          h('button', {}, 'Find by id'),
        ),
        h(
          'form.card',
          { onsubmit: submit },
          field('Topic', 'topic', { list: 'topics' }),
          h('datalist', { id: 'topics' }, topics.map((value) => h('option', { key: value, value }))),
          field('Key', 'key'),
          h('button', {}, 'Find by key'),
        ),
      ),
      typeof answer === 'string' && h('div.card', { role: 'alert' }, remark(quoted(sentence(answer)))),
      typeof shown === 'object' && [whereabouts(shown), details(shown)],
      typeof found === 'object' && list(found, places, now_ms),
      answer === undefined && remark((id ?? key) === null ? 'Looking leases nothing and changes nothing.' : 'Searching…'),
    ];
  }

  return { title: 'Search', refresh, view };
}

const NO_GROUP = 'Its topic has no group yet, so it is kept.';

/** @param {string} state */
const stateBadge = (state) => badge(STATE_LEVELS[state] ?? 'note', sentence(state.replace('_', ' ')).slice(0, -1));

/** @param {api.Shown} shown */
function whereabouts({ topic, groups, now_ms }) {
  const rows = groups.map(({ group, state, reason, attempt, until_ms, client, error, behind }) => ({
    key: group,
    cells: [
      h('a', { href: groupHref(topic, group) }, h('b', {}, group)),
      stateBadge(state),
      [
        h('p', {}, quoted(sentence(reason))),
        facts([
          ['Behind', behind && messageLink(behind)],
          ['Held by', client && h('span.id', {}, quoted(client))],
          ['Attempt', attempt !== null && String(attempt)],
          [DEADLINES[state] ?? 'Due', until_ms !== null && relative(until_ms, now_ms)],
          ['Last error', error && h('div.error', {}, quoted(error))],
        ]),
      ],
    ],
  }));
  const columns = /** @type {[string, string][]} */ ([['Group', 'name'], ['State', 'status'], ['Why', 'wide']]);
  return card('Where it is', null, rows.length ? table(columns, rows) : remark(NO_GROUP));
}

/** @param {api.Shown} shown */
function details({ topic, message, now_ms }) {
  /** @param {number} at */
  const time = (at) => [moment(at), h('span.quiet', {}, ` (${relative(at, now_ms)})`)];
  const properties = Object.entries(message.properties).map(([name, value]) => h('li', {}, quoted(name), ' = ', quoted(value)));
  const notes = [
    bytes(message.body_bytes),
    message.body === null && 'not UTF-8, shown as Base64',
    message.body_bytes > BODY_SHOWN && `the first ${bytes(BODY_SHOWN)} shown`,
  ];
  return card(
    'Message',
    null,
    facts([
      ['Id', h('span.id', {}, message.id)],
      ['Topic', topic],
      ['Key', message.key !== null && keyLink(topic, message.key)],
      ['Tag', message.tag !== null && quoted(message.tag)],
      ['Priority', message.priority > 0 && String(message.priority)],
      ['Sent', time(message.sent_at_ms)],
      ['Due', message.due_at_ms !== null && time(message.due_at_ms)],
      ['Held', message.held && 'until it is committed'],
      ['Properties', properties.length > 0 && h('ul', {}, properties)],
      ['Body', notes.filter(Boolean).join(', ')],
    ]),
    message.body_bytes > 0 && h('pre', { tabindex: 0 }, quoted(message.body ?? message.body_base64 ?? '')),
  );
}

/**
 * @param {api.Message} message
 * @returns {Child}
 */
function preview({ body, body_bytes }) {
  if (!body) return h('span.quiet', {}, body_bytes ? `${bytes(body_bytes)}, not UTF-8` : 'Empty');
  const characters = [...body];
  return h('span.id', {}, quoted(characters.slice(0, PREVIEW).join('')), characters.length > PREVIEW && '…');
}

/** @param {api.Shown | string | undefined} shown */
function briefly(shown) {
  if (typeof shown !== 'object') return h('span.quiet', {}, shown ? quoted(sentence(shown)) : '…');
  if (!shown.groups.length) return h('span.quiet', {}, NO_GROUP);
  return shown.groups.map(({ group, state, reason }) =>
    h('p', { key: group }, stateBadge(state), ' ', h('b', {}, `${group}:`), ' ', h('span.quiet', {}, quoted(sentence(reason)))),
  );
}

/**
 * @param {api.Found} found
 * @param {Map<string, api.Shown | string>} places
 * @param {number} now
 */
function list({ messages, complete }, places, now) {
  if (!messages.length) {
    const none = complete ? 'The topic keeps no message with this key.' : 'The search ended early, and had found none.';
    return card('Messages', null, remark(none));
  }
  const rows = messages.map((message) => ({
    key: message.id,
    cells: [messageLink(message.id), relative(message.sent_at_ms, now), briefly(places.get(message.id)), preview(message)],
  }));
  return card(
    'Messages',
    h('span.quiet', {}, `${complete ? '' : 'the oldest '}${plural(messages.length, 'message')}`),
    table([['Id', 'status'], ['Sent', 'number'], ['Where it was at the search', 'where'], ['Body', 'wide']], rows),
    remark('Oldest first. Open one to follow it as it moves.'),
  );
}
