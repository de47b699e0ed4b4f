// Rows, such as facts: from a curve or a rung to the rows behind it, and from a row to its story.

const PAGE = 25;
const folded = (text) => String(text ?? "").normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const interval = (point) => `${percent(point.value)}, 95% interval ${percent(point.low)} to ${percent(point.high)}`;

// The state has `is.column` for each filter, and `behind`, `score`, `reads`, `search`, `columns` and `row`.
function rowsView(data, place) {
  const { columns, noun, scores } = data;
  const all = range(data.index.length);
  const [controls, status, list, story] = [element("div", { class: "controls" }), element("p", { role: "status" }), element("div", { class: "list" }), element("div", { class: "story" })];
  const get = (key) => place.state[key] ?? "";
  const own = (table, key) => (Object.hasOwn(table, key) ? table[key] : null);
  const anyOr = (values) => [["", "any"], ...values.map((value) => [value, words(value)])];
  const distinct = (name) => [...new Set(columns[name].map((value) => String(value ?? "")))].filter(Boolean).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  let texts = null;

  function change(changes, isStep) {
    place.set({ ...changes, row: "" }, isStep);
    draw();
  }

  function only(wanted) {
    change({ ...Object.fromEntries(Object.keys(place.state).map((key) => [key, ""])), columns: get("columns"), ...wanted });
    offer();
  }

  function offer() {
    const select = (label, values, key, name = key) => values.length > 1 && choice(label, values, get(key), (value) => change({ [key]: value }), name);
    const search = element("input", { type: "search", name: "search", value: get("search"), placeholder: 'words, or column:"two words"', size: 26, oninput: () => change({ search: search.value }, true) });
    const isScored = Object.values(scores).some((score) => !score.isEstimate);
    fill(
      controls,
      select("behind", anyOr(Object.keys(data.groups)), "behind"),
      data.filters.map((name) => select(words(name), anyOr(distinct(name)), `is.${name}`, name)),
      select("show the score of", anyOr(Object.keys(scores)), "score"),
      isScored && select("where that is", anyOr(["right", "wrong"]), "reads"),
      element("label", {}, "search", search),
      button("Clear", () => (only({}), controls.querySelector("button").focus())),
      columnBoxes(),
    );
  }

  // A word is sought in the listed columns, or after "name:" in that one. Quotation marks join words.
  function matching([, name, typed]) {
    const [values, wanted] = [own(columns, name), typed.replaceAll('"', "")];
    if (values) return [`${words(name)} has ${wanted}`, (row) => (typeof values[row] === "number" ? values[row] === Number(wanted) : folded(values[row]).includes(wanted))];
    const word = name ? `${name}:${wanted}` : wanted;
    texts ??= all.map((row) => folded(data.listed.map((listed) => columns[listed][row]).join(" ")));
    return [`any column has ${word}${name ? `, since none is called ${name}` : ""}`, (row) => texts[row].includes(word)];
  }

  function filtered(score) {
    const named = data.filters.filter((name) => get(`is.${name}`));
    const tests = named.map((name) => (row) => String(columns[name][row]) === get(`is.${name}`));
    const said = named.map((name) => `${words(name)}: ${words(get(`is.${name}`))}`);
    if (score) tests.push((row) => score.values[row] != null);
    if (score && !score.isEstimate && get("reads")) {
      tests.push((row) => score.values[row] === Number(get("reads") === "right"));
      said.push(`${words(get("score"))}: ${get("reads")}`);
    }
    const group = own(data.groups, get("behind"));
    if (group) said.unshift(`behind ${get("behind")}`);
    for (const [meaning, test] of [...folded(get("search")).matchAll(/(?:(\w+):)?("[^"]*"?|\S+)/g)].map(matching)) {
      said.push(meaning);
      tests.push(test);
    }
    return [(group ?? all).filter((row) => tests.every((passes) => passes(row))), said];
  }

  function listedNow() {
    const chosen = get("columns").split("\n").filter((name) => own(columns, name));
    return chosen.length ? chosen : data.listed;
  }

  function columnBoxes() {
    const toggle = (name, { target }) => {
      place.set({ columns: (target.checked ? [...listedNow(), name] : listedNow().filter((other) => other !== name)).join("\n") });
      draw();
    };
    const box = (name) => element("label", {}, element("input", { type: "checkbox", checked: listedNow().includes(name) && "", onchange: (event) => toggle(name, event) }), words(name));
    return element("details", { class: "columns" }, element("summary", {}, "Columns"), Object.keys(columns).map(box));
  }

  function draw(start = null) {
    const score = own(scores, get("score"));
    const [rows, said] = filtered(score);
    const mean = score && !score.isEstimate && rows.length > 0 && rows.reduce((sum, row) => sum + score.values[row], 0) / rows.length;
    fill(status, `${count(rows.length)} of ${count(all.length)} ${noun}s`, said.length > 0 && ` (${said.join("; ")})`, typeof mean === "number" && `. By ${words(get("score"))}, they score ${percent(mean)} on average.`);
    const chosen = rows.findIndex((row) => String(data.index[row]) === get("row"));
    start ??= PAGE * Math.floor(Math.max(chosen, 0) / PAGE);
    const page = rows.slice(start, start + PAGE);
    const listed = listedNow();
    const names = [...listed, ...Object.keys(columns).filter((name) => !listed.includes(name))];
    const scored = (cells, value) => (score ? [cells[0], value, ...cells.slice(1)] : cells);
    const [header, line] = [scored(names, score?.isEstimate ? "estimate" : "score"), (row) => scored(names.map((name) => columns[name][row]), score?.values[row])];
    const width = listed.length + Boolean(score);
    const cells = (row) => line(row).slice(0, width).map((cell) => (typeof cell === "string" ? cell.replaceAll("\n", "\u21b5") : cell));
    const found = table(header.slice(0, width).map(words), page.map(cells));
    found.classList.add("tall");
    const keep = (index, isStep) => place.set({ row: data.index[page[index]] }, isStep);
    if (page.length) reveal(navigable(found, [...found.querySelectorAll("tbody tr")], 1, (index) => fill(story, storyOf(data, page[index])), chosen - start, { onHover: false, keep }));
    else fill(story);
    const turn = (label, to) => button(label, () => (place.set({ row: data.index[rows[to]] }), draw(to), list.querySelector(`[name=${label}]:enabled`)?.focus()), { name: label, disabled: !(to in rows) && "" });
    const pages = rows.length > PAGE && [turn("Previous", start - PAGE), ` ${count(start + 1)} to ${count(start + page.length)} `, turn("Next", start + PAGE)];
    fill(list, found, pages, downloads(data.name, header, () => rows.map(line), range(width), data.latex));
  }

  const open = (stratum, score) => only({ "is.stratum": stratum === "all" ? "" : stratum, score });
  const charts = [data.curves && curvesChart(data.curves, (stratum, layer) => open(stratum, `probe at layer ${layer}`)), data.ladder && ladderChart(data.ladder, open)];
  offer();
  draw();
  return [element("div", { class: "beside" }, charts), controls, status, element("div", { class: "beside wide-list" }, list, story)];
}

function curvesChart({ title, points }, open) {
  const series = [...Map.groupBy(points, (point) => point.stratum)].map(([name, own]) => ({
    name,
    points: own.map((point) => ({ ...point, x: point.layer, y: point.value })),
  }));
  const describe = (own, point) => `${own.name}, layer ${point.x}: ${interval(point)}`;
  const limits = [Math.min(0, ...points.map((point) => point.value)), 1];
  return lineChart(title, series, { limits, describe, open: (own, point) => open(own.name, point.x) });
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
  return element("figure", { class: "ladder" }, heading("The share right on each rung. All but says choose among a fact's few options."), table(["rung", ...strata], lines));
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
