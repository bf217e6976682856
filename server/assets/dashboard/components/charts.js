// The charts draw a timeline's samples.

import { compact, count, duration, rate } from '../format.js';
import { KEPT_MS, perSecond } from '../timeline.js';
import { Component, h } from '../vendor/preact.module.js';
import { Card } from './card.js';

/**
 * @import { Counter, Sample } from '../timeline.js'
 * @typedef {{name: string, kind: string, values: (number | null)[]}} Line
 * @typedef {{samples: Sample[]}} Props
 * @typedef {{pointer: number | null}} State
 */

const SPARK_MS = 30_000;
const [WIDTH, HEIGHT] = [600, 100];
const PLOT_AREA = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: 'none' };

/**
 * The two charts share `pointer`, which is the pointer's place on the time axis of either.
 * @extends {Component<Props, State>}
 */
export class Charts extends Component {
  /** @type {State} */
  state = { pointer: null };

  /** @param {number | null} pointer */
  #point = (pointer) => this.setState({ pointer });

  render() {
    const { samples } = this.props;
    /** @param {Counter} counter */
    const rates = (counter) => samples.map((_, index) => perSecond(samples, counter, index));
    const flow = [
      { name: 'Sent', kind: 'first', values: rates('sent') },
      { name: 'Acked', kind: 'second', values: rates('acked') },
      { name: 'Failed', kind: 'third', values: rates('failed') },
    ];
    const depth = [
      { name: 'Waiting', kind: 'first', values: samples.map((sample) => sample.backlog) },
      { name: 'In flight', kind: 'second', values: samples.map((sample) => sample.in_flight) },
    ];
    const shared = { samples, pointer: this.state.pointer, onPoint: this.#point };
    return h(
      'div',
      { class: 'columns' },
      h(Chart, { ...shared, title: 'Messages a second', lines: flow, format: rate }),
      h(Chart, { ...shared, title: 'Backlog', lines: depth, format: count }),
    );
  }
}

/** @param {Props} props */
export function Sparkline({ samples }) {
  const shown = samples.filter(({ at }) => samples[samples.length - 1].at - at <= SPARK_MS);
  const values = shown.map((sample) => sample.backlog);
  const top = Math.max(4, ...values) * 1.1;
  return h(
    'svg',
    { ...PLOT_AREA, class: 'spark', 'aria-hidden': 'true' },
    h(Trace, { samples: shown, xs: axis(shown).xs, kind: 'first', values, top, filled: true }),
  );
}

/**
 * @param {object} props
 * @param {string} props.title
 * @param {Sample[]} props.samples
 * @param {Line[]} props.lines
 * @param {(value: number) => string} props.format
 * @param {number | null} props.pointer
 * @param {(pointer: number | null) => void} props.onPoint
 */
function Chart({ title, samples, lines, format, pointer, onPoint }) {
  const { ms, end, xs } = axis(samples);
  const top = ceiling(Math.max(0, ...lines.flatMap(({ values }) => values.map((value) => value ?? 0))));
  const pointed = xs.findIndex((x) => pointer !== null && x >= pointer);
  const legend = lines.map(({ name, kind, values }) => {
    const value = values.at(pointed) ?? null;
    return h('li', { key: name, class: kind }, `${name} `, h('b', null, value === null ? '–' : format(value)));
  });
  /** @param {PointerEvent} event */
  const onPointerMove = (event) => {
    const { left, width } = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
    onPoint((WIDTH * (event.clientX - left)) / width);
  };
  const label = `${title} in the last ${duration(ms)}, on a scale up to ${count(top)}`;
  const ago = pointed < 0 ? 0 : end - samples[pointed].at;
  return h(
    Card,
    { title, aside: h('ul', { class: 'legend' }, legend) },
    h(
      'div',
      { class: 'plot' },
      h('div', { class: 'scale', 'aria-hidden': 'true' }, [top, top / 2, 0].map((n) => h('span', null, compact(n)))),
      h(
        'svg',
        { ...PLOT_AREA, role: 'img', 'aria-label': label, onPointerMove, onPointerLeave: () => onPoint(null) },
        h('path', { class: 'grid', d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${WIDTH}`).join('') }),
        lines.map(({ name, kind, values }, index) => h(Trace, { key: name, samples, xs, kind, values, top, filled: index === 0 })),
        pointed >= 0 && h('path', { class: 'cursor', d: `M${xs[pointed]},0V${HEIGHT}` }),
      ),
      h(
        'div',
        { class: 'times', 'aria-hidden': 'true' },
        h('span', null, `${duration(ms)} ago`),
        ago > 0 && h('b', null, `values of ${duration(ago)} ago`),
        h('span', null, 'now'),
      ),
    ),
  );
}

/** @param {{samples: Sample[], xs: number[], kind: string, values: Line['values'], top: number, filled: boolean}} props */
function Trace({ samples, xs, kind, values, top, filled }) {
  /** @type {[string, string][][]} */
  const runs = [];
  for (const [index, value] of values.entries()) {
    if (value === null) continue;
    if (!samples[index].span || typeof values[index - 1] !== 'number') runs.push([]);
    runs[runs.length - 1].push([xs[index].toFixed(1), (HEIGHT * (1 - value / top)).toFixed(1)]);
  }
  const strokes = runs.map((run) => `M${run.join('L')}h0`);
  const areas = runs.map((run, index) => `${strokes[index]}V${HEIGHT}H${run[0][0]}Z`);
  return h(
    'g',
    { class: kind },
    filled && h('path', { class: 'area', d: areas.join('') }),
    h('path', { class: 'line', d: strokes.join('') }),
  );
}

/**
 * The time axis grows in steps, so that a page just opened is not mostly blank.
 * @param {Sample[]} samples
 */
function axis(samples) {
  const end = samples.at(-1)?.at ?? 0;
  const ms = [30_000, 60_000, 120_000].find((step) => end - (samples[0]?.at ?? 0) <= step) ?? KEPT_MS;
  return { ms, end, xs: samples.map(({ at }) => WIDTH * (1 - (end - at) / ms)) };
}

/**
 * A scale ends at a round number whose half is round too.
 * @param {number} most
 */
function ceiling(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(2, most)));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= Math.max(2, most)) ?? 10);
}
