// The reader keeps their place while the page is redrawn. Preact reorders rows by moving them, which
// drops the focus, the selection and the scrolling inside. It also rewrites a changed text whole,
// which drops a selection in the part that stayed the same.

/** @typedef {[node: Node, offset: number]} Point */

/** @param {() => void} draw */
export function keepPlace(draw) {
  const marks = [markFocus(), markSelection(), markScrolling()];
  draw();
  for (const restore of marks) restore?.();
}

function markFocus() {
  const focused = document.activeElement;
  if (!(focused instanceof HTMLElement) || focused === document.body) return null;
  return () => {
    // A dialog that has just opened has taken the focus on purpose.
    if (document.activeElement !== document.body) return;
    // The keyboard would start again from the top of the document if nothing had the focus.
    (focused.isConnected ? focused : document.querySelector('main'))?.focus({ preventScroll: true });
  };
}

function markSelection() {
  const selection = getSelection();
  // A field has a caret of its own, which a selection in the document would take away.
  if (!selection?.anchorNode || !selection.focusNode || document.activeElement instanceof HTMLInputElement) return null;
  const ends = [markPoint(selection.anchorNode, selection.anchorOffset), markPoint(selection.focusNode, selection.focusOffset)];
  return () => {
    const [anchor, focus] = ends.map((find) => find());
    if (!anchor[0].isConnected || !focus[0].isConnected) return;
    const actual = [selection.anchorNode, selection.anchorOffset, selection.focusNode, selection.focusOffset];
    if ([...anchor, ...focus].some((part, index) => part !== actual[index])) selection.setBaseAndExtent(...anchor, ...focus);
  };
}

function markScrolling() {
  const boxes = [document.activeElement, getSelection()?.anchorNode?.parentElement].flatMap(lineage);
  const scrolled = boxes.map((box) => ({ box, top: box.scrollTop })).filter(({ top }) => top > 0);
  return () => {
    for (const { box, top } of scrolled) if (box.scrollTop !== top) box.scrollTop = top;
  };
}

/**
 * The list holds the element and its ancestors below the body.
 * @param {Element | null | undefined} element
 * @returns {Element[]}
 */
const lineage = (element) => (element?.matches('body *') ? [element, ...lineage(element.parentElement)] : []);

/**
 * The result is a function that says where the point has gone.
 * @param {Node} node
 * @param {number} offset
 * @returns {() => Point}
 */
function markPoint(node, offset) {
  if (node instanceof Text) {
    const before = node.data;
    return () => [node, offsetAfterEdit(offset, before, node.data)];
  }
  const next = node.childNodes[offset];
  return () => {
    const children = [...node.childNodes];
    return [node, children.includes(next) ? children.indexOf(next) : Math.min(offset, children.length)];
  };
}

/**
 * An offset stays with the start or the end that both texts share. One in between goes to where they part.
 * @param {number} offset
 * @param {string} before
 * @param {string} after
 */
function offsetAfterEdit(offset, before, after) {
  const most = Math.min(before.length, after.length);
  let [head, tail] = [0, 0];
  while (head < most && before[head] === after[head]) head++;
  while (head + tail < most && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  if (offset <= head) return offset;
  return offset >= before.length - tail ? offset + after.length - before.length : head;
}
