// Elements are built from text nodes alone, so a user's text can never become markup.

function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "path", "circle", "line", "text"].includes(tag);
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  return fill(node, children);
}

function fill(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false && child !== ""));
  return node;
}

const button = (label, onclick, attributes = {}) => element("button", { type: "button", onclick, ...attributes }, label);
const quiet = (...text) => element("p", { class: "quiet" }, text);
const heading = (text) => element("h4", {}, text);
const words = (name) => String(name).replaceAll("_", " ");
const count = (value) => value.toLocaleString("en");
// A half goes to the even neighbour, as it does in the findings.
const percent = (share) => `${(100 * share).toLocaleString("en", { minimumFractionDigits: Number(share < 0.0995), maximumFractionDigits: Number(share < 0.0995), roundingMode: "halfEven" })}%`;
const range = (length) => Array.from({ length }, (_, index) => index);

function shown(value) {
  if (Array.isArray(value)) return value.join(" | ");
  if (typeof value !== "number") return String(value ?? "");
  if (Number.isInteger(value)) return count(value);
  return Math.abs(value) < 0.01 ? value.toPrecision(2) : value.toFixed(2);
}

// A token with its white space and control characters made visible.
function visible(token) {
  const marks = { " ": "\u00b7", "\n": "\u21b5", "\t": "\u21e5" };
  const code = (character) => `\u27e8U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}\u27e9`;
  return token.replace(/[\p{Z}\p{Cc}\p{Cf}]/gu, (character) => marks[character] ?? code(character));
}

function choice(label, values, value, onchange, name = label) {
  const options = values.map(([own, text]) => element("option", { value: own }, text));
  const select = element("select", { name, onchange: () => onchange(select.value) }, options);
  select.selectedIndex = Math.max(values.findIndex(([own]) => String(own) === value), 0);
  return Object.assign(element("label", {}, label, select), { select });
}

function table(header, rows) {
  const line = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell instanceof Node ? cell : shown(cell))));
  const body = element("tbody", {}, rows.map((cells) => line("td", cells)));
  return element("div", { class: "scroll" }, element("table", {}, element("thead", {}, line("th", header)), body));
}

const terms = (pairs) => element("dl", {}, pairs.map(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]));

// Items share one tab stop, and the arrow keys move among them, `width` to a line or as many as fit. `choose` shows an item,
// even one that is only pointed at. `keep` hears of those that are clicked or moved to.
function navigable(container, items, width, choose, first = 0, { onHover = true, keep = null } = {}) {
  let current = items[first] ? first : 0;
  const take = (index) => {
    items[current].tabIndex = -1;
    items[current].classList.remove("chosen");
    items[(current = index)].tabIndex = 0;
    items[current].classList.add("chosen");
    choose(index);
  };
  items.forEach((item, index) => Object.assign(item, { tabIndex: -1 }).setAttribute("data-index", index));
  for (const kind of ["focusin", "click", ...(onHover ? ["pointerover"] : [])]) {
    container.addEventListener(kind, ({ target }) => {
      const item = target.closest("[data-index]");
      if (item && Number(item.dataset.index) !== current) take(Number(item.dataset.index));
      if (item && kind === "click") keep?.(current, false);
    });
  }
  container.addEventListener("keydown", (event) => {
    const line = width ?? items.filter((item) => item.offsetTop === items[0].offsetTop).length;
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -line, ArrowDown: line, Home: -current, End: items.length - 1 - current };
    if (!(event.key in step)) return;
    event.preventDefault();
    items[current + step[event.key]]?.focus();
    keep?.(current, true);
  });
  take(current);
  return container;
}

// Scrolls a box, and not the page, to its chosen item.
function reveal(box) {
  requestAnimationFrame(() => {
    const [outer, inner] = [box, box.querySelector(".chosen") ?? box].map((own) => own.getBoundingClientRect());
    box.scrollBy(Math.max(inner.right - outer.right + 20, 0) * (inner.width < outer.width / 2), Math.max(inner.bottom - outer.bottom + 20, 0));
  });
  return box;
}
