// A notice says what an action did. A success goes by itself, and a failure stays until it is dismissed.

import { Quoted } from '../components/text.js';
import { Component, h } from '../vendor/preact.module.js';

/**
 * @typedef {{text: string, failed: boolean}} Notice
 * @typedef {{notice: Notice | null, onDismiss: () => void}} Props
 */

const NOTICE_MS = 8000;

/** @extends {Component<Props>} */
export class NoticeArea extends Component {
  #timer = 0;

  /** @param {Props} previous */
  componentDidUpdate(previous) {
    const { notice, onDismiss } = this.props;
    if (notice === previous.notice) return;
    clearTimeout(this.#timer);
    if (notice && !notice.failed) this.#timer = setTimeout(onDismiss, NOTICE_MS);
  }

  componentWillUnmount() {
    clearTimeout(this.#timer);
  }

  render() {
    const { notice, onDismiss } = this.props;
    return h(
      'div',
      { id: 'notice', role: 'status' },
      notice &&
        h(
          'p',
          { class: notice.failed ? 'problem' : undefined },
          h(Quoted, { text: notice.text }),
          notice.failed && h('button', { class: 'plain', onClick: onDismiss }, 'Dismiss'),
        ),
    );
  }
}
