import { get, getQueue } from "../api.js";
import { fill, h } from "../dom.js";
import { plural } from "../format.js";
import { messageBrowser } from "../message-browser.js";
import { poll } from "../poll.js";
import { badge, empty, heading } from "../widgets.js";

const USUAL_NAMES = "ActiveMQ.DLQ*";
const PAGE_SIZE = 1000;
const MOST_OPEN_AT_FIRST = 3;

async function* deadLetterQueues(glob, signal) {
  let after = "";
  do {
    const page = await get("queues", { glob, after, limit: PAGE_SIZE }, signal);
    yield* page.items.filter((queue) => queue.dead_letters && queue.ready);
    after = page.next;
  } while (after);
}

function section(visit, queue, open) {
  const size = h("span");
  const showSize = (ready) => fill(size, badge(plural(ready, "message"), ready ? "bad" : ""));
  const element = h("details", { class: "group", open }, h("summary", {}, h("h2", {}, queue.name, size)));

  function browse() {
    const recount = poll(visit.signal, null, async (signal) => {
      showSize((await getQueue(queue.name, signal))?.ready ?? 0);
    });
    element.append(recount.problem, messageBrowser(visit, queue.name, recount.refresh, ["ready"]).element);
  }

  element.addEventListener("toggle", browse, { once: true });
  showSize(queue.ready);
  return element;
}

export function deadLettersPage(visit) {
  const [sections, notice] = [h("div"), h("div", { class: "card" }, empty("Looking through the queues…"))];
  const shown = new Set();
  const { problem } = poll(visit.signal, null, async (signal) => {
    // A policy can make any queue a dead-letter queue. The usual one need not wait for that search.
    for (const glob of [USUAL_NAMES, "*"]) {
      for await (const queue of deadLetterQueues(glob, signal)) {
        if (!shown.has(queue.name)) sections.append(section(visit, queue, shown.size < MOST_OPEN_AT_FIRST));
        shown.add(queue.name);
      }
    }
    fill(notice, !shown.size && empty("No dead letters", "A message comes here when it has failed too often."));
  });
  const hint = "Messages that could not be delivered. Retry sends one back to where it came from.";
  return [heading("Dead letters", hint), problem, sections, notice];
}
