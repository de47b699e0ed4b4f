// Colour scales that stay distinct under colour blindness, and the charts that the views share.

const SEQUENTIAL = [[247, 251, 255], [158, 202, 225], [49, 130, 189], [8, 48, 107]];
const DIVERGING = [[166, 77, 0], [244, 178, 102], [247, 247, 247], [126, 178, 217], [12, 74, 145]];
const SERIES = ["#D55E00", "#009E73", "#3d8fd1", "#CC79A7", "#E69F00", "#56B4E9", "#888888"];

function mix(stops, share) {
  const at = Math.min(Math.max(share, 0), 1) * (stops.length - 1);
  const low = Math.min(Math.floor(at), stops.length - 2);
  return stops[low].map((channel, index) => Math.round(channel + (at - low) * (stops[low + 1][index] - channel)));
}

function paint(node, stops, share) {
  const [red, green, blue] = mix(stops, share);
  node.style.background = `rgb(${red},${green},${blue})`;
  node.style.color = 0.3 * red + 0.59 * green + 0.11 * blue > 125 ? "#111" : "#fff";
  return node;
}

function legend(stops, low, high, label) {
  const bar = element("span", { class: "scale" });
  bar.style.background = `linear-gradient(to right, ${stops.map((stop) => `rgb(${stop})`)})`;
  return element("p", { class: "quiet legend" }, `${label}: `, element("span", { class: "key" }, low, bar, high));
}

// `cell(row, column)` gives a text and a place on the scale, or null. The state's `key` holds the chosen cell, as row.column.
function heatGrid(label, names, layers, stops, cell, choose, first, place, key, onHover) {
  const items = [];
  const lines = names.map((name, row) => {
    const cells = layers.map((_, column) => {
      const found = cell(row, column);
      const node = element("td", { role: "gridcell" }, found?.text);
      return found ? paint(node, stops, found.share) : node;
    });
    items.push(...cells);
    return element("tr", {}, element("th", { scope: "row" }, name), cells);
  });
  const top = element("tr", {}, element("th", {}, "layer"), layers.map((layer) => element("th", { scope: "col" }, String(layer))));
  const grid = element("table", { class: "grid", role: "grid", "aria-label": label }, element("thead", {}, top), element("tbody", {}, lines));
  const at = (index) => [Math.floor(index / layers.length), index % layers.length];
  const kept = items.findIndex((_, index) => at(index).join(".") === place.state[key]);
  const keep = (index, isStep) => place.set({ [key]: at(index).join(".") }, isStep);
  navigable(grid, items, layers.length, (index) => choose(...at(index)), kept < 0 ? first : kept, { onHover, keep });
  return reveal(element("div", { class: "scroll tall" }, grid));
}

// Each series has a name and points {x, y}. With `open`, the points are buttons. Ranks run down on a log scale.
function lineChart(title, series, { isRank = false, limits = null, open = null, describe = null } = {}) {
  const [width, height, left, bottom] = [420, 170, 42, 30];
  const points = series.flatMap((own) => own.points).filter((point) => point.y != null);
  const [xs, ys] = [points.map((point) => point.x), points.map((point) => point.y)];
  const [low, high] = limits ?? (isRank ? [Math.max(...ys, 2), 1] : [Math.min(...ys, 0), ys.some(Boolean) ? Math.max(...ys, 0) : 1]);
  const [first, last, warp] = [Math.min(...xs), Math.max(...xs), isRank ? Math.log : (y) => y];
  const across = (x) => left + ((x - first) / (last - first || 1)) * (width - left - 14);
  const up = (y) => height - bottom - ((warp(y) - warp(low)) / (warp(high) - warp(low))) * (height - bottom - 10);
  const label = (x, y, anchor, text) => element("text", { x, y, "text-anchor": anchor }, text);
  const ticks = [...new Set([low, high, ...(isRank ? [] : limits ? [0, 0.5] : [0])])].map((y, index) => [
    element("line", { x1: left, x2: width - 14, y1: up(y), y2: up(y) }),
    (index < 2 || Math.min(up(low) - up(y), up(y) - up(high)) > 12) && label(left - 7, up(y) + 4, "end", shown(y)),
  ]);
  const every = Math.ceil(new Set(xs).size / 16);
  const layers = [...new Set(xs)].filter((_, index) => index % every === 0).map((x) => label(across(x), height - 15, "middle", String(x)));
  const items = [];
  const marks = series.map((own, index) => {
    const [colour, held] = [SERIES[index % SERIES.length], own.points.filter((point) => point.y != null)];
    // Points that can be clicked are set a little apart, so that none hides another.
    const shift = open ? (index - (series.length - 1) / 2) * Math.min(6, (across(first + 1) - left) / series.length) : 0;
    const dots = held.map((point) => {
      const text = describe?.(own, point) ?? `${own.name}, layer ${point.x}: ${shown(point.y)}`;
      const dot = element("circle", { cx: across(point.x) + shift, cy: up(point.y), r: open ? 4.5 : 3, fill: colour, "aria-label": text, role: open ? "button" : "img" });
      dot.addEventListener("click", () => open?.(own, point));
      dot.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && (event.preventDefault(), open?.(own, point)));
      items.push(dot);
      return dot;
    });
    const d = `M${held.map((point) => `${across(point.x) + shift},${up(point.y)}`).join("L")}`;
    return [held.length > 0 && element("path", { d, stroke: colour, "stroke-dasharray": ["", "6 3", "2 2"][index % 3] }), dots];
  });
  const svg = element("svg", { viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": title }, ticks, layers, label(width / 2, height - 2, "middle", "layer"), marks);
  const reading = element("p", { class: "quiet reading" });
  navigable(svg, items, new Set(xs).size, (index) => fill(reading, items[index].getAttribute("aria-label")), items.length - 1);
  const key = series.map((own, index) => element("span", { class: "key" }, swatch(index), own.name));
  return element("figure", {}, heading(title), svg, series.length > 1 && quiet(key), reading);
}

function swatch(index) {
  const node = element("i");
  node.style.background = SERIES[index % SERIES.length];
  return node;
}
