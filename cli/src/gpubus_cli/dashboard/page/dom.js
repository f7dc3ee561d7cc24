// Making elements, and changing the page without disturbing whoever is using it.

// `spec` is a tag with classes, as in "span.badge". A plain object among the rest gives attributes.
// Text only ever goes in through `append`, so a name cannot become markup.
export function element(spec, ...rest) {
  const [tag, ...classes] = spec.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  for (const part of rest.flat(Infinity)) {
    if (part?.constructor === Object) {
      for (const [name, value] of Object.entries(part)) {
        if (name === "fill") made.style.setProperty("--fill", `${Math.min(100, value)}%`);
        else if (value) made.setAttribute(name, value);
      }
    } else if (part) made.append(part);
  }
  return made;
}

// Makes `parent` hold what `wanted` does. An element with the same `data-key`, or without one in the
// same place, is changed and not replaced, so it keeps focus, selection and scroll position.
export function patch(parent, wanted) {
  const keyOf = (node, counts) => {
    const name = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    counts.set(name, (counts.get(name) ?? 0) + 1);
    return `${name} ${counts.get(name)}`;
  };
  const [oldCounts, newCounts] = [new Map(), new Map()];
  const old = new Map([...parent.childNodes].map((node) => [keyOf(node, oldCounts), node]));
  const children = wanted
    .flat(Infinity)
    .filter(Boolean)
    .map((node) => {
      const key = keyOf(node, newCounts);
      const kept = old.get(key);
      old.delete(key);
      return kept ? update(kept, node) : node;
    });
  for (const node of old.values()) node.remove();
  let next = parent.firstChild;
  for (const node of children) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(kept, node) {
  if (kept.isEqualNode(node)) return kept;
  if (!(node instanceof Element)) return Object.assign(kept, { data: node.data });
  for (const name of kept.getAttributeNames()) if (!node.hasAttribute(name)) kept.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (name === "style")
      kept.style.cssText = value; // The page's policy forbids the attribute.
    else if (kept.getAttribute(name) !== value) kept.setAttribute(name, value);
  }
  patch(kept, [...node.childNodes]);
  return kept;
}
