// A drop cannot be undone, so these dialogs ask first.

import { plural } from '../format.js';
import { h } from '../vendor/preact.module.js';
import { ConfirmDialog } from './confirm-dialog.js';

/**
 * @import { GroupName, Stats } from '../api.js'
 * @typedef {{name: GroupName, id: string}} Drop
 */

/** @param {{drop: Drop, onAnswer: (confirmed: boolean) => void}} props */
export function DropDialog({ drop: { name, id }, onAnswer }) {
  return h(
    ConfirmDialog,
    { question: `Drop message ${id}?`, verb: 'Drop', onAnswer },
    h('p', null, `${name.topic} / ${name.group} never delivers it again, and a worker that has it loses its lease.`),
    h('p', { class: 'quiet' }, 'Other groups keep it. This cannot be undone.'),
  );
}

/** @param {{stats: Stats, onAnswer: (confirmed: boolean) => void}} props */
export function DropAllDialog({ stats, onAnswer }) {
  const unfinished = stats.ready + stats.blocked + stats.in_flight + stats.retrying + stats.scheduled;
  return h(
    ConfirmDialog,
    { question: `Drop all unfinished messages of ${stats.topic} / ${stats.group}?`, verb: 'Drop all', onAnswer },
    h('p', null, `It has about ${plural(unfinished, 'message')} ready, blocked, in flight, retrying or scheduled. Any that is sent before you confirm goes too.`),
    h('p', { class: 'quiet' }, 'Held messages and dead letters stay, and other groups keep theirs. This cannot be undone.'),
  );
}
