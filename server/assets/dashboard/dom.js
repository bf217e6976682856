// Describes elements, and brings the page in line with a description. Elements are changed in
// place, so that a refresh disturbs no focus, selection or typing. A string only ever becomes
// a text node or an attribute's value.

import { visible } from './format.js';

/**
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Props
 *   Attributes, `on…` handlers, and `key`, which tells an element from its siblings.
 * @typedef {{tag: string, props: Props, children: Child[]}} View
 * @typedef {View | string | false | null | undefined | Children} Child
 * @typedef {Child[]} Children
 */

const SVG = 'http://www.w3.org/2000/svg';
// A slow double click takes longer than the system allows one, so a click's `detail` does not tell.
const DOUBLE_CLICK_MS = 800;
const DOUBLE_CLICK_PX = 16;

/** @type {WeakMap<Node, {identity: string, props: Props}>} */
const drawn = new WeakMap();

/**
 * @param {string} tag With its classes: `td.number.quiet`.
 * @param {Props} [props]
 * @param {...Child} children
 * @returns {View}
 */
export function h(tag, props = {}, ...children) {
  const [name, ...classes] = tag.split('.');
  if (props.class) classes.push(String(props.class));
  return { tag: name, props: { ...props, class: classes.join(' ') || null }, children };
}

/**
 * @param {Element} parent
 * @param {...Child} children
 */
export function render(parent, ...children) {
  const old = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.identity, node]));
  /** @type {ChildNode[]} */
  const nodes = [];
  for (const [identity, child] of identified(children, '')) {
    const node = old.get(identity) ?? create(parent, child);
    old.delete(identity);
    if (typeof child === 'string') retype(/** @type {Text} */ (node), child);
    else update(/** @type {Element} */ (node), child);
    drawn.set(node, { identity, props: typeof child === 'string' ? {} : child.props });
    nodes.push(node);
  }
  for (const node of old.values()) node.remove();
  arrange(parent, nodes);
}

/**
 * A child without a key is known by its place. Absent ones keep theirs, so that one that comes
 * and goes does not shift the rest.
 * @param {Children} children
 * @param {string} path
 * @returns {Generator<[string, View | string]>}
 */
function* identified(children, path) {
  for (const [index, child] of children.entries()) {
    if (!child) continue;
    if (Array.isArray(child)) yield* identified(child, `${path}${index}.`);
    else if (typeof child === 'string') yield [`${path}${index}`, child];
    else yield [`${path}${child.tag} ${child.props.key === undefined ? index : `=${child.props.key}`}`, child];
  }
}

/**
 * @param {Element} parent
 * @param {View | string} child
 */
function create(parent, child) {
  if (typeof child === 'string') return document.createTextNode('');
  const isSvg = child.tag === 'svg' || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

/**
 * Replaces only what differs, because a selection survives in the rest.
 * @param {Text} node
 * @param {string} text
 */
function retype(node, text) {
  const old = node.data;
  if (old === text) return;
  const most = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < most && old[head] === text[head]) head++;
  while (head + tail < most && old.at(-1 - tail) === text.at(-1 - tail)) tail++;
  node.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
}

/**
 * @param {Element} element
 * @param {View} view
 */
function update(element, { props, children }) {
  const old = drawn.get(element)?.props ?? {};
  for (const name of Object.keys({ ...old, ...props })) {
    const value = props[name];
    if (name === 'key' || value === old[name]) continue;
    if (name.startsWith('on')) Reflect.set(element, name, value ?? null);
    else if (value === false || value === null || value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? '' : String(value));
  }
  render(element, ...children);
}

/**
 * Moving a node drops its focus and selection, so the others move around the one that has them.
 * @param {Element} parent
 * @param {ChildNode[]} nodes
 */
function arrange(parent, nodes) {
  if (nodes.every((node, index) => parent.childNodes[index] === node)) return;
  const selected = getSelection()?.anchorNode ?? null;
  const pinned =
    nodes.find((node) => node.contains(document.activeElement)) ?? nodes.find((node) => node.contains(selected));
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place || node === pinned) place = node.nextSibling;
    else parent.insertBefore(node, place);
  }
}

/**
 * What a user wrote: a key, an error, a client's name. It cannot reorder the text around it.
 * @param {string} text
 */
export const quoted = (text) => h('bdi', {}, visible(text));

/** @param {string} id */
export const messageLink = (id) => h('a.id', { key: id, href: `#/search?${new URLSearchParams({ id })}` }, id);

/**
 * @param {string} topic
 * @param {string} key
 */
