// Builds elements. Names come from users, so text only ever becomes a text node or an attribute's value.

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export function sized(node, part, whole, side = "width") {
  node.style[side] = `${whole > 0 ? Math.min((100 * part) / whole, 100) : 0}%`;
  return node;
}

// Clicking it searches for `term`.
export function searchable(node, term) {
  node.dataset.search = term;
  return node;
}

// Replaces only the children that differ, so that a tooltip or a selection outlives a refresh.
export function fill(parent, children) {
  children.forEach((child, at) => {
    const old = parent.children[at];
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastChild.remove();
}

const HUES = [212, 158, 268, 24, 334, 190, 96, 46];

// The same colour for a team wherever it appears.
export function tinted(node, team) {
  let hash = 0;
  for (const char of team) hash = (hash * 31 + char.codePointAt(0)) % 65521;
  node.style.setProperty("--hue", HUES[hash % HUES.length]);
  return node;
}

const numbers = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
export const number = (value) => numbers.format(value);
export const gib = (mib) => number(mib >= 10240 ? Math.round(mib / 1024) : Math.round(mib / 102.4) / 10);

export function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= size) ?? [0];
  return size ? `${Math.floor(seconds / size)} ${unit}` : "under 1 min";
}
