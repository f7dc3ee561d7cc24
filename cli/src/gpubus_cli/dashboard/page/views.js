// The header's figures and the five views, each from its data to elements.

import { changed, current, only } from "./address.js";
import { element } from "./dom.js";
import {
  ARROWS, NOT_KNOWN, cardLink, cardTile, chip, counted, eventRow, joined, key, link, list, marked, meter, nodeLink, none,
  nothing, number, paging, panel, podLink, sentence, waitingRow,
} from "./parts.js";

export const TITLES = { fleet: "Fleet", capacity: "Capacity", waiting: "Waiting", repairs: "Repairs", events: "Events" };

export const tabs = (shown, totals) =>
  Object.entries(TITLES).map(([view, title]) =>
    link(
      "",
      only({ view: view === "fleet" ? "" : view, q: current().q }),
      { "aria-current": view === shown && "page" },
      title,
      totals[view] && element(`span.count.${view === "waiting" ? "pending" : "unhealthy"}`, number(totals[view])),
    ),
  );

export function totals(all) {
  const total = (tone, value, label) => element(`li.${tone}`, key(label), element("b", value), ` ${label}`);
  const cards = (state) => total(all[state] ? state : "none", marked(state, number(all[state])), `${state} cards`);
  return [
    total("plain", number(all.nodes), all.nodes === 1 ? "node" : "nodes"),
    ["healthy", "unhealthy", "unknown"].map(cards),
    all.degraded && cards("degraded"),
    total("plain", number(all.free_cards), "cards free"),
    total("plain", "booked_percent" in all ? `${all.booked_percent}%` : "?", "of memory booked"),
    total("plain", number(all.pods), "pods placed"),
    total(all.waiting ? "pending" : "none", number(all.waiting), "pods waiting"),
  ];
}

const problemsChip = (text) => chip("problems", text, current().problems, { problems: current().problems ? "" : "1" });

export function fleet(view, all) {
  const { q, node: chosen } = current();
  const legend = [["healthy.free", "free"], ["healthy.booked", "booked"], ["healthy.closed", "not available"], ["unhealthy", "unhealthy"], ["unknown", "unknown"]];
  const square = ([node, state, fill]) =>
    link(`.device.${state}`, only({ node }), key(node), { fill, tabindex: "-1", title: `${node}: ${state}${"pods" in all ? `, ${fill}% booked` : ""}` });
  const node = ({ name, models, simulated, problem, cards }) =>
    element(
      "article.panel",
      key(name),
      element("h2", name, " ", element("span.muted", models), " ", simulated && element("span.badge", "simulated")),
      problem && element("p.fault.unknown", problem),
      element("div.cards", cards.map((card) => cardTile(name, card))),
    );
  const empty = !("nodes" in all) ? "The fleet is not known yet." : all.nodes ? "No node matches." : "No agent has reported a node yet.";
  const waiting = panel(
    "waiting",
    q ? "Waiting pods that match" : "Waiting pods",
    view.waiting ? list(view.waiting.map(waitingRow), none("waiting pod", "No pod is waiting.")) : nothing(NOT_KNOWN),
    view.waiting_total > 0 && link(".more", only({ view: "waiting", q }), `See ${counted(view.waiting_total, "waiting pod")}`),
  );
  const found = q && view.waiting_total > 0;
  return element(
    "div.split",
    key("fleet"),
    element(
      "div.stack",
      element(
        "div.controls",
        chosen ? link(".chip", changed({ node: "" }), "← All nodes") : problemsChip("Problems only"),
        element("span.legend", "Logical device:", legend.map(([kind, text]) => element("span", element(`i.device.${kind}`), text))),
      ),
      found && waiting,
      view.map.length > 0 && panel("map", "", element("div.map", ARROWS, view.map.map(square)), element("p.muted", "Each square is a node, filled by its booked memory. Problems come first.")),
      paging(view.paging, view.rows.length, "Nodes"),
      element("div.stack", { id: "nodes" }, key("nodes"), ARROWS, view.rows.length ? view.rows.map(node) : !found && nothing(empty)),
    ),
    element(
      "aside.stack",
      !found && waiting,
      panel("feed", "Latest GPU events", list(view.events.map(eventRow), none("event", "No event has been heard.")), link(".more", only({ view: "events", q }), "See all events")),
    ),
  );
}

