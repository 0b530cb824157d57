import { change, getItems } from "../api.js";
import { attempt, confirmed } from "../dialogs.js";
import { h } from "../dom.js";
import { MOST_BYTES, messageItem } from "../message.js";
import { poll } from "../poll.js";
import { button, changeButton, empty, heading } from "../widgets.js";

const FIRST_LIMIT = 200;

export function scheduledPage(visit) {
  const list = h("div", { class: "card" });
  let limit = FIRST_LIMIT;

  const { refresh, problem } = poll(visit.signal, null, async (signal) => {
    const found = await getItems("scheduled", { most_bytes: MOST_BYTES }, limit + 1, signal);
    const jobs = found
      .slice(0, limit)
      .map((job) => messageItem(job, changeButton("Cancel job", () => cancel(job), "small danger")));
    const nothing = empty("Nothing is scheduled", "A queue's own delayed messages are on its page.");
    list.replaceChildren(jobs.length ? h("ul", {}, jobs) : nothing);
    if (found.length > limit) list.append(h("p", { class: "more" }, button("Show more", showMore)));
  });

  function showMore() {
    limit *= 2;
    refresh();
  }

  async function cancel({ headers: { scheduledJobId } }) {
    if (!(await confirmed("Cancel this job?", "Its message will not be sent again.", "Cancel job"))) return;
    await attempt(async () => {
      await change("DELETE", `scheduled/${encodeURIComponent(scheduledJobId)}`);
      return "Cancelled the job";
    });
    refresh();
  }

  const hint = "Repeating messages, and delayed ones for topics and streams.";
  return [heading("Scheduled", hint, button("Refresh", refresh)), problem, list];
}
