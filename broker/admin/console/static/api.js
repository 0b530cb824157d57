// The broker's JSON API.

// Not a relative URL: fetch refuses one if the page's address has a user and password in it.
const ROOT = `${location.origin}${location.pathname.replace(/[^/]*$/, "")}api/v1/`;

class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function url(path, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return ROOT + path + (query && `?${query}`);
}

export function queuePath(name, ...rest) {
  // A browser resolves the segments . and .. however they are escaped, and the API strips one /queue/.
  const spelt = /^(\.\.?$|\/queue\/)/.test(name) ? `/queue/${name}` : name;
  return ["queues", spelt, ...rest].map(encodeURIComponent).join("/");
}

const NO_ANSWER = "the broker is not answering";

/** Resolves to a response that is a success. */
async function request(address, options) {
  const response = await fetch(address, options).catch(() => {
    throw new ApiError(NO_ANSWER, 0);
  });
  if (response.ok) return response;
  throw new ApiError((await json(response))?.error ?? `HTTP ${response.status}`, response.status);
}

async function json(response) {
  const text = await response.text();
  return text && response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : null;
}

const call = async (address, options) => json(await request(address, options));

export function get(path, parameters, signal) {
  return call(url(path, parameters), { signal });
}

/** Up to `limit` items, from as many pages as that takes: a page of large messages is short. */
export async function getItems(path, parameters, limit, signal) {
  const items = [];
  let after = "";
  do {
    const page = await get(path, { ...parameters, after, limit: limit - items.length }, signal);
    items.push(...page.items);
    after = page.next;
  } while (after && items.length < limit);
  return items;
}

/** Resolves to null if there is no such queue. */
export async function getQueue(name, signal) {
  try {
    return await get(queuePath(name), {}, signal);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

export function change(method, path, body) {
  const content = body && { headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  return call(url(path), { method, ...content });
}

/** A change to many messages. Resolves to its last report: a `count`, and `done` or else an `error`. */
export async function changeMany(path, body = {}) {
  const headers = { "content-type": "application/json", accept: "application/x-ndjson" };
  const response = await request(url(path), { method: "POST", headers, body: JSON.stringify(body) });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true })); // the reports so far still count
  let text = "";
  for (let chunk = await read(); !chunk.done; chunk = await read()) text += chunk.value;
  const report = JSON.parse(text.split("\n").at(-2) ?? '{"count": 0}');
  return report.done || report.error ? report : { ...report, error: `${NO_ANSWER}, and may have done more` };
}
