// Shows one page, and keeps it current: it loads again whenever the daemon says that something has changed. A tab
// that is out of sight asks for nothing.

/** @import { View } from "./dom.js" */
import { get, Problem } from "./api.js";
import { h, region, render } from "./dom.js";
import { oneLine, path, sentence, visible } from "./format.js";

/**
 * @template Data
 * @typedef {object} Page
 * @property {() => Promise<Data>} load
 * @property {(data: Data) => View} view
 * @property {(data: Data) => string} title
 * @property {boolean} [live] whether it changes by itself
 * @property {(data: Data) => boolean} [moving] whether it shows progress, of which the daemon sends no word
 * @property {string} [key] pages with the same one are one page to the eye, and keep its focus and scrolling
 */

/** In milliseconds: the least time between loads, the time while something moves, and the time after a failure. */
const [PACE, MOVING, RETRY] = [250, 1000, 2000];

/** A page that takes longer than this to load does not leave the last one in its place. */
const SLOW = 500;

/** @type {{draw(): void, load(): Promise<void>, end: AbortController, key?: string} | undefined} */
let current;
let pages = 0;

/** Draws the page again, after a change to what only the browser knows. */
export function redraw() {
  current?.draw();
}

export async function refresh() {
  await current?.load();
}

/** @param {number} time */
const sleep = (time) => new Promise((resolve) => setTimeout(resolve, time));

/**
 * @template Data
 * @param {Page<Data>} page
 */
export async function show(page) {
  const key = page.key ?? String(++pages);
  const [main, end] = [region("page"), new AbortController()];
  let isNew = current?.key !== key;
  /** @type {{data: Data} | undefined} */
  let loaded;
  /** @type {unknown} */
  let failure;
  let [asked, answered] = [0, 0];

  function draw() {
    if (end.signal.aborted || !answered) return;
    main.removeAttribute("aria-busy");
    document.title = `${loaded ? `${visible(oneLine(page.title(loaded.data)))} · ` : ""}slipway`;
    const alert = failure !== undefined && h("p.alert.bad", { role: "alert" }, sentence(failure));
    render(main, h("div.page", { key }, alert, loaded && page.view(loaded.data)));
    if (isNew) {
      scrollTo(0, 0);
      /** @type {HTMLElement} */ (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
    }
    isNew = false;
  }

  async function load() {
    const number = ++asked;
    const [outcome] = await Promise.allSettled([page.load()]);
    if (number < answered) return;
    answered = number;
    failure = outcome.status === "rejected" ? outcome.reason : undefined;
    if (outcome.status === "fulfilled") loaded = { data: outcome.value };
    // What was there is worth showing through an outage, but not once it is gone or forbidden.
    else if (failure instanceof Problem && [403, 404].includes(failure.status)) loaded = undefined;
    draw();
  }

  current?.end.abort();
  current = { draw, load, end, key };
  main.setAttribute("aria-busy", "true");
  if (isNew) setTimeout(() => answered || end.signal.aborted || render(main, h("p.empty.muted", {}, "Loading…")), SLOW);
  if (!page.live) return load();

  /** @type {string | undefined} */
  let after;
  while (!end.signal.aborted) {
    const moving = loaded && page.moving?.(loaded.data);
    const signal = moving ? AbortSignal.any([end.signal, AbortSignal.timeout(MOVING)]) : end.signal;
    const word = await get(after ? path`/changes?after=${after}` : "/changes", { signal }).catch(() => undefined);
    if (end.signal.aborted) return;
    after = word?.after ?? after;
    await load();
    if (failure instanceof Problem && failure.status === 403) return;
    await sleep(word || signal.aborted ? PACE : RETRY);
    if (document.hidden) await new Promise((seen) => addEventListener("visibilitychange", seen, { once: true }));
  }
}
