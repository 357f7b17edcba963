// What the wallet has left, and what each sandbox has used.

/** @import { Page } from "../live.js" */
/** @import { Standing, UsageRow } from "../types.js" */
import { get } from "../api.js";
import { fieldValue, h } from "../dom.js";
import { bytes, dollars, duration, path } from "../format.js";
import { refresh } from "../live.js";
import { card, empty, heading, meter, name, select, table, tile } from "../parts.js";

const MAX_ROWS = 200;

/**
 * Months are the wallet's, which are in UTC.
 * @param {number} back how many before this one
 */
function month(back) {
  const now = new Date();
  return new Date(Date.UTC(now.getUTCFullYear(), now.getUTCMonth() - back));
}

/**
 * @param {Standing} standing
 * @param {UsageRow[]} usage
 */
function tiles(standing, usage) {
  const { balanceDollars: balance, maxRunning, maxStoredBytes, plan } = standing;
  /** @param {"billableSeconds" | "dollars"} field */
  const total = (field) => usage.reduce((sum, row) => sum + row[field], 0);
  const included = `${duration(standing.includedHoursLeft * 3600)} of ${standing.includedHours} h left on `;
  return h(
    "div.tiles",
    {},
    tile("Billable time", duration(total("billableSeconds")), `${dollars(total("dollars"))} at list price`),
    tile("Running now", standing.running, maxRunning === null ? "No limit" : `Of ${maxRunning}`),
    tile(
      "In the bucket",
      bytes(standing.storedBytes),
      maxStoredBytes === null ? "No limit" : `Of ${bytes(maxStoredBytes)}`,
    ),
    tile("Balance", balance === null ? "Unlimited" : dollars(balance), plan ? [included, name(plan)] : "No plan"),
  );
}

/** @param {UsageRow[]} usage */
function rows(usage) {
  if (!usage.length) return empty("Nothing ran in this month");
  const largest = usage.toSorted((one, other) => other.billableSeconds - one.billableSeconds).slice(0, MAX_ROWS);
  /** @param {UsageRow} row */
  const identity = (row) => [
    h("span.name", {}, name(row.name)),
    h("div.below.mono.muted", {}, row.name !== row.sandboxId && row.sandboxId),
  ];
  return [
    table(largest, (row) => `${row.sandboxId} ${row.type} ${row.name}`, [
      ["Sandbox", identity, "main"],
      ["Paid by", (row) => name(row.owner), "wide muted"],
      ["Created by", (row) => name(row.createdBy), "wide muted"],
      ["Type", (row) => row.type, "wide muted"],
      [
        "Share",
        (row) => meter("Beside the largest", row.billableSeconds / (largest[0].billableSeconds || 1)),
        "wide bar",
      ],
      ["Ran for", (row) => duration(row.runningSeconds), "number muted"],
      ["Billable", (row) => duration(row.billableSeconds), "number"],
      ["List price", (row) => dollars(row.dollars), "number"],
    ]),
    usage.length > MAX_ROWS &&
      h("footer", {}, `These are the largest ${MAX_ROWS} of ${usage.length}.`, h("code", {}, "slipway usage --csv")),
  ];
}

/** @returns {Page<{standing: Standing, usage: UsageRow[], operator: boolean}>} */
export function usagePage() {
  let [back, all] = [0, false];
  /** @type {[string, string][]} */
  const months = Array.from({ length: 12 }, (_, back) => [
    String(back),
    month(back).toLocaleDateString("en", { month: "long", year: "numeric", timeZone: "UTC" }),
  ]);

  /** @param {Event} event */
  function chooseMonth(event) {
    back = Number(fieldValue(event));
    refresh();
  }

  function toggleAll() {
    all = !all;
    refresh();
  }

  return {
    async load() {
      const [since, until] = [month(back).toISOString(), month(back - 1).toISOString()];
      const report = get(path`/usage?since=${since}&until=${until}&all=${all}`);
      const [{ standing }, { usage }, { user }] = await Promise.all([get("/limits"), report, get("/me")]);
      return { standing, usage, operator: user.operator };
    },
    title: () => "Usage",
    view: ({ standing, usage, operator }) => [
      heading(
        "Usage",
        "Time is counted while a sandbox runs, times the multiplier of its size.",
        select({ "aria-label": "Month", onchange: chooseMonth }, months),
      ),
      standing.empty && h("p.alert.bad", {}, "The wallet is empty, so no sandbox can start."),
      tiles(standing, usage),
      card(
        "By sandbox",
        operator &&
          h("label.check", {}, h("input", { type: "checkbox", checked: all, onchange: toggleAll }), "Every account"),
        rows(usage),
      ),
    ],
  };
}
