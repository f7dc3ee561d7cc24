// The GPUs that are out of service, and how far their repairs have come.

import { element } from "./dom.js";
import {
  cardLink,
  eventRow,
  joined,
  key,
  list,
  nodeLink,
  none,
  nothing,
  paging,
  panel,
  podLink,
  sentence,
} from "./parts.js";

const REPAIR_KINDS = {
  repairing: "Being repaired",
  failed: "Repair failed",
  faulty: "Faulty, and not being repaired",
  held: "Held by an operator",
  degraded: "Degraded, and still in service",
};

export function repairs(view) {
  const steps = (now) =>
    element(
      "ol.steps",
      view.steps.map((step, index) =>
        element(index < view.steps.indexOf(now) ? "li.done" : "li", { "aria-current": step === now && "step" }, step),
      ),
    );
  const row = (card) =>
    element(
      "li",
      key(`${card.node} ${card.gpu}`),
      element(
        "span.title",
        element(
          "span",
          element("b", cardLink(card.node, card.gpu)),
          element("span.muted", ` ${card.model} on `, nodeLink(card.node)),
          " ",
          card.automatic && element("span.badge", "automatic"),
        ),
        element("span.muted.aside", `for ${card.age}`),
      ),
      card.kind === "repairing" && steps(card.step),
      element("p", sentence(card.message), card.command && [" ", element("code", card.command)]),
      element(
        "p.muted",
        card.pods === null
          ? "Its pods are not known."
          : card.pods.length
            ? ["Pods: ", joined(card.pods.map(podLink))]
            : "No pod holds it.",
      ),
    );
  const kinds = Object.entries(REPAIR_KINDS).map(([kind, title]) => [
    kind,
    title,
    view.rows.filter((card) => card.kind === kind),
  ]);
  return element(
    "div.stack",
    key("repairs"),
    paging(view.paging, view.rows.length, "GPUs"),
    kinds.map(([kind, title, cards]) => cards.length > 0 && panel(`repairs-${kind}`, title, list(cards.map(row)))),
    !view.rows.length && panel("no-repairs", "Repairs", nothing(none("GPU", "No GPU is known to be out of service."))),
    view.ended.length > 0 && panel("repairs-ended", "Ended lately", list(view.ended.map(eventRow))),
  );
}
