// Shows the page that the address names: #/section, or #/section/name, and then any ?parameters.

import { get } from "./api.js";
import { dismissDialog } from "./dialogs.js";
import { h } from "./dom.js";
import { connectionsPage } from "./pages/connections.js";
import { deadLettersPage } from "./pages/dead-letters.js";
import { durablesPage } from "./pages/durables.js";
import { historyPage } from "./pages/history.js";
import { nodesPage } from "./pages/nodes.js";
import { queuePage } from "./pages/queue.js";
import { queuesPage } from "./pages/queues.js";
import { scheduledPage } from "./pages/scheduled.js";
import { sendPage } from "./pages/send.js";
import { streamsPage } from "./pages/streams.js";
import { topicsPage } from "./pages/topics.js";
import { poll } from "./poll.js";
import { empty, heading } from "./widgets.js";

const PAGES = new Map([
  ["queues", (visit) => (visit.name ? queuePage(visit) : queuesPage(visit))],
  ["dead-letters", deadLettersPage],
  ["topics", topicsPage],
  ["streams", streamsPage],
  ["durables", durablesPage],
  ["scheduled", scheduledPage],
  ["history", historyPage],
  ["connections", connectionsPage],
  ["nodes", nodesPage],
  ["send", sendPage],
]);

const main = document.querySelector("main");
let leaving = new AbortController();

function missingPage() {
  return [heading("No such page"), empty("The address names nothing here", "Choose a section from the menu.")];
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed by hand, with a bare %
  }
}

function show() {
  leaving.abort();
  dismissDialog(); // Back works behind one, and its question was about the last page
  const { signal } = (leaving = new AbortController());
  const [, section, name, query] = /^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/.exec(location.hash);
  const current = section || "queues";
  const visit = {
    name: decoded(name),
    parameters: new URLSearchParams(query),
    signal,
    goTo(address) {
      if (!signal.aborted) location.hash = address; // a slow change can end after the user has moved on
    },
  };
  main.replaceChildren(h("div", { class: "page" }, (PAGES.get(current) ?? missingPage)(visit)));
  document.title = `${main.querySelector("h1").textContent} · Hoofbeat`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#/${current}` ? "page" : null;
  }
}

addEventListener("hashchange", () => {
  show();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});

poll(new AbortController().signal, 60, async (signal) => {
  const { name, admin } = await get("me", {}, signal);
  document.body.classList.toggle("admin", admin);
  document.querySelector("#user").textContent = name && `Signed in as ${name}${admin ? "" : " (not an admin)"}`;
});

show();
