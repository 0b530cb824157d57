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

async function call(address, options) {
  const response = await fetch(address, options).catch(() => {
    throw new ApiError("the broker is not answering", 0);
  });
  const text = await response.text();
  const answer = text && response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : null;
  if (!response.ok) throw new ApiError(answer?.error ?? `HTTP ${response.status}`, response.status);
  return answer;
}

export function get(path, parameters, signal) {
  return call(url(path, parameters), { signal });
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
