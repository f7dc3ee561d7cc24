// A long list of links (`data-arrows`) is one tab stop, and the arrow keys move within it.

const linksOf = (group) => [...group.querySelectorAll("a")];
const visited = new WeakMap(); // by group: the link that last had the focus

function leaveOneStop(group) {
  const links = linksOf(group);
  const stop = links.includes(visited.get(group)) ? visited.get(group) : links[0];
  for (const link of links) link.tabIndex = link === stop ? 0 : -1;
}

// If the element with the focus has gone, the focus stays as near as it can.
export function keepingFocus(redraw) {
  const focused = document.activeElement;
  const group = focused.closest("[data-arrows]");
  const region = focused.closest("main, dialog");
  redraw();
  document.querySelectorAll("[data-arrows]").forEach(leaveOneStop);
  if (document.activeElement !== document.body || focused === document.body) return;
  const near = focused.isConnected ? focused : (group?.isConnected && group.querySelector("a")) || region;
  near?.focus({ preventScroll: true });
}

// The link in the next row, or the row before, that is most nearly in line with this one.
function inNextRow(links, index, step) {
  const from = links[index].getBoundingClientRect();
  let best, row;
  for (let at = index + step; links[at]; at += step) {
    const box = links[at].getBoundingClientRect();
    if (Math.abs(box.top - from.top) < 4) continue;
    if (Math.abs(box.top - (row ??= box.top)) >= 4) break;
    const distance = Math.abs(box.left - from.left);
    if (!best || distance < best.distance) best = { link: links[at], distance };
  }
  return best?.link;
}

document.addEventListener("focusin", ({ target }) => {
  const group = target.closest("[data-arrows]");
  if (!group || !target.matches("a")) return;
  visited.set(group, target);
  leaveOneStop(group);
});

document.addEventListener("keydown", (event) => {
  const group = event.target.closest("[data-arrows]");
  if (!group || event.altKey || event.ctrlKey || event.metaKey) return;
  const links = linksOf(group);
  const index = links.indexOf(event.target);
  if (index < 0) return;
  const next = {
    ArrowLeft: () => links[index - 1],
    ArrowRight: () => links[index + 1],
    ArrowUp: () => inNextRow(links, index, -1),
    ArrowDown: () => inNextRow(links, index, 1),
    Home: () => links[0],
    End: () => links.at(-1),
  }[event.key]?.();
  if (!next) return;
  event.preventDefault();
  next.focus();
});
