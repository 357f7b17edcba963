// What can be done to a sandbox, and the questions that come first.

/** @import { Named, Sandbox, Snapshot } from "./types.js" */
import { get, post, request } from "./api.js";
import { ask, complain, notify } from "./dialog.js";
import { h } from "./dom.js";
import { path } from "./format.js";
import { redraw, refresh } from "./live.js";
import { input, name, select } from "./parts.js";

/** @type {Set<string>} sandboxes for which a request is on its way */
const asking = new Set();

/** @param {string} id */
function visit(id) {
  location.hash = path`#/sandboxes/${id}`;
}

/**
 * @param {Sandbox} sandbox
 * @param {"stop" | "pause" | "resume" | "recover" | "snapshots"} route
 */
export async function act({ id }, route) {
  if (asking.has(id)) return;
  asking.add(id);
  redraw();
  try {
    const { snapshot } = await post(path`/sandboxes/${id}/${route}`);
    if (snapshot) notify(`The disk is saved, as snapshot ${snapshot.generation}.`);
  } catch (error) {
    complain(error);
  }
  await refresh();
  asking.delete(id);
  redraw();
}

/** @param {Sandbox} sandbox */
export function isAsking({ id }) {
  return asking.has(id);
}

/** @param {string} [chosen] */
function autoStop(chosen) {
  /** @type {[string, string][]} */
  const times = [
    ["3600", "In an hour"],
    ["28800", "In 8 hours"],
    ["86400", "In a day"],
    ["604800", "In a week"],
    ["never", "Never"],
  ];
  return h("label.field", {}, "Auto-stop", select({ name: "ttl" }, times, chosen));
}

/** @param {(name: string) => string} field */
function ttlSeconds(field) {
  return field("ttl") === "never" ? null : Number(field("ttl"));
}

/** @param {(name: string) => string} field */
function naming(field) {
  return field("name") ? { name: field("name"), uniqueName: true } : {};
}

/** @param {string} label */
function withMemory(label) {
  return h("label.check", {}, h("input", { type: "checkbox", name: "live" }), label);
}

const NAME = { name: "name", placeholder: "Optional", maxlength: 120 };

/** @param {string} [from] a named snapshot */
export async function create(from) {
  // A key may be allowed to create, and not to list these.
  const lists = await Promise.allSettled([get("/images"), get("/saved-snapshots")]);
  /** @type {{images?: {name: string}[], snapshots?: Named[]}[]} */
  const [{ images = [] }, { snapshots = [] }] = lists.map((list) => (list.status === "fulfilled" ? list.value : {}));
  /** @type {[string, string][]} */
  const origins = [];
  for (const image of images) origins.push([`image:${image.name}`, `Image: ${image.name}`]);
  for (const named of snapshots) if (named.snapshotId) origins.push([`from:${named.name}`, `Snapshot: ${named.name}`]);
  /** @type {[string, string][]} */
  const sizes = [
    ["", "The snapshot's own, or the default"],
    ["small", "small: 2 vCPU, 4 GiB"],
    ["default", "default: 4 vCPU, 8 GiB"],
    ["large", "large: 8 vCPU, 16 GiB"],
    ["xlarge", "xlarge: 16 vCPU, 32 GiB"],
  ];
  ask({
    title: "New sandbox",
    confirm: "Create",
    body: [
      input("Name", NAME),
      h("label.field", {}, "Start from", select({ name: "origin" }, origins, from ? `from:${from}` : "image:base")),
      h("label.field", {}, "Size", select({ name: "type" }, sizes)),
      autoStop(),
    ],
    async run(field) {
      const [kind, ...origin] = (field("origin") || "image:base").split(":");
      const wanted = { [kind]: origin.join(":"), type: field("type") || null, ttlSeconds: ttlSeconds(field) };
      visit((await post("/sandboxes", { ...wanted, ...naming(field) })).sandbox.id);
    },
  });
}

/**
 * @param {Sandbox} sandbox
 * @param {Snapshot} [at]
 */
export function fork(sandbox, at) {
  ask({
    title: ["Fork ", name(sandbox.name)],
    confirm: "Fork",
    body: [
      h("p.muted", {}, `A new sandbox starts from the disk ${at ? `of snapshot ${at.generation}` : "as it is now"}.`),
      input("Name", NAME),
      autoStop(),
      !at && sandbox.state === "idle" && withMemory("Copy the memory too, so that its processes carry on"),
    ],
    async run(field) {
      const wanted = { at: at?.id, live: field("live") ? true : null, ttlSeconds: ttlSeconds(field) };
      visit((await post(path`/sandboxes/${sandbox.id}/fork`, { ...wanted, ...naming(field) })).id);
    },
  });
}