// On a phone each row becomes a block, in which `data-label` names each cell.
function table(columns, rows, keyOf) {
  const cell = (row) => ([label, show, kind]) => element(`td.${kind ?? "figure"}`, { "data-label": label }, element("div", show(row)));
  return element(
    "table",
    element("thead", element("tr", columns.map(([label, , kind]) => element(`th.${kind ?? "figure"}`, { scope: "col" }, label)))),
    element("tbody", ARROWS, rows.map((row) => element("tr", key(keyOf(row)), columns.map(cell(row))))),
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
    element("div", { title: `ResourceQuota ${name}` }, element("span.muted", line), meter("", [fill, text], fill >= 100 ? ".wide.full" : ".wide"));
  const namespaces = [
    ["Namespace", (row) => link("", only({ q: `${row.namespace}/` }), row.namespace), "name"],
    ["Pods", (row) => number(row.pods)],
    ["Waiting", (row) => (row.waiting ? link("", only({ view: "waiting", q: `${row.namespace}/` }), number(row.waiting)) : "0")],
    ["Memory booked", (row) => element("b", gib(row.booked_gib))],
    ["Memory used", (row) => (row.used_gib === null ? unmeasured() : gib(row.used_gib))],
    ["Cores booked", (row) => element("b", `${number(row.booked_cores)}%`)],
    ["GPUs busy", ({ use }) => (use?.used_gpus == null ? unmeasured() : `${use.used_gpus.toFixed(1)} of ${use.booked_gpus.toFixed(1)}`)],
    ["Quota", (row) => (row.quotas.length ? row.quotas.map(quota) : element("span.muted", "none")), "bars"],
  ];
  const rows = view.rows ?? [];
  const unmeasuredPods = rows.filter(({ use }) => use?.unmeasured_pods).map((row) => `${number(row.use.unmeasured_pods)} in ${row.namespace}`);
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
      rows.length ? table(namespaces, rows, (row) => row.namespace) : nothing(view.rows ? none("namespace", "No namespace has a GPU pod or a quota.") : NOT_KNOWN),
      unmeasuredPods.length > 0 && element("p.muted.note", `Pods whose use is not wholly measured: ${unmeasuredPods.join(", ")}.`),
    ),
  );
}

export function waiting(view) {
  if (!view.rows) return panel("waiting", "Waiting pods and gangs", nothing(NOT_KNOWN));
  const chosen = current().reason;
  const reason = ([name, count]) => chip(name, `${name.replaceAll("_", " ")} · ${number(count)}`, name === chosen, { reason: name === chosen ? "" : name });
  const reasons = chosen && !view.reasons.some(([name]) => name === chosen) ? [...view.reasons, [chosen, 0]] : view.reasons;
  return element(
    "div.stack",
    key("waiting"),
    reasons.length > 0 && element("div.controls", ARROWS, reasons.map(reason)),
    paging(view.paging, view.rows.length, "Pods and gangs"),
    panel("waiting", ["Waiting pods and gangs ", element("span.muted", "highest priority first, then oldest")], list(view.rows.map(waitingRow), none("waiting pod", chosen ? "No pod waits for this reason." : "No pod is waiting."))),
  );
}

const REPAIR_KINDS = { repairing: "Being repaired", failed: "Repair failed", faulty: "Faulty, and not being repaired", held: "Held by an operator", degraded: "Degraded, and still in service" };

export function repairs(view) {
  const steps = (now) =>
    element("ol.steps", view.steps.map((step, index) => element(index < view.steps.indexOf(now) ? "li.done" : "li", { "aria-current": step === now && "step" }, step)));
  const row = (card) =>
    element(
      "li",
      key(`${card.node} ${card.gpu}`),
      element(
        "span.title",
        element("span", element("b", cardLink(card.node, card.gpu)), element("span.muted", ` ${card.model} on `, nodeLink(card.node)), " ", card.automatic && element("span.badge", "automatic")),
        element("span.muted.aside", `for ${card.age}`),
      ),
      card.kind === "repairing" && steps(card.step),
      element("p", sentence(card.message), card.command && [" ", element("code", card.command)]),
      element("p.muted", card.pods === null ? "Its pods are not known." : card.pods.length ? ["Pods: ", joined(card.pods.map(podLink))] : "No pod holds it."),
    );
  const kinds = Object.entries(REPAIR_KINDS).map(([kind, title]) => [kind, title, view.rows.filter((card) => card.kind === kind)]);
  return element(
    "div.stack",
    key("repairs"),
    paging(view.paging, view.rows.length, "GPUs"),
    kinds.map(([kind, title, cards]) => cards.length > 0 && panel(`repairs-${kind}`, title, list(cards.map(row)))),
    !view.rows.length && panel("no-repairs", "Repairs", nothing(none("GPU", "No GPU is known to be out of service."))),
    view.ended.length > 0 && panel("repairs-ended", "Ended lately", list(view.ended.map(eventRow))),
  );
}

export const events = (view) =>
  element(
    "div.stack",
    key("events"),
    element("div.controls", problemsChip("GPUs only")),
    paging(view.paging, view.rows.length, "Events"),
    panel("feed", "Events", list(view.rows.map(eventRow), none("event", "No event has been heard."))),
  );
