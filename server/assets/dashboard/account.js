// The account signs in and out, and follows what other tabs do with the session that they share.

import * as api from './api.js';
import { sentence } from './format.js';

/** @import { Notice } from './frame/notice.js' */

/**
 * @typedef {object} Listener
 * @property {() => void} onChange A field has changed.
 * @property {() => void} onSwitch The session is another one, or there is none any more.
 * @property {() => void} onSettled A sign-in or a session has come to its end, so the page starts afresh.
 * @property {(notice: Notice | null) => void} notify
 */

export class Account {
  /** Everything on the page was read with this session. */
  session = api.session();
  signingIn = false;
  /** This says why the last sign-in failed, or why the session ended. */
  problem = '';
  /**
   * The broker has not confirmed this sign-out. It has no problem while it is under way.
   * @type {{session: string, problem: string} | null}
   */
  signingOut = null;
  /**
   * This ticket is signing in, or began the session.
   * @type {string | null}
   */
  #usedTicket = null;
  #listener;

  /** @param {Listener} listener */
  constructor(listener) {
    this.#listener = listener;
  }

  /**
   * A ticket works once, so one that is opened again is not posted again. The result says whether a sign-in began.
   * @param {string} ticket
   */
  openLink(ticket) {
    if (ticket === this.#usedTicket && (this.signingIn || this.session)) return false;
    this.#usedTicket = ticket;
    void this.signIn(ticket);
    return true;
  }

  /** @param {string} ticket */
  async signIn(ticket) {
    [this.signingIn, this.problem] = [true, ''];
    this.#listener.onChange();
    try {
      await api.signIn(ticket);
      this.signingOut = null;
      this.#listener.notify(null);
    } catch (error) {
      if (!(error instanceof api.ApiError)) throw error;
      this.#usedTicket = null;
      // A used or old link is no reason to end a session that works.
      if (this.session) this.#listener.notify({ text: `${sentence(error.message)} You are still signed in as before.`, failed: true });
      else this.problem = error.message;
    }
    this.signingIn = false;
    this.#settle();
  }

  /**
   * The browser forgets the session first, so that a broker which is out of reach keeps nobody signed in.
   * @param {string} session
   */
  async signOut(session) {
    const mine = (this.signingOut = { session, problem: '' });
    this.leave();
    try {
      await api.signOut(session);
      if (this.signingOut === mine) this.signingOut = null;
    } catch (error) {
      if (!(error instanceof api.ApiError)) throw error;
      mine.problem = error.message;
    }
    this.#listener.onChange();
  }

  /** The browser forgets the session, and goes back to the sign-in page. */
  leave(problem = '') {
    api.forget(this.session);
    [this.problem, this.#usedTicket] = [problem, null];
    // A notice tells of the session that has ended.
    this.#listener.notify(null);
    this.#settle();
  }

  /** Another tab may have signed in or out. */
  followOtherTabs() {
    if (this.session !== api.session()) this.#settle();
  }

  #settle() {
    const stored = api.session();
    if (this.session !== stored) {
      this.session = stored;
      this.#listener.onSwitch();
    }
    this.#listener.onSettled();
  }
}
