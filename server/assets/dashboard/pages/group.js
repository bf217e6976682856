// This page fetches what there is to know about one group, and acts on it.

import * as api from '../api.js';
import { ActionButton } from '../components/action-button.js';
import { focusCard } from '../components/card.js';
import { Charts } from '../components/charts.js';
import { DropAllDialog } from '../components/drop-dialogs.js';
import { Quoted, Remark, Sentence } from '../components/text.js';
import { diagnose } from '../diagnose.js';
import { plural } from '../format.js';
import { nameOf } from '../timeline.js';
import { Component, Fragment, h } from '../vendor/preact.module.js';
import { Barriers } from './group-barriers.js';
import { DEAD_LETTERS, DeadLetters, RedriveDialog } from './group-dead-letters.js';
import { Counts, DeepestKeys, Diagnosis, Settings, Totals } from './group-summary.js';
import { Workers } from './group-workers.js';

/**
 * @import { PageProps } from '../routes.js'
 * @import { Sample } from '../timeline.js'
 * @import { Redrive } from './group-dead-letters.js'
 * @typedef {object} State
 * @property {api.Group | string} [group] A string says why the group cannot be shown.
 * @property {api.Dead | string} [dead] A string says why the scan failed.
 * @property {Redrive | null} asking The dialog asks about this redrive.
 * @property {api.Stats | null} dropping The dialog asks whether to drop what these count.
 * @property {api.Barriers | string} [barriers] A string says why they cannot be shown.
 * @property {boolean} busy
 */

// The summary of dead letters is a scan, so it is asked for sparingly.
const SCANS_APART_MS = 5000;

const noScan = () => ({ of: '', endedAt: -Infinity, running: false });

/** @param {URLSearchParams} query */
export const groupName = (query) => ({ topic: query.get('topic') ?? '', group: query.get('group') ?? '' });

/** @extends {Component<PageProps, State>} */
export class GroupPage extends Component {
  /** @type {State} */
  state = { asking: null, dropping: null, busy: false };
  #scan = noScan();

