import { linkTo, literalGlob } from "../addresses.js";
import { get, getQueue } from "../api.js";
import { auditPanel } from "../audit.js";
import { trendCharts } from "../chart.js";
import { fill, h } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { listing } from "../listing.js";
import { liveView } from "../live.js";
import { messageBrowser } from "../message-browser.js";
import { pollFigures } from "../poll.js";
import { deleteWhole, exportLink, purge, rewind, trim } from "../queue-changes.js";
import { absence, statusBadges } from "../queue-status.js";
import { rulesPanel } from "../rules.js";
import { nothingToSee, unlessManaged } from "../session.js";
import { actions, column, numeric, table } from "../table.js";
import { badge, changeButton, empty, facts, heading, number, sendLink } from "../widgets.js";

function groupLine({ name, address, lag, pending, delayed, consumers }) {
  return h(
    "div",
    { class: "subscription" },
    linkTo(address, name),
    lag === null ? badge("lag unknown") : lag ? badge(`${count(lag)} behind`, "warning") : badge("up to date", "good"),
    h("small", {}, `${plural(consumers, "consumer")} · ${count(pending)} pending · ${count(delayed)} delayed`),
  );
}

export function streamsPage(visit) {
  const columns = [
    column("Stream", (stream) => linkTo(`/stream/${stream.name}`, stream.name)),
    column("Groups", (stream) => (stream.groups.length ? stream.groups.map(groupLine) : number(null)), "long"),
    numeric("Length", (stream) => stream.length),
    numeric("Appended", (stream) => stream.enqueued),
    numeric("Trimmed", (stream) => stream.trimmed),
    actions((stream) => sendLink(`/stream/${stream.name}`, "small")),
  ];
  const list = listing(visit, {
    path: "streams",
    noun: "streams",
    rows: table(columns, (stream) => stream.name),
    nothing: () => nothingToSee("streams", "No streams yet", "Send to /stream/<name> to start one."),
  });
  return [heading("Streams", "Logs that keep their messages. Each group reads at its own pace."), list.element];
}

function groupTable(changed) {
  const columns = [
    column("Group", ({ address, name, queue }) => [linkTo(address, name), statusBadges(queue)], "wide"),
    numeric("Behind by", (group) => group.lag),
    numeric("Pending", (group) => group.pending),
    numeric("Delayed", (group) => group.delayed),
    numeric("Consumers", (group) => group.consumers),
    numeric("Held", (group) => group.queue.oldest_pending, duration),
    actions(({ address, queue }) => [
      changeButton("Rewind", unlessManaged(queue), () => rewind(address).then(changed), "small"),
      changeButton("Delete", unlessManaged(queue), () => deleteWhole(address, changed), "small danger"),
    ]),
  ];
  return table(columns, (group) => group.name);
}

export function streamPage(visit) {
  const { address } = visit;
  const [notice, charts, absent, exporting] = [h("div"), trendCharts(visit, address), absence(address), exportLink(address)];
  const changed = () => figures.changed();
  const groups = groupTable(changed);
  const messages = messageBrowser(visit, address, { changed, forbidden: () => exporting.remove(), states: ["ready"] });
  const [rules, audit] = [rulesPanel(address, changed), auditPanel(visit, address)];
  const lists = [h("h2", {}, "Groups"), groups.element, rules.element, liveView(visit, address), h("h2", {}, "Messages"), messages.element];
  const details = h("div", { hidden: true }, charts.element, lists);
  const changes = h("div", { class: "actions" });
  const controls = h("div", { class: "actions", hidden: true }, exporting, changes);

  const figures = pollFigures(visit.signal, async (signal, isChanged) => {
    const queue = await getQueue(address, signal);
    const [stream] = (await get("streams", { glob: literalGlob(address) }, signal)).items;
    if (stream) await rules.load(signal);
    fill(notice, !stream && (await absent(signal)));
    details.hidden = controls.hidden = !stream;
    if (isChanged) audit.refresh();
    if (!stream) return;
    const refusal = unlessManaged(queue);
    fill(changes, [
      changeButton("Trim", refusal, () => trim(address).then(changed), "danger"),
      changeButton("Purge", refusal, () => purge(address).then(changed), "danger"),
      changeButton("Delete stream", refusal, () => deleteWhole(address, () => visit.goTo("#/streams")), "danger"),
    ]);
    const pairs = [["Length", stream.length], ["Appended", stream.enqueued], ["Trimmed", stream.trimmed]];
    charts.show({ ready: stream.length, enqueue_rate: queue?.enqueue_rate }, facts(pairs.map(([title, value]) => [title, count(value)])));
    groups.show(stream.groups, empty("No groups", "A subscriber that names a group keeps its place here."));
    messages.sync(queue, isChanged);
  });
  return [heading(address, null, sendLink(address), controls), figures.problem, notice, details, audit.element];
}
