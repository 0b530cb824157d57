// Shows a destination's messages as they pass. It asks nothing of the broker until the user starts it.

import { linkTo } from "./addresses.js";
import { get } from "./api.js";
import { fill, h } from "./dom.js";
import { count, exactMoment, plural } from "./format.js";
import { messageList } from "./message.js";
import { poll } from "./poll.js";
import { empty } from "./widgets.js";

const MOST_KEPT = 100; // messages, each with at most 4 KiB of its body
const EVERY = 0.5; // seconds
const SAMPLED = "Sampled: some messages are left out, since they came too fast or this tab was not asking for them.";

/** Gives a passing message the fields that a list of stored ones reads. A dead letter was sent long before it arrives. */
const asListed = (item) => ({ ...item, sent: Number(item.headers.timestamp) || item.time, enqueued: item.time, truncated: item.is_cut });

/** Returns the panel's element. */
export function liveView(visit, address) {
  const describe = ({ time, destination, event }) => [
    h("span", {}, exactMoment(time)),
    destination !== address && h("span", {}, "To ", linkTo(destination, destination)),
    event === "arrived" && h("span", {}, "Moved or dead-lettered here"),
  ];
  const list = messageList({ actionsOn: () => null, describe, keyOf: (message) => message.number });
  const [status, warning, problem] = [h("small"), h("div", { role: "status" }), h("div")];
  const selector = h("input", { type: "search", "aria-label": "Watch only", placeholder: "Selector, such as region = 'eu'", spellcheck: "false" });
  const toggle = h("button", { type: "button", onclick: () => (watching ? pause() : start()) });
  let watching = null; // While the view runs, aborting this ends its requests.
  let [kept, seen, chosen, lastLoss] = [[], 0, null, null]; // The last is `seen` as it was when messages were last left out.

  function draw() {
    const hasBegun = chosen !== null;
    toggle.textContent = watching ? "Pause watching" : hasBegun ? "Resume watching" : "Watch";
    list.element.hidden = !watching && !kept.length;
    list.show(kept, empty("Waiting for messages…", chosen && "Only those that fit the selector are shown."));
    const tally = seen > kept.length ? `The latest ${kept.length} of ${count(seen)} seen` : `${plural(seen, "message")} seen`;
    const state = watching ? "Watching" : "Paused, so what passes now is not shown";
    fill(status, hasBegun ? `${state}. ${tally}.` : "See messages as they arrive. Watching takes none of them.");
    // The warning stays for as long as the list has a message from the time of the loss.
    fill(warning, lastLoss !== null && seen - lastLoss < MOST_KEPT && h("p", { class: "problem mild" }, SAMPLED));
  }

  function accept({ items, is_sampled }) {
    const fresh = items.map((item) => ({ ...asListed(item), number: ++seen }));
    kept = [...fresh.reverse(), ...kept].slice(0, MOST_KEPT);
    if (is_sampled) lastLoss = seen;
  }

  function pause() {
    watching?.abort();
    watching = null;
    draw();
  }

  function start() {
    watching?.abort();
    watching = new AbortController();
    const typed = selector.value.trim();
    let after;

    async function load(signal) {
      try {
        const answer = await get("tail", { destination: address, selector: typed, after, wait: 0 }, signal);
        if (typed !== chosen) [kept, seen, chosen, lastLoss] = [[], 0, typed, null];
        after = answer.next;
        accept(answer);
        draw();
      } catch (error) {
        // `poll` shows a refusal only if it has not been stopped, so the pause comes afterwards.
        if (error.status >= 400 && error.status < 500) setTimeout(() => signal.aborted || pause());
        throw error;
      }
    }

    problem.replaceChildren(poll(watching.signal, EVERY, load, { dated: false }).problem);
  }

  function submit(event) {
    event.preventDefault();
    start();
  }

  visit.signal.addEventListener("abort", pause);
  // An open message would be pushed away by newer ones, and then dropped.
  list.element.addEventListener("toggle", ({ target }) => target.open && pause(), { capture: true });
  draw();
  const form = h("form", { class: "toolbar", onsubmit: submit }, selector, toggle, status);
  return h("section", { class: "live" }, h("h2", {}, "Live"), form, problem, warning, list.element);
}
