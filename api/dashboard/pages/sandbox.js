// One sandbox: its state, its terminal, its disk, its last start and its history.

/** @import { Page } from "../live.js" */
/** @import { Sandbox, Snapshot } from "../types.js" */
import { act, buttons, extend } from "../actions.js";
import { get, list, Problem } from "../api.js";
import { ask } from "../dialog.js";
import { h } from "../dom.js";
import { machine, milliseconds, path } from "../format.js";
import { card, empty, facts, heading, isChanging, labels, meter, name, sandboxLink, state, when } from "../parts.js";
import { closeShell, openShell, shellOf } from "../terminal/shell.js";
import { timeline } from "./timeline.js";

/** In milliseconds: how long a list of snapshots may be kept. */
const RELIST = 300_000;

/** @type {Record<string, string | undefined>} */
const MACHINES = {
  spare: "from a spare machine",
  restore: "from a template",
  boot: "from a cold boot",
  memory: "from its saved memory",
  kept: "on the machine that it had",
};

/** @type {Record<string, string | undefined>} */
const PHASES = {
  image: "Finding the image, or building it",
  overlay: "Opening the disk on the host",
  machine: "Getting a machine",
  disk: "Waiting for the disk to appear in the guest",
  mount: "Mounting it",
  grow: "Growing its file system",
  kernel: "Setting entropy, the clock, the host name and the address",
  identity: "Giving it a machine id and host keys",
  environment: "Writing variables and files",
  agent: "The rest of the round trip to the agent",
};

/** @param {Sandbox} sandbox */
function alerts(sandbox) {
  const { error, saveError, stop, setupError, dataExpiredAt } = sandbox;
  const stopping = sandbox.state === "archiving" || sandbox.state === "archived";
  const problems = [
    error && ["It is not running: ", error],
    saveError && ["Its disk is not being saved: ", saveError],
    stopping && stop?.error && ["Its stop met a problem: ", stop.error],
    setupError && ["Its setup failed: ", setupError],
    dataExpiredAt && ["Its disk was erased ", when(dataExpiredAt), "."],
  ];
  return problems.map((problem) => problem && h("p.alert.bad", {}, problem));
}

/** @param {Sandbox} sandbox */
function terminal(sandbox) {
  const [shell, runs] = [shellOf(sandbox.id), sandbox.state === "idle" && sandbox.access !== "view"];
  const open = { "aria-keyshortcuts": "t", onclick: () => openShell(sandbox.id) };
  const asRoot = h("button.quiet", { onclick: () => openShell(sandbox.id, "root") }, "As root");
  const idle = sandbox.access === "view" ? "This sandbox is private." : "A terminal needs a running sandbox.";
  const connected = shell && !shell.ending;
  return card(
    "Terminal",
    [
      h("span.muted", { role: "status" }, shell && (shell.ending ?? "Shift+Tab leaves it")),
      runs && !connected && asRoot,
      runs && !connected && h("button", open, "Open terminal"),
      connected && h("button", { ...open, hidden: true }),
      shell && h("button.quiet", { onclick: () => closeShell(sandbox.id) }, "Close"),
    ],
    shell
      ? h("div", { key: "shell", holds: shell.view.element })
      : h("p.muted.inset", {}, runs ? "A login shell, which stays open while you look at other pages." : idle),
  );
}

/** @param {Sandbox} sandbox */
function disk(sandbox) {
  const { hydrationPercent: percent, storedUpTo, dataExpiresAt } = sandbox;
  const hydration = percent !== null && [
    h("div.split", {}, h("span", {}, percent === 100 ? "All on this host" : "Arriving on this host"), `${percent}%`),
    meter("Hydration", percent / 100),
    percent < 100 && h("p.muted", {}, "Commands work meanwhile. What they read is fetched first."),
  ];
  return card(
    "Disk",
    null,
    hydration && h("div.inset.stack", {}, hydration),
    facts([
      ["Saved up to", storedUpTo ? when(storedUpTo) : sandbox.snapshots ? "Not saved yet" : "A stop erases it"],
      ["Size", `${sandbox.diskGiB} GiB`],
      ["Expires", dataExpiresAt && when(dataExpiresAt)],
    ]),
  );
}

