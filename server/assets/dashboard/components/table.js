// Each cell of a table carries its column's name for narrow windows, where rows become blocks.

import { h } from '../vendor/preact.module.js';

/** @import { ComponentChildren } from 'preact' */

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} name
 * @property {string} kind It is the class of the column's cells.
 * @property {(row: Row) => ComponentChildren} cell
 */

/**
 * A column that is `false` is left out. The rows are `any`, because `h` infers no type parameter of a component.
 * @param {{columns: (Column<any> | false)[], rows: any[], keyOf: (row: any, index: number) => string}} props
 */
export function Table({ columns, rows, keyOf }) {
  const shown = columns.filter((column) => column !== false);
  /** @param {unknown} row */
  const cells = (row) => shown.map(({ name, kind, cell }) => h('td', { key: name, class: kind, 'data-label': name }, cell(row)));
  return h(
    'table',
    null,
    h('thead', null, h('tr', null, shown.map(({ name, kind }) => h('th', { key: name, scope: 'col', class: kind }, name)))),
    h('tbody', null, rows.map((row, index) => h('tr', { key: keyOf(row, index) }, cells(row)))),
  );
}
