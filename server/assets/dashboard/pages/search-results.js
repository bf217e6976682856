// These cards show the messages that a search found, and say why each is where it is.

import { ActionButton } from '../components/action-button.js';
import { Badge } from '../components/badge.js';
import { Card } from '../components/card.js';
import { Fact, Facts } from '../components/facts.js';
import { GroupLink, KeyLink, MessageLink } from '../components/links.js';
import { Table } from '../components/table.js';
import { Quoted, Remark, Sentence } from '../components/text.js';
import { bytes, moment, plural, relative, sentence } from '../format.js';
import { Fragment, h } from '../vendor/preact.module.js';

/**
 * @import * as api from '../api.js'
 * @import { Column } from '../components/table.js'
 * @import { Drop } from '../components/drop-dialogs.js'
 * @typedef {{busy: boolean, ask: (drop: Drop) => void}} Dropper
 */

const BODY_SHOWN = 4096;
const PREVIEW = 120;
const NO_GROUP = 'Its topic has no group yet, so it is kept.';
const DROPPABLE = ['scheduled', 'ready', 'blocked', 'in_flight', 'retrying'];

/** @type {Record<string, string>} */
const STATE_LEVELS = { dead: 'stuck', blocked: 'warn', retrying: 'warn', expired: 'warn', done: 'ok' };
/** @type {Record<string, string>} */
const DEADLINES = { in_flight: 'Lease runs out', retrying: 'Next attempt', ready: 'Next lease', blocked: 'Its key goes on' };

/** @param {string} state */
export const stateLabel = (state) => sentence(state.replace('_', ' ')).slice(0, -1);

/** @param {{state: string}} props */
const StateBadge = ({ state }) => h(Badge, { level: STATE_LEVELS[state] ?? 'note' }, stateLabel(state));

/** @param {{shown: api.Shown, place: api.Whereabouts, dropper: Dropper}} props */
function DropButton({ shown: { topic, message, may_manage }, place: { group, state }, dropper: { busy, ask } }) {
  if (!may_manage || !DROPPABLE.includes(state)) return null;
  return h(ActionButton, { busy, onClick: () => ask({ name: { topic, group }, id: message.id }) }, 'Drop');
}

/** @param {{shown: api.Shown, dropper: Dropper}} props */
export function Whereabouts({ shown, dropper }) {
  const { topic, groups, now_ms } = shown;
  const mayDrop = shown.may_manage && groups.some(({ state }) => DROPPABLE.includes(state));
  /** @type {(Column<api.Whereabouts> | false)[]} */
  const columns = [
    { name: 'Group', kind: 'name', cell: ({ group }) => h(GroupLink, { topic, group }, h('b', null, group)) },
    { name: 'State', kind: 'status', cell: ({ state }) => h(StateBadge, { state }) },
    { name: 'Why', kind: 'wide', cell: (place) => h(Why, { place, now: now_ms }) },
    mayDrop && { name: 'Action', kind: 'action', cell: (place) => h(DropButton, { shown, place, dropper }) },
  ];
  return h(
    Card,
    { title: 'Where it is' },
    groups.length ? h(Table, { columns, rows: groups, keyOf: ({ group }) => group }) : h(Remark, null, NO_GROUP),
  );
}

/** @param {{place: api.Whereabouts, now: number}} props */
function Why({ place: { state, reason, attempt, until_ms, client, error, behind, result }, now }) {
  return h(
    Fragment,
    null,
    h('p', null, h(Sentence, { text: reason })),
    h(
      Facts,
      null,
      h(Fact, { name: 'Behind' }, behind && h(MessageLink, { key: behind, id: behind })),
      h(Fact, { name: 'Held by' }, client && h('span', { class: 'id' }, h(Quoted, { text: client }))),
      h(Fact, { name: 'Attempt' }, attempt !== null && String(attempt)),
      h(Fact, { name: DEADLINES[state] ?? 'Due' }, until_ms !== null && relative(until_ms, now)),
      h(Fact, { name: 'Last error' }, error && h('div', { class: 'error' }, h(Quoted, { text: error }))),
      h(Fact, { name: 'Result' }, result && notesOn(result.text, result.bytes)),
    ),
    result && result.bytes > 0 && h('pre', { tabIndex: 0 }, h(Quoted, { text: result.text ?? result.base64 ?? '' })),
  );
}

/**
 * @param {string | null} text It is null for bytes that are not UTF-8.
 * @param {number} size
 */
