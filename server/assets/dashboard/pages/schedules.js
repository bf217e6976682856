// This page fetches one page of schedules, and acts on them.

import * as api from '../api.js';
import { Card, focusCard } from '../components/card.js';
import { ConfirmDialog } from '../components/confirm-dialog.js';
import { Remark, Sentence } from '../components/text.js';
import { plural } from '../format.js';
import { Component, Fragment, h } from '../vendor/preact.module.js';
import { ScheduleTable } from './schedule-table.js';

/**
 * @import { PageProps } from '../routes.js'
 * @typedef {object} State
 * @property {api.Schedules | string} [page] A string says why the schedules cannot be shown.
 * @property {api.Schedule | null} asking The dialog asks whether to delete this schedule.
 * @property {boolean} busy
 */

const LIST = 'By topic and name';
const DEEDS = { pause: 'Paused', resume: 'Resumed', run: 'Ran', delete: 'Deleted' };

/**
 * What is empty is left out.
 * @param {Record<string, string>} query
 */
const hrefOf = (query) => `#/schedules?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;

/** @extends {Component<PageProps, State>} */
export class SchedulesPage extends Component {
  /** @type {State} */
  state = { asking: null, busy: false };

  get #place() {
    const { query } = this.props.route;
    return { topic: query.get('topic') ?? '', after: query.get('after') ?? '' };
  }

  componentDidMount() {
    this.props.poller.follow(this);
  }

  componentWillUnmount() {
    this.props.poller.unfollow(this);
  }

  async refresh() {
    this.setState({ page: await api.schedules(this.#place).catch(api.refusal) });
  }

  /**
   * @param {api.Schedule} schedule
   * @param {api.ScheduleAction} action
   */
  async #act({ topic, name }, action) {
    this.setState({ busy: true });
    await this.props.act(() => api.schedule(topic, name, action).then(() => `${DEEDS[action]} schedule ${name} of ${topic}.`));
    this.setState({ busy: false });
  }

  /** @type {(schedule: api.Schedule, action: api.ScheduleAction) => void} */
  #onAction = (schedule, action) => {
    if (this.state.busy) return;
    if (action === 'delete') this.setState({ asking: { ...schedule } });
    else void this.#act(schedule, action);
  };

  /**
   * @param {api.Schedule} schedule
   * @param {boolean} confirmed
   */
  #answer(schedule, confirmed) {
    // A dialog reports its closing a moment late, when the next one may be open.
    if (this.state.asking === schedule) this.setState({ asking: null });
    if (!confirmed) return;
    // The button that has the focus is about to go.
    focusCard(LIST);
    void this.#act(schedule, 'delete');
  }

  /** @param {SubmitEvent} event */
  #onSubmit = (event) => {
    event.preventDefault();
    const topic = new FormData(/** @type {HTMLFormElement} */ (event.target)).get('topic');
    this.props.go(hrefOf({ topic: String(topic).trim() }));
  };

  render() {
    const { page, asking, busy } = this.state;
    const { topic, after } = this.#place;
    const field = { name: 'topic', defaultValue: topic, placeholder: 'Only this topic', 'aria-label': 'Topic', 'aria-keyshortcuts': '/' };
    const isListed = typeof page === 'object' && page.schedules.length > 0;
    return h(
      Fragment,
      null,
      h(
        'div',
        { class: 'heading' },
        h('h1', null, 'Schedules'),
        h('form', { class: 'filter', onSubmit: this.#onSubmit }, h('input', { ...field, autocomplete: 'off', spellcheck: false })),
      ),
      h(
        Card,
        { title: LIST, aside: typeof page === 'object' && h(Paging, { page, topic, after }) },
        isListed ? h(ScheduleTable, { page, busy, onAction: this.#onAction }) : h(NoSchedules, { page, topic, after }),
      ),
      asking && h(DeleteDialog, { key: asking, schedule: asking, onAnswer: (confirmed) => this.#answer(asking, confirmed) }),
    );
  }
}

/** @param {{page: api.Schedules, topic: string, after: string}} props */
function Paging({ page: { schedules, next }, topic, after }) {
  return h(
    'div',
    { class: 'actions' },
    h('span', { class: 'quiet' }, `${plural(schedules.length, 'schedule')}${after || next ? ' on this page' : ''}`),
    after && h('a', { href: hrefOf({ topic }) }, 'First page'),
    next && h('a', { href: hrefOf({ topic, after: next }) }, 'Next page'),
  );
}

/** @param {{page: State['page'], topic: string, after: string}} props */
function NoSchedules({ page, topic, after }) {
  if (typeof page !== 'object') return h(Remark, null, page ? h(Sentence, { text: page }) : 'Loading…');
  if (after) return h(Remark, null, 'There are no more schedules.');
  const command = `popq schedule set ${topic || 'TOPIC'} NAME BODY --cron '30 2 * * *' --zone Europe/Berlin`;
  return h(Remark, null, 'There are no schedules. Make one with ', h('code', null, command));
}

/** @param {{schedule: api.Schedule, onAnswer: (confirmed: boolean) => void}} props */
function DeleteDialog({ schedule: { topic, name }, onAnswer }) {
  return h(
    ConfirmDialog,
    { question: `Delete schedule ${name} of ${topic}?`, verb: 'Delete', onAnswer },
    h('p', null, 'It never runs again. The messages that it has sent stay.'),
  );
}
