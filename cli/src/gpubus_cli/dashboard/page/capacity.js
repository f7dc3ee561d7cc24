// What is free, by model, and what each namespace books and uses.

import { only } from "./address.js";
import { element } from "./dom.js";
import { ARROWS, NOT_KNOWN, key, link, meter, none, nothing, number, paging, panel } from "./parts.js";

// On a phone each row becomes a block, in which `data-label` names each cell.
function table(columns, rows, keyOf) {
  const cell =
    (row) =>
    ([label, show, kind]) =>
      element(`td.${kind ?? "figure"}`, { "data-label": label }, element("div", show(row)));
  return element(
    "table",
    element(
      "thead",
      element(
        "tr",
        columns.map(([label, , kind]) => element(`th.${kind ?? "figure"}`, { scope: "col" }, label)),
      ),
    ),
    element(
      "tbody",
      ARROWS,
      rows.map((row) => element("tr", key(keyOf(row)), columns.map(cell(row)))),
    ),
  );
}

export function capacity(view) {
  const gib = (text) => (text === null ? "?" : `${text} GiB`);
  const unmeasured = () => element("span.muted", { title: "Not measured" }, "–");
  const models = [
    ["Model", (row) => link("", only({ q: row.model }), row.model), "name"],
    ["Cards", (row) => number(row.cards)],
    ["Healthy", (row) => element(row.healthy < row.cards ? "span.fault.unhealthy" : "span", number(row.healthy))],
    ["Free cards", (row) => element("b", number(row.free_cards))],
    ["Most on a node", (row) => number(row.together)],
    ["Free memory", (row) => element("b", gib(row.free_gib))],
    ["Most on a card", (row) => gib(row.largest_gib)],
    ["Memory booked", (row) => (row.memory ? meter("", row.memory, ".wide") : "?"), "bars"],
  ];
  const quota = ([name, line, fill, text]) =>
    element(
      "div",
      { title: `ResourceQuota ${name}` },
      element("span.muted", line),
      meter("", [fill, text], fill >= 100 ? ".wide.full" : ".wide"),
    );
  const namespaces = [
    ["Namespace", (row) => link("", only({ q: `${row.namespace}/` }), row.namespace), "name"],
    ["Pods", (row) => number(row.pods)],
    [
      "Waiting",
      (row) => (row.waiting ? link("", only({ view: "waiting", q: `${row.namespace}/` }), number(row.waiting)) : "0"),
    ],
    ["Memory booked", (row) => element("b", gib(row.booked_gib))],
    ["Memory used", (row) => (row.used_gib === null ? unmeasured() : gib(row.used_gib))],
    ["Cores booked", (row) => element("b", `${number(row.booked_cores)}%`)],
    [
      "GPUs busy",
      ({ use }) =>
        use?.used_gpus == null ? unmeasured() : `${use.used_gpus.toFixed(1)} of ${use.booked_gpus.toFixed(1)}`,
    ],
    ["Quota", (row) => (row.quotas.length ? row.quotas.map(quota) : element("span.muted", "none")), "bars"],
  ];
  const rows = view.rows ?? [];
  const unmeasuredPods = rows
    .filter(({ use }) => use?.unmeasured_pods)
    .map((row) => `${number(row.use.unmeasured_pods)} in ${row.namespace}`);
  return element(
    "div.stack",
    key("capacity"),
    panel(
      "models",
      "By model",
      view.models.length ? table(models, view.models, (row) => row.model) : nothing(none("model", "No card is known.")),
      element("p.muted.note", "Free counts only cards that take pods now: healthy, not cordoned and not reserved."),
    ),
    panel(
      "namespaces",
      ["By namespace ", rows.some(({ use }) => use?.simulated) && element("span.badge", "simulated use")],
      view.rows && paging(view.paging, rows.length, "Namespaces"),
      rows.length
        ? table(namespaces, rows, (row) => row.namespace)
        : nothing(view.rows ? none("namespace", "No namespace has a GPU pod or a quota.") : NOT_KNOWN),
      unmeasuredPods.length > 0 &&
        element("p.muted.note", `Pods whose use is not wholly measured: ${unmeasuredPods.join(", ")}.`),
    ),
  );
}
