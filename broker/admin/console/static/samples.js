// The last few minutes of each listed queue, for its sparklines: the broker's trend, and then what this tab has seen.

import { get } from "./api.js";

const KEPT_FOR = 5 * 60 * 1000; // ms
const MOST_SERIES = 500;
const LONGEST_UNWATCHED = 20_000; // ms without a record, after which the broker is asked what has happened

const series = new Map(); // the least recently recorded comes first
let recordedAt = -Infinity;

/** Turns the present figures of a queue or of the overview into a point like those of a trend. */
export function pointOf({ ready, pending, oldest_age, enqueue_rate, ack_rate }, time) {
  return { time, seconds: 0, ready, pending, oldest_age, enqueue_rate, ack_rate, peak_enqueue_rate: enqueue_rate, peak_ack_rate: ack_rate };
}

function keep(address, points) {
  series.delete(address);
  series.set(address, points.filter((point) => point.time > Date.now() - KEPT_FOR));
  if (series.size > MOST_SERIES) series.delete(series.keys().next().value);
}

/** Puts the broker's points in place of what this tab has from before `asked`. */
async function catchUp(asked) {
  const { items } = await get("trends", { since: `${KEPT_FOR}ms`, limit: MOST_SERIES / 2 });
  for (const { address, until, points } of items) {
    const shifted = points.map((point) => ({ ...point, time: point.time - until + asked }));
    keep(address, [...shifted, ...samplesOf(address).filter((point) => point.time >= asked)]);
  }
}

/** Notes the present figures of some queues. If the broker is asked for their past, `redraw` is called when that has come. */
export function record(queues, redraw) {
  const now = Date.now();
  // If that fails, the sparklines just start from now. The page's own requests report a broker that is away.
  if (now - recordedAt > LONGEST_UNWATCHED) catchUp(now).then(redraw, () => {});
  recordedAt = now;
  for (const queue of queues) keep(queue.address, [...samplesOf(queue.address), pointOf(queue, now)]);
}

/** Returns a queue's points, oldest first. */
export function samplesOf(address) {
  return series.get(address) ?? [];
}
