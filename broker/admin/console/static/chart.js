// Line charts of a trend's points. They start from zero and stretch to fit their box.

import { kindOf } from "./addresses.js";
import { get, queuePath } from "./api.js";
import { fill, h, svg } from "./dom.js";
import { count, duration, moment, rate } from "./format.js";
import { poll } from "./poll.js";
import { pointOf } from "./samples.js";

const SIDE = 100;
const HEADROOM = 1.1;
const EVERY = 10; // seconds, which is how often the broker takes a sample
const MINUTE = 60_000; // ms
const EDGE = 7; // A label of the time axis that is within so many hundredths of an end would be cut off.

// Each span has its label, and the minutes between the marks of its time axis.
const SPANS = new Map([
  ["15m", ["15 min", 5]],
  ["1h", ["1 h", 15]],
  ["6h", ["6 h", 120]],
  ["24h", ["24 h", 360]],
  ["48h", ["48 h", 720]],
]);
const [DEFAULT_SPAN] = SPANS.keys();
const CLOCK = { hour: "2-digit", minute: "2-digit", hourCycle: "h23" };
const [TIME, DAY_AND_TIME] = [CLOCK, { weekday: "short", ...CLOCK }].map((parts) => new Intl.DateTimeFormat(undefined, parts));

// A series is drawn as a line through `field`, above an area that reaches its `peak`. Its `name` gives its colour.
const READY = { name: "ready", label: "Ready", field: "ready", peak: "ready" };
const PENDING = { name: "pending", label: "Pending", field: "pending", peak: "pending" };
const OLDEST = { name: "oldest", label: "Oldest", field: "oldest_age", peak: "oldest_age" };
export const DEPTH = [READY, PENDING];
export const RATES = [
  { name: "enqueued", label: "In / s", field: "enqueue_rate", peak: "peak_enqueue_rate" },
  { name: "acked", label: "Acked / s", field: "ack_rate", peak: "peak_ack_rate" },
];

const QUEUE_CHARTS = [
  { title: "Depth", series: DEPTH, format: count },
  { title: "Rates", series: RATES, format: rate },
  { title: "Age of the next message", series: [OLDEST], format: (seconds) => (seconds ? duration(seconds) : "–") },
];
// Nothing is acknowledged at a stream or a topic, and a topic has no depth.
const INTAKE = { title: "Rate", series: [RATES[0]], format: rate };
const CHARTS_BY_KIND = { stream: [{ title: "Length", series: [{ ...READY, label: "Length" }], format: count }, INTAKE], topic: [INTAKE] };

function peakOf(points, series) {
  return Math.max(0, ...points.flatMap((point) => series.map(({ peak }) => point[peak] ?? 0)));
}

/** Splits points into the runs that are joined by a line. A time in which no sample was taken stays a gap. */
function runsOf(points, step) {
  const runs = [];
  points.forEach((point, index) => {
    const isJoined = index > 0 && point.time - points[index - 1].time <= 1000 * (step + point.seconds);
    if (isJoined) runs.at(-1).push(point);
    else runs.push([point]);
  });
  return runs;
}

const placeIn = ({ since, until }, time) => Math.max(0, (SIDE * (time - since)) / (until - since || 1));

