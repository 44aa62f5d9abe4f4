// Builds and updates elements. Text only ever becomes a text node, so nothing in a record or an error is markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[] | (Leaf | Leaf[])[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: never) => unknown)>} Attributes */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes | string} attributes a string is the class
 * @param {...Child} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

/**
 * @param {string} tag
 * @param {Attributes} attributes
 * @param {...Child} children
 * @returns {SVGElement}
 */
export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * @template {HTMLElement | SVGElement} T
 * @param {T} element
 * @param {Attributes | string} attributes
 * @param {Child[]} children
 * @returns {T}
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(typeof attributes === "string" ? { class: attributes } : attributes)) {
    if (typeof value === "function") Reflect.set(element, name, value);
    else if (value === true) element.setAttribute(name, "");
    else if (value || value === 0 || (value === "" && name === "value")) set(element, name, String(value));
  }
  nodes(children).forEach((node) => element.append(node));
  return element;
}

/** @type {(element: HTMLElement | SVGElement, name: string, value: string) => void} */
function set(element, name, value) {
  // The content security policy forbids the attribute.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/** @type {(children: Child[]) => Node[]} */
function nodes(children) {
  const shown = children.flat(2).filter((child) => child || child === 0);
  return shown.map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));
}

/**
 * Makes the content of `parent` like `children`, keeping what it can, so that focus and selection survive an update.
 * @type {(parent: Element, ...children: Child[]) => void}
 */
export function patch(parent, ...children) {
  const [old, wanted] = [[...parent.childNodes], nodes(children)];
  old.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((next, at) => {
    const node = old[at];
    if (!node) parent.append(next);
    else if (node.nodeName !== next.nodeName) node.replaceWith(next);
    else if ((node instanceof HTMLElement || node instanceof SVGElement) && next instanceof Element) {
      node.getAttributeNames().filter((name) => !next.hasAttribute(name)).forEach((name) => node.removeAttribute(name));
      [...next.attributes].filter(({ name, value }) => node.getAttribute(name) !== value)
        .forEach(({ name, value }) => set(node, name, value));
      node.onclick = Reflect.get(next, "onclick");
      patch(node, [...next.childNodes]);
    } else if (node.nodeValue !== next.nodeValue) node.nodeValue = next.nodeValue;
  });
}

/** @type {(titles: string[], rows: Child[][]) => HTMLElement} A title that starts with `#` heads a column of numbers. */
export function table(titles, rows) {
  const align = (/** @type {number} */ at) => (titles[at]?.startsWith("#") ? "number" : "");
  return h("div", "scroll", h("table", {},
    h("thead", {}, h("tr", {}, titles.map((title, at) => h("th", { scope: "col", class: align(at) }, title.replace("#", ""))))),
    h("tbody", {}, rows.map((cells) => h("tr", {}, cells.map((cell, at) => h("td", align(at), cell)))))));
}

/** @type {(state: string) => HTMLElement} */
export const badge = (state) => h("span", `badge ${state}`, state);

/** @type {(text: string | null) => HTMLElement} A key or a value, whole and with every space. */
export const verbatim = (text) => (text ? h("code", "verbatim", text) : h("em", "muted", text === null ? "null" : "empty"));

/** @type {(instance: string) => string} Its end, which is where the names of instances differ. */
export const shortName = (instance) => (instance.length > 12 ? `…${instance.slice(-10)}` : instance);

/** @type {(message: string) => (HTMLElement | string)[]} Messages put names in backticks. */
export const prose = (message) => message.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));

/** @type {(tone: string, label: string, text?: string, ...more: Child[]) => HTMLElement} */
export function notice(tone, label, text = "", ...more) {
  return h("p", `notice ${tone}`, h("strong", {}, label), h("span", {}, prose(text)), ...more);
}

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(count: number) => string} */
export const number = (count) => (count < 10_000 ? Math.round(count).toLocaleString("en") : COMPACT.format(count));

/** @type {(perSecond: number) => string} */
export const rate = (perSecond) => `${perSecond > 0 && perSecond < 9.95 ? perSecond.toFixed(1) : number(perSecond)}/s`;

/** @type {(share: number) => string} */
export const percent = (share) => `${share >= 0.0005 && share < 0.0995 ? (share * 100).toFixed(1) : Math.round(share * 100)}%`;

/** @type {(size: number) => string} */
export function bytes(size) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(size) / 10)));
  const scaled = size / 1024 ** power;
  return `${power && scaled < 9.95 ? scaled.toFixed(1) : Math.round(scaled)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @type {(seconds: number) => string} */
export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  const [minutes, hours] = [seconds / 60, seconds / 3600];
  return minutes < 90 ? `${Math.round(minutes)} min` : hours < 48 ? `${hours.toFixed(1)} h` : `${number(hours / 24)} d`;
}

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(millis: number) => string} An event time, in UTC as the topology's output has it. */
export function moment(millis) {
  const date = new Date(millis);
  return Number.isNaN(date.getTime()) ? String(millis) : date.toISOString().replace("T", " ").replace(/\.\d+Z/, "Z");
}

/** @type {(numbers: number[]) => number} */
export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
