// The files that differ between two snapshots, and the lines that differ in one of them.

/** @import { Line } from "../diff.js" */
/** @import { Page } from "../live.js" */
/** @import { Change, Tree } from "../types.js" */
import { get, identity } from "../api.js";
import { diff } from "../diff.js";
import { h } from "../dom.js";
import { bytes, path, sentence } from "../format.js";
import { empty, filter, heading, name, sandboxLink } from "../parts.js";
import { browser, MAX_ROWS, MAX_TEXT, read, tree } from "./files.js";

const MAX_LINES = 5000;
const SIGNS = { added: "+", removed: "−", changed: "~", same: " ", gap: "⋯" };

/**
 * @typedef {object} Comparison
 * @property {string} key
 * @property {Change[]} changes
 * @property {boolean} truncated
 * @property {Tree[]} ends
 * @property {ReturnType<typeof filter>} search
 */

/** @type {Comparison | undefined} kept while its files are opened */
let last;
identity.addEventListener("change", () => {
  last = undefined;
});

/**
 * @param {string} before
 * @param {string} after
 * @param {Change} file
 * @returns {Promise<Line[] | string>} its lines, or why there are none to show
 */
async function linesOf(before, after, file) {
  const nothing = { text: "", cut: false };
  try {
    const [old, now] = await Promise.all([
      file.change === "added" ? nothing : read(before, file.path),
      file.change === "removed" ? nothing : read(after, file.path),
    ]);
    if (old.text === null || now.text === null) return "This is not text.";
    if (old.cut || now.cut) return `It has more than ${bytes(MAX_TEXT)}.`;
    if (old.text !== now.text) return diff(old.text, now.text);
    return file.change === "changed" ? "Only its permissions, owner or kind changed." : "This file is empty.";
  } catch (error) {
    return sentence(error);
  }
}

/** @param {Line} line */
function lineRow({ change, text, before, after }) {
  const unended = change !== "gap" && !text.endsWith("\n") && h("span.muted", {}, " (no new line)");
  const cells = [before, after, SIGNS[change]].map((cell) => h("span.margin", {}, cell));
  return h("div", { class: change }, cells, h("span", {}, text.replace(/\n$/, ""), unended));
}

/**
 * @param {string} file
 * @param {Line[] | string} lines
 */
function preview(file, lines) {
  const header = h("header", {}, h("h2.mono", {}, name(`/${file}`)));
  if (typeof lines === "string") return [header, empty("No lines to show", lines)];
  const cut = lines.length > MAX_LINES && h("footer", {}, `These are the first ${MAX_LINES} lines.`);
  return [header, h("div.text.lines", { key: file, tabindex: 0 }, lines.slice(0, MAX_LINES).map(lineRow)), cut];
}

/**
 * @param {string} before
 * @param {string} after
 * @param {string | null} file
 * @returns {Page<Comparison & {lines: Line[] | string | undefined}>}
 */
export function comparePage(before, after, file) {
  const key = `${before} ${after}`;

  /** @param {Change} changed */
  function row({ change, kind, path: where }) {
    const sign = h("span.sign", { class: change, title: change, role: "img", "aria-label": change }, SIGNS[change]);
    const title = name(`/${where}${kind === "dir" ? "/" : ""}`);
    const link = { href: path`#/snapshots/${before}/${after}?file=${where}`, "aria-current": where === file };
    return h(
      "li",
      { key: `${change} ${where}` },
      kind === "file" ? h("a", link, sign, title) : h("span.muted", {}, sign, title),
    );
  }

  return {
    key,
    async load() {
      if (last?.key !== key) {
        const found = get(path`/snapshots/${before}/diff/${after}`);
        const [{ changes, truncated }, ...ends] = await Promise.all([found, tree(before, ""), tree(after, "")]);
        last = { key, changes, truncated, ends, search: filter("Filter") };
      }
      const chosen = last.changes.find((change) => change.path === file);
      return { ...last, lines: chosen && (await linesOf(before, after, chosen)) };
    },
    title: () => "Changes",
    view({ changes, truncated, ends: [from, to], search, lines }) {
      const shown = changes.filter((change) => search.passes(change.path));
      const counts = ["added", "changed", "removed"].map(
        (kind) => `${changes.filter(({ change }) => change === kind).length} ${kind}`,
      );
      return [
        heading(`Changes from snapshot ${from.generation} to ${to.generation}`, [
          to.sandboxId.startsWith("bx_") && ["Of ", sandboxLink(to.sandboxId)],
        ]),
        browser(
          [h("span.muted", {}, counts.join(", ")), search.field],
          shown.slice(0, MAX_ROWS).map(row),
          { total: shown.length, truncated, none: empty(changes.length ? "No path matches" : "No file differs") },
          file !== null && lines
            ? preview(file, lines)
            : empty("Choose a file", "You will see the lines that changed."),
        ),
      ];
    },
  };
}
