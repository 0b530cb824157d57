import { linkTo } from "../addresses.js";
import { change } from "../api.js";
import { attempt, confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { duration, moment, plural, sentence } from "../format.js";
import { bySearch, listing } from "../listing.js";
import { MOST_BYTES, messageList } from "../message.js";
import { user } from "../session.js";
import { changeButton, empty, heading } from "../widgets.js";

/** A period is not rounded, since "every 1 min" would be wrong for 90 s. */
function period(ms) {
  const unit = [86_400_000, 3_600_000, 60_000].find((size) => ms >= size) ?? 1000;
  return ms % unit ? `${ms / 1000} s` : duration(ms / 1000);
}

function terms({ job, due }) {
  return [
    h("span", {}, "To ", job.destinations.map((address, index) => [index > 0 && ", ", linkTo(address, address)])),
    job.cron && h("span", {}, "Cron ", h("code", {}, job.cron)),
    job.period > 0 && job.repeat !== 0 && h("span", {}, `Every ${period(job.period)}`),
    job.repeat > 0 && h("span", {}, `Repeats ${plural(job.repeat, "more time")}`),
    due && h("span", {}, `Next at ${moment(due)}`),
    job.refusal && h("span", { class: "reason" }, sentence(job.refusal)),
  ];
}

export function scheduledPage(visit) {
  const title = heading("Scheduled", "Repeating messages, and delayed ones for topics and streams.");
  if (!user.admin) return [title, h("div", { class: "card" }, empty("Only an admin may see scheduled jobs"))];

  async function cancel({ id, destinations, cron }) {
    const consequence = `The message of job ${id}${cron && ` (${cron})`} will not be sent again.`;
    if (!(await confirmed(`Cancel the job for ${destinations.join(", ")}?`, consequence, "Cancel job"))) return;
    await attempt(async () => {
      await change("DELETE", `scheduled/${encodeURIComponent(id)}`);
      return "Cancelled the job";
    });
    list.refresh();
  }

  const list = listing(visit, {
    path: "scheduled",
    noun: "jobs",
    filter: bySearch("destination, cron entry, id or body"),
    parameters: () => ({ most_bytes: MOST_BYTES }),
    rows: messageList({
      keyOf: ({ job, id }) => job?.id ?? id,
      describe: (message) => message.job && terms(message),
      actionsOn: ({ job }) => job && changeButton("Cancel job", () => cancel(job), "small danger"),
    }),
    nothing: () => empty("Nothing is scheduled", "A queue's own delayed messages are on its page."),
  });
  return [title, list.element];
}
