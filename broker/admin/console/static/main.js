// Shows the page that the address names: #/section, or #/section/name, and then any ?parameters.

import { answers, change, get } from "./api.js";
import { attempt, dismissDialog } from "./dialogs.js";
import { fill, h } from "./dom.js";
import { auditPage } from "./pages/audit.js";
import { connectionsPage } from "./pages/connections.js";
import { deadLettersPage } from "./pages/dead-letters.js";
import { durablesPage } from "./pages/durables.js";
import { historyPage } from "./pages/history.js";
import { loginPage } from "./pages/login.js";
import { nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { policiesPage } from "./pages/policies.js";
import { queuePage } from "./pages/queue.js";
import { queuesPage } from "./pages/queues.js";
import { scheduledPage } from "./pages/scheduled.js";
import { sendPage } from "./pages/send.js";
import { streamPage, streamsPage } from "./pages/streams.js";
import { topicPage, topicsPage } from "./pages/topics.js";
import { tracePage } from "./pages/trace.js";
import { usersPage } from "./pages/users.js";
import { restoreScroll, visitHere } from "./place.js";
import { poll } from "./poll.js";
import { isManager, user } from "./session.js";
import { watchWarnings } from "./warnings.js";
import { button, empty, heading } from "./widgets.js";

const SESSION_EVERY = 5; // seconds; this is also how a page with no figures notices a stall

// For each section: its page, and the page of one thing in it.
const PAGES = new Map([
  ["overview", [overviewPage]],
  ["queues", [queuesPage, queuePage]],
  ["dead-letters", [deadLettersPage]],
  ["topics", [topicsPage, topicPage]],
  ["streams", [streamsPage, streamPage]],
  ["groups", [streamsPage, queuePage]],
  ["durables", [durablesPage, queuePage]],
  ["scheduled", [scheduledPage]],
  ["trace", [tracePage]],
  ["history", [historyPage]],
  ["connections", [connectionsPage]],
  ["nodes", [nodesPage]],
  ["policies", [policiesPage]],
  ["users", [usersPage]],
  ["audit", [auditPage]],
  ["send", [sendPage]],
]);

const main = document.querySelector("main");
let leaving = new AbortController();
const signingOut = new AbortController();

function missingPage() {
  return [heading("No such page"), empty("The address names nothing here", "Choose a section from the menu.")];
}

function replacePage(build) {
  leaving.abort();
  dismissDialog(); // Back works behind one, and its question was about the last page
  leaving = new AbortController();
  main.replaceChildren(h("div", { class: "page" }, build(leaving.signal)));
  document.title = `${main.querySelector("h1").textContent} · Hoofbeat`;
}

function show() {
  replacePage((signal) => {
    const visit = visitHere(signal);
    const current = `#/${visit.section === "groups" ? "streams" : visit.section}`;
    for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === current ? "page" : null;
    return (PAGES.get(visit.section)?.[visit.name ? 1 : 0] ?? missingPage)(visit);
  });
  restoreScroll(main, leaving.signal);
}

/** The address stays as it is, so logging in leads back to the same place. */
function showLogin() {
  if (signingOut.signal.aborted) return;
  signingOut.abort();
  document.body.className = "anonymous";
  const hadSession = "name" in user && user.can_sign_out;
  // A reload leaves nothing of the last user's in memory.
  replacePage(() => loginPage(hadSession && "Your session has ended.", () => location.reload()));
  main.querySelector("input").focus();
}

function signOut() {
  return attempt(async () => {
    await change("DELETE", "session");
    history.replaceState(null, "", "#/");
    location.reload();
    return "Signed out";
  });
}

function admit(session) {
  if ("name" in user) return JSON.stringify(session) === JSON.stringify(user) || location.reload();
  Object.assign(user, session);
  document.body.classList.remove("anonymous");
  document.body.classList.toggle("admin", user.admin);
  document.body.classList.toggle("manager", isManager());
  document.body.classList.toggle("writer", user.admin || user.write.length > 0);
  const role = user.admin ? "" : user.monitor ? " (monitor)" : isManager() ? " (manager)" : " (not an admin)";
  fill(document.querySelector("#user"), user.name && [
    h("span", {}, `Signed in as ${user.name}${role}`),
    // A browser cannot be made to forget Basic auth, but a session takes precedence over it.
    user.can_sign_out ? button("Sign out", signOut, "small") : button("Switch user", showLogin, "small"),
  ]);
  watchWarnings(signingOut.signal);
  show();
}

addEventListener("hashchange", () => {
  if (document.body.classList.contains("anonymous")) return;
  show();
  main.focus({ preventScroll: true });
});
answers.addEventListener("unauthorized", showLogin);

const watchSession = async (signal) => admit(await get("session", {}, signal));
main.append(poll(signingOut.signal, SESSION_EVERY, watchSession, { dated: false }).problem);
