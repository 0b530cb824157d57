// Keeps part of a page up to date, and tells freshness.js how that is going.

import { fill, h } from "./dom.js";
import { sentence } from "./format.js";
import { track } from "./freshness.js";
import { ago, button } from "./widgets.js";

// One tab keeps the broker busy with a slow request for only a tenth of the time.
const REST_PER_WORK = 10;
const REST_AFTER_FAILURE = 2000; // ms
const GRACE = 4000; // ms by which an answer may be later than usual before the page is called stale
const FIGURES_EVERY = 2; // seconds

/**
 * Calls `load(signal)` now, and then every `seconds` (if not null) while the tab is visible, until `leaving`
 * aborts. Returns `refresh`, which starts again at once, and `problem`, an element that shows any refusal.
 * Unless `dated`, it has no say in how old the page is. If `lazy`, the first call waits for `refresh`.
 */
export function poll(leaving, seconds, load, { dated = true, lazy = false } = {}) {
  const problem = h("div", { role: "alert" });
  const report = track(leaving, dated);
  let running, timer, overdue;
  let durations = [0, 0]; // of the last two loads
  let restedAt = 0;

  async function refresh() {
    stop();
    if (leaving.aborted) return;
    const { signal } = (running = new AbortController());
    const started = Date.now();
    restedAt = Infinity;
    report({ expected: seconds ? started + GRACE + Math.max(...durations) : Infinity });
    let failure;
    try {
      await load(signal);
    } catch (error) {
      failure = error;
    }
    if (signal.aborted) return;
    const isRefusal = failure?.status >= 400 && failure.status < 500;
    fill(problem, isRefusal && h("p", { class: "problem" }, sentence(failure.message)));
    if (failure && !isRefusal) {
      report({ failure: failure.message });
      return rest(REST_AFTER_FAILURE);
    }
    report({ expected: Infinity, failure: null, updated: Date.now() });
    // One slow answer is a stall, after which the page must catch up at once. Two are slow work.
    durations = [durations[1], Date.now() - started];
    const pause = REST_PER_WORK * Math.min(...durations);
    restedAt = Date.now() + pause;
    if (seconds) rest(Math.max(seconds * 1000, pause));
  }

  function rest(ms) {
    timer = setTimeout(() => (document.hidden ? (overdue = true) : refresh()), ms);
  }

  function stop() {
    overdue = false;
    clearTimeout(timer);
    running?.abort();
  }

  leaving.addEventListener("abort", stop);
  document.addEventListener("visibilitychange", () => overdue && refresh(), { signal: leaving });
  if (!lazy) refresh();
  return { refresh, problem, isRested: () => Date.now() >= restedAt };
}

/**
 * For a list that is read from a queue's messages, and so need be read again only when its figures change.
 * Give those to `sync`. While the list is behind them, because it is slow to read or `isHeld()`, `notice` says so.
 */
export function follow(leaving, load, isHeld = () => false) {
  const notice = h("span", { class: "behind" });
  let latest, shown, readAt; // the first two are the figures, as text

  async function read(signal) {
    shown = latest;
    fill(notice);
    await load(signal);
    readAt = Date.now();
  }

  const { refresh, problem, isRested } = poll(leaving, null, read, { dated: false, lazy: true });

  /** With `atOnce`, it reads the list whatever the figures say. */
  function sync(queue, atOnce = false) {
    latest = JSON.stringify(queue && [queue.ready, queue.pending, queue.delayed, queue.totals]);
    if (atOnce || shown === undefined || (latest !== shown && isRested() && !isHeld())) {
      refresh();
    } else if (latest !== shown && readAt) {
      fill(notice, "Changed since this list was read, ", ago(readAt), " ago ", button("Update", refresh, "small"));
    }
  }

  return { refresh, problem, notice, sync };
}

/**
 * Polls the figures that such lists follow. Call `changed` when the user has made a change: it loads them at once,
 * and `load(signal, isChanged)` is told so.
 */
export function pollFigures(leaving, load) {
  let isChanged = false;
  const { refresh, problem } = poll(leaving, FIGURES_EVERY, async (signal) => {
    await load(signal, isChanged);
    if (!signal.aborted) isChanged = false;
  });

  function changed() {
    isChanged = true;
    refresh();
  }

  return { changed, problem };
}
