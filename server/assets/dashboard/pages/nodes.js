// This page lists the cluster's nodes.

import * as api from '../api.js';
import { Badge } from '../components/badge.js';
import { Card } from '../components/card.js';
import { Table } from '../components/table.js';
import { Quoted, Remark, Sentence } from '../components/text.js';
import { count, plural, sentence } from '../format.js';
import { Component, Fragment, h } from '../vendor/preact.module.js';

/**
 * @import { Column } from '../components/table.js'
 * @import { Poller } from '../poller.js'
 * @typedef {{poller: Poller, overview: api.Overview | null}} Props
 * @typedef {object} State
 * @property {{nodes: api.ClusterNode[]} | string} [cluster] A string says why the nodes cannot be shown.
 */

/** @type {Record<string, string>} */
const ROLE_LEVELS = { leader: 'ok', unreachable: 'stuck' };

/** @extends {Component<Props, State>} */
export class NodesPage extends Component {
  componentDidMount() {
    this.props.poller.follow(this);
  }

  componentWillUnmount() {
    this.props.poller.unfollow(this);
  }

  async refresh() {
    this.setState({ cluster: await api.nodes().catch(api.refusal) });
  }

  refreshLeaderless() {
    return this.refresh();
  }

  render() {
    const { overview } = this.props;
    const { cluster } = this.state;
    const nodes = typeof cluster === 'object' ? cluster.nodes : [];
    const lost = nodes.filter(({ role }) => role === 'unreachable').length;
    const title = lost ? `${plural(lost, 'node is', 'nodes are')} out of reach` : 'Nodes';
    const version = overview && h('p', { class: 'quiet' }, `This broker runs popq ${overview.version}`);
    return h(
      Fragment,
      null,
      h('div', { class: 'heading' }, h('div', null, h('h1', null, title), version)),
      h(Card, { title: 'Cluster' }, nodes.length ? h(NodeTable, { nodes }) : h(NoNodes, { cluster })),
    );
  }
}

/** @param {State} props */
function NoNodes({ cluster }) {
  if (typeof cluster === 'string') return h(Remark, null, h(Sentence, { text: cluster }));
  return h(Remark, null, cluster ? 'This broker is a single node, and part of no cluster.' : 'Loading…');
}

/** @param {{nodes: api.ClusterNode[]}} props */
function NodeTable({ nodes }) {
  /** @type {Column<api.ClusterNode>[]} */
  const columns = [
    { name: 'Node', kind: 'status', cell: ({ node }) => h('b', null, node) },
    { name: 'Role', kind: 'status', cell: ({ role }) => h(Badge, { level: ROLE_LEVELS[role] ?? 'note' }, sentence(role).slice(0, -1)) },
    { name: 'Address', kind: 'wide', cell: ({ addr }) => h('span', { class: 'id' }, h(Quoted, { text: addr })) },
    { name: 'Commits behind', kind: 'number', cell: ({ lag }) => (lag === null ? '–' : count(lag)) },
  ];
  return h(Table, { columns, rows: nodes, keyOf: ({ node }) => String(node) });
}
