// Where the user is. It is all in the address and the history entry, so Back and a reload return to it.

import { h } from "./dom.js";
import { button } from "./widgets.js";

const SCROLL_PAUSE = 200; // ms

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed by hand, with a bare %
  }
}

/** What a page is given. `signal` aborts when the user leaves it. */
export function visitHere(signal) {
  const [, section, spelt, query] = /^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/.exec(location.hash);
  const [name, parameters] = [decoded(spelt), new URLSearchParams(query)];
  const path = `#/${section}${spelt && `/${spelt}`}`;

  /** The same visit, for a part of the page whose parameters all begin with `prefix`. */
  const within = (prefix) => ({
    section: section || "overview",
    name,
    address: `/${section.slice(0, -1)}/${name}`,
    signal,
    within,
    recall: (key) => parameters.get(prefix + key),
    recallAll: (key) => parameters.getAll(prefix + key),

    /** A value is a text, a list of them, or null to forget it. With `asStep`, Back undoes this. */
    remember(values, asStep = false) {
      const before = String(parameters);
      for (const [key, value] of Object.entries(values)) {
        parameters.delete(prefix + key);
        for (const each of [value ?? []].flat()) parameters.append(prefix + key, each);
      }
      const after = String(parameters);
      if (signal.aborted || after === before) return;
      history[asStep ? "pushState" : "replaceState"](history.state, "", path + (after && `?${after}`));
    },

    goTo(address) {
      if (!signal.aborted) location.hash = address; // a slow change can end after the user has moved on
    },
  });
  return within("");
}

/** Previous and Next. The address has the cursor of each page up to the one shown. `turned` loads that one. */
export function pager(visit, turned) {
  const cursors = () => visit.recallAll("after");
  let following;

  function turnTo(wanted) {
    visit.remember({ after: wanted });
    following = null;
    turned();
  }

  const previous = button("Previous", () => turnTo(cursors().slice(0, -1)));
  const next = button("Next", () => following && turnTo([...cursors(), following]));
  const place = h("span");
  const element = h("div", { class: "pager", hidden: true }, place, previous, next);

  /** Returns false if the page has emptied, in which case an earlier one is on its way. */
  function accept(page) {
    if (!page.items.length && cursors().length) {
      turnTo(cursors().slice(0, -1));
      return false;
    }
    following = page.next;
    place.textContent = `Page ${cursors().length + 1}`;
    previous.disabled = !cursors().length;
    next.disabled = !following;
    element.hidden = previous.disabled && next.disabled;
    return true;
  }

  return { element, accept, after: () => cursors().at(-1), restart: () => turnTo([]) };
}

/** A page grows as its figures come, so this goes on trying until it is there or the user takes over. */
export function restoreScroll(content, leaving) {
  const wanted = history.state?.scrolled ?? 0;
  let isRestoring = true;
  const growth = new ResizeObserver(() => {
    scrollTo(0, wanted);
    if (scrollY >= wanted - 1) stopRestoring();
  });
  function stopRestoring() {
    isRestoring = false;
    growth.disconnect();
  }
  scrollTo(0, wanted);
  growth.observe(content);
  leaving.addEventListener("abort", stopRestoring);
  for (const type of ["wheel", "pointerdown", "keydown"]) {
    addEventListener(type, stopRestoring, { signal: leaving, passive: true });
  }

  let timer;
  // A page that is still too short is not where the user left it.
  const note = () => leaving.aborted || isRestoring || history.replaceState({ scrolled: scrollY }, "");
  const noteSoon = () => {
    clearTimeout(timer);
    timer = setTimeout(note, SCROLL_PAUSE);
  };
  addEventListener("scroll", noteSoon, { signal: leaving });
  addEventListener("click", note, { signal: leaving, capture: true });
  addEventListener("beforeunload", note, { signal: leaving });
  // After Back, the history entry is already another page's.
  addEventListener("popstate", () => clearTimeout(timer), { signal: leaving });
}

history.scrollRestoration = "manual";