/**
 * @param {Sandbox} sandbox
 * @param {Snapshot} to
 */
export function rollBack(sandbox, to) {
  const restart = sandbox.state === "idle" ? " The sandbox starts again, without its processes." : "";
  ask({
    title: `Roll back to snapshot ${to.generation}?`,
    confirm: "Roll back",
    danger: true,
    body: h("p.muted", {}, `The present disk is saved first, so you can come back to it.${restart}`),
    async run() {
      await post(path`/sandboxes/${sandbox.id}/rollback`, { snapshotId: to.id });
      notify(`Rolled back to snapshot ${to.generation}.`);
      await refresh();
    },
  });
}

/** @param {Sandbox} sandbox */
export function saveAs(sandbox) {
  ask({
    title: "Save as a named snapshot",
    confirm: "Save",
    body: [
      h("p.muted", {}, "A name never expires, and new sandboxes can start from it. One that is in use is replaced."),
      input("Name", { name: "name", required: true }),
      sandbox.state === "idle" && withMemory("Save the memory too, so that they start with its processes"),
    ],
    async run(field) {
      const wanted = { sandboxId: sandbox.id, name: field("name"), live: Boolean(field("live")), wait: true };
      await post("/saved-snapshots", wanted);
      notify(["Saved as ", h("a", { href: "#/named" }, name(wanted.name)), "."]);
      await refresh();
    },
  });
}

/** @param {Sandbox} sandbox */
export function extend(sandbox) {
  ask({
    title: "Change the auto-stop",
    confirm: "Change",
    body: autoStop(sandbox.archiveAfter ? "3600" : "never"),
    async run(field) {
      await request("PATCH", path`/sandboxes/${sandbox.id}`, { body: { ttlSeconds: ttlSeconds(field) } });
      await refresh();
    },
  });
}

/**
 * Asks first if the stop would erase the disk.
 * @param {Sandbox} sandbox
 */
async function stop(sandbox) {
  // An account's policy does not cover an organization's sandboxes, and not every key may read it.
  const policy = sandbox.visibility ? undefined : await get("/account/data-retention").catch(() => undefined);
  if (sandbox.snapshots && !policy?.enabled) return act(sandbox, "stop");
  const why = sandbox.snapshots ? "This account keeps no stopped sandbox's data" : "It was made without snapshots";
  ask({
    title: ["Stop ", name(sandbox.name), "?"],
    confirm: "Stop and erase",
    danger: true,
    body: h("p.muted", {}, `${why}, so a stop erases its disk.`),
    run: () => act(sandbox, "stop"),
  });
}

/** @param {Sandbox} sandbox */
function erase(sandbox) {
  ask({
    title: ["Delete ", name(sandbox.name), "?"],
    confirm: "Delete",
    danger: true,
    body: h("p.muted", {}, `This erases the disk of ${sandbox.id} and its snapshots for good. Its forks are kept.`),
    async run() {
      await request("DELETE", path`/sandboxes/${sandbox.id}`, { headers: { "X-Ascii-Confirm-Delete": sandbox.id } });
      if (location.hash.startsWith("#/sandboxes/")) location.hash = "#/sandboxes";
      else await refresh();
    },
  });
}

/**
 * The lifecycle's buttons. Each keeps its place whatever the state, so that none moves under a pointer or loses focus.
 * @param {Sandbox} sandbox
 * @param {string} [style]
 */
export function buttons(sandbox, style = "") {
  const { state } = sandbox;
  const [runs, usable] = [state === "idle", sandbox.access !== "view" && !sandbox.dataExpiredAt];
  /** @type {(word: string, possible: boolean, run: () => void, tone?: string) => import("./dom.js").Tag} */
  const button = (word, possible, run, tone = "") => {
    const allowed = possible && !asking.has(sandbox.id);
    return h("button", { class: `${style} ${tone}`, "aria-disabled": !allowed, onclick: allowed ? run : null }, word);
  };
  return [
    ["archiving", "archived", "error"].includes(state)
      ? button("Resume", usable, () => act(sandbox, "resume"), "toggle")
      : button("Stop", true, () => stop(sandbox), "toggle"),
    button("Pause", runs && usable && sandbox.snapshots, () => act(sandbox, "pause")),
    button("Fork", usable && sandbox.snapshots, () => fork(sandbox)),
    button("Delete", true, () => erase(sandbox), "danger"),
  ];
}
