// The only way that the pages reach the document. A view is plain data, and `render` makes the elements match it, so
// focus, scrolling and typing survive a refresh. A string is always text, and never markup.

import { visible } from "./format.js";

/** @typedef {Record<string, unknown>} Properties */
/** @typedef {{tag: string, properties: Properties, children: View[]}} Tag */
/** @typedef {Tag | string | number | false | null | undefined | View[]} View */

/** @type {WeakMap<Node, Tag>} */
const shown = new WeakMap();

/**
 * Describes an element. Properties are attributes, except for these:
 * - `key` tells it from its siblings when they move, so that focus stays with the same row;
 * - `onclick` and the like are handlers, `style` is an object, and `checked` is the live state;
 * - `holds` is a node that something else looks after, in place of children.
 *
 * @param {string} selector like `button.danger.small`
 * @param {Properties} [properties]
 * @param {...View} children
 * @returns {Tag}
 */
export function h(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const names = [...classes, properties.class].filter(Boolean).join(" ");
  return { tag, properties: { ...properties, class: names || null }, children };
}

/**
 * @param {View} view
 * @returns {(Tag | string)[]} with an empty string for what is left out, so that the rest keep their places
 */
function flatten(view) {
  if (Array.isArray(view)) return view.flatMap(flatten);
  if (view === false || view === null || view === undefined) return [""];
  return [typeof view === "object" ? view : visible(String(view))];
}

/**
 * @param {Element} parent
 * @param {View} view
 */
export function render(parent, view) {
  /** @type {(tag: Tag | string | undefined, place: number) => string} */
  const identify = (tag, place) =>
    typeof tag === "object" ? `${tag.tag} ${tag.properties.key ?? `at ${place}`}` : `text ${place}`;
  const unused = new Map([...parent.childNodes].map((node, place) => [identify(shown.get(node), place), node]));
  const nodes = flatten(view).map((child, place) => {
    const identity = identify(child, place);
    const found = unused.get(identity);
    unused.delete(identity);
    if (typeof child === "object") {
      return update(found instanceof HTMLElement ? found : document.createElement(child.tag), child);
    }
    const text = found instanceof Text ? found : new Text();
    if (text.data !== child) text.data = child;
    return text;
  });
  const kept = new Set(/** @type {Node[]} */ (nodes));
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {HTMLElement} element
 * @param {Tag} tag
 */
function update(element, tag) {
  const before = shown.get(element)?.properties ?? {};
  shown.set(element, tag);
  for (const name of Object.keys({ ...before, ...tag.properties })) {
    const value = tag.properties[name];
    if (name === "checked" || name.startsWith("on")) Reflect.set(element, name, value ?? null);
    else if (name === "key" || name === "holds" || value === before[name]) continue;
    else if (name === "style") {
      element.removeAttribute("style");
      for (const [property, to] of Object.entries(value ?? {})) element.style.setProperty(property, to);
    } else if (value === false || value === null || value === undefined) element.removeAttribute(name);
    else element.setAttribute(name, visible(String(value)));
  }
  const { holds } = tag.properties;
  if (!(holds instanceof Node)) render(element, tag.children);
  else if (element.firstChild !== holds) element.replaceChildren(holds);
  return element;
}

/** @param {string} id of an element in `index.html` */
export function region(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {Event} event of a field */
export function fieldValue(event) {
  return /** @type {HTMLInputElement} */ (event.target).value;
}
