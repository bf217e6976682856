// This table shows one page of schedules, with the buttons of those that the token may manage.

import { ActionButton } from '../components/action-button.js';
import { Badge } from '../components/badge.js';
import { searchHref } from '../components/links.js';
import { Table } from '../components/table.js';
import { Quoted } from '../components/text.js';
import { count, moment, period, relative } from '../format.js';
import { Fragment, h } from '../vendor/preact.module.js';

/**
 * @import { Schedule, ScheduleAction, Schedules } from '../api.js'
 * @import { Column } from '../components/table.js'
 * @typedef {(schedule: Schedule, action: ScheduleAction) => void} OnAction
 */

/** @param {{page: Schedules, busy: boolean, onAction: OnAction}} props */
export function ScheduleTable({ page: { schedules, now_ms: now }, busy, onAction }) {
  /** @type {(Column<Schedule> | false)[]} */
  const columns = [
    { name: 'Topic', kind: 'key', cell: ({ topic }) => h(Quoted, { text: topic }) },
    { name: 'Name', kind: 'key', cell: ({ name }) => h('b', null, h(Quoted, { text: name })) },
    { name: 'When', kind: 'wide', cell: (schedule) => h(When, { schedule }) },
    { name: 'Overlap', kind: 'number', cell: ({ allows_overlap }) => (allows_overlap ? 'allow' : 'skip') },
    { name: 'Next run', kind: 'number', cell: (schedule) => h(NextRun, { schedule, now }) },
    { name: 'Last run', kind: 'number', cell: (schedule) => h(LastRun, { schedule, now }) },
    { name: 'Runs', kind: 'number', cell: ({ runs }) => count(runs) },
    { name: 'Skipped', kind: 'number', cell: ({ skipped }) => count(skipped) },
    { name: 'Missed', kind: 'number', cell: ({ missed }) => count(missed) },
    schedules.some(({ may_manage }) => may_manage) && {
      name: 'Actions',
      kind: 'buttons',
      cell: (schedule) => schedule.may_manage && h(Actions, { schedule, busy, onAction }),
    },
  ];
  return h(Table, { columns, rows: schedules, keyOf: ({ topic, name }) => `${topic} ${name}` });
}

/** @param {{schedule: Schedule}} props */
function When({ schedule: { cron, zone, every_ms } }) {
  if (cron === null) return `every ${period(every_ms ?? 0)}`;
  return h(Fragment, null, h('code', null, h(Quoted, { text: cron })), ' ', h('span', { class: 'quiet' }, h(Quoted, { text: zone ?? 'UTC' })));
}

/** @param {{schedule: Schedule, now: number}} props */
function NextRun({ schedule: { paused, next_ms }, now }) {
  if (paused) return h(Badge, { level: 'warn' }, 'Paused');
  return next_ms === null ? h('span', { class: 'quiet' }, 'never') : h('span', { title: moment(next_ms) }, relative(next_ms, now));
}

/** @param {{schedule: Schedule, now: number}} props */
function LastRun({ schedule: { last_ms, last_id, may_read }, now }) {
  if (last_ms === null) return h('span', { class: 'quiet' }, 'none yet');
  const [title, text] = [moment(last_ms), relative(last_ms, now)];
  return last_id !== null && may_read ? h('a', { title, href: searchHref({ id: last_id }) }, text) : h('span', { title }, text);
}

/** @param {{schedule: Schedule, busy: boolean, onAction: OnAction}} props */
function Actions({ schedule, busy, onAction }) {
  /** @type {(label: string, action: ScheduleAction) => import('preact').ComponentChild} */
  const button = (label, action) => h(ActionButton, { busy, onClick: () => onAction(schedule, action) }, label);
  return h(
    'div',
    { class: 'actions' },
    schedule.paused ? button('Resume', 'resume') : button('Pause', 'pause'),
    button('Run now', 'run'),
    button('Delete', 'delete'),
  );
}
