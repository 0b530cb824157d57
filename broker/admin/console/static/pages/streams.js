import { h } from "../dom.js";
import { count, plural } from "../format.js";
import { listing } from "../listing.js";
import { actions, column, numeric } from "../table.js";
import { badge, empty, heading, number, sendLink } from "../widgets.js";

function group({ name, lag, pending, delayed, consumers }) {
  return h(
    "div",
    { class: "subscription" },
    h("span", {}, name),
    lag === null ? badge("lag unknown") : lag ? badge(`${count(lag)} behind`, "warning") : badge("up to date", "good"),
    h("small", {}, `${plural(consumers, "consumer")} · ${count(pending)} pending · ${count(delayed)} delayed`),
  );
}

export function streamsPage(visit) {
  const list = listing(visit, {
    path: "streams",
    noun: "streams",
    keyOf: (stream) => stream.name,
    nothing: empty("No streams yet", "Send to /stream/<name> to start one."),
    columns: [
      column("Stream", (stream) => h("span", { class: "name" }, stream.name)),
      column("Groups", (stream) => (stream.groups.length ? stream.groups.map(group) : number(null))),
      numeric("Length", (stream) => stream.length),
      numeric("Appended", (stream) => stream.enqueued),
      numeric("Trimmed", (stream) => stream.trimmed),
      actions((stream) => sendLink(`/stream/${stream.name}`, "small")),
    ],
  });
  return [heading("Streams", "Logs that keep their messages. Each group reads at its own pace."), list.element];
}
