// The list of sandboxes.

/** @import { Page } from "../live.js" */
/** @import { Sandbox } from "../types.js" */
import { buttons, create } from "../actions.js";
import { list } from "../api.js";
import { h } from "../dom.js";
import { machine, path } from "../format.js";
import { redraw, refresh } from "../live.js";
import { badge, empty, filter, heading, isChanging, labels, name, state, table, when } from "../parts.js";

const STEP = 200;

/** @type {Record<string, (sandbox: Sandbox) => boolean>} */
const GROUPS = {
  All: () => true,
  Running: ({ state }) => state !== "archived" && state !== "error",
  Stopped: ({ state }) => state === "archived",
  Failing: ({ state, saveError }) => state === "error" || saveError !== null,
};

/** @param {Sandbox} sandbox */
function identity(sandbox) {
  const link = h("a.name", { href: path`#/sandboxes/${sandbox.id}`, title: sandbox.name }, name(sandbox.name));
  const id = sandbox.name !== sandbox.id && h("span.mono.muted", {}, sandbox.id);
  return [link, h("div.below", {}, id, sandbox.kernelOutdated && badge("old kernel", "busy"), labels(sandbox.labels))];
}

/** @param {Sandbox} sandbox */
function saved({ saveError, dataExpiredAt, storedUpTo, snapshots }) {
  if (saveError) return badge("failing", "bad");
  if (dataExpiredAt) return "erased";
  return storedUpTo ? when(storedUpTo) : snapshots ? "not yet" : "never";
}

/** @param {Sandbox} sandbox */
function next({ archiveAfter, dataExpiresAt }) {
  if (archiveAfter) return ["stops ", when(archiveAfter)];
  return dataExpiresAt && ["expires ", when(dataExpiresAt)];
}

/** @returns {Page<{items: Sandbox[], more: boolean}>} */
export function sandboxesPage() {
  let [group, count] = ["All", STEP];
  const search = filter("Filter by name, id, image or label");

  /** @param {Sandbox} sandbox */
  function wanted(sandbox) {
    const pairs = Object.entries(sandbox.labels).map((pair) => pair.join("="));
    return GROUPS[group](sandbox) && search.passes([sandbox.name, sandbox.id, sandbox.image, ...pairs].join(" "));
  }

  /** @param {Sandbox[]} all */
  function tabs(all) {
    const tabs = Object.entries(GROUPS).map(([title, has]) => {
      const onclick = () => {
        group = title;
        redraw();
      };
      return h(
        "button",
        { "aria-pressed": String(title === group), onclick },
        title,
        h("span", {}, all.filter(has).length),
      );
    });
    return h("div.tabs", { role: "group", "aria-label": "State" }, tabs);
  }

  function showMore() {
    count += STEP;
    refresh();
  }

  /** @param {Sandbox[]} all */
  function rows(all) {
    const shown = all.filter(wanted);
    if (!all.length) return empty("No sandboxes yet", "Make one here, or with ", h("code", {}, "slipway new"), ".");
    if (!shown.length) return empty("No sandbox matches", "Try another state, or fewer words.");
    return table(shown, ({ id }) => id, [
      ["Name", identity, "main"],
      ["State", state, "state"],
      ["Image", (sandbox) => name(sandbox.image), "wide clipped"],
      ["Size", machine, "wide muted"],
      ["Saved", saved, "wide muted"],
      ["Next", next, "wide muted"],
      ["Actions", (sandbox) => buttons(sandbox, "quiet"), "actions"],
    ]);
  }

  return {
    live: true,
    moving: ({ items }) => items.some(isChanging),
    load: () => list("/sandboxes", "sandboxes", count),
    title: () => "Sandboxes",
    view: ({ items, more }) => [
      heading(
        "Sandboxes",
        "Each is a virtual machine whose disk is saved as it changes.",
        h("button.primary", { "aria-keyshortcuts": "c", onclick: () => create() }, "New sandbox"),
      ),
      h(
        "section.card",
        {},
        h("header", {}, tabs(items), search.field),
        rows(items),
        more &&
          h(
            "footer",
            {},
            `The counts and the filter cover the newest ${items.length}.`,
            h("button", { onclick: showMore }, "Load more"),
          ),
      ),
    ],
  };
}
