// Requests to the router, and the making of elements. Text only ever enters the page as text nodes.

export const find = (selector) => document.querySelector(selector);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export class KeyNeeded extends Error {}

// Paths are relative, so that the page works behind a proxy that adds a prefix.
export async function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { signal: AbortSignal.timeout(8000), ...options, headers });
  if (response.status === 401) throw new KeyNeeded("The API key was refused.");
  if (!response.ok) {
    const body = await response.json().catch(() => ({}));
    throw new Error(body.error?.message ?? body.error ?? `The router answered ${response.status}.`);
  }
  return response;
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash(compact.format);
export const percent = orDash((share) => `${Math.round(share * 100)}%`);
export const duration = orDash((s) => (s < 1 ? `${+(s * 1000).toPrecision(s < 0.1 ? 2 : 3)} ms` : `${+s.toPrecision(3)} s`));
export const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString([], { hour12: false });
