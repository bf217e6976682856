// A badge shows a level by its colour and its shape.

import { h } from '../vendor/preact.module.js';

/** @import { ComponentChildren } from 'preact' */

/** @param {{level: string, children?: ComponentChildren}} props */
export const Badge = ({ level, children }) => h('span', { class: `badge ${level}` }, children);
