// These components show running text.

import { sentence, visible } from '../format.js';
import { h } from '../vendor/preact.module.js';

/** @import { ComponentChildren } from 'preact' */

/**
 * What a user wrote, such as a key, an error or a client's name, cannot reorder the text around it.
 * @param {{text: string}} props
 */
export const Quoted = ({ text }) => h('bdi', null, visible(text));

/**
 * The broker's own words can hold what a user wrote, so they are quoted too.
 * @param {{text: string}} props
 */
export const Sentence = ({ text }) => h(Quoted, { text: sentence(text) });

/** @param {{children?: ComponentChildren}} props */
export const Remark = ({ children }) => h('p', { class: 'remark' }, children);

/**
 * This remark stands in for what the token may not see.
 * @param {{what: string}} props
 */
export const Withheld = ({ what }) => h(Remark, null, `This token may only monitor. It needs the pop right to see ${what}.`);
