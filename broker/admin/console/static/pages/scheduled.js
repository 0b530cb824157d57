import { linkTo } from "../addresses.js";
import { change } from "../api.js";
import { bodyPreview } from "../body.js";
import { attempt, confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { ZONE, exactDuration, moment, plural, sentence } from "../format.js";
import { bySearch, listing } from "../listing.js";
import { MOST_BYTES, getWhole, messageList } from "../message.js";
import { isManager, unlessManaged } from "../session.js";
import { changeButton, empty, heading } from "../widgets.js";

const MOST_LINES = 200; // with those that stay only because the pointer is over the list

function terms({ job, due, deliveries, hasGone }) {
  const when = job.is_in_queue && deliveries > 0 ? "Retry at" : "Next at";
  return [
    h("span", {}, "To ", job.destinations.map((address, index) => [index > 0 && ", ", linkTo(address, address)])),
    job.key && h("span", {}, "Key ", h("code", {}, job.key)),
    job.cron && h("span", {}, "Cron ", h("code", {}, job.cron), ` in ${job.zone}`),
    job.period > 0 && job.repeat !== 0 && h("span", {}, `Every ${exactDuration(job.period)}`),
    job.repeat > 0 && h("span", {}, `Repeats ${plural(job.repeat, "more time")}`),
    due && h("span", {}, hasGone ? "No longer listed here" : `${when} ${moment(due)}`),
    job.refusal && h("span", { class: "reason" }, sentence(job.refusal)),
  ];
}

const keyOf = ({ job, id }) => job?.id ?? id;
const nounOf = ({ job }) => (job.is_in_queue ? "message" : "job");

/**
 * Keeps the jobs of a message list in their places. The broker lists the soonest first, an order that changes whenever
 * one fires. So new jobs go last, and one that has gone stays for as long as the pointer is over the list.
 */
function steadied(list) {
  const shown = new Map();
  let lastQuery;

  function show(messages, nothing, query) {
    if (JSON.stringify(query) !== lastQuery) shown.clear();
    lastQuery = JSON.stringify(query);
    const listed = new Map();
    for (const message of messages) {
      let key = keyOf(message);
      while (listed.has(key)) key += "+"; // a cron job that also repeats has several turns waiting
      listed.set(key, message);
    }
    const isPointedAt = list.element.matches(":hover");
    for (const [key, message] of shown) {
      if (listed.has(key) || isPointedAt) shown.set(key, { ...message, hasGone: true });
      else shown.delete(key);
    }
    for (const [key, message] of listed) if (shown.has(key) || shown.size < MOST_LINES) shown.set(key, message);
    list.show([...shown.values()], nothing);
  }

  function forget(id) {
    for (const [key, message] of shown) if (keyOf(message) === id) shown.delete(key);
  }

  return { element: list.element, show, forget };
}

export function scheduledPage(visit) {
  const title = heading("Scheduled", `Delayed and repeating messages, the soonest first. Times are in your time zone, ${ZONE}.`);
  if (!isManager()) return [title, h("div", { class: "card" }, empty("Only an admin or a manager may see scheduled jobs"))];

  async function cancel(message) {
    const { id, destinations, is_in_queue } = message.job;
    const question = `Cancel the ${nounOf(message)} for ${destinations.join(", ")}?`;
    const consequence = is_in_queue ? `Message ${message.id} will be gone for good.` : `The message of job ${id} will not be sent again.`;
    const job = [h("p", {}, h("code", {}, bodyPreview(message))), h("p", { class: "cause" }, terms(message))];
    if (!(await confirmed(question, consequence, `Cancel ${nounOf(message)}`, "primary danger", job))) return;
    await attempt(async () => {
      await change("DELETE", `scheduled/${encodeURIComponent(id)}`);
      jobs.forget(id);
      return `Cancelled the ${nounOf(message)}`;
    });
    list.refresh();
  }

  const jobs = steadied(
    messageList({
      keyOf,
      whole: (message) => getWhole("scheduled", { kind: "all", search: keyOf(message), after: visit.recallAll("after").at(-1) }, message),
      describe: (message) => message.job && terms(message),
      actionsOn: (message) =>
        message.job &&
        changeButton(`Cancel ${nounOf(message)}`, !message.job.may_cancel && unlessManaged(), () => cancel(message), "small danger"),
    }),
  );
  const list = listing(visit, {
    path: "scheduled",
    noun: "jobs",
    filter: bySearch("destination, key, cron entry, id or body"),
    parameters: () => ({ kind: "all", most_bytes: MOST_BYTES }),
    rows: jobs,
    nothing: () => empty("Nothing is scheduled", "Messages that are sent with a delay, a period or a cron entry wait here."),
  });
  return [title, list.element];
}
