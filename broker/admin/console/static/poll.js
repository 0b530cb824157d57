// Keeps part of a page up to date.

import { fill, h } from "./dom.js";
import { sentence } from "./format.js";

// However slow a request is, one tab keeps the broker busy with it for only a tenth of the time.
const REST_PER_WORK = 10;
const LONGEST_REST_AFTER_FAILURE = 5000; // ms

/**
 * Calls `load(signal)` now, and then every `seconds` (if not null) while the tab is visible, until `leaving`
 * aborts. Returns `refresh`, which starts again at once, and `problem`, an element that shows any failure.
 */
export function poll(leaving, seconds, load) {
  const problem = h("div", { role: "alert" });
  let running, timer, overdue;

  async function refresh() {
    stop();
    if (leaving.aborted) return;
    const { signal } = (running = new AbortController());
    const started = performance.now();
    let failure;
    try {
      await load(signal);
    } catch (error) {
      failure = error;
    }
    if (signal.aborted) return;
    const transient = failure && !(failure.status >= 400 && failure.status < 500);
    fill(problem, failure && h("p", { class: "problem" }, sentence(failure.message), transient && ". Trying again…"));
    if (transient) rest(Math.min((seconds ?? Infinity) * 1000, LONGEST_REST_AFTER_FAILURE));
    else if (seconds) rest(Math.max(seconds * 1000, (performance.now() - started) * REST_PER_WORK));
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
  refresh();
  return { refresh, problem };
}
