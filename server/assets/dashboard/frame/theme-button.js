// The theme follows the system until the reader chooses one with this button.

import { recall, remember } from '../api.js';
import { Component, h } from '../vendor/preact.module.js';

/** @typedef {{dark: boolean}} State */

const THEME = 'popq.theme';
const systemIsDark = matchMedia('(prefers-color-scheme: dark)');

const isDark = () => (recall(THEME) ?? (systemIsDark.matches ? 'dark' : 'light')) === 'dark';

/** @extends {Component<{}, State>} */
export class ThemeButton extends Component {
  state = { dark: isDark() };

  componentDidMount() {
    // Another tab can change the theme too.
    addEventListener('storage', this.#follow);
    systemIsDark.addEventListener('change', this.#follow);
    this.#follow();
  }

  componentWillUnmount() {
    removeEventListener('storage', this.#follow);
    systemIsDark.removeEventListener('change', this.#follow);
  }

  #follow = () => {
    const dark = isDark();
    document.documentElement.dataset.theme = dark ? 'dark' : 'light';
    this.setState({ dark });
  };

  #toggle = () => {
    const dark = !isDark();
    // A reader who chooses the system's theme goes back to following it.
    remember(THEME, dark === systemIsDark.matches ? null : dark ? 'dark' : 'light');
    this.#follow();
  };

  render() {
    return h('button', { class: 'plain', onClick: this.#toggle }, this.state.dark ? 'Light theme' : 'Dark theme');
  }
}
