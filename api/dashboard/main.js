// Signs the browser in, draws the bar, and shows the page that the address names.

/** @import { Account, Org } from "./types.js" */
import { chooseOrg, get, identity, org, signIn, signOut, token } from "./api.js";
import { ask, complain } from "./dialog.js";
import { fieldValue, h, region, render } from "./dom.js";
import { show } from "./live.js";
import { comparePage } from "./pages/compare.js";
import { filesPage } from "./pages/files.js";
import { hostsPage } from "./pages/hosts.js";
import { namedPage } from "./pages/named.js";
import { sandboxPage } from "./pages/sandbox.js";
import { sandboxesPage } from "./pages/sandboxes.js";
import { signInPage } from "./pages/sign-in.js";
import { usagePage } from "./pages/usage.js";
import { facts, name, select } from "./parts.js";
import { closeShells } from "./terminal/shell.js";

const SECTIONS = [
  { route: "sandboxes", title: "Sandboxes", key: "s" },
  { route: "named", title: "Named snapshots", key: "n" },
  { route: "hosts", title: "Hosts", key: "h" },
  { route: "usage", title: "Usage", key: "u" },
];

/** @type {{user: Account, orgs: Org[]} | undefined} */
let viewer;
/** @type {unknown} why the last link did not sign in */
let refusal;

function address() {
  const [route, query] = location.hash.slice(2).split("?");
  /** @param {string} text */
  const decode = (text) => new URLSearchParams(`_=${text}`).get("_") ?? "";
  return { segments: route.split("/").map(decode), query: new URLSearchParams(query) };
}

function drawBar() {
  const [section] = address().segments;
  const here = SECTIONS.some(({ route }) => route === section) ? section : "sandboxes";
  const links = SECTIONS.filter(({ route }) => route !== "hosts" || viewer?.user.operator).map(({ route, title }) =>
    h("a", { key: route, href: `#/${route}`, "aria-current": route === here && "page" }, title),
  );
  const orgs = viewer?.orgs ?? [];
  /** @param {Event} event */
  const onchange = (event) => {
    chooseOrg(fieldValue(event));
    navigate();
  };
  const owners = select(
    { "aria-label": "Acting for", onchange },
    orgs.map((owner) => [owner.id, owner.type === "personal" ? "Personal" : owner.name]),
    org() ?? orgs.find((owner) => owner.active)?.id,
  );
  render(region("bar"), [
    h("a.brand", { href: "#/sandboxes" }, h("img", { src: "icon.svg", alt: "" }), "slipway"),
    token() && [
      h("nav", { "aria-label": "Sections" }, links),
      h(
        "div.tools",
        {},
        orgs.length > 1 && owners,
        h("span.muted", {}, viewer && name(viewer.user.login)),
        h("button.quiet", { onclick: help }, "Shortcuts"),
        h("button.quiet", { onclick: () => signOut().catch(complain) }, "Sign out"),
      ),
    ],
  ]);
}

async function navigate() {
  const ticket = /^#ticket=(\w+)$/.exec(location.hash)?.[1];
  if (ticket) {
    history.replaceState(null, "", "#/sandboxes");
    refusal = undefined;
    try {
      return await signIn(ticket);
    } catch (error) {
      refusal = error;
      if (token()) complain(error);
    }
  }
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  drawBar();
  const { segments, query } = address();
  const [section, id, other] = segments;
  if (!token()) show(signInPage(refusal));
  else if (section === "sandboxes" && id) show(sandboxPage(id));
  else if (section === "snapshots" && other) show(comparePage(id, other, query.get("file")));
  else if (section === "snapshots" && id) show(filesPage(id, query.get("path") ?? "", query.get("file")));
  else if (section === "named") show(namedPage());
  else if (section === "hosts") show(hostsPage());
  else if (section === "usage") show(usagePage());
  else show(sandboxesPage());
  refusal = undefined;
}

async function begin() {
  const signedInAs = token();
  const linked = location.hash.startsWith("#ticket=");
  closeShells();
  viewer = undefined;
  await navigate();
  // A link that worked has begun again by itself.
  if (!signedInAs || (linked && token() !== signedInAs)) return;
  const [me, owners] = await Promise.allSettled([get("/me"), get("/orgs")]);
  if (me.status === "rejected" || token() !== signedInAs) return;
  viewer = { user: me.value.user, orgs: owners.status === "fulfilled" ? owners.value.orgs : [] };
  drawBar();
}

function help() {
  /** @param {...string} keys */
  const press = (...keys) => keys.map((key) => h("kbd", {}, key));
  /** @type {[string, import("./dom.js").View][]} */
  const sections = SECTIONS.map(({ title, key }) => [title, press("g", key)]);
  ask({
    title: "Shortcuts",
    body: facts([
      ...sections,
      ["Filter", press("/")],
      ["Next row, previous row", press("j", "k")],
      ["New sandbox", press("c")],
      ["Terminal", press("t")],
      ["Leave the terminal", press("Shift+Tab")],
      ["Paste into it", press("Ctrl+Shift+V")],
    ]),
  });
}

let lastKey = "";

/** @param {KeyboardEvent} event */
function shortcut(event) {
  const { key, target } = event;
  const typing = target instanceof Element && target.closest("input:not([type=checkbox]), select, textarea, dialog");
  if (typing || event.ctrlKey || event.altKey || event.metaKey || event.defaultPrevented || !token()) return;
  const section = lastKey === "g" && SECTIONS.find((section) => section.key === key);
  const page = region("page");
  lastKey = key;
  if (section) location.hash = `#/${section.route}`;
  else if (key === "?") help();
  else if (key === "/") /** @type {HTMLElement | null} */ (page.querySelector(".filter"))?.focus();
  else if (key === "c" || key === "t") {
    /** @type {HTMLElement | null} */ (page.querySelector(`[aria-keyshortcuts=${key}]`))?.click();
  } else if (key === "j" || key === "k") {
    const rows = [...page.querySelectorAll("tr, li")].filter((row) => row.querySelector("a"));
    const place = rows.findIndex((row) => row.contains(document.activeElement));
    rows[Math.max(place + (key === "j" ? 1 : -1), 0)]?.querySelector("a")?.focus();
  } else return;
  event.preventDefault();
}

identity.addEventListener("change", begin);
addEventListener("hashchange", navigate);
addEventListener("keydown", shortcut);
begin();
