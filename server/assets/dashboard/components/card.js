// A card is a landmark with a title, which can take the focus.

import { h } from '../vendor/preact.module.js';

/** @import { ComponentChildren } from 'preact' */

/** @param {string} title */
const idOf = (title) => title.toLowerCase().replaceAll(' ', '-');

/** @param {string} title */
export const focusCard = (title) => document.getElementById(idOf(title))?.focus();

/** @param {{title: string, aside?: ComponentChildren, children?: ComponentChildren}} props */
export function Card({ title, aside, children }) {
  const id = idOf(title);
  return h('section', { class: 'card', 'aria-labelledby': id }, h('header', null, h('h2', { id, tabIndex: -1 }, title), aside), children);
}
