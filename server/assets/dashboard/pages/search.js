// This page finds messages by id, or those of a topic by key and state.

import * as api from '../api.js';
import { DropDialog } from '../components/drop-dialogs.js';
import { searchHref } from '../components/links.js';
import { Remark, Sentence } from '../components/text.js';
import { Component, Fragment, h } from '../vendor/preact.module.js';
import { MessageDetails, MessageList, Whereabouts, stateLabel } from './search-results.js';

/**
 * @import { InputHTMLAttributes } from 'preact'
 * @import { Drop } from '../components/drop-dialogs.js'
 * @import { Poller } from '../poller.js'
 * @import { PageProps } from '../routes.js'
 * @typedef {{query: URLSearchParams, poller: Poller, now: number, act: PageProps['act']}} Props
 */

/**
 * A string in place of an answer says why there is none.
 * @typedef {object} State
 * @property {api.Shown | string} [shown]
 * @property {api.Found | string} [found]
 * @property {Map<string, api.Shown | string>} places It says where each message found was, by its id.
 * @property {Drop | null} asking The dialog asks about this drop.
 * @property {boolean} busy
 */

// Where a message is takes a call of its own.
const PLACES_PER_POLL = 20;
const CONDITIONS = ['topic', 'key', 'state', 'group'];
const STATES = ['unfinished', 'scheduled', 'held', 'ready', 'blocked', 'in_flight', 'retrying', 'dead', 'done', 'dropped', 'skipped', 'expired'];

/** @param {PageProps} props */
export function SearchPage({ route: { query, visit }, overview, poller, go, act }) {
  const topics = [...new Set(overview.groups.filter((stats) => stats.may_read).map((stats) => stats.topic))];
  /** @param {SubmitEvent} event */
  const onSubmit = (event) => {
    event.preventDefault();
    const fields = [...new FormData(/** @type {HTMLFormElement} */ (event.target))];
    // A key's spaces are part of it. Around an id or a name they come from pasting.
    const typed = fields.map(([name, value]) => [name, name === 'key' ? String(value) : String(value).trim()]);
    go(searchHref(typed.filter(([, value]) => value)));
  };
  return h(
    Fragment,
    null,
    h('div', { class: 'heading' }, h('h1', null, 'Find a message')),
    h(
      'div',
      { class: 'columns' },
      h(
        'form',
        { class: 'card', onSubmit },
        h(Field, { label: 'Message id', name: 'id', query, placeholder: '16 hex digits', 'aria-keyshortcuts': '/' }),
        h('button', null, 'Find by id'),
      ),
      h(
        'form',
        { class: 'card', onSubmit },
        h(Field, { label: 'Topic', name: 'topic', query, list: 'topics' }),
        h('datalist', { id: 'topics' }, topics.map((value) => h('option', { key: value, value }))),
        h(Field, { label: 'Key', name: 'key', query, required: false, placeholder: 'any' }),
        h(StateField, { chosen: query.get('state') ?? '' }),
        h(Field, { label: 'For group', name: 'group', query, required: false, placeholder: 'default' }),
        h('button', null, 'Find in topic'),
      ),
    ),
    h(Results, { key: visit, query, poller, act, now: overview.now_ms }),
  );
}

/**
 * The browser holds what is typed. The key replaces that when the address brings another value.
 * @param {{label: string, name: string, query: URLSearchParams} & InputHTMLAttributes} props
 */
function Field({ label, name, query, ...attributes }) {
  const value = query.get(name) ?? '';
  const input = { key: value, name, defaultValue: value, required: true, autocomplete: 'off', spellcheck: false, ...attributes };
  return h('label', null, label, h('input', input));
}

/** @param {{chosen: string}} props */
function StateField({ chosen }) {
  const options = ['', ...STATES].map((value) => {
    const option = { key: value, value, defaultSelected: value === chosen };
    return h('option', option, value ? stateLabel(value) : 'Any');
  });
  return h('label', null, 'State', h('select', { key: chosen, name: 'state' }, options));
}

/** @extends {Component<Props, State>} */
class Results extends Component {
  /** @type {State} */
  state = { places: new Map(), asking: null, busy: false };

  componentDidMount() {
    this.props.poller.follow(this);
  }

  componentWillUnmount() {
    this.props.poller.unfollow(this);
  }

  /** One message is followed as it moves. A list can be large, and is read once. */
  async refresh() {
    const { query } = this.props;
    const id = query.get('id');
    if (id !== null) return this.setState({ shown: await api.message(id).catch(api.refusal) });
    if (!query.has('topic')) return;
    const conditions = Object.fromEntries([...query].filter(([name]) => CONDITIONS.includes(name)));
    const found = this.state.found ?? (await api.find(conditions).catch(api.refusal));
    const places = new Map(this.state.places);
    const unplaced = typeof found === 'object' ? found.messages.filter(({ id }) => !places.has(id)) : [];
    try {
      for (const { id } of unplaced.slice(0, PLACES_PER_POLL)) places.set(id, await api.message(id).catch(api.refusal));
    } finally {
      // What was read before an outage need not be read again.
      this.setState({ found, places });
    }
  }

  /** @param {Drop} drop */
  #ask = (drop) => {
    if (!this.state.busy) this.setState({ asking: drop });
  };

  /**
   * @param {Drop} drop
   * @param {boolean} confirmed
   */
  async #answer(drop, confirmed) {
    // A dialog reports its closing a moment late, when the next one may be open.
    if (this.state.asking === drop) this.setState({ asking: null });
    if (!confirmed) return;
    this.setState({ busy: true });
    await this.props.act(async () => {
      const { dropped } = await api.drop(drop.name, drop.id);
      // The next poll asks again where it is.
      this.setState(({ places }) => ({ places: new Map([...places].filter(([id]) => id !== drop.id)) }));
      return dropped ? `Dropped message ${drop.id}.` : `Message ${drop.id} had already ended, so nothing was dropped.`;
    });
    this.setState({ busy: false });
  }

  render() {
    const { asking } = this.state;
    const dialog = asking && h(DropDialog, { key: asking, drop: asking, onAnswer: (confirmed) => this.#answer(asking, confirmed) });
    return h(Fragment, null, this.#cards(), dialog);
  }

  #cards() {
    const { query, now } = this.props;
    const { shown, found, places, busy } = this.state;
    const dropper = { busy, ask: this.#ask };
    const sought = ['message', query.has('key') && 'with this key', query.has('state') && 'in this state'].filter(Boolean).join(' ');
    const answer = shown ?? found;
    if (typeof answer === 'string') return h('div', { class: 'card', role: 'alert' }, h(Remark, null, h(Sentence, { text: answer })));
    if (typeof shown === 'object') return h(Fragment, null, h(Whereabouts, { shown, dropper }), h(MessageDetails, { shown }));
    if (typeof found === 'object') return h(MessageList, { found, places, now, sought, dropper });
    return h(Remark, null, query.has('id') || query.has('topic') ? 'Searching…' : 'Looking leases nothing and changes nothing.');
  }
}
