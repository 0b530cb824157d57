// The figures that this tab has seen lately. The broker keeps no history, so charts start empty.

const KEPT_FOR = 5 * 60 * 1000; // ms
const MOST_SERIES = 500;

const series = new Map(); // the least recently recorded comes first

export const WHOLE_BROKER = Symbol("whole broker");

/** Notes the figures of a queue or of the overview, and returns all its samples, oldest first. */
export function record(key, figures) {
  const time = Date.now();
  const samples = (series.get(key) ?? []).filter((sample) => sample.time > time - KEPT_FOR);
  samples.push({ time, ready: figures.ready, enqueued: figures.enqueue_rate, acked: figures.ack_rate });
  series.delete(key);
  series.set(key, samples);
  if (series.size > MOST_SERIES) series.delete(series.keys().next().value);
  return samples;
}

export function samplesOf(key) {
  return series.get(key) ?? [];
}