/** @param {Sandbox} sandbox */
function lastStart({ lastStart: start }) {
  if (!start) return card("Last start", null, h("p.muted.inset", {}, "It has not started yet."));
  const total = start.phases.reduce((sum, phase) => sum + phase.milliseconds, 0);
  /** @param {number} time */
  const share = (time) => `${(100 * time) / (total || 1)}%`;
  let elapsed = 0;
  const phases = start.phases.map((phase) => {
    const style = { "margin-left": share(elapsed), width: share(phase.milliseconds) };
    elapsed += phase.milliseconds;
    const bar = h("span.track", {}, h("span", { style }));
    const took = h("span.muted", {}, milliseconds(phase.milliseconds));
    return h("li", { title: PHASES[phase.name] }, h("span", {}, phase.name), bar, took);
  });
  const origin = `${MACHINES[start.machine] ?? start.machine}${start.warm ? ", warm" : ""}`;
  return card(
    "Last start",
    null,
    h(
      "div.inset.stack",
      {},
      h("p", {}, h("strong.figure", {}, milliseconds(total)), " ", h("span.muted", {}, origin)),
      h("ol.phases", {}, phases),
      start.warnings.map((warning) => h("p.alert.busy", {}, warning)),
    ),
  );
}

/** @param {Sandbox} sandbox */
function details(sandbox) {
  const { archiveAfter, network } = sandbox;
  const runs = sandbox.state === "idle";
  const change = h("button.link", { onclick: () => extend(sandbox) }, "Change");
  const recover = () =>
    ask({
      title: "Replace its machine?",
      confirm: "Recover",
      danger: true,
      body: h("p.muted", {}, "This is for a sandbox that does not answer. Its disk keeps all that it had flushed."),
      run: () => act(sandbox, "recover"),
    });
  return card(
    "Details",
    runs && h("button.quiet", { onclick: recover }, "Recover"),
    facts([
      ["Auto-stop", runs && [archiveAfter ? when(archiveAfter) : "never", " ", change]],
      ["Stopped by", sandbox.state === "archived" && sandbox.stop?.reason],
      ["Created", [when(sandbox.createdAt), " by ", name(sandbox.createdBy)]],
      ["Forked from", sandbox.forkedFrom && sandboxLink(sandbox.forkedFrom)],
      ["Host", sandbox.host && h("span.mono", {}, sandbox.host)],
      ["Kernel", sandbox.kernelOutdated && `${sandbox.kernel}, until a stop and a resume renew it`],
      ["Visibility", sandbox.visibility],
      ["Network", [network.mode, network.allow.length > 0 && `, allowing ${network.allow.join(", ")}`]],
      [
        "Environment",
        sandbox.environmentVersion && name(`${sandbox.environment}, version ${sandbox.environmentVersion}`),
      ],
      ["Setup", sandbox.setupStatus],
      ["Labels", Object.keys(sandbox.labels).length > 0 && h("span.chips", {}, labels(sandbox.labels))],
    ]),
  );
}

/**
 * @param {string} id
 * @returns {Page<{sandbox: Sandbox, history: {items: Snapshot[], more: boolean} | Error}>}
 */
export function sandboxPage(id) {
  const snapshots = timeline();
  /** @type {{version: string, found: Promise<{items: Snapshot[], more: boolean} | Error>} | undefined} */
  let history;

  /**
   * Each look at them is an entry in the audit log. A save changes the sandbox's record too, but thinning does not.
   * @param {Sandbox} sandbox
   */
  function historyOf({ updatedAt }) {
    const version = `${updatedAt} ${snapshots.count()} ${Math.floor(Date.now() / RELIST)}`;
    if (history?.version === version) return history.found;
    const found = list(path`/sandboxes/${id}/snapshots`, "snapshots", snapshots.count()).catch((error) => {
      if (!(error instanceof Problem && error.status === 403)) history = undefined;
      return error;
    });
    history = { version, found };
    return found;
  }

  return {
    live: true,
    moving: ({ sandbox }) => isChanging(sandbox) || (sandbox.hydrationPercent ?? 100) < 100,
    async load() {
      const { sandbox } = await get(path`/sandboxes/${id}`);
      return { sandbox, history: await historyOf(sandbox) };
    },
    title: ({ sandbox }) => sandbox.name,
    view: ({ sandbox, history }) => [
      heading(
        [name(sandbox.name), state(sandbox)],
        [h("span.mono", {}, sandbox.id), " · ", name(sandbox.image), ` · ${machine(sandbox)}`],
        buttons(sandbox),
      ),
      alerts(sandbox),
      h(
        "div.columns",
        {},
        h(
          "div.stack",
          {},
          terminal(sandbox),
          history instanceof Error
            ? card("Snapshots", null, empty("They cannot be shown", history.message))
            : snapshots.view(sandbox, history),
        ),
        h("div.stack", {}, disk(sandbox), lastStart(sandbox), details(sandbox)),
      ),
    ],
  };
}