function plot(trend, series, ...guides) {
  const top = peakOf(trend.points, series) * HEADROOM;
  const x = ({ time }) => placeIn(trend, time).toFixed(2);
  const through = (run, field) => run.map((point) => `${x(point)},${(SIDE - (SIDE * point[field]) / (top || 1)).toFixed(1)}`).join(" ");
  const draw = ({ name, field, peak }) =>
    svg(
      "g",
      { class: top ? name : "idle" },
      runsOf(trend.points.filter((point) => point[field] != null), trend.step).map((run) => [
        svg("polygon", { points: `${x(run[0])},${SIDE} ${through(run, peak)} ${x(run.at(-1))},${SIDE}` }),
        // The first point comes twice, so that a lone one shows as a dot.
        svg("polyline", { points: through([run[0], ...run], field) }),
      ]),
    );
  const box = { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" };
  return svg("svg", { class: "chart", "aria-hidden": "true", ...box }, guides, series.toReversed().map(draw));
}

/** A small chart with no axis, of the points that samples.js gives. */
export function sparkline(points, series) {
  const [since, until] = [points[0]?.time, points.at(-1)?.time];
  return plot({ points, since, until, step: Infinity }, series);
}

/** Returns the round local times within a trend that are so many minutes apart. */
function marksOf(trend, minutes) {
  const marks = [];
  const day = new Date(trend.since);
  for (let minute = 0; ; minute += minutes) {
    const time = new Date(day.getFullYear(), day.getMonth(), day.getDate(), 0, minute).getTime();
    if (time > trend.until) return marks;
    if (time >= trend.since) marks.push(time);
  }
}

function timeAxis(trend, marks) {
  const format = trend.until - trend.since > 12 * 60 * MINUTE ? DAY_AND_TIME : TIME;
  const label = (time) => svg("text", { x: `${placeIn(trend, time).toFixed(1)}%`, y: 13 }, format.format(time));
  const fits = (time) => Math.abs(placeIn(trend, time) - SIDE / 2) < SIDE / 2 - EDGE;
  return svg("svg", { class: "axis" }, marks.filter(fits).map(label));
}

/** A chart under the values of one point, which is the one that is `pointed` at, or else the latest. */
function card({ title, series, format }, trend, marks, pointed) {
  const point = pointed ?? trend.points.findLast((each) => each[series[0].field] !== undefined) ?? {};
  const reading = ({ name, label, field }) =>
    h("div", { class: "reading" }, h("span", { class: `key ${name}` }, label), h("strong", {}, point[field] == null ? "–" : format(point[field])));
  const guide = (time, kind) => {
    const x = placeIn(trend, time).toFixed(1);
    return svg("line", { class: kind, x1: x, x2: x, y1: 0, y2: SIDE });
  };
  const peak = peakOf(trend.points, series);
  return h(
    "figure",
    { class: "card", "aria-label": title },
    h("figcaption", {}, series.map(reading), h("small", {}, peak > 0 && `peak ${format(peak)}`)),
    plot(trend, series, marks.map((time) => guide(time, "mark")), pointed && guide(pointed.time, "pointer")),
    timeAxis(trend, marks),
  );
}

/**
 * The charts of a destination, or with no `address` of all queues, and the choice of their span. `show` takes the
 * present figures, with which the charts end, and any other cards that are to stand with them.
 */
export function trendCharts(visit, address) {
  const [cards, note] = [h("div", { class: "cards" }), h("small")];
  const charts = CHARTS_BY_KIND[kindOf(address)] ?? QUEUE_CHARTS;
  let span = SPANS.has(visit.recall("span")) ? visit.recall("span") : DEFAULT_SPAN;
  let stored, present, others, pointedAt; // The last is a share of the charts' width.

  /** Returns the stored trend, carried on to now. Its times are the broker's, whatever this machine's clock says. */
  function upToNow() {
    const passed = Date.now() - stored.readAt;
    const until = stored.until + passed;
    const latest = { ...pointOf(present, until), seconds: EVERY + passed / 1000 };
    return { ...stored, since: stored.since + passed, until, points: [...stored.points, latest] };
  }

  function draw() {
    if (!present) return fill(cards);
    const trend = stored ? upToNow() : { since: Date.now() - 1, until: Date.now(), points: [pointOf(present, Date.now())] };
    const distance = (point) => Math.abs(placeIn(trend, point.time) - SIDE * pointedAt);
    const pointed = pointedAt == null ? null : trend.points.reduce((best, each) => (distance(each) < distance(best) ? each : best));
    const marks = stored ? marksOf(trend, SPANS.get(stored.span)[1]) : [];
    fill(cards, charts.map((chart) => card(chart, trend, marks, pointed)), others);
    fill(note, pointed ? `At ${moment(pointed.time)}` : stored?.is_partial && "Some samples lack figures, since busier destinations took the room.");
  }

  async function load(signal) {
    const asked = span;
    const trend = await get(address ? queuePath(address, "trend") : "trend", { since: asked }, signal);
    stored = { ...trend, span: asked, readAt: Date.now() };
    draw();
  }

  // A user who may see only a share of a queue is refused its trend, and then the charts have only the present.
  const { refresh } = poll(visit.signal, EVERY, load, { dated: false });

  function choose({ target }) {
    span = target.value;
    visit.remember({ span: span === DEFAULT_SPAN ? null : span });
    refresh();
  }

  function point({ type, target, clientX }) {
    const box = type === "pointermove" && target.closest("figure")?.getBoundingClientRect();
    if (!box && pointedAt == null) return;
    pointedAt = box ? (clientX - box.left) / box.width : null;
    draw();
  }

  for (const type of ["pointermove", "pointerleave"]) cards.addEventListener(type, point);
  const choice = ([value, [label]]) => h("label", {}, h("input", { type: "radio", name: "span", value, checked: value === span }), label);
  const choices = h("div", { class: "segments", role: "radiogroup", "aria-label": "Span of the charts", onchange: choose }, [...SPANS].map(choice));
  return {
    element: h("section", { class: "trends" }, h("div", { class: "span" }, choices, note), cards),
    show(figures, ...otherCards) {
      [present, others] = [figures, otherCards];
      draw();
    },
  };
}
