// The root component joins the account, the poller and the route, and draws the frame around the page.

import { Account } from './account.js';
import { ApiError } from './api.js';
import { sentence } from './format.js';
import { Banner } from './frame/banner.js';
import { Header } from './frame/header.js';
import { NoticeArea } from './frame/notice.js';
import { SignInPage } from './pages/sign-in.js';
import { Poller } from './poller.js';
import { CurrentPage, readRoute, takeTicket, titleOf } from './routes.js';
import { Component, Fragment, createRef, h } from './vendor/preact.module.js';

/**
 * @import { RefObject } from 'preact'
 * @import { Notice } from './frame/notice.js'
 * @import { Route } from './routes.js'
 * @typedef {{route: Route, notice: Notice | null}} State
 */

/**
 * It lasts as long as the document, and so do its listeners.
 * @extends {Component<{}, State>}
 */
export class App extends Component {
  /** @type {State} */
  state = { route: readRoute(), notice: null };
  /** @type {RefObject<HTMLElement>} */
  #main = createRef();

  /** @type {Account} */
  #account = new Account({
    onChange: () => this.forceUpdate(),
    onSwitch: () => this.#poller.forget(),
    onSettled: () => this.#visit(),
    notify: (notice) => this.setState({ notice }),
  });

  /** @type {Poller} */
  #poller = new Poller({
    mayPoll: () => Boolean(this.#account.session) && !this.#account.signingIn && !document.hidden,
    onChange: () => new Promise((drawn) => this.forceUpdate(drawn)),
    onRefused: (problem) => this.#account.leave(problem),
  });

  componentDidMount() {
    addEventListener('hashchange', () => {
      this.#visit();
      scrollTo(0, 0);
    });
    addEventListener('storage', () => this.#account.followOtherTabs());
    addEventListener('keydown', (event) => this.#focusFieldOnSlash(event));
    document.addEventListener('visibilitychange', () => this.#poller.poll());
    this.#visit();
  }

  componentDidUpdate() {
    document.title = `${this.#account.session ? titleOf(this.state.route) : 'Sign in'} · popq`;
  }

  #visit() {
    const ticket = takeTicket();
    if (ticket !== null && this.#account.openLink(ticket)) return;
    // The poll waits until the new page is mounted, so that it refreshes that page.
    this.setState({ route: readRoute() }, () => this.#poller.poll());
  }

  /** @param {KeyboardEvent} event */
  #focusFieldOnSlash(event) {
    if (event.key !== '/' || event.ctrlKey || event.metaKey || event.target instanceof HTMLInputElement) return;
    const field = this.#main.current?.querySelector('input[aria-keyshortcuts="/"]');
    if (!(field instanceof HTMLElement)) return;
    event.preventDefault();
    field.focus();
  }

  /** @param {string} hash */
  #go = (hash) => {
    if (hash === location.hash) this.#visit();
    else location.hash = hash;
  };

  /** @param {() => Promise<string>} action */
  #act = async (action) => {
    try {
      const text = await action();
      await this.#poller.poll();
      this.setState({ notice: { text, failed: false } });
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      const text = sentence(error.message) + (error.passing ? ' It may still have taken effect.' : '');
      this.setState({ notice: { text, failed: true } });
    }
  };

  render() {
    const { route, notice } = this.state;
    const [account, poller] = [this.#account, this.#poller];
    return h(
      Fragment,
      null,
      h(Header, { account, poller, path: route.path, onSkip: () => this.#main.current?.focus() }),
      h(Banner, { poller }),
      h(
        'main',
        { id: 'main', tabIndex: -1, ref: this.#main },
        account.session ? h(CurrentPage, { route, poller, go: this.#go, act: this.#act }) : h(SignInPage, { account }),
      ),
      h(NoticeArea, { notice, onDismiss: () => this.setState({ notice: null }) }),
    );
  }
}
