// These links lead to a group, a message, or the messages of a key.

import { h } from '../vendor/preact.module.js';
import { Quoted } from './text.js';

/** @import { ComponentChildren } from 'preact' */

/** @param {Record<string, string> | string[][]} query */
export const searchHref = (query) => `#/search?${new URLSearchParams(query)}`;

/** @param {{id: string}} props */
export const MessageLink = ({ id }) => h('a', { class: 'id', href: searchHref({ id }) }, id);

/**
 * Preact keeps the name `key` for itself, so the message's key is `text`.
 * @param {{topic: string, text: string}} props
 */
export const KeyLink = ({ topic, text }) => h('a', { href: searchHref({ topic, key: text }) }, h(Quoted, { text }));

/** @param {{topic: string, group: string, children?: ComponentChildren}} props */
export const GroupLink = ({ topic, group, children }) => h('a', { href: `#/group?${new URLSearchParams({ topic, group })}` }, children);
