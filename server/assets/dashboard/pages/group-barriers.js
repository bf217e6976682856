// This card lists the barriers that count a group's work.

import { Badge } from '../components/badge.js';
import { Card } from '../components/card.js';
import { Table } from '../components/table.js';
import { Quoted, Remark } from '../components/text.js';
import { count } from '../format.js';
import { h } from '../vendor/preact.module.js';

/**
 * @import * as api from '../api.js'
 * @import { Column } from '../components/table.js'
 */

const COUNTS = /** @type {const} */ ([
  ['Pending', 'pending'], ['Acked', 'acked'], ['Dead', 'dead'], ['Dropped', 'dropped'], ['Skipped', 'skipped'], ['Expired', 'expired'],
]);

/** @param {{topic: string, page: api.Barriers}} props */
export function Barriers({ topic, page: { barriers, complete } }) {
  if (complete && !barriers.length) return null;
  /** @type {Column<api.Barrier>[]} */
  const columns = [
    { name: 'Name', kind: 'key', cell: ({ name }) => h('b', null, h(Quoted, { text: name })) },
    { name: 'Then', kind: 'key', cell: ({ then }) => h(Quoted, { text: then }) },
    { name: 'State', kind: 'status', cell: ({ closed, fired }) => h(Badge, { level: fired ? 'ok' : 'note' }, fired ? 'Fired' : closed ? 'Closed' : 'Open') },
  ];
  for (const [name, field] of COUNTS) columns.push({ name, kind: 'number', cell: (barrier) => count(barrier[field]) });
  return h(
    Card,
    { title: 'Barriers' },
    barriers.length > 0 && h(Table, { columns, rows: barriers, keyOf: ({ name }) => name }),
    !complete && h(Remark, null, 'The topic has more barriers than this page reads. ', h('code', null, `popq barrier list ${topic}`), ' lists all.'),
  );
}
