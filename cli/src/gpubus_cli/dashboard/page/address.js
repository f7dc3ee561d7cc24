// The address holds all that the visitor has chosen, so reload, Back and a pasted link show the same.
//   view, q (the search), node, reason, problems, page; and for the dialog, pod or card with on (its node).

export const current = () => Object.fromEntries(new URLSearchParams(location.search));

export const NO_DIALOG = { card: "", on: "", pod: "" };

export function only(fields) {
  const query = new URLSearchParams(Object.entries(fields).filter(([, value]) => value));
  return query.size ? `?${query}` : "./";
}

export const changed = (fields) => only({ ...current(), ...NO_DIALOG, ...fields });
