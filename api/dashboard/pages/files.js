// The folders and files of a snapshot. A guest chose every name and every byte, so they are only ever shown as text.

/** @import { View } from "../dom.js" */
/** @import { Page } from "../live.js" */
/** @import { Entry, Tree } from "../types.js" */
import { get, identity, Problem, request } from "../api.js";
import { complain } from "../dialog.js";
import { h } from "../dom.js";
import { bytes, path, sentence } from "../format.js";
import { empty, filter, heading, name, sandboxLink, when } from "../parts.js";

export const MAX_TEXT = 256 * 1024;
export const MAX_ROWS = 1000;
/** A download passes through the browser's memory. */
const MAX_DOWNLOAD = 2 ** 30;

/** @typedef {{text: string | null, cut: boolean}} Contents `text` is null for a file that is not UTF-8 text */

/**
 * The start of a file.
 * @param {string} snapshot
 * @param {string} file
 * @returns {Promise<Contents>}
 */
export async function read(snapshot, file) {
  const asked = request("GET", path`/snapshots/${snapshot}/files?path=${file}`, {
    headers: { Range: `bytes=0-${MAX_TEXT}` },
  });
  const response = await asked.catch((error) => {
    if (!(error instanceof Problem && error.code === "invalid_range")) throw error;
  });
  if (!response) return { text: "", cut: false };
  if (response.status !== 206) {
    await response.body?.cancel();
    throw new Error("it is a folder");
  }
  const start = new Uint8Array(await response.arrayBuffer());
  const cut = start.length > MAX_TEXT;
  try {
    return {
      text: start.includes(0) ? null : new TextDecoder("utf-8", { fatal: true }).decode(start, { stream: cut }),
      cut,
    };
  } catch {
    return { text: null, cut };
  }
}

/**
 * @param {string} snapshot
 * @param {string} folder
 * @returns {Promise<Tree>}
 */
export function tree(snapshot, folder) {
  return get(path`/snapshots/${snapshot}/tree?recursive=false&path=${folder}`);
}

/**
 * A list beside what is chosen from it.
 * @param {View} header
 * @param {View[]} rows no more than `MAX_ROWS`
 * @param {{total: number, truncated: boolean, none: View}} about
 * @param {View} chosen
 */
export function browser(header, rows, { total, truncated, none }, chosen) {
  const cut = total > rows.length && `These are ${rows.length} of ${total}. The filter finds the rest. `;
  const footer = (cut || truncated) && h("footer", {}, cut, truncated && "There are more than the daemon lists.");
  const list = h("section.card", {}, h("header", {}, header), total ? h("ul.files", {}, rows) : none, footer);
  return h("div.browser", {}, list, h("section.card", { "aria-label": "Contents" }, chosen));
}

/** @param {string} file */
function lastName(file) {
  return file.slice(file.lastIndexOf("/") + 1);
}

/**
 * @param {string} snapshot
 * @param {string} file
 */
async function download(snapshot, file) {
  const blob = await (await request("GET", path`/snapshots/${snapshot}/files?path=${file}`)).blob();
  const href = URL.createObjectURL(blob.slice(0, blob.size, "application/octet-stream"));
  Object.assign(document.createElement("a"), { href, download: lastName(file) }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * @param {string} snapshot
 * @param {Entry} entry
 * @param {Contents | Error} contents
 */
function preview(snapshot, entry, contents) {
  const size = entry.size ?? 0;
  const save =
    size > MAX_DOWNLOAD
      ? h("code", {}, "slipway snapshot pull")
      : h("button", { onclick: () => download(snapshot, entry.path).catch(complain) }, "Download");
  const about = h("span.muted", {}, `${bytes(size)} · ${entry.mode} · `, when(entry.modifiedAt));
  const header = h("header", {}, h("h2.mono", {}, name(lastName(entry.path))), h("div.tools", {}, about, save));
  if (contents instanceof Error) return [header, empty("It cannot be read", sentence(contents))];
  if (!contents.text) return [header, contents.text === null ? empty("This is not text") : empty("This file is empty")];
  const text = h("pre.text", { key: entry.path, tabindex: 0 }, contents.text.replaceAll("\r\n", "\n"));
  return [header, text, contents.cut && h("footer", {}, `These are its first ${bytes(MAX_TEXT)}.`)];
}

/** @type {{key: string, listed: Tree, search: ReturnType<typeof filter>} | undefined} kept while its files are opened */
let last;
identity.addEventListener("change", () => {
  last = undefined;
});

/**
 * @param {string} snapshot
 * @param {string} folder
 * @param {string | null} file
 * @returns {Page<{listed: Tree, search: ReturnType<typeof filter>, contents: Contents | Error | null}>}
 */
export function filesPage(snapshot, folder, file) {
  const key = `${snapshot}/${folder}`;
  /** @param {string} to */
  const inFolder = (to) => path`#/snapshots/${snapshot}?path=${to}`;

  /** @param {Entry} entry */
  function row(entry) {
    const title = name(lastName(entry.path) + (entry.kind === "dir" ? "/" : ""));
    const href = entry.kind === "dir" ? inFolder(entry.path) : inFolder(folder) + path`&file=${entry.path}`;
    const link = { href, class: entry.kind, "aria-current": entry.path === file };
    return h(
      "li",
      { key: entry.path },
      entry.kind === "symlink"
        ? h("span.symlink", {}, title, h("span.muted", {}, "→ ", name(entry.target ?? "")))
        : h("a", link, title, h("span.muted", {}, entry.kind === "file" && bytes(entry.size ?? 0))),
    );
  }

  const steps = folder.split("/").filter(Boolean);
  const trail = steps.map((step, place) => [
    h("a", { href: inFolder(steps.slice(0, place + 1).join("/")) }, name(step)),
    "/",
  ]);

  return {
    key,
    async load() {
      const contents = file === null ? null : read(snapshot, file).catch((error) => error);
      if (last?.key !== key) last = { key, listed: await tree(snapshot, folder), search: filter("Filter") };
      return { ...last, contents: await contents };
    },
    title: () => `/${file ?? folder}`,
    view({ listed, search, contents }) {
      const entries = listed.entries.filter((entry) => search.passes(lastName(entry.path)));
      entries.sort(
        (one, other) => Number(other.kind === "dir") - Number(one.kind === "dir") || (one.path < other.path ? -1 : 1),
      );
      const chosen = listed.entries.find((entry) => entry.path === file);
      const ofSandbox = listed.sandboxId.startsWith("bx_");
      return [
        heading(ofSandbox ? `Snapshot ${listed.generation}` : "Named snapshot", [
          ofSandbox && ["Of ", sandboxLink(listed.sandboxId), " · "],
          h("span.mono", {}, snapshot),
        ]),
        browser(
          [
            h("nav.trail.mono", { "aria-label": "Folders" }, h("a", { href: inFolder("") }, "disk"), "/", trail),
            search.field,
          ],
          entries.slice(0, MAX_ROWS).map(row),
          { total: entries.length, truncated: listed.truncated, none: empty("Nothing here") },
          chosen && contents
            ? preview(snapshot, chosen, contents)
            : empty("Choose a file", "It is read with no machine."),
        ),
      ];
    },
  };
}