  get #name() {
    return groupName(this.props.route.query);
  }

  componentDidMount() {
    this.props.poller.follow(this);
  }

  componentWillUnmount() {
    this.props.poller.unfollow(this);
  }

  /** @param {api.Overview} overview */
  async refresh({ groups }) {
    const { timeline } = this.props.poller;
    const name = this.#name;
    const [group, barriers] = await Promise.all([api.group(name).catch(api.refusal), api.barriers(name).catch(api.refusal)]);
    this.setState({ group, barriers });
    if (typeof group === 'string') return;
    // An overview that is cut short may leave this group out.
    if (!groups.some((stats) => nameOf(stats) === nameOf(name))) timeline.record(group.now_ms, [group.stats]);
    // The scan is not awaited, so that a long one does not hold up the counts.
    if (group.stats.may_read) void this.#scanDead(group.stats);
  }

  /** @param {api.Stats} stats */
  async #scanDead(stats) {
    const last = this.#scan;
    if (!stats.dead) {
      last.of = '';
      return this.setState({ dead: undefined });
    }
    const of = String(stats.dead);
    if (of === last.of || last.running || performance.now() - last.endedAt < SCANS_APART_MS) return;
    const mine = (this.#scan = { of, endedAt: Infinity, running: true });
    let dead;
    try {
      dead = await api.dead(this.#name);
    } catch (error) {
      if (!(error instanceof api.ApiError)) throw error;
      dead = error.message;
      mine.of = '';
    }
    Object.assign(mine, { endedAt: performance.now(), running: false });
    if (this.#scan === mine) this.setState({ dead });
  }

  /** @param {() => Promise<string>} action It says what it did. */
  async #act(action) {
    if (this.state.busy) return;
    this.setState({ busy: true });
    await this.props.act(action);
    this.setState({ busy: false });
  }

  /** @param {boolean} paused */
  #setPaused = (paused) => {
    const name = this.#name;
    return this.#act(() => api.pause(name, paused).then(() => `${paused ? 'Paused' : 'Resumed'} ${name.topic} / ${name.group}.`));
  };

  #retryNow = () => this.#act(() => api.retryNow(this.#name).then(() => 'Messages in backoff are ready again.'));

  /** @param {Redrive} redrive */
  #ask = (redrive) => {
    if (!this.state.busy) this.setState({ asking: redrive });
  };

  /**
   * @param {Redrive} redrive
   * @param {boolean} confirmed
   */
  async #answer(redrive, confirmed) {
    // A dialog reports its closing a moment late, when the next one may be open.
    if (this.state.asking === redrive) this.setState({ asking: null });
    if (!confirmed) return;
    // The button that has the focus is about to go.
    focusCard(DEAD_LETTERS);
    await this.#act(async () => {
      const { redriven, complete } = await api.redrive(this.#name, redrive.error, redrive.as_of);
      // As many may die again at once, which leaves the count the same.
      this.#scan = noScan();
      return `Redrove ${plural(redriven, 'dead letter')}.${complete ? '' : ' More may be left: redrive again for those.'}`;
    });
  }

  /** @param {api.Stats} stats */
  #askToDrop = (stats) => {
    if (!this.state.busy) this.setState({ dropping: { ...stats } });
  };

  /**
   * @param {api.Stats} stats
   * @param {boolean} confirmed
   */
  async #answerDrop(stats, confirmed) {
    if (this.state.dropping === stats) this.setState({ dropping: null });
    if (confirmed) await this.#act(async () => `Dropped ${plural(await api.dropAll(this.#name), 'message')}.`);
  }

  render() {
    const { group, dead, barriers, asking, dropping, busy } = this.state;
    const name = this.#name;
    const isShown = typeof group === 'object';
    return h(
      Fragment,
      null,
      h(
        'div',
        { class: 'heading' },
        h('h1', null, h(Quoted, { text: name.topic }), h('span', { class: 'quiet' }, ' / '), h(Quoted, { text: name.group })),
        isShown && h(Actions, { stats: group.stats, busy, onRetry: this.#retryNow, onPause: this.#setPaused, onDrop: this.#askToDrop }),
      ),
      isShown
        ? h(Sections, { group, dead, barriers, busy, samples: this.props.poller.timeline.of(group.stats), onRedrive: this.#ask })
        : h('div', { class: 'card' }, h(Remark, null, group ? h(Sentence, { text: group }) : 'Loading…')),
      asking && h(RedriveDialog, { key: asking, name, redrive: asking, onAnswer: (confirmed) => this.#answer(asking, confirmed) }),
      dropping && h(DropAllDialog, { key: dropping, stats: dropping, onAnswer: (confirmed) => this.#answerDrop(dropping, confirmed) }),
    );
  }
}

/** @param {{stats: api.Stats, busy: boolean, onRetry: () => void, onPause: (paused: boolean) => void, onDrop: (stats: api.Stats) => void}} props */
function Actions({ stats, busy, onRetry, onPause, onDrop }) {
  if (!stats.may_manage) return h('p', { class: 'quiet' }, `This token may ${stats.may_read ? 'look' : 'monitor'}, but not manage.`);
  return h(
    'div',
    { class: 'actions' },
    h(ActionButton, { busy, onClick: () => onDrop(stats) }, 'Drop all unfinished'),
    h(ActionButton, { busy, onClick: onRetry }, 'Retry now'),
    h(ActionButton, { busy, onClick: () => onPause(!stats.paused) }, stats.paused ? 'Resume' : 'Pause'),
  );
}

/** @param {{group: api.Group, dead: State['dead'], barriers: State['barriers'], samples: Sample[], busy: boolean, onRedrive: (redrive: Redrive) => void}} props */
function Sections({ group, dead, barriers, samples, busy, onRedrive }) {
  const { stats, settings, workers } = group;
  return h(
    Fragment,
    null,
    h(Diagnosis, { findings: diagnose(stats, samples, workers) }),
    h(Counts, { stats }),
    h(Charts, { samples }),
    h(Workers, { group }),
    typeof barriers === 'object' && h(Barriers, { topic: stats.topic, page: barriers }),
    h(DeadLetters, { group, dead, busy, onRedrive }),
    h('div', { class: 'columns thirds' }, h(DeepestKeys, { group }), h(Settings, { settings }), h(Totals, { stats })),
  );
}
