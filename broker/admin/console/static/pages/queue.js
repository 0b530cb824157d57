import { change, get, getQueue, queuePath, url } from "../api.js";
import { chartCards } from "../chart.js";
import { connectionList } from "../connection-list.js";
import { attempt, attemptOnMessages, confirmed } from "../dialogs.js";
import { fill, h } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { messageBrowser } from "../message-browser.js";
import { poll } from "../poll.js";
import { diagnosis } from "../queue-status.js";
import { record } from "../samples.js";
import { changeButton, empty, facts, heading, sendLink } from "../widgets.js";

const EVERY = 2; // seconds

function summary(queue) {
  return [
    chartCards(record(queue.name, queue)),
    facts([
      ["Pending", count(queue.pending)],
      ["Delayed", count(queue.delayed)],
      ["Consumers", count(queue.consumers)],
      ["Oldest", queue.oldest_age === null ? "–" : duration(queue.oldest_age)],
      ["Retried", count(queue.totals.retried)],
      ["Dead-lettered", count(queue.totals.dead_lettered)],
    ]),
  ];
}

function totals(queue) {
  const counted = Object.entries(queue.totals).filter(([, total]) => total);
  return counted.map(([name, total]) => `${count(total)} ${name.replace("_", "-")}`).join(" · ") || "No messages yet";
}

export function queuePage(visit) {
  const { name } = visit;
  const [hint, notice] = [h("span"), h("div")];
  const [cards, controls] = [h("div", { class: "cards" }), h("div", { class: "actions" })];

  const figures = poll(visit.signal, EVERY, async (signal) => {
    const queue = await getQueue(name, signal);
    const absent = "There is no such queue now. An empty one that nobody uses is forgotten until its next message.";
    cards.hidden = !queue;
    fill(hint, queue && totals(queue));
    fill(notice, queue ? diagnosis(queue) : h("p", { class: "problem mild" }, absent));
    fill(cards, queue && summary(queue));
    fill(controls, queue && [
      h("a", { class: "button", href: url(queuePath(name, "export")), download: `${name}.jsonl` }, "Export"),
      changeButton(queue.paused ? "Resume" : "Pause", () => setPaused(!queue.paused)),
      changeButton("Purge", purge, "danger"),
      changeButton("Delete queue", remove, "danger"),
    ]);
  });
  const messages = messageBrowser(visit, name, figures.refresh);

  async function setPaused(paused) {
    await attempt(async () => {
      await change("POST", queuePath(name, paused ? "pause" : "resume"));
      return `${paused ? "Paused" : "Resumed"} ${name}`;
    });
    figures.refresh();
  }

  async function waiting(signal) {
    const { ready, delayed } = await get(queuePath(name), {}, signal);
    return plural(ready + delayed, "message");
  }

  async function purge() {
    const consequence = async (signal) => `Its ${await waiting(signal)}, ready or delayed, will be gone for good.`;
    if (!(await confirmed(`Purge ${name}?`, consequence, "Purge"))) return;
    await attemptOnMessages(queuePath(name, "purge"), {}, "Purged");
    figures.refresh();
    messages.refresh();
  }

  async function remove() {
    const consequence = async (signal) => `The queue and its ${await waiting(signal)} will be gone for good.`;
    if (!(await confirmed(`Delete ${name}?`, consequence, "Delete"))) return;
    await attempt(async () => {
      await change("DELETE", queuePath(name));
      visit.goTo("#/queues");
      return `Deleted ${name}`;
    });
  }

  return [
    heading(name, hint, sendLink(`/queue/${name}`), controls),
    figures.problem,
    notice,
    cards,
    h("h2", {}, "Consumers"),
    connectionList(visit, empty("No consumers", "Clients that subscribe to this queue appear here."), `/queue/${name}`),
    h("h2", {}, "Messages"),
    messages.element,
  ];
}
