// Builds and updates the page. Text only ever becomes a text node, so nothing that a minion says
// can become markup.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "g", "line", "path", "rect", "text", "title"]);
const HANDLERS = /** @type {const} */ (["onclick", "onsubmit", "onchange", "ontoggle"]);
/** These characters cannot be seen, or make their neighbours read in another order. */
const DECEPTIVE = /(?![\t\n\r])[\p{Cc}\p{Bidi_Control}\u200b\ufeff]/gu;

/**
 * @param {string} selector A tag, followed by its classes: `p.note`.
 * @param {Record<string, unknown>} attributes
 * @param {Child[]} children
 * @returns {Element}
 */
export function h(selector, attributes = {}, ...children) {
  const [tag = "div", ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS(SVG, tag)
    : document.createElement(tag);
  if (classes.length > 0) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value === true) element.setAttribute(name, "");
    else if (value || value === 0 || value === "") element.setAttribute(name, String(value));
  }
  for (const node of nodesOf(children)) element.append(node);
  return element;
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  if (child instanceof Node) return [child];
  if (!child && child !== 0) return [];
  const escape = (/** @type {string} */ found) => `\\u{${found.charCodeAt(0).toString(16)}}`;
  return [document.createTextNode(String(child).replace(DECEPTIVE, escape))];
}

/**
 * Gives `parent` this content. It changes only what differs, so that the focus, a selection and
 * what has been typed survive each refresh.
 * @param {Element} parent
 * @param {Child} content
 */
export function show(parent, content) {
  const wanted = nodesOf(content);
  const keys = new Set(wanted.map(keyOf));
  for (const node of [...parent.childNodes]) {
    if (!keys.has(keyOf(node))) node.remove();
  }
  /** @type {Node | null} */
  let present = parent.firstChild;
  for (const node of wanted) {
    if (present && keyOf(present) === keyOf(node)) {
      update(present, node);
      present = present.nextSibling;
    } else {
      parent.insertBefore(node, present);
    }
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}

/**
 * A node is only ever updated to one with the same key, so a button never becomes another row's.
 * @param {Node} node
 */
function keyOf(node) {
  const key = node instanceof Element && node.getAttribute("data-key");
  return `${node.nodeName} ${key}`;
}

/**
 * @param {Node} present
 * @param {Node} wanted
 */
function update(present, wanted) {
  if (!(present instanceof Element && wanted instanceof Element)) {
    if (present.nodeValue !== wanted.nodeValue) present.nodeValue = wanted.nodeValue;
    return;
  }
  for (const name of new Set([...present.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (name === "open" || value === present.getAttribute(name)) continue;
    if (value === null) present.removeAttribute(name);
    else present.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(present, name, Reflect.get(wanted, name));
  show(present, [...wanted.childNodes]);
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @param {Event} event An event of a form, or of one of its fields.
 * @returns {Record<string, string>}
 */
export function valuesOf(event) {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.currentTarget);
  return Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)]));
}
