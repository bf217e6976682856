// A double click or a held Enter key counts as one click, on every button and link.

// A slow double click takes longer than the system allows one, so a click's `detail` does not tell.
const DOUBLE_CLICK_MS = 800;
const DOUBLE_CLICK_PX = 16;

/**
 * The first click can put another control under the pointer or the focus, so the second is known
 * by its place as well as by its target. The control has `data-pressed` while repeats are ignored.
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
