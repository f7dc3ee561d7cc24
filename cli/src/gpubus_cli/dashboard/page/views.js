// Data to elements. Text only ever goes in through `append`, so a name cannot become markup.

const MARKS = { healthy: "✓", placed: "✓", unhealthy: "✕", refused: "✕", unknown: "?", degraded: "!", pending: "…" };

function element(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

const number = (value = 0) => value.toLocaleString("en");
const gib = (mib) => number(Number((mib / 1024).toFixed(mib < 10240 ? 1 : 0)));
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const badge = (state) => element(`span.badge.${state}`, `${MARKS[state] ?? "–"} ${state}`);
const shortened = (text) => text.replace(/(-[0-9a-f]{8})-[0-9a-f-]{27}/g, "$1…");

export const nothing = (text) => element("li.nothing", text);

function time(text) {
  const date = new Date(text);
  const today = date.toDateString() === new Date().toDateString();
  return element("time", today ? date.toLocaleTimeString() : date.toLocaleString());
}

function opener(button, node, uuid) {
  Object.assign(button.dataset, { node, uuid });
  button.title = uuid;
  return button;
}

function meter(label, [booked, total], text) {
  const bar = element("span.bar");
  bar.style.setProperty("--fill", `${total ? Math.min(100, (100 * booked) / total) : 0}%`);
  return element("span.meter", element("span.muted", label), bar, element("span", text));
}

function usage({ memory_mib: memory, cores, devices }) {
  return [
    meter("Memory", memory, `${gib(memory[0])}/${memory[1] ? gib(memory[1]) : "?"} GiB`),
    meter("Cores", cores, `${cores[0]}%`),
    element("span.devices", ...devices.map(([state, booked]) => element(`i.device.${state}${booked ? ".booked" : ""}`))),
  ];
}

export function totals(all) {
  const total = (kind, value, label) => element(`li.${kind}`, element("b", value), ` ${label}`);
  const cards = (state) => total(all[state] ? state : "none", `${MARKS[state]} ${number(all[state])}`, `${state} cards`);
  return [
    total("plain", number(all.nodes), "nodes"),
    ...["healthy", "unhealthy", "unknown"].map(cards),
    ...(all.degraded ? [cards("degraded")] : []),
    total("plain", `${Math.round((100 * all.booked_mib) / all.memory_mib) || 0}%`, "of memory booked"),
    total("plain", number(all.pods), "pods placed"),
    total(all.waiting ? "pending" : "none", number(all.waiting), "pods waiting"),
  ];
}

export function square([name, state, percent]) {
  const made = element(`i.device.${state}`);
  made.style.setProperty("--fill", `${percent}%`);
  made.title = `${name}: ${state}, ${percent}% booked`;
  made.dataset.search = name;
  return made;
}

export function node({ name, models, simulated, problem, cards }) {
  const tile = (card) =>
    element(
      `button.card.${card.label}`,
      element("span.title", element("code", shortened(card.uuid)), badge(card.label)),
      ...usage(card),
      card.label !== "healthy" && element("span.fault", card.message),
      element("span.muted.pods", card.pods.map(([pod]) => pod).join(", ") || "idle"),
    );
  return element(
    "article.panel",
    element("h2", name, " ", element("span.muted", models), " ", simulated && element("span.badge", "simulated")),
    problem && element("p.fault.unknown", problem),
    element("div.cards", ...cards.map((card) => opener(tile(card), name, card.uuid))),
  );
}

export const waitingPod = ([pod, message]) => element("li", element("b", pod), element("p", message));

export function event(entry) {
  const subject = entry.gpu
    ? opener(element("button.link", `${entry.node} ${shortened(entry.gpu)}`), entry.node, entry.gpu)
    : element("b", entry.subject);
  return element(
    "li",
    element("span.title", subject, badge(entry.state)),
    element("p", time(entry.time), " ", shortened(entry.message), entry.times > 1 && ` (${number(entry.times)} times)`),
  );
}

export function details(nodeName, { card, history, problem }) {
  const pod = ([name, , devices, mib, cores]) =>
    element(
      "li",
      element("b", name),
      element("p", `${mib ? `${number(mib)} MiB` : "all memory"}, ${cores}% of the cores: ${devices.join(", ")}`),
    );
  const past = (entry) =>
    element(
      "li",
      element("span.title", time(entry.time), badge(entry.state)),
      element("p", `${entry.message} Reached ${counted(entry.devices.length, "device")}.`),
      entry.detail && element("code", entry.detail),
    );
  const list = (items, empty) => element("ul", ...(items.length ? items : [nothing(empty)]));
  return [
    element("h2", element("code", card.uuid), " ", badge(card.label)),
    element("p.muted", `${card.model} on ${nodeName}`, card.gpu !== card.uuid && `, part of ${card.gpu}`),
    card.label !== "healthy" && element(`p.fault.${card.label}`, card.message),
    element("div.usage", ...usage(card)),
    element("h3", "Pods"),
    list(card.pods.map(pod), "No pod holds this card."),
    element("h3", "History"),
    list(history.map(past), problem ?? "Nothing has happened to this card."),
  ].filter(Boolean);
}
