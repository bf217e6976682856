// The frame around the pages: signing in, routes, polling and the theme.

import * as api from './api.js';
import { Timeline } from './chart.js';
import { h, ignoreRepeatedClicks, quoted, render } from './dom.js';
import { duration, sentence } from './format.js';
import { groupPage } from './group.js';
import { nodesPage } from './nodes.js';
import { overviewPage } from './overview.js';
import { searchPage } from './search.js';

/**
 * @typedef {object} Page
 * @property {string} title
 * @property {(overview: api.Overview) => Promise<void>} refresh Fetches what else it shows, at every poll.
 * @property {(overview: api.Overview) => import('./dom.js').Child} view
 * @property {{refresh: () => Promise<void>, view: () => import('./dom.js').Child}} [leaderless]
 *   What it can do without an overview, which only a cluster's leader gives.
 */

/**
 * @typedef {object} App What a page may use.
 * @property {Timeline} timeline
 * @property {() => void} redraw
 * @property {(hash: string) => void} go
 * @property {(action: () => Promise<string>) => Promise<void>} act Runs it, and shows what it says or why it failed.
 */

const POLL_MS = 1000;
const LATE_MS = 5000;
const MANY_GROUPS = 200;
const NOTICE_MS = 8000;
const THEME = 'popq.theme';

/** @type {Map<string, (app: App, query: URLSearchParams) => Page>} */
const ROUTES = new Map([['/', overviewPage], ['/group', groupPage], ['/search', searchPage], ['/nodes', nodesPage]]);

const [header, banner, main, noticeArea] = ['header', 'banner', 'main', 'notice'].map(
  (id) => /** @type {HTMLElement} */ (document.getElementById(id)),
);
const systemIsDark = matchMedia('(prefers-color-scheme: dark)');

/** @type {App} */
const app = { timeline: new Timeline(), redraw, go, act };

/** The session that everything below was read with. */
let session = api.session();
/** @type {api.Overview | null} */
let overview = null;
let answeredAt = 0;
let outage = '';
let path = '/';
let page = overviewPage(app, new URLSearchParams());
let signingIn = false;
let signInProblem = '';
/** The ticket of the link that is signing in, or that began this session. @type {string | null} */
let usedTicket = null;
/** A sign-out that the broker has not confirmed. It has no problem while it is under way. @type {{session: string, problem: string} | null} */
let signingOut = null;
/** @type {{text: string, failed: boolean} | null} */
let notice = null;
let noticeTimer = 0;
let pollTimer = 0;
/** Counts polls, so that one which was overtaken can tell. */
let polls = 0;

async function poll() {
  clearTimeout(pollTimer);
  const mine = ++polls;
  if (!session || signingIn || document.hidden) return;
  // A broker that hangs must not pass for one whose counts stand still.
  const lateTimer = setInterval(() => {
    if (mine !== polls) return;
    outage ||= 'its answer is late';
    redraw();
  }, LATE_MS);
  try {
    const answer = await api.overview();
    if (mine !== polls) return;
    app.timeline.record(answer.now_ms, answer.groups);
    [overview, answeredAt] = [answer, Date.now()];
    await page.refresh(answer);
    outage = '';
  } catch (error) {
    if (!(error instanceof api.ApiError)) throw error;
    if (mine !== polls) return;
    if (error.status === 401) return leave(error.message);
    outage = error.message;
    redraw();
    await page.leaderless?.refresh().catch(leaveToBanner);
  } finally {
    clearInterval(lateTimer);
    if (mine === polls) pollTimer = setTimeout(poll, (overview?.groups.length ?? 0) > MANY_GROUPS ? 2 * POLL_MS : POLL_MS);
  }
  redraw();
}

/** @param {unknown} error */
function leaveToBanner(error) {
  if (!(error instanceof api.ApiError)) throw error;
}

/** @param {() => Promise<string>} action */
async function act(action) {
  redraw();
  try {
    const text = await action();
    await poll();
    notify({ text, failed: false });
  } catch (error) {
    if (!(error instanceof api.ApiError)) throw error;
    notify({ text: sentence(error.message) + (error.passing ? ' It may still have taken effect.' : ''), failed: true });
  }
}

