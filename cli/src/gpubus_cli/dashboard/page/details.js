// The dialog of one card or one pod.

import { element } from "./dom.js";
import {
  NOT_KNOWN,
  badge,
  cardBody,
  cardLink,
  cardTile,
  counted,
  joined,
  key,
  list,
  marked,
  nodeLink,
  nothing,
  number,
  podLink,
  sentence,
  time,
} from "./parts.js";

export function card({
  node,
  uuid,
  gpu,
  model,
  pci,
  problem,
  parts,
  pods,
  simulated,
  history,
  history_problem: unread,
}) {
  const single = parts.length === 1 && parts[0].uuid === uuid ? parts[0] : null;
  const pod = (one) => {
    const used = [
      one.used_mib !== null && `${number(one.used_mib)} MiB`,
      one.used_cores !== null && `${number(one.used_cores)}% of the cores`,
    ].filter(Boolean);
    return element(
      "li",
      key(one.pod),
      element("b", podLink(one.pod), " ", one.reserved && element("span.badge", "reserved")),
      element("p", `${one.booked}, ${one.cores}% of the cores: ${one.devices.join(", ")}`),
      used.length > 0 && element("p.muted", `Uses ${used.join(" and ")}${simulated ? " (simulated)" : ""}.`),
    );
  };
  const past = ([when, label, message, devices, detail]) =>
    element(
      "li",
      element("span.title", time(when), element(`span.badge.${label}`, marked(label, label))),
      element("p", sentence(message), " ", element("span.muted", `Reached ${counted(devices, "device")}.`)),
      detail && element("code", detail),
    );
  return [
    element("h2", element("code", uuid), " ", single && badge(single.label)),
    element(
      "p.muted",
      model && `${model} `,
      "on ",
      nodeLink(node),
      pci && ` at ${pci}`,
      gpu !== uuid && [", part of ", cardLink(node, gpu, gpu)],
    ),
    problem && element("p.fault.unknown", problem),
    single
      ? element("div.usage", cardBody(single))
      : element(
          "div.cards",
          parts.map((part) => cardTile(node, part)),
        ),
    parts.length
      ? [element("h3", "Pods"), pods ? list(pods.map(pod), "No pod holds this card.") : nothing(NOT_KNOWN)]
      : element("p.fault.unknown", "No node of this name is known to list this card now."),
    element("h3", "History"),
    element(
      "div",
      { id: "history" },
      list(history.map(past), unread ? `The history is not known: ${unread}.` : "Nothing is recorded of this card."),
    ),
  ];
}

export function pod({ name, explanation, cards, problem }) {
  if (!explanation)
    return [element("h2", name), nothing(problem ? `Nothing to show: ${problem}` : "Asking the allocator…")];
  const { pod: state, devices, advice, nearest_node: nearest, in_the_way: inTheWay } = explanation;
  const given = ({ container, device, state: health, message }, index) =>
    element(
      "li",
      element("span.title", element("b", cardLink(state.node, cards[index], device.device)), badge(health)),
      element(
        "p",
        `${device.memory_mib ? `${number(device.memory_mib)} MiB` : "All the memory"}${device.cores ? ` and ${device.cores}% of the cores` : ""} for container ${container}`,
      ),
      health !== "healthy" && element(`p.fault.${health}`, sentence(message)),
    );
  const heading = element("h2", name, " ", badge(state.status));
  if (state.status === "placed")
    return [
      heading,
      element("p.muted", "on ", nodeLink(state.node)),
      element("h3", "Devices"),
      list(devices.map(given), "It asks for no device."),
    ];
  return [
    heading,
    element("h3", "Why it waits"),
    list(state.message.split("; ").map((clause) => element("li", clause))),
    advice && [element("h3", "What would help"), element("p", sentence(advice))],
    nearest && element("p.muted.note", "See ", joined([nodeLink(nearest), ...inTheWay.map(podLink)])),
  ];
}
