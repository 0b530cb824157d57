// Builds elements. A string always becomes a text node, so nothing from a user is ever read as markup.

// Each element's event handlers, by attribute name. They are looked up for each event, so that `fill` can swap them.
const handlers = new WeakMap();

function dispatch(event) {
  return handlers.get(event.currentTarget)?.[`on${event.type}`]?.(event);
}

function setHandlers(element, byName) {
  handlers.set(element, byName);
  for (const name of Object.keys(byName)) element.addEventListener(name.replace(/^on/, ""), dispatch);
}

function present(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") setHandlers(element, { ...handlers.get(element), [name]: value });
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

export function h(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const FOCUSABLE = "a[href], button, input, select, textarea, summary, [tabindex]";

/** Gives the focus to an element that is not in the tab order, so that Tab goes on from its place. */
function focusPlace(element) {
  if (!element.matches(FOCUSABLE)) element.tabIndex = -1;
  element.focus({ preventScroll: true });
}

/** Returns the control that takes over from one of `before`: itself, one that looks the same, or the one in its place. */
function successor(focused, before, after) {
  if (after.includes(focused)) return focused;
  const inItsPlace = after.length === before.length ? after[before.indexOf(focused)] : null;
  return inItsPlace?.isEqualNode(focused) ? inItsPlace : (after.find((each) => each.isEqualNode(focused)) ?? inItsPlace);
}

/**
 * Replaces an element's content unless it would look the same, so that focus and selection survive. What stays takes
 * the new handlers, since a button that looks the same may now stand for something else.
 */
export function fill(element, ...children) {
  const focused = document.activeElement;
  const controls = focused !== element && element.contains(focused) && [...element.querySelectorAll(FOCUSABLE)];
  const wanted = build(element.cloneNode(false), {}, children);
  if (!wanted.isEqualNode(element)) {
    element.replaceChildren(...wanted.childNodes);
    if (controls) focusPlace(successor(focused, controls, [...element.querySelectorAll(FOCUSABLE)]) ?? element);
    return;
  }
  const kept = element.querySelectorAll("*");
  wanted.querySelectorAll("*").forEach((twin, index) => setHandlers(kept[index], handlers.get(twin) ?? {}));
}

/**
 * Makes `wanted` the children of `parent`. A child that moves keeps the focus. If the one with the focus goes, the child
 * in its place gets it, and not a button in that child, which a stray Enter would press.
 */
export function arrange(parent, wanted) {
  const [kept, focused] = [new Set(wanted), document.activeElement];
  const place = [...parent.children].findIndex((child) => child.contains(focused));
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  wanted.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
  if (place < 0 || document.activeElement === focused) return;
  focusPlace(focused.isConnected ? focused : (wanted[place] ?? wanted.at(-1) ?? parent.closest(".card") ?? parent));
}
