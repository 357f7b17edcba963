// Pieces that several pages show.

/** @import { Properties, View } from "./dom.js" */
/** @import { Sandbox } from "./types.js" */
import { fieldValue, h } from "./dom.js";
import { oneLine, path, relative } from "./format.js";
import { redraw } from "./live.js";

/**
 * Somebody else's text, on one line, kept from reordering what is around it.
 * @param {string} text
 */
export function name(text) {
  return h("bdi", {}, oneLine(text));
}

/** @param {string} time */
export function when(time) {
  return h("time", { datetime: time, title: new Date(time).toLocaleString() }, relative(time));
}

/** @param {string} id */
export function sandboxLink(id) {
  return h("a.mono", { href: path`#/sandboxes/${id}` }, id);
}

/** @typedef {"good" | "busy" | "calm" | "off" | "bad"} Tone */

/**
 * @param {string} word
 * @param {Tone} tone
 */
export function badge(word, tone) {
  return h("span.badge", { class: tone }, word);
}

/**
 * Whether it is starting or stopping. In a fleet, word of the end may come only to another host.
 * @param {Sandbox} sandbox
 */
export function isChanging({ state }) {
  return !["idle", "archived", "error"].includes(state);
}

/**
 * In the words of the command line.
 * @param {Sandbox} sandbox
 */
export function state(sandbox) {
  if (sandbox.state === "idle") return badge("ready", "good");
  if (sandbox.state === "error") return badge("error", "bad");
  if (isChanging(sandbox)) return badge(sandbox.state === "archiving" ? "stopping" : sandbox.state, "busy");
  return sandbox.memorySaved ? badge("paused", "calm") : badge("stopped", "off");
}

/** @param {Record<string, string>} pairs */
export function labels(pairs) {
  const chips = Object.entries(pairs).map(([key, value]) => `${key}=${value}`);
  return chips.map((text) => h("span.chip", { title: text }, name(text)));
}

/**
 * @param {string} label
 * @param {number} fraction
 */
export function meter(label, fraction) {
  const percent = Math.round(Math.min(fraction, 1) * 100);
  const fill = h("span", { style: { width: `${percent}%` } });
  return h("span.meter", { role: "progressbar", "aria-label": label, "aria-valuenow": percent }, fill);
}

/**
 * @param {View} title
 * @param {View} below
 * @param {...View} tools
 */
export function heading(title, below, ...tools) {
  return h("div.heading", {}, h("div", {}, h("h1", {}, title), h("p.muted", {}, below)), h("div.tools", {}, tools));
}

/**
 * @param {string} title
 * @param {View} tools
 * @param {...View} body
 */
export function card(title, tools, ...body) {
  const header = h("header", {}, h("h2", {}, title), h("div.tools", {}, tools));
  return h("section.card", { "aria-label": title }, header, body);
}

/**
 * @param {string} label
 * @param {View} value
 * @param {View} [below]
 */
export function tile(label, value, below) {
  return h("div.tile", {}, h("span.muted", {}, label), h("strong", {}, value), h("span.muted", {}, below));
}

/**
 * @param {string} title
 * @param {...View} hint
 */
export function empty(title, ...hint) {
  return h("div.empty", {}, h("strong", {}, title), h("p.muted", {}, hint));
}

/** @param {[string, View][]} pairs of which those without a value are left out */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value);
  return h(
    "dl.facts",
    {},
    known.map(([label, value]) => h("div", { key: label }, h("dt", {}, label), h("dd", {}, value))),
  );
}

/**
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row) => string} key
 * @param {[title: string, cell: (row: Row) => View, style?: string][]} columns
 */
export function table(rows, key, columns) {
  const titles = columns.map(([title, , style]) => h("th", { class: style, scope: "col" }, h("span", {}, title)));
  /** @param {Row} row */
  const cells = (row) => columns.map(([, cell, style]) => h("td", { class: style }, cell(row)));
  const body = rows.map((row) => h("tr", { key: key(row) }, cells(row)));
  return h("div.scrolls", {}, h("table", {}, h("thead", {}, h("tr", {}, titles)), h("tbody", {}, body)));
}

/**
 * @param {string} label
 * @param {Properties} properties
 */
export function input(label, properties) {
  return h("label.field", {}, label, h("input", { autocomplete: "off", spellcheck: "false", ...properties }));
}

/**
 * @param {Properties} properties
 * @param {[value: string, text: string][]} options
 * @param {string} [chosen]
 */
export function select(properties, options, chosen) {
  const all = options.map(([value, text]) => h("option", { value, selected: value === chosen }, oneLine(text)));
  return h("select", properties, all);
}

/**
 * A search field, and the test of whether some text has every word of it.
 * @param {string} label
 */
export function filter(label) {
  let words = [""];
  /** @param {Event} event */
  const oninput = (event) => {
    words = fieldValue(event).toLowerCase().split(/\s+/);
    redraw();
  };
  return {
    field: h("input.filter", { type: "search", placeholder: label, "aria-label": label, oninput }),
    /** @param {string} text */
    passes: (text) => words.every((word) => text.toLowerCase().includes(word)),
  };
}
