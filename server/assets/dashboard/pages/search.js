// This page finds messages by id or by key.

import * as api from '../api.js';
import { searchHref } from '../components/links.js';
import { Remark, Sentence } from '../components/text.js';
import { Component, Fragment, h } from '../vendor/preact.module.js';
import { MessageDetails, MessageList, Whereabouts } from './search-results.js';

/**
 * @import { InputHTMLAttributes } from 'preact'
 * @import { Poller } from '../poller.js'
 * @import { PageProps } from '../routes.js'
 * @typedef {{query: URLSearchParams, poller: Poller, now: number}} Props
 */

/**
 * A string in place of an answer says why there is none.
 * @typedef {object} State
 * @property {api.Shown | string} [shown]
 * @property {api.Found | string} [found]
 * @property {Map<string, api.Shown | string>} places It says where each message found was, by its id.
 */

// Where a message is takes a call of its own.
const PLACES_PER_POLL = 20;

/** @param {PageProps} props */
export function SearchPage({ route: { query, visit }, overview, poller, go }) {
  const topics = [...new Set(overview.groups.filter((stats) => stats.may_read).map((stats) => stats.topic))];
  /** @param {SubmitEvent} event */
  const onSubmit = (event) => {
    event.preventDefault();
    const fields = [...new FormData(/** @type {HTMLFormElement} */ (event.target))];
    // A key's spaces are part of it. Around an id or a name they come from pasting.
    go(searchHref(fields.map(([name, value]) => [name, name === 'key' ? String(value) : String(value).trim()])));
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
        h(Field, { label: 'Key', name: 'key', query }),
        h('button', null, 'Find by key'),
      ),
    ),
    h(Results, { key: visit, query, poller, now: overview.now_ms }),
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

/** @extends {Component<Props, State>} */
class Results extends Component {
  /** @type {State} */
  state = { places: new Map() };

  componentDidMount() {
    this.props.poller.follow(this);
  }

  componentWillUnmount() {
    this.props.poller.unfollow(this);
  }

  /** One message is followed as it moves. A key's list can be large, and is read once. */
  async refresh() {
    const [id, topic, key] = ['id', 'topic', 'key'].map((name) => this.props.query.get(name));
    if (id !== null) return this.setState({ shown: await api.message(id).catch(api.refusal) });
    if (topic === null || key === null) return;
    const found = this.state.found ?? (await api.find(topic, key).catch(api.refusal));
    const places = new Map(this.state.places);
    const unplaced = typeof found === 'object' ? found.messages.filter(({ id }) => !places.has(id)) : [];
    try {
      for (const { id } of unplaced.slice(0, PLACES_PER_POLL)) places.set(id, await api.message(id).catch(api.refusal));
    } finally {
      // What was read before an outage need not be read again.
      this.setState({ found, places });
    }
  }

  render() {
    const { query, now } = this.props;
    const { shown, found, places } = this.state;
    const answer = shown ?? found;
    if (typeof answer === 'string') return h('div', { class: 'card', role: 'alert' }, h(Remark, null, h(Sentence, { text: answer })));
    if (typeof shown === 'object') return h(Fragment, null, h(Whereabouts, { shown }), h(MessageDetails, { shown }));
    if (typeof found === 'object') return h(MessageList, { found, places, now });
    return h(Remark, null, query.has('id') || query.has('key') ? 'Searching…' : 'Looking leases nothing and changes nothing.');
  }
}
