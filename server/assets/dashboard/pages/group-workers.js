// This card lists a group's workers, and what each holds.

import { Badge } from '../components/badge.js';
import { Card } from '../components/card.js';
import { KeyLink, MessageLink } from '../components/links.js';
import { Table } from '../components/table.js';
import { Quoted, Remark, Withheld } from '../components/text.js';
import { count, plural, relative } from '../format.js';
import { h } from '../vendor/preact.module.js';

/**
 * @import { Group, Worker } from '../api.js'
 * @import { Column } from '../components/table.js'
 */

/** @param {{group: Group}} props */
export function Workers({ group: { workers, workers_total, stats, now_ms } }) {
  const title = 'Workers';
  if (!stats.may_read) return h(Card, { title }, h(Withheld, { what: 'the workers' }));
  if (!workers.length) return h(Card, { title }, h(Remark, null, 'No client waits for a message or holds one.'));
  // The disconnected come first and the names decide the rest, so that rows stay put while their counts change.
  const rows = workers.toSorted(
    (a, b) => Number(b.connected === false) - Number(a.connected === false) || a.client.localeCompare(b.client),
  );
  /** @type {Column<Worker>[]} */
  const columns = [
    { name: 'Client', kind: 'client', cell: ({ client }) => h('span', { class: 'id' }, h(Quoted, { text: client })) },
    { name: 'State', kind: 'status', cell: ({ connected }) => h(Connection, { connected }) },
    { name: 'Waiting pops', kind: 'number', cell: ({ waiting }) => count(waiting) },
    { name: 'In flight', kind: 'number', cell: ({ in_flight }) => count(in_flight) },
    { name: 'Holds', kind: 'wide', cell: (worker) => h(Leases, { worker, topic: stats.topic, now: now_ms }) },
  ];
  const shown = workers_total > workers.length ? `${count(workers.length)} of ` : '';
  return h(
    Card,
    { title, aside: h('span', { class: 'quiet' }, shown + plural(workers_total, 'client')) },
    h(Table, { columns, rows, keyOf: ({ client }, index) => (rows[index - 1]?.client === client ? `${client} ${index}` : client) }),
  );
}

/** @param {{connected: boolean | null}} props */
function Connection({ connected }) {
  if (connected === null) return h(Badge, { level: 'note' }, 'SQS');
  return connected ? h(Badge, { level: 'ok' }, 'Connected') : h(Badge, { level: 'warn' }, 'Disconnected');
}

/** @param {{worker: Worker, topic: string, now: number}} props */
function Leases({ worker: { leases, in_flight }, topic, now }) {
  return h(
    'ul',
    { class: 'leases' },
    leases.map(({ id, key, attempt, until_ms }) =>
      h(
        'li',
        { key: id },
        h(MessageLink, { id }),
        key !== null && h('span', null, ' key ', h(KeyLink, { topic, text: key })),
        h('span', { class: 'quiet' }, ` attempt ${attempt}, ${until_ms > now ? 'runs out' : 'was due'} ${relative(until_ms, now)}`),
      ),
    ),
    in_flight > leases.length && h('li', { class: 'quiet' }, `and ${count(in_flight - leases.length)} more`),
    !in_flight && h('li', { class: 'quiet' }, 'Nothing'),
  );
}