function notesOn(text, size) {
  const notes = [bytes(size), text === null && 'not UTF-8, shown as Base64', size > BODY_SHOWN && `the first ${bytes(BODY_SHOWN)} shown`];
  return notes.filter(Boolean).join(', ');
}

/** @param {{shown: api.Shown}} props */
export function MessageDetails({ shown: { topic, message, now_ms } }) {
  const properties = Object.entries(message.properties).map(([name, value]) =>
    h('li', { key: name }, h(Quoted, { text: name }), ' = ', h(Quoted, { text: value })),
  );
  return h(
    Card,
    { title: 'Message' },
    h(
      Facts,
      null,
      h(Fact, { name: 'Id' }, h('span', { class: 'id' }, message.id)),
      h(Fact, { name: 'Topic' }, topic),
      h(Fact, { name: 'Key' }, message.key !== null && h(KeyLink, { topic, text: message.key })),
      h(Fact, { name: 'Tag' }, message.tag !== null && h(Quoted, { text: message.tag })),
      h(Fact, { name: 'Priority' }, message.priority > 0 && String(message.priority)),
      h(Fact, { name: 'Sent' }, h(Time, { at: message.sent_at_ms, now: now_ms })),
      h(Fact, { name: 'Due' }, message.due_at_ms !== null && h(Time, { at: message.due_at_ms, now: now_ms })),
      h(Fact, { name: 'Held' }, message.held && 'until it is committed'),
      h(Fact, { name: 'Properties' }, properties.length > 0 && h('ul', null, properties)),
      h(Fact, { name: 'Body' }, notesOn(message.body, message.body_bytes)),
    ),
    message.body_bytes > 0 && h('pre', { tabIndex: 0 }, h(Quoted, { text: message.body ?? message.body_base64 ?? '' })),
  );
}

/** @param {{at: number, now: number}} props */
const Time = ({ at, now }) => h(Fragment, null, moment(at), h('span', { class: 'quiet' }, ` (${relative(at, now)})`));

/** @param {{found: api.Found, places: Map<string, api.Shown | string>, now: number, sought: string, dropper: Dropper}} props */
export function MessageList({ found: { messages, complete }, places, now, sought, dropper }) {
  const title = 'Messages';
  if (!messages.length) {
    const none = complete ? `The topic keeps no ${sought}.` : 'The search ended early, and had found none.';
    return h(Card, { title }, h(Remark, null, none));
  }
  /** @type {Column<api.Message>[]} */
  const columns = [
    { name: 'Id', kind: 'status', cell: ({ id }) => h(MessageLink, { id }) },
    { name: 'Sent', kind: 'number', cell: ({ sent_at_ms }) => relative(sent_at_ms, now) },
    { name: 'Where it was at the search', kind: 'where', cell: ({ id }) => h(Places, { shown: places.get(id), dropper }) },
    { name: 'Body', kind: 'wide', cell: ({ body, body_bytes }) => h(Preview, { text: body, size: body_bytes }) },
  ];
  return h(
    Card,
    { title, aside: h('span', { class: 'quiet' }, `${complete ? '' : 'the oldest '}${plural(messages.length, 'message')}`) },
    h(Table, { columns, rows: messages, keyOf: ({ id }) => id }),
    h(Remark, null, 'Oldest first. Open one to follow it as it moves.'),
  );
}

/** @param {{shown: api.Shown | string | undefined, dropper: Dropper}} props */
function Places({ shown, dropper }) {
  if (typeof shown !== 'object') return h('span', { class: 'quiet' }, shown ? h(Sentence, { text: shown }) : '…');
  if (!shown.groups.length) return h('span', { class: 'quiet' }, NO_GROUP);
  return shown.groups.map((place) => {
    const { group, state, reason, result } = place;
    return h(
      'p',
      { key: group },
      h(StateBadge, { state }),
      ' ',
      h('b', null, `${group}:`),
      ' ',
      h('span', { class: 'quiet' }, h(Sentence, { text: reason })),
      ' ',
      result && h('span', null, 'Result: ', h(Preview, { text: result.text, size: result.bytes })),
      h(DropButton, { shown, place, dropper }),
    );
  });
}

/** @param {{text: string | null, size: number}} props */
function Preview({ text, size }) {
  if (!text) return h('span', { class: 'quiet' }, size ? `${bytes(size)}, not UTF-8` : 'Empty');
  const characters = [...text];
  return h('span', { class: 'id' }, h(Quoted, { text: characters.slice(0, PREVIEW).join('') }), characters.length > PREVIEW && '…');
}
