// A sandbox's snapshots, newest first, and what can be done with each.

/** @import { Sandbox, Snapshot } from "../types.js" */
import { act, fork, isAsking, rollBack, saveAs } from "../actions.js";
import { h } from "../dom.js";
import { bytes, path } from "../format.js";
import { redraw, refresh } from "../live.js";
import { card, empty, when } from "../parts.js";

const STEP = 20;

/** @type {Record<string, string | undefined>} */
const REASONS = {
  minute: "Routine save",
  taken: "Taken on request",
  named: "Given a name",
  fork: "At a fork",
  stop: "At a stop",
  rollback: "Rolled back",
  salvage: "From a lost machine",
  stranded: "Left on a lost host",
};

export function timeline() {
  let count = STEP;
  /** @type {Snapshot[]} the last two that were ticked */
  let ticked = [];

  /**
   * @param {Sandbox} sandbox
   * @param {Snapshot} snapshot
   * @param {Snapshot | undefined} older
   */
  function row(sandbox, snapshot, older) {
    const { id, generation } = snapshot;
    const checked = ticked.some((other) => other.id === id);
    const onchange = () => {
      ticked = checked ? ticked.filter((other) => other.id !== id) : [...ticked, snapshot].slice(-2);
      redraw();
    };
    const changes = older ? { href: path`#/snapshots/${older.id}/${id}` } : { "aria-disabled": true };
    return h(
      "li",
      { key: id, "aria-label": `Snapshot ${generation}` },
      h("input", { type: "checkbox", "aria-label": `Compare snapshot ${generation}`, checked, onchange }),
      h("span.number", { title: id }, generation),
      h(
        "div.what",
        {},
        h("span", {}, REASONS[snapshot.reason] ?? snapshot.reason),
        h("span.muted", {}, when(snapshot.createdAt), ` · added ${bytes(snapshot.sizeBytes)}`),
      ),
      h(
        "div.tools",
        {},
        h("a.button.quiet", { href: path`#/snapshots/${id}` }, "Browse"),
        h("a.button.quiet", changes, "Changes"),
        h("button.quiet", { onclick: () => fork(sandbox, snapshot) }, "Fork"),
        h("button.quiet", { onclick: () => rollBack(sandbox, snapshot) }, "Roll back"),
      ),
    );
  }

  function showMore() {
    count += STEP;
    refresh();
  }

  /**
   * @param {Sandbox} sandbox
   * @param {{items: Snapshot[], more: boolean}} history
   */
  function view(sandbox, { items, more }) {
    if (!sandbox.snapshots) return card("Snapshots", null, empty("Snapshots are off", "A stop erases this disk."));
    const [from, to] = ticked.toSorted((one, other) => one.generation - other.generation);
    const compare = to
      ? h(
          "a.button.primary",
          { href: path`#/snapshots/${from.id}/${to.id}` },
          `Compare ${from.generation} and ${to.generation}`,
        )
      : h("span.muted.wide", {}, items.length > 1 && "Tick two to compare");
    const take = { "aria-disabled": isAsking(sandbox), onclick: () => act(sandbox, "snapshots") };
    const rows = items.map((snapshot, place) => row(sandbox, snapshot, items[place + 1]));
    return card(
      "Snapshots",
      [
        compare,
        !sandbox.dataExpiredAt && h("button.quiet", { onclick: () => saveAs(sandbox) }, "Save as…"),
        sandbox.state === "idle" && h("button", take, "Take snapshot"),
      ],
      rows.length
        ? h("ol.timeline", {}, rows)
        : empty("None yet", "One is taken each minute in which the disk changes."),
      more && h("footer", {}, h("button", { onclick: showMore }, "Show older")),
    );
  }

  return { view, count: () => count };
}
