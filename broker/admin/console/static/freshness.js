// Says how old the page's figures are, and warns when they are stale. It also keeps the page's clocks running.

import { NO_ANSWER } from "./api.js";
import { fill, h } from "./dom.js";
import { sentence, since } from "./format.js";
import { advanceClocks } from "./widgets.js";

const JUST_NOW = 3000; // ms

const sources = new Set();

function draw() {
  const now = Date.now();
  const all = [...sources];
  const oldest = Math.min(...all.filter((each) => each.dated && each.updated).map((each) => each.updated));
  const hasFigures = oldest < Infinity;
  const cause = all.find((each) => each.failure)?.failure ?? (all.some((each) => now > each.expected) && NO_ANSWER);
  const age = h("span", { "aria-live": "off" }, hasFigures && `These figures are ${since(oldest)} old. `);
  const warning = h("p", { class: "problem" }, sentence(cause || ""), ". ", age, "Trying again…");
  fill(document.querySelector("#age"), hasFigures && `Updated ${now - oldest < JUST_NOW ? "just now" : `${since(oldest)} ago`}`);
  fill(document.querySelector("#stale"), cause && warning);
  document.body.classList.toggle("stale", Boolean(cause));
}

/**
 * Returns a function by which a source of figures reports, until `leaving` aborts: when it was `updated`, by when
 * its next answer is `expected`, and any `failure`.
 */
export function track(leaving, dated) {
  const source = { dated, expected: Infinity };
  if (!leaving.aborted) sources.add(source);
  leaving.addEventListener("abort", () => {
    sources.delete(source);
    draw();
  });
  return (news) => {
    Object.assign(source, news);
    draw();
  };
}

setInterval(() => {
  if (document.hidden) return;
  draw();
  advanceClocks();
}, 1000);
