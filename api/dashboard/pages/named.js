// The named snapshots.

/** @import { Page } from "../live.js" */
/** @import { Named } from "../types.js" */
import { create } from "../actions.js";
import { get, request } from "../api.js";
import { ask } from "../dialog.js";
import { h } from "../dom.js";
import { machine, path } from "../format.js";
import { refresh } from "../live.js";
import { badge, empty, filter, heading, labels, name, sandboxLink, table, when } from "../parts.js";

const TONES = /** @type {const} */ ({ ready: "good", saving: "busy", failed: "bad" });

/** @param {Named} named */
function remove(named) {
  ask({
    title: ["Remove ", name(named.name), "?"],
    confirm: "Remove",
    danger: true,
    body: h("p.muted", {}, "This erases it and its share codes for good. Sandboxes that started from it are kept."),
    async run() {
      await request("DELETE", path`/saved-snapshots/${named.name}`);
      await refresh();
    },
  });
}

/** @param {Named} named */
function identity(named) {
  const href = named.snapshotId && path`#/snapshots/${named.snapshotId}`;
  return [h("a.name", { href }, name(named.name)), h("div.below", {}, labels(named.labels), named.error)];
}

/** @param {Named} named */
function actions(named) {
  return [
    named.snapshotId && h("button.quiet", { onclick: () => create(named.name) }, "New sandbox"),
    h("button.quiet.danger", { onclick: () => remove(named) }, "Remove"),
  ];
}

/** @returns {Page<Named[]>} */
export function namedPage() {
  const search = filter("Filter by name");

  /** @param {Named[]} all */
  function rows(all) {
    const shown = all.filter((named) => search.passes(named.name));
    if (!all.length) {
      const command = h("code", {}, "slipway snapshot save");
      return empty("No named snapshots yet", "Use “Save as” on a sandbox's page, or ", command, ".");
    }
    if (!shown.length) return empty("No name matches");
    return table(shown, (named) => named.name, [
      ["Name", identity, "main"],
      ["Status", ({ status }) => badge(status, TONES[status]), "state"],
      ["Image", ({ image }) => name(image ?? ""), "wide clipped"],
      ["Size", machine, "wide muted"],
      ["Saved from", (named) => sandboxLink(named.sourceSandboxId), "wide"],
      ["Created", (named) => when(named.createdAt), "wide muted"],
      ["Actions", actions, "actions"],
    ]);
  }

  return {
    live: true,
    moving: (all) => all.some(({ status }) => status === "saving"),
    load: async () => (await get("/saved-snapshots")).snapshots,
    title: () => "Named snapshots",
    view: (all) => [
      heading("Named snapshots", "Disks that never expire, for new sandboxes to start from."),
      h("section.card", {}, h("header", {}, h("span.muted", {}, `${all.length} in all`), search.field), rows(all)),
    ],
  };
}