export const keyLink = (topic, key) => h('a', { href: `#/search?${new URLSearchParams({ topic, key })}` }, quoted(key));

/**
 * @param {string} topic
 * @param {string} group
 */
export const groupHref = (topic, group) => `#/group?${new URLSearchParams({ topic, group })}`;

/**
 * @param {string} level
 * @param {string} label
 */
export const badge = (level, label) => h('span.badge', { class: level }, label);

/**
 * A titled card, which is a landmark and can take the focus.
 * @param {string} title
 * @param {Child} aside
 * @param {...Child} children
 */
export function card(title, aside, ...children) {
  const id = title.toLowerCase().replaceAll(' ', '-');
  return h(
    'section.card',
    { key: id, 'aria-labelledby': id },
    h('header', {}, h('h2', { id, tabindex: -1 }, title), aside),
    children,
  );
}

/**
 * Each cell carries its column's name, for narrow windows, where rows become blocks.
 * @param {[name: string, kind?: string][]} columns
 * @param {{key: string, cells: Child[]}[]} rows
 */
export function table(columns, rows) {
  const head = columns.map(([name, kind]) => h('th', { scope: 'col', class: kind }, name));
  /** @type {(cell: Child, index: number) => View} */
  const cell = (content, index) => h('td', { class: columns[index][1], 'data-label': columns[index][0] }, content);
  return h(
    'table',
    {},
    h('thead', {}, h('tr', {}, head)),
    h('tbody', {}, rows.map(({ key, cells }) => h('tr', { key }, cells.map(cell)))),
  );
}

/** @param {[name: string, value: Child][]} pairs Those without a value are left out. */
export function facts(pairs) {
  const rows = pairs.map(([name, value]) => value && h('div', {}, h('dt', {}, name), h('dd', {}, value)));
  return h('dl.facts', {}, rows);
}

/** @param {...Child} text */
export const remark = (...text) => h('p.remark', {}, text);

/**
 * Makes a double click or a held Enter key count as one click, on every button and link. The
 * first click can put another control under the pointer or the focus, so the second is known
 * by its place as well as by its target. The control has `data-pressed` while that lasts.
 */
export function ignoreRepeatedClicks() {
  /** @type {{control: Element, click: MouseEvent} | null} */
  let last = null;
  let timer = 0;

  function release() {
    clearTimeout(timer);
    last?.control.removeAttribute('data-pressed');
    last = null;
  }

  /** @param {Event} event */
  const controlOf = ({ target }) => (target instanceof Element ? target.closest('button, a') : null);

  /** @param {MouseEvent} event */
  function repeats(event) {
    if (!last) return false;
    // A click that a key made has a `detail` of 0, and no place.
    const { detail, clientX, clientY } = last.click;
    const near = detail ? Math.hypot(event.clientX - clientX, event.clientY - clientY) <= DOUBLE_CLICK_PX : !event.detail;
    return near || controlOf(event) === last.control;
  }

  /** @param {MouseEvent} event */
  function onClick(event) {
    if (repeats(event)) {
      event.preventDefault();
      event.stopPropagation();
    } else {
      release();
      const control = controlOf(event);
      control?.setAttribute('data-pressed', '');
      last = control && { control, click: event };
    }
    clearTimeout(timer);
    timer = setTimeout(release, DOUBLE_CLICK_MS);
  }

  /** @param {KeyboardEvent} event */
  function onKey(event) {
    if (event.key === 'Enter' && event.repeat) event.preventDefault();
    else if (event.key !== 'Enter' && event.key !== ' ') release();
  }

  addEventListener('click', onClick, true);
  // The second press must not move the focus or select text either.
  addEventListener('mousedown', (event) => repeats(event) && event.preventDefault(), true);
  // Another key or an edit in between shows that the next click is meant.
  addEventListener('keydown', onKey, true);
  addEventListener('input', release, true);
}

/**
 * Asks in a modal dialog, with the focus on the safe answer.
 * @param {string} question
 * @param {Child} explanation
 * @param {string} verb
 * @returns {Promise<boolean>}
 */
export function confirmed(question, explanation, verb) {
  const dialog = document.body.appendChild(document.createElement('dialog'));
  dialog.setAttribute('aria-labelledby', 'question');
  render(
    dialog,
    h('h2', { id: 'question' }, question),
    explanation,
    h(
      'div.actions',
      {},
      h('button', { autofocus: true, onclick: () => dialog.close() }, 'Cancel'),
      h('button.primary', { onclick: () => dialog.close('yes') }, verb),
    ),
  );
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === 'yes');
    };
  });
}
