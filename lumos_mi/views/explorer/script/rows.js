// Rows, such as facts: from a curve or a rung to the rows behind it, and from a row to its story.

const PAGE = 25;
const folded = (text) => String(text ?? "").normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const interval = (point) => `${percent(point.value)}, 95% interval ${percent(point.low)} to ${percent(point.high)}`;

function rowsView(data) {
  const { columns, noun } = data;
  const all = range(Object.values(columns)[0].length);
  const probe = data.paths[data.curves?.path];
  const [status, list, story] = [element("p", { role: "status" }), element("div", { class: "list" }), element("div", { class: "story" })];
  let [limit, texts] = [PAGE, null];

  const changed = () => draw(PAGE);
  const anyOr = (values) => [["", "any"], ...values.map((value) => [value, words(value)])];
  const rungs = new Set(data.ladder?.map((point) => point.rung));
  const distinct = (name) => [...new Set([...columns[name], rungs.has(name) ? "right" : ""].map((value) => String(value ?? "")))].filter(Boolean).sort();
  const filters = Object.fromEntries([...new Set([...data.filters, ...rungs])].map((name) => [name, choice(words(name), anyOr(distinct(name)), changed, name)]));
  const layer = probe && choice("probe at layer", anyOr(probe.layers), changed, "layer");
  const reads = probe && choice("is", [["right", "right"], ["wrong", "wrong"]], changed, "reads");
  const search = element("input", { type: "search", name: "search", oninput: changed });

  function only(wanted, atLayer = "") {
    for (const [name, { select }] of Object.entries(filters)) select.value = wanted[name] === "all" ? "" : (wanted[name] ?? "");
    if (probe) [layer.select.value, reads.select.value] = [atLayer, "right"];
    search.value = "";
    changed();
  }

  function draw(most) {
    limit = most;
    let rows = all;
    const named = Object.entries(filters).filter(([, { select }]) => select.value);
    for (const [name, { select }] of named) rows = rows.filter((row) => String(columns[name][row]) === select.value);
    const said = named.map(([name, { select }]) => `${words(name)}: ${words(select.value)}`);
    if (layer?.select.value) {
      const index = probe.layers.indexOf(Number(layer.select.value));
      rows = rows.filter((row) => probe.values[row][index] != null && probe.values[row][index] > 0 === (reads.select.value === "right"));
      said.push(`probe at layer ${layer.select.value}: ${reads.select.value}`);
    }
    if (search.value) texts ??= all.map((row) => folded(data.listed.map((name) => columns[name][row]).join(" ")));
    for (const word of folded(search.value).split(/\s+/).filter(Boolean)) rows = rows.filter((row) => texts[row].includes(word));
    fill(status, `${count(rows.length)} of ${count(all.length)} ${noun}s`, said.length > 0 && ` (${said.join("; ")})`);
    const page = rows.slice(0, limit);
    const cells = (row) => data.listed.map((name) => (typeof columns[name][row] === "string" ? columns[name][row].replaceAll("\n", "\u21b5") : columns[name][row]));
    const found = table(data.listed.map(words), page.map(cells));
    found.classList.add("tall");
    const tell = (index) => fill(story, storyOf(data, page[index]));
    if (page.length) navigable(found, [...found.querySelectorAll("tbody tr")], 1, tell, 0, { onHover: false });
    else fill(story);
    fill(list, found, rows.length > limit && button("Show more", () => draw(4 * limit)));
  }

  const charts = [
    data.curves && curvesChart(data.curves, probe && ((stratum, at) => only({ stratum }, at))),
    data.ladder && ladderChart(data.ladder, (stratum, rung) => only({ stratum, [rung]: "right" })),
  ];
  draw(PAGE);
  return [
    element("div", { class: "beside" }, charts),
    element("div", { class: "controls" }, Object.values(filters), layer, reads, element("label", {}, "search", search), button("Clear", () => only({}))),
    status,
    element("div", { class: "beside" }, list, story),
  ];
}

function curvesChart({ title, points }, open) {
  const series = [...Map.groupBy(points, (point) => point.stratum)].map(([name, own]) => ({
    name,
    points: own.map((point) => ({ ...point, x: point.layer, y: point.value })),
  }));
  const describe = (own, point) => `${own.name}, layer ${point.x}: ${interval(point)}`;
  const limits = [Math.min(0, ...points.map((point) => point.value)), 1];
  return lineChart(title, series, { limits, describe, open: open && ((own, point) => open(own.name, point.x)) });
}

function ladderChart(points, open) {
  const [strata, rungs] = ["stratum", "rung"].map((name) => [...new Set(points.map((point) => point[name]))]);
  const bar = (rung, stratum, index) => {
    const point = points.find((own) => own.rung === rung && own.stratum === stratum);
    if (!point) return "";
    const node = button(percent(point.value), () => open(stratum, rung), { class: "bar", "aria-label": `${words(rung)}, ${stratum}: ${interval(point)}`, title: interval(point) });
    node.style.background = `linear-gradient(to right, ${SERIES[index % SERIES.length]}77 ${100 * point.value}%, transparent 0)`;
    return node;
  };
  const lines = rungs.map((rung) => [words(rung), ...strata.map((stratum, index) => bar(rung, stratum, index))]);
  return element("figure", { class: "ladder" }, heading("The share right on each rung"), table(["rung", ...strata], lines));
}

function storyOf(data, row) {
  const value = (name) => data.columns[name][row];
  const explained = (name) => {
    const meaning = data.meanings?.[name]?.[value(name)];
    return meaning ? `${words(value(name))}: ${meaning}` : shown(value(name));
  };
  const others = Object.keys(data.columns).filter((name) => !(name in data.verbatim) && (value(name) ?? "") !== "");
  const held = Object.values(data.paths).filter((path) => path.values[row].some((own) => own != null));
  const charts = [...Map.groupBy(held, (path) => path.kind)].map(([kind, paths]) => {
    const series = paths.map((path) => ({ name: kind === "rank" ? "rank" : path.title, points: path.layers.map((x, index) => ({ x, y: path.values[row][index] })) }));
    const title = kind === "margin" ? "The right answer's margin, which is above zero where it is ahead" : paths[0].title;
    return lineChart(title, series, { isRank: kind === "rank" });
  });
  return [
    element("h3", {}, shown(value(data.listed[0]))),
    Object.entries(data.verbatim).map(([name, title]) => value(name) != null && [heading(title), element("pre", {}, value(name) || "(nothing)")]),
    data.boundaries?.[row].length > 0 && boundariesOf(data.boundaries[row]),
    terms(others.map((name) => [words(name), explained(name)])),
    charts,
  ];
}

function boundariesOf(items) {
  const reach = Math.max(...items.map((item) => Math.abs(item.margin ?? 0))) || 1;
  const margin = (item) => (item.margin == null ? "" : paint(element("span", { class: "margin" }, shown(item.margin)), DIVERGING, 0.5 + item.margin / (2 * reach)));
  return [
    heading("The recall, with the stop margin after each item"),
    element("div", { class: "boundaries" }, table(["item", "stop margin", ""], items.map((item) => [item.text, margin(item), item.remark]))),
    legend(DIVERGING, "goes on", "stops", "The log-odds of stopping"),
  ];
}
