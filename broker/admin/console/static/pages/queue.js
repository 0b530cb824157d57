// The page of a queue, a durable subscription or a stream's group.

import { kindOf, labelOf, linkTo, literalGlob, pageOf } from "../addresses.js";
import { get, getQueue, queuePath } from "../api.js";
import { auditPanel } from "../audit.js";
import { trendCharts } from "../chart.js";
import { connectionList } from "../connection-list.js";
import { fill, h } from "../dom.js";
import { count, duration } from "../format.js";
import { importFile } from "../importing.js";
import { liveView } from "../live.js";
import { messageBrowser } from "../message-browser.js";
import { holderLink } from "../message.js";
import { pollFigures } from "../poll.js";
import { deleteWhole, exportLink, purge, release, rewind, setPaused } from "../queue-changes.js";
import { absence, diagnosis } from "../queue-status.js";
import { rulesPanel } from "../rules.js";
import { unlessAdmin, unlessManaged } from "../session.js";
import { actions, column, numeric, table } from "../table.js";
import { changeButton, empty, facts, heading, sendLink } from "../widgets.js";

const SHARE = "You see only the dead letters from what you manage.";
const MOST_HOLDERS = 10; // those that have held theirs longest

function summary(queue) {
  const share = h("small", {}, ` ${Math.round((100 * queue.paged) / (queue.ready + queue.pending + queue.delayed))}%`);
  return facts([
    ["Pending", count(queue.pending)],
    ["Delayed", count(queue.delayed)],
    ["Consumers", count(queue.consumers)],
    ["Oldest", queue.oldest_age === null ? "–" : duration(queue.oldest_age)],
    ["Paged out", [count(queue.paged), queue.paged > 0 && share]],
    ["Dead-lettered", count(queue.totals.dead_lettered + queue.totals.expired_to_dead_letters)],
  ]);
}

function totals(queue) {
  const counted = Object.entries(queue.totals).filter(([, total]) => total);
  return counted.map(([name, total]) => `${count(total)} ${name.replaceAll("_", "-")}`).join(" · ") || "Nothing delivered yet";
}

function holderTable(address, changed, refusal) {
  const who = (holder) => [h("div", {}, holderLink(holder)), h("small", {}, holder.client_id && holder.peer)];
  const columns = [
    column("Held by", who, "wide"),
    numeric("Messages", (holder) => holder.count),
    numeric("Longest for", (holder) => holder.seconds, duration),
    actions((holder) => changeButton("Release", refusal(), () => release(address, holder).then(changed), "small")),
  ];
  return table(columns, (holder) => holder.connection || holder);
}

/** Says what a durable subscription collects. */
async function subscribedTo(address, signal) {
  const [durable] = (await get("durables", { glob: literalGlob(address) }, signal)).items;
  return durable && [
    "A durable subscription to ",
    durable.topics.map((topic, index) => [index > 0 && ", ", linkTo(topic)]),
    durable.selector && [" where ", h("code", {}, durable.selector)],
    " · ",
  ];
}

export function queuePage(visit) {
  const { address } = visit;
  const kind = kindOf(address);
  const stream = kind === "group" && `/stream/${visit.name.replace(/\/[^/]*$/, "")}`;
  const [hint, notice, absent] = [h("span"), h("div"), absence(address)];
  const [charts, controls, exporting] = [trendCharts(visit, address), h("div", { class: "actions" }), exportLink(address)];
  const changed = () => figures.changed();
  let refusal; // why the user may not change the queue
  const messages = messageBrowser(visit, address, { changed, forbidden: () => exporting.remove() });
  const holders = holderTable(address, changed, () => refusal);
  const holding = h("div", {}, h("h2", {}, "Who holds the pending messages"), holders.element);
  const consumers = connectionList(visit.within("consumers."), {
    parameters: () => ({ queue: address }),
    nothing: () => empty("No consumers", "Clients that subscribe appear here."),
  });
  const rules = rulesPanel(address, changed);
  const audit = auditPanel(visit, address);
  const consuming = h("div", {}, h("h2", {}, "Consumers"), consumers);
  const live = liveView(visit, address);
  const lists = [consuming, rules.element, live, h("h2", {}, "Messages"), messages.element];
  const details = h("div", { hidden: true }, charts.element, holding, lists);
  const leave = () => visit.goTo(stream ? pageOf(stream) : `#/${visit.section}`);

  const figures = pollFigures(visit.signal, async (signal, isChanged) => {
    const queue = await getQueue(address, signal);
    refusal = unlessManaged(queue);
    if (isChanged) audit.refresh();
    const held = queue?.pending ? (await get(queuePath(address, "holders"), {}, signal)).items : [];
    const source = queue && kind === "durable" && (await subscribedTo(address, signal));
    if (queue && !queue.is_share) await rules.load(signal);
    rules.element.hidden = consuming.hidden = live.hidden = queue?.is_share;
    fill(notice, queue ? diagnosis(queue) : await absent(signal));
    details.hidden = exporting.hidden = !queue;
    holding.hidden = !held.length;
    holders.show(held.slice(0, MOST_HOLDERS));
    charts.show(queue, queue && summary(queue));
    fill(hint, source, stream && ["A group of ", linkTo(stream), queue && " · "], queue && (queue.is_share ? SHARE : totals(queue)));
    fill(controls, queue && [
      changeButton("Import", unlessAdmin(), () => importFile(address, visit.signal).then(changed)),
      stream && changeButton("Rewind", refusal, () => rewind(address).then(changed)),
      changeButton(queue.paused ? "Resume" : "Pause", refusal, () => setPaused(address, !queue.paused).then(changed)),
      changeButton("Purge", refusal, () => purge(address).then(changed), "danger"),
      changeButton(`Delete ${kind}`, refusal, () => deleteWhole(address, leave), "danger"),
    ]);
    messages.sync(queue, isChanged);
  });

  exporting.hidden = true;
  return [heading(labelOf(address), hint, kind === "queue" && sendLink(address), exporting, controls), figures.problem, notice, details, audit.element];
}
