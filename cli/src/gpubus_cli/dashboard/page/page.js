// Asks the server once a second for what the address names, and redraws what has changed.

import { NO_DIALOG, changed, current } from "./address.js";
import * as details from "./details.js";
import { element, patch } from "./dom.js";
import { keepingFocus } from "./focus.js";
import { nothing } from "./parts.js";
import * as views from "./views.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;

const byId = (id) => document.getElementById(id);
const [search, dialog] = [byId("search"), byId("details")];
let latestRequest = 0;
let timer;
let drawn = ""; // the address and the answer that the page shows
let answeredAt = null;
let dialogShows = "";

async function get(path, query) {
  const response = await fetch(`api/${path}?${new URLSearchParams(query)}`, {
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (!response.ok) throw new Error(response.statusText);
  return response.text();
}

function showProblems(problems, isCurrent) {
  patch(
    byId("problem"),
    problems.map((text) => element("p", text)),
  );
  document.body.classList.toggle("stale", !isCurrent);
}

function showPage({ problems, current: isCurrent, totals, view }) {
  const alarm = problems.length ? "⚠ " : totals.unhealthy ? `${totals.unhealthy} unhealthy · ` : "";
  document.title = `${alarm}${views.TITLES[view.name]} · gpubus`;
  showProblems(problems, isCurrent);
  patch(byId("tabs"), views.tabs(view.name, totals));
  patch(byId("totals"), views.totals(totals));
  patch(byId("view"), [views[view.name](view, totals)]);
}

async function refreshPage(request) {
  const address = changed({});
  const text = await get("fleet", current()).catch(() => null);
  if (request !== latestRequest) return;
  if (text === null) {
    const last = answeredAt ? ` This is the last that it said, at ${answeredAt.toLocaleTimeString()}.` : "";
    drawn = "";
    document.title = "⚠ gpubus";
    showProblems([`The dashboard's server does not answer.${last}`], false);
    return;
  }
  answeredAt = new Date();
  if (drawn !== (drawn = address + text)) keepingFocus(() => showPage(JSON.parse(text)));
}

async function refreshDialog(request) {
  const { card, on, pod } = current();
  const wanted = card ? `${on} ${card}` : (pod ?? "");
  if (dialogShows !== (dialogShows = wanted)) keepingFocus(() => patch(byId("detail"), [nothing("Loading…")]));
  if (!wanted) return dialog.close();
  if (!dialog.open) dialog.showModal();
  const kind = card ? "card" : "pod";
  const text = await get(kind, card ? { node: on, card } : { pod }).catch(() => null);
  if (request !== latestRequest) return;
  const content = text ? details[kind](JSON.parse(text)) : [nothing("The dashboard's server does not answer.")];
  keepingFocus(() => patch(byId("detail"), content));
}

async function refresh() {
  clearTimeout(timer);
  const request = ++latestRequest;
  try {
    await Promise.all([refreshPage(request), refreshDialog(request)]);
  } finally {
    if (request === latestRequest && !document.hidden) timer = setTimeout(refresh, POLL_MS);
  }
}

function arrive() {
  const wanted = current().q ?? "";
  if (search.value !== wanted) search.value = wanted;
  refresh();
}

function go(address) {
  const before = changed({});
  if (new URL(address, location).href !== location.href) history.pushState(null, "", address);
  if (changed({}) !== before) scrollTo(0, 0);
  arrive();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(link.getAttribute("href"));
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === search || dialog.open || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  search.select();
  search.focus();
});
// A search is one step for Back, however many letters it has.
search.addEventListener("input", () => {
  const address = changed({ q: search.value, page: "", node: "" });
  history[history.state === "typing" ? "replaceState" : "pushState"]("typing", "", address);
  refresh();
});
search.addEventListener("change", () => history.replaceState(null, ""));
byId("close").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => {
  if (!dialog.open && dialogShows) go(changed(NO_DIALOG));
});
document.addEventListener("visibilitychange", () => {
  // What a tab in the background last drew is not known to hold until the server has answered.
  document.body.classList.add("stale");
  drawn = "";
  if (!document.hidden) refresh();
});
addEventListener("popstate", arrive);
arrive();
