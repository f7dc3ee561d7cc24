// The pieces that several views share.

import { changed, current, only } from "./address.js";
import { element } from "./dom.js";

const MARKS = {
  healthy: "✓",
  placed: "✓",
  unhealthy: "✕",
  refused: "✕",
  unknown: "?",
  degraded: "!",
  mild: "!",
  pending: "…",
  repairing: "↻",
};

export const ARROWS = { "data-arrows": "yes" };
export const NOT_KNOWN = "Not known while the allocator does not answer.";

export const number = (value) => value?.toLocaleString("en") ?? "?";
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const marked = (state, text) => `${MARKS[state] ?? "–"} ${text}`;
export const badge = (state) => element(`span.badge.state.${state}`, marked(state, state));
export const shortened = (text) => text.replace(/(-[0-9a-f]{8})-[0-9a-f-]{27}/g, "$1…");
export const sentence = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", part) : part));
export const nothing = (text) => element("p.nothing", text);
export const key = (name) => ({ "data-key": name });
export const joined = (parts) => parts.flatMap((part, index) => (index ? [", ", part] : [part]));

export const link = (spec, href, ...rest) => element(`a${spec}`, { href }, rest);
export const nodeLink = (node) => link("", only({ node }), node);
export const podLink = (pod) => link("", changed({ pod }), key(pod), pod);
export const cardLink = (on, card, text = shortened(card)) => link("", changed({ card, on }), { title: card }, text);

export const panel = (name, title, ...rest) =>
  element("section.panel", { id: name }, key(name), title && element("h2", title), rest);
export const list = (items, empty) => (items.length ? element("ul.rows", ARROWS, items) : nothing(empty));
export const chip = (name, text, on, fields) =>
  link(".chip", changed({ page: "", ...fields }), key(name), { "aria-current": on && "true" }, text);

export function time(text) {
  const date = new Date(text);
  const today = date.toDateString() === new Date().toDateString();
  return element("time", today ? date.toLocaleTimeString() : date.toLocaleString());
}

export const meter = (label, [fill, text], spec = "") =>
  element(
    `span.meter${spec}`,
    label && element("span.muted", label),
    element("span.bar", { fill }),
    element("span", text),
  );

export function paging({ page, pages, first, of }, shown, noun) {
  if (pages === 1) return null;
  const turn = (text, to) =>
    link(
      ".button",
      changed({ page: Math.min(Math.max(to, 1), pages) }),
      { "aria-disabled": (to < 1 || to > pages) && "true" },
      text,
    );
  const range = `${noun} ${number(first)} to ${number(first + shown - 1)} of ${number(of)}`;
  return element(
    "nav.controls",
    { "aria-label": "Pages" },
    turn("Previous", page - 1),
    turn("Next", page + 1),
    element("span", { id: "range" }, range),
  );
}

export const none = (noun, otherwise) => (current().q ? `No ${noun} matches.` : otherwise);

export const cardBody = (card) => [
  meter("Memory", card.memory),
  meter("Cores", card.cores),
  element(
    "span.devices",
    card.devices.map(([state, use, found]) => element(`i.device.${state}.${use}${found ? ".marked" : ""}`)),
  ),
  card.message && element(`span.fault.${card.label}`, sentence(card.message)),
  card.cordoned && element("span.fault.unknown", "The card is cordoned."),
];

export const cardTile = (node, card) =>
  link(
    `.card.${card.label}${card.marked ? ".marked" : ""}`,
    changed({ card: card.uuid, on: node }),
    key(card.uuid),
    { title: card.uuid },
    element("span.title", element("code", shortened(card.uuid)), badge(card.label)),
    cardBody(card),
    element("span.muted.pods", card.pods === null ? "pods not known" : card.pods.join(", ") || "idle"),
  );

export const waitingRow = (group) =>
  element(
    "li",
    key(group.gang ?? group.pods[0]),
    element(
      "span.title",
      element("b", group.gang ? [element("span.badge", "gang"), " ", group.gang] : podLink(group.pods[0])),
      element(
        "span.muted.aside",
        [group.priority && `priority ${number(group.priority)}`, group.age].filter(Boolean).join(" · "),
      ),
    ),
    element("p", group.message),
    group.nominated && element("p", "Room is being made on ", nodeLink(group.nominated), "."),
    group.gang &&
      element(
        "p.muted",
        `${group.size}: `,
        joined(group.pods.map(podLink)),
        group.unnamed && ` and ${number(group.unnamed)} more`,
      ),
  );

export const eventRow = (entry) =>
  element(
    "li",
    key(entry.pod ?? `${entry.card} ${entry.message}`),
    element(
      "span.title",
      element(
        "b",
        entry.pod ? podLink(entry.pod) : cardLink(entry.node, entry.card, `${entry.node} ${shortened(entry.card)}`),
      ),
      element(`span.badge.${entry.label}`, marked(entry.label, entry.label)),
    ),
    element(
      "p",
      time(entry.time),
      " ",
      sentence(shortened(entry.message)),
      entry.times > 1 && ` (${number(entry.times)} times)`,
    ),
  );
