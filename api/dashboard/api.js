// The API's client, and the token that it holds.
//
// The token is in the storage of this origin, so tabs share it and no other port of this host can read it.

import { path } from "./format.js";

const BASE = new URL("../api/v1", location.href).href;
const TOKEN = "slipway.token";
const ORG = "slipway.org";

/** Fires `change` when the browser is signed in or out, here or in another tab. */
export const identity = new EventTarget();
const announce = () => identity.dispatchEvent(new Event("change"));
addEventListener("storage", (event) => event.key !== ORG && announce());

/** A refusal or a failure. Its status is 0 if the daemon did not answer. */
export class Problem extends Error {
  /** @param {{message: string, code: string, status: number}} problem */
  constructor({ message, code, status }) {
    super(message);
    this.code = code;
    this.status = status;
  }
}

export function token() {
  return localStorage.getItem(TOKEN);
}

/** The account or organization that this tab acts for. Without one, the daemon takes the active wallet. */
export function org() {
  return sessionStorage.getItem(ORG);
}

/** @param {string} id */
export function chooseOrg(id) {
  sessionStorage.setItem(ORG, id);
}

/** @param {string | null} next */
function keep(next) {
  sessionStorage.removeItem(ORG);
  if (next) localStorage.setItem(TOKEN, next);
  else localStorage.removeItem(TOKEN);
  announce();
}

/** @typedef {{body?: object, headers?: Record<string, string>, signal?: AbortSignal, key?: string}} Options */

/**
 * @param {string} method
 * @param {string} route
 * @param {Options} [options] `key` is sent in place of the token
 */
export async function request(method, route, { body, headers, signal, key } = {}) {
  const [bearer, owner] = [key ?? token(), key ? null : org()];
  const all = { ...headers, Authorization: `Bearer ${bearer}`, ...(owner && { "X-Boat-Org": owner }) };
  const sent = fetch(BASE + route, { method, headers: all, signal, body: JSON.stringify(body), cache: "no-store" });
  const response = await sent.catch(() => {
    throw new Problem({ message: "the daemon does not answer", code: "unreachable", status: 0 });
  });
  if (response.ok) return response;
  const { status } = response;
  if (status === 401 && bearer === token()) keep(null);
  const foreign = { message: `the answer was ${status}, and not as slipway gives it`, code: "unknown", status };
  throw new Problem(await response.json().catch(() => foreign));
}

/**
 * @param {string} route
 * @param {Options} [options]
 */
export async function get(route, options) {
  return (await request("GET", route, options)).json();
}

/**
 * @param {string} route
 * @param {object} [body]
 */
export async function post(route, body = {}) {
  return (await request("POST", route, { body })).json();
}

/**
 * Posts to a route that answers with a stream of updates, and gives its result.
 * @param {string} route
 * @param {(message: string) => void} progress
 */
export async function follow(route, progress) {
  const reader = (await request("POST", route)).body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader?.read(); read && !read.done; read = await reader?.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop() ?? "";
    for (const update of lines.map((line) => JSON.parse(line))) {
      if (update.type === "done") return update.result;
      if (update.type === "error") throw new Problem(update.error);
      progress(update.message);
    }
  }
  throw new Error("the connection to the daemon broke off");
}

/**
 * The first items of a list.
 * @param {string} route
 * @param {string} field where each page has its items
 * @param {number} count
 */
export async function list(route, field, count) {
  const items = [];
  let cursor = "";
  do {
    const limit = Math.min(count - items.length, 200);
    const page = await get(route + path`?limit=${limit}` + (cursor && path`&cursor=${cursor}`));
    items.push(...page[field]);
    cursor = page.pageInfo.nextCursor;
  } while (cursor && items.length < count);
  return { items, more: Boolean(cursor) };
}

/** @param {string} ticket */
export async function signIn(ticket) {
  const signedIn = await request("POST", "/dashboard/sign-in", { body: { ticket }, key: "none" });
  keep((await signedIn.json()).token);
}

/** @param {string} key which is used once, and not kept */
export async function signInWithKey(key) {
  if (!/^[!-~]+$/.test(key)) throw new Error("this token is not known");
  await signIn((await (await request("POST", "/dashboard/tickets", { key })).json()).ticket);
}

export async function signOut() {
  try {
    await post("/dashboard/sign-out");
  } finally {
    keep(null);
  }
}

/** @param {string} sandbox */
export function execSocket(sandbox) {
  const url = BASE.replace(/^http/, "ws") + path`/sandboxes/${sandbox}/exec`;
  return new WebSocket(url, ["slipway-exec", `bearer.${token()}`]);
}