/** @param {typeof notice} next A failure stays until it is dismissed. */
function notify(next) {
  notice = next;
  clearTimeout(noticeTimer);
  if (next && !next.failed) noticeTimer = setTimeout(() => notify(null), NOTICE_MS);
  redraw();
}

/** @param {string} ticket */
async function signIn(ticket) {
  [signingIn, signInProblem] = [true, ''];
  redraw();
  try {
    await api.signIn(ticket);
    signingOut = null;
    notify(null);
  } catch (error) {
    if (!(error instanceof api.ApiError)) throw error;
    usedTicket = null;
    // A used or old link is no reason to end a session that works.
    if (session) notify({ text: `${sentence(error.message)} You are still signed in as before.`, failed: true });
    else signInProblem = error.message;
  }
  signingIn = false;
  followSession();
  route();
}

/**
 * The browser forgets the session first, so that a broker which is out of reach keeps nobody signed in.
 * @param {string} ended
 */
async function signOut(ended) {
  const mine = (signingOut = { session: ended, problem: '' });
  leave();
  try {
    await api.signOut(ended);
    if (signingOut === mine) signingOut = null;
  } catch (error) {
    if (!(error instanceof api.ApiError)) throw error;
    mine.problem = error.message;
  }
  redraw();
}

/** Forgets the session, and goes back to the sign-in page. */
function leave(problem = '') {
  api.forget(session);
  [signInProblem, usedTicket] = [problem, null];
  // A notice tells of the session that has ended.
  notice = null;
  followSession();
  route();
}

/** Forgets all that was read with another session, whose rights may have been wider. */
function followSession() {
  if (session === api.session()) return false;
  [session, overview, outage, app.timeline] = [api.session(), null, '', new Timeline()];
  document.querySelector('dialog')?.close();
  return true;
}

/** @param {string} hash */
function go(hash) {
  if (hash === location.hash) route();
  else location.hash = hash;
}

function route() {
  const ticket = new URLSearchParams(location.hash.slice(1)).get('ticket');
  if (location.hash.startsWith('#ticket=') && ticket !== null) {
    history.replaceState(null, '', '#/');
    // A ticket works once, so one that is opened again is not posted again.
    if (ticket !== usedTicket || !(signingIn || session)) return void signIn((usedTicket = ticket));
  }
  const [, wanted, query] = /^#?([^?]*)\??(.*)$/.exec(location.hash) ?? [];
  path = ROUTES.has(wanted) ? wanted : '/';
  page = (ROUTES.get(path) ?? overviewPage)(app, new URLSearchParams(query));
  redraw();
  void poll();
}

const isDark = () => (api.recall(THEME) ?? (systemIsDark.matches ? 'dark' : 'light')) === 'dark';

function toggleTheme() {
  // Choosing the system's theme goes back to following it.
  const dark = !isDark();
  api.remember(THEME, dark === systemIsDark.matches ? null : dark ? 'dark' : 'light');
  redraw();
}

function headerView() {
  /** @type {(to: string, label: string) => import('./dom.js').View} */
  const link = (to, label) => {
    const current = to === (path === '/group' ? '/' : path);
    return h('a', { href: `#${to}`, 'aria-current': current && 'page' }, label);
  };
  const maySeeNodes = overview ? overview.token.admin : outage !== '';
  return [
    h('button.skip', { onclick: () => main.focus() }, 'Skip to content'),
    h('span.brand', {}, h('img', { src: 'icon.svg', alt: '', width: 22, height: 22 }), 'popq'),
    session && h('nav', {}, link('/', 'Groups'), link('/search', 'Search'), maySeeNodes && link('/nodes', 'Nodes')),
    h(
      'div.account',
      {},
      overview && h('span.quiet', {}, 'Token ', h('b', {}, quoted(overview.token.name))),
      h('button.plain', { onclick: toggleTheme }, isDark() ? 'Light theme' : 'Dark theme'),
      session && h('button.plain', { onclick: () => session && signOut(session) }, 'Sign out'),
    ),
  ];
}

