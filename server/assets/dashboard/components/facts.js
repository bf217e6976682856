// Facts are a list of names with their values.

import { h } from '../vendor/preact.module.js';

/** @import { ComponentChildren } from 'preact' */

/** @param {{children?: ComponentChildren}} props */
export const Facts = ({ children }) => h('dl', { class: 'facts' }, children);

/**
 * A fact without a value is left out.
 * @param {{name: string, children?: ComponentChildren}} props
 */
export const Fact = ({ name, children }) => (children ? h('div', null, h('dt', null, name), h('dd', null, children)) : null);
