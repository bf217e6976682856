// This button is never `disabled`, which would drop the focus. Its owner ignores it while it is busy.

import { h } from '../vendor/preact.module.js';

/** @import { ComponentChildren } from 'preact' */

/** @param {{busy: boolean, class?: string, onClick?: () => unknown, children?: ComponentChildren}} props */
export const ActionButton = ({ busy, ...props }) => h('button', { ...props, 'aria-disabled': busy ? 'true' : undefined });
