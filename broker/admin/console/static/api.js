// The broker's JSON API. No request waits for ever.

// Not a relative URL: fetch refuses one if the page's address has a user and password in it.
const ROOT = `${location.origin}${location.pathname.replace(/[^/]*$/, "")}api/v1/`;

const PATIENCE = 15_000; // ms
const LONG_PATIENCE = 120_000; // ms, for what may have to read every message of a queue
const READS_MESSAGES = /^(history|scheduled$|queues\/[^/]+\/(messages|count|dead-letters)$)/;

export const NO_ANSWER = "the broker is not answering";

/** It emits "unauthorized" when the broker no longer knows the user. */
export const answers = new EventTarget();

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A parameter that is null or undefined is left out. An empty one is sent, since it can be a filter. */
export function url(path, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null)));
  return ROOT + path + (query && `?${query}`);
}

/** The route of a queue, durable subscription, stream or group, given its address or a queue's bare name. */
export function queuePath(address, ...rest) {
  const name = /^\/queue\/([^/]+)$/.exec(address)?.[1] ?? address;
  // A browser resolves the segments . and .. however they are escaped.
  return ["queues", /^\.\.?$/.test(name) ? `/queue/${name}` : name, ...rest].map(encodeURIComponent).join("/");
}

/**
 * Gives each piece of a successful answer to `take`. It gives up once the broker has been silent for `patience`,
 * and then throws the text `silence`.
 */
async function exchange(address, { signal, ...options }, { patience, silence }, take) {
  const abandoning = new AbortController();
  const abandon = () => abandoning.abort();
  let timer = setTimeout(abandon, patience);
  let [response, refusal] = [null, ""];
  if (signal?.aborted) abandon();
  signal?.addEventListener("abort", abandon);
  try {
    response = await fetch(address, { ...options, signal: abandoning.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
      clearTimeout(timer);
      timer = setTimeout(abandon, patience);
      if (response.ok) take(piece.value);
      else refusal += piece.value;
    }
  } catch {
    throw new ApiError(silence, 0);
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", abandon);
  }
  if (response.ok) return;
  if (response.status === 401) answers.dispatchEvent(new Event("unauthorized"));
  const isJson = response.headers.get("content-type")?.includes("json");
  throw new ApiError((isJson && JSON.parse(refusal).error) || `HTTP ${response.status}`, response.status);
}

async function call(address, options, limits) {
  let text = "";
  await exchange(address, options, limits, (piece) => (text += piece));
  return JSON.parse(text);
}

export function get(path, parameters, signal) {
  const patience = READS_MESSAGES.test(path) ? LONG_PATIENCE : PATIENCE;
  return call(url(path, parameters), { signal }, { patience, silence: NO_ANSWER });
}

/** A page of `limit` items, from as many of the broker's as that takes: a page of large messages is short. */
export async function getPage(path, parameters, limit, signal) {
  const page = await get(path, { ...parameters, limit }, signal);
  while (page.next && page.items.length < limit) {
    const more = await get(path, { ...parameters, after: page.next, limit: limit - page.items.length }, signal);
    Object.assign(page, more, { items: page.items.concat(more.items) });
  }
  return page;
}

/** Resolves to null if there is no such queue. */
export async function getQueue(address, signal) {
  try {
    return await get(queuePath(address), {}, signal);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

export function change(method, path, body, parameters) {
  const content = body && { headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const limits = { patience: 2 * PATIENCE, silence: `${NO_ANSWER}, so this may or may not have been done` };
  return call(url(path, parameters), { method, ...content }, limits);
}

/**
 * A change to many messages. A Blob is sent as it is, and any other `body` as JSON. Resolves to the last report:
 * a `count`, and `done` or else an `error`.
 */
export async function changeMany(path, body = {}, parameters = {}) {
  const headers = { "content-type": "application/json", accept: "application/x-ndjson" };
  const options = { method: "POST", headers, body: body instanceof Blob ? body : JSON.stringify(body) };
  const silence = `${NO_ANSWER}, and may have done more`;
  let text = "";
  try {
    await exchange(url(path, parameters), options, { patience: LONG_PATIENCE, silence }, (piece) => (text += piece));
  } catch (error) {
    if (error.status) throw error; // otherwise the reports so far still count
  }
  const report = JSON.parse(text.split("\n").at(-2) ?? '{"count": 0}');
  return report.done || report.error ? report : { ...report, error: silence };
}
