// A group's dead letters are listed by error, and a redrive of them asks first.

import { ActionButton } from '../components/action-button.js';
import { Card } from '../components/card.js';
import { ConfirmDialog } from '../components/confirm-dialog.js';
import { MessageLink } from '../components/links.js';
import { Table } from '../components/table.js';
import { Quoted, Remark, Sentence, Withheld } from '../components/text.js';
import { count, plural, relative } from '../format.js';
import { h } from '../vendor/preact.module.js';

/**
 * @import { Dead, DeadError, Group, GroupName } from '../api.js'
 * @import { Column } from '../components/table.js'
 */

/**
 * The count and the fence come from one summary, so a later scan changes neither the question nor its effect.
 * @typedef {object} Redrive
 * @property {number} letters
 * @property {number} as_of
 * @property {string | null} error Null means the letters of every error.
 */

export const DEAD_LETTERS = 'Dead letters';

/** @param {{group: Group, dead: Dead | string | undefined, busy: boolean, onRedrive: (redrive: Redrive) => void}} props */
export function DeadLetters({ group: { stats, now_ms }, dead, busy, onRedrive }) {
  const title = DEAD_LETTERS;
  if (!stats.dead) return h(Card, { title }, h(Remark, null, 'None.'));
  if (!stats.may_read) return h(Card, { title }, h(Withheld, { what: 'their errors' }));
  if (typeof dead !== 'object') return h(Card, { title }, h(Remark, null, dead ? h(Sentence, { text: dead }) : 'Counting…'));
  const { as_of, total, complete, errors } = dead;
  const redriveAll = () => onRedrive({ letters: total, as_of, error: null });
  /** @param {DeadError} tally */
  const redrive = (tally) => onRedrive({ letters: tally.count, as_of, error: tally.error ?? '' });
  /** @type {(Column<DeadError> | false)[]} */
  const columns = [
    { name: 'Error', kind: 'wide', cell: ({ error }) => h('div', { class: 'error' }, h(ErrorText, { error })) },
    { name: 'Count', kind: 'number', cell: (tally) => count(tally.count) },
    { name: 'Last died', kind: 'number', cell: (tally) => relative(tally.last_died_at_ms, now_ms) },
    { name: 'Examples', kind: 'examples', cell: ({ ids }) => h('div', { class: 'ids' }, ids.map((id) => h(MessageLink, { key: id, id }))) },
    stats.may_manage && { name: 'Action', kind: 'action', cell: (tally) => h(ActionButton, { busy, onClick: () => redrive(tally) }, 'Redrive') },
  ];
  const listed = errors.reduce((sum, tally) => sum + tally.count, 0);
  const partial = !complete || (errors.length >= 100 && listed < stats.dead);
  return h(
    Card,
    { title, aside: stats.may_manage && h(ActionButton, { busy, onClick: redriveAll }, 'Redrive all') },
    h(Table, { columns, rows: errors, keyOf: ({ error }) => error ?? '' }),
    partial && h(Remark, null, `These are ${count(listed)} of ${count(stats.dead)}. `, h('code', null, 'popq dead list'), ' reads all.'),
  );
}

/** @param {{name: GroupName, redrive: Redrive, onAnswer: (confirmed: boolean) => void}} props */
export function RedriveDialog({ name, redrive: { letters, error }, onAnswer }) {
  return h(
    ConfirmDialog,
    { question: `Redrive ${plural(letters, 'dead letter')}?`, verb: 'Redrive', onAnswer },
    h('p', null, `They go back to ${name.topic} / ${name.group} alone, behind what is ready, and start again at attempt 1.`),
    error !== null && h('pre', { tabIndex: 0 }, h(ErrorText, { error })),
    h('p', { class: 'quiet' }, 'Letters that died after these were counted stay dead.'),
  );
}

/** @param {{error: string | null}} props */
const ErrorText = ({ error }) => (error ? h(Quoted, { text: error }) : h('span', { class: 'quiet' }, 'No error was given'));