function bannerView() {
  // The age is hidden from screen readers, which would announce the alert anew every second.
  const age = h('span', { 'aria-hidden': 'true' }, ` What you see is ${duration(Math.max(1000, Date.now() - answeredAt))} old.`);
  return h('p', {}, h('b', {}, 'The broker is out of reach. '), quoted(sentence(outage)), ' Trying again.', overview && age);
}

/** @param {NonNullable<typeof signingOut>} signingOut */
function signOutView({ session: ended, problem }) {
  if (!problem) return h('p.quiet', { role: 'status' }, 'Signing out…');
  return [
    h(
      'p.problem',
      { role: 'alert' },
      h('b', {}, 'The sign-out did not reach the broker. '),
      quoted(sentence(problem)),
      ' This browser has forgotten the session, but a copy of it would work until it expires or its token is revoked.',
    ),
    h('button', { onclick: () => signOut(ended) }, 'Sign out again'),
  ];
}

function signInView() {
  /** @param {SubmitEvent} event */
  const submit = (event) => {
    event.preventDefault();
    const pasted = String(new FormData(/** @type {HTMLFormElement} */ (event.target)).get('token'));
    // People paste the profile's line, or all of it, as readily as the value.
    if (!signingIn) void signIn(/token\s*=\s*"([^"]+)"/.exec(pasted)?.[1] ?? pasted.trim());
  };
  return h(
    'section.card.alone',
    { key: 'sign-in' },
    h('h1', {}, 'Sign in'),
    signingOut && signOutView(signingOut),
    signInProblem && h('p.problem', { role: 'alert' }, quoted(sentence(signInProblem))),
    h('p', {}, 'Run this where you have a profile, and open the link that it prints within 5 minutes. A link works once.'),
    h('pre', {}, 'popq dashboard'),
    h(
      'form',
      { onsubmit: submit },
      h('label', {}, 'Or paste a profile’s token', h('input', { name: 'token', type: 'password', required: true, autocomplete: 'off' })),
      h('button.primary', { 'aria-disabled': signingIn && 'true' }, 'Sign in'),
    ),
    h('p.quiet', {}, 'You get the rights of that token, for 12 hours, or until you sign out or it is revoked.'),
  );
}

function mainView() {
  if (!session) return signInView();
  const view = overview ? page.view(overview) : page.leaderless?.view();
  return view ? h('div.page', { key: path }, view) : h('p.remark', {}, outage ? 'Nothing to show yet.' : 'Loading…');
}

function redraw() {
  document.documentElement.dataset.theme = isDark() ? 'dark' : 'light';
  document.title = `${session ? page.title : 'Sign in'} · popq`;
  const focused = document.activeElement;
  render(header, headerView());
  render(banner, outage && bannerView());
  render(main, mainView());
  const dismiss = notice?.failed && h('button.plain', { onclick: () => notify(null) }, 'Dismiss');
  render(noticeArea, notice && h('p', { class: notice.failed && 'problem' }, quoted(notice.text), dismiss));
  // Otherwise the keyboard would start again from the top of the document.
  if (focused && !focused.isConnected) main.focus({ preventScroll: true });
}

addEventListener('hashchange', () => {
  document.querySelector('dialog')?.close();
  route();
  scrollTo(0, 0);
});
// Another tab has signed in or out, or changed the theme.
addEventListener('storage', () => (followSession() ? route() : redraw()));
addEventListener('keydown', (event) => {
  const field = main.querySelector('input[aria-keyshortcuts="/"]');
  if (event.key !== '/' || event.ctrlKey || event.metaKey || event.target instanceof HTMLInputElement) return;
  if (!(field instanceof HTMLElement)) return;
  event.preventDefault();
  field.focus();
});
document.addEventListener('visibilitychange', poll);
systemIsDark.addEventListener('change', redraw);
ignoreRepeatedClicks();
route();
