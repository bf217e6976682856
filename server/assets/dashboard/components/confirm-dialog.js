// This modal dialog asks a question for as long as it is mounted, and starts with the focus on the safe answer.

import { Component, createRef, h } from '../vendor/preact.module.js';

/**
 * @import { RefObject } from 'preact'
 * @typedef {{question: string, verb: string, onAnswer: (confirmed: boolean) => void}} Props
 */

/** @extends {Component<Props>} */
export class ConfirmDialog extends Component {
  /** @type {RefObject<HTMLDialogElement>} */
  #dialog = createRef();

  componentDidMount() {
    this.#dialog.current?.showModal();
  }

  render() {
    const { question, verb, onAnswer, children } = this.props;
    const dialog = this.#dialog;
    return h(
      'dialog',
      { ref: dialog, 'aria-labelledby': 'question', onClose: () => onAnswer(dialog.current?.returnValue === 'yes') },
      h('h2', { id: 'question' }, question),
      children,
      h(
        'div',
        { class: 'actions' },
        h('button', { autofocus: true, onClick: () => dialog.current?.close() }, 'Cancel'),
        h('button', { class: 'primary', onClick: () => dialog.current?.close('yes') }, verb),
      ),
    );
  }
}
