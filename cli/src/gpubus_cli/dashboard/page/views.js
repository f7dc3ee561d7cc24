// The header's figures and the views, each from its data to elements.

import { changed, current, only } from "./address.js";
import { element } from "./dom.js";
import {
  ARROWS,
  NOT_KNOWN,
  cardTile,
  chip,
  counted,
  eventRow,
  key,
  link,
  list,
  marked,
  none,
  nothing,
  number,
  paging,
  panel,
  waitingRow,
} from "./parts.js";

export { capacity } from "./capacity.js";
export { repairs } from "./repairs.js";

export const TITLES = {
  fleet: "Fleet",
  capacity: "Capacity",
  waiting: "Waiting",
  repairs: "Repairs",
  events: "Events",
};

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
  const legend = [
    ["healthy.free", "free"],
    ["healthy.booked", "booked"],
    ["healthy.closed", "not available"],
    ["unhealthy", "unhealthy"],
    ["unknown", "unknown"],
  ];
  const square = ([node, state, fill]) =>
    link(`.device.${state}`, only({ node }), key(node), {
      fill,
      title: `${node}: ${state}${"pods" in all ? `, ${fill}% booked` : ""}`,
    });
  const node = ({ name, models, simulated, problem, cards }) =>
    element(
      "article.panel",
      key(name),
      element("h2", name, " ", element("span.muted", models), " ", simulated && element("span.badge", "simulated")),
      problem && element("p.fault.unknown", problem),
      element(
        "div.cards",
        cards.map((card) => cardTile(name, card)),
      ),
    );
  const empty = !("nodes" in all)
    ? "The fleet is not known yet."
    : all.nodes
      ? "No node matches."
      : "No agent has reported a node yet.";
  const waiting = panel(
    "waiting",
    q ? "Waiting pods that match" : "Waiting pods",
    view.waiting ? list(view.waiting.map(waitingRow), none("waiting pod", "No pod is waiting.")) : nothing(NOT_KNOWN),
    view.waiting_total > 0 &&
      link(".more", only({ view: "waiting", q }), `See ${counted(view.waiting_total, "waiting pod")}`),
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
        element(
          "span.legend",
          "Logical device:",
          legend.map(([kind, text]) => element("span", element(`i.device.${kind}`), text)),
        ),
      ),
      found && waiting,
      view.map.length > 0 &&
        panel(
          "map",
          "",
          element("div.map", ARROWS, view.map.map(square)),
          element("p.muted", "Each square is a node, filled by its booked memory. Problems come first."),
        ),
      paging(view.paging, view.rows.length, "Nodes"),
      element(
        "div.stack",
        { id: "nodes" },
        key("nodes"),
        ARROWS,
        view.rows.length ? view.rows.map(node) : !found && nothing(empty),
      ),
    ),
    element(
      "aside.stack",
      !found && waiting,
      panel(
        "feed",
        "Latest GPU events",
        list(view.events.map(eventRow), none("event", "No event has been heard.")),
        link(".more", only({ view: "events", q }), "See all events"),
      ),
    ),
  );
}

export function waiting(view) {
  if (!view.rows) return panel("waiting", "Waiting pods and gangs", nothing(NOT_KNOWN));
  const chosen = current().reason;
  const reason = ([name, count]) =>
    chip(name, `${name.replaceAll("_", " ")} · ${number(count)}`, name === chosen, {
      reason: name === chosen ? "" : name,
    });
  const reasons =
    chosen && !view.reasons.some(([name]) => name === chosen) ? [...view.reasons, [chosen, 0]] : view.reasons;
  return element(
    "div.stack",
    key("waiting"),
    reasons.length > 0 && element("div.controls", ARROWS, reasons.map(reason)),
    paging(view.paging, view.rows.length, "Pods and gangs"),
    panel(
      "waiting",
      ["Waiting pods and gangs ", element("span.muted", "highest priority first, then oldest")],
      list(
        view.rows.map(waitingRow),
        none("waiting pod", chosen ? "No pod waits for this reason." : "No pod is waiting."),
      ),
    ),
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
