// The hosts, for the operator.

/** @import { Page } from "../live.js" */
/** @import { Host } from "../types.js" */
import { follow, get, post, request } from "../api.js";
import { ask, complain, notify } from "../dialog.js";
import { h } from "../dom.js";
import { bytes, path } from "../format.js";
import { redraw, refresh } from "../live.js";
import { badge, heading, meter, name, table, tile, when } from "../parts.js";

const TONES = /** @type {const} */ ({ up: "good", stopped: "off", lost: "bad" });

/** @type {Map<string, string>} the last word of each drain that this tab began */
const drains = new Map();

/** @param {Host} host */
async function moveSandboxes(host) {
  drains.set(host.id, "Draining");
  redraw();
  try {
    /** @type {{moved: string[], left: {id: string, why: string}[]}} */
    const { moved, left } = await follow(path`/hosts/${host.id}/drain`, (message) => {
      drains.set(host.id, message);
      redraw();
    });
    const stuck = left.length > 0 && `, and ${left.length} stayed. ${left[0].id}: ${left[0].why}`;
    notify([`${moved.length} moved off `, name(host.name), stuck, "."], left.length > 0);
  } catch (error) {
    complain(error);
  }
  drains.delete(host.id);
  await refresh();
}

/** @param {Host} host */
function actions(host) {
  const drain = () =>
    ask({
      title: ["Drain ", name(host.name), "?"],
      confirm: "Drain",
      danger: true,
      body: h("p.muted", {}, "No sandbox starts on it until it is undrained, and those that it has move to others."),
      run: async () => void moveSandboxes(host),
    });
  const undrain = () => post(path`/hosts/${host.id}/undrain`).then(refresh, complain);
  const forget = () =>
    ask({
      title: ["Forget ", name(host.name), "?"],
      confirm: "Forget",
      danger: true,
      body: h(
        "p.muted",
        {},
        "This is for a host that will not come back. What its sandboxes had not saved is given up.",
      ),
      run: () => request("DELETE", path`/hosts/${host.id}`).then(refresh),
    });
  // One without an address is on SQLite, and so has no other to move to.
  if (host.current && !host.address) return null;
  if (host.state !== "up") return h("button.quiet.danger", { onclick: forget }, "Forget");
  return h("button.quiet", { onclick: host.draining ? undrain : drain }, host.draining ? "Undrain" : "Drain");
}

/** @param {Host} host */
function identity(host) {
  const about = [host.address, host.current && "serves this page"].filter(Boolean).join(" · ");
  return [h("span.name", { title: host.id }, name(host.name)), h("div.below.muted", {}, drains.get(host.id) ?? about)];
}

/** @param {Host} host */
function state({ state, draining }) {
  return state === "up" && draining ? badge("draining", "busy") : badge(state, TONES[state]);
}

/** @param {Host} host */
function memory({ state, hypervisor, memoryFreeBytes: free, memoryTotalBytes: total }) {
  if (state !== "up" || hypervisor === "none") return null;
  return [
    meter("Memory in use", 1 - free / total),
    h("span.muted.small", {}, `${bytes(free)} free of ${bytes(total)}`),
  ];
}

/** @param {Host[]} hosts */
function tiles(hosts) {
  const up = hosts.filter((host) => host.state === "up");
  /** @param {"sandboxes" | "memoryFreeBytes" | "memoryTotalBytes"} field */
  const total = (field) => up.reduce((sum, host) => sum + (host.hypervisor === "none" ? 0 : host[field]), 0);
  return h(
    "div.tiles",
    {},
    tile("Hosts up", up.length, `Of ${hosts.length}`),
    tile("Sandboxes on them", total("sandboxes"), "Of every account"),
    tile("Free for sandboxes", bytes(total("memoryFreeBytes")), `Of ${bytes(total("memoryTotalBytes"))}`),
  );
}

/** @returns {Page<Host[]>} */
export function hostsPage() {
  return {
    live: true,
    moving: () => drains.size > 0,
    load: async () => (await get("/hosts")).hosts,
    title: () => "Hosts",
    view: (hosts) => [
      heading("Hosts", "The machines that share this database and this bucket."),
      tiles(hosts),
      h(
        "section.card",
        {},
        table(hosts, (host) => host.id, [
          ["Host", identity, "main"],
          ["State", state, "state"],
          ["Sandboxes", (host) => host.sandboxes, "number"],
          ["Memory", memory, "wide bar"],
          ["Hypervisor", (host) => host.hypervisor, "wide muted"],
          ["Version", (host) => host.version, "wide muted"],
          ["Last seen", (host) => when(host.seenAt), "wide muted"],
          ["Actions", actions, "actions"],
        ]),
      ),
    ],
  };
}
