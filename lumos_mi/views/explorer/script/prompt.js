// One prompt: the lens by token and layer, attention, and patching. With a kernel, `ask` runs the model again.

function promptView(data, place, ask) {
  const tabs = { Lens: () => lensView(data, place) };
  if (data.heads.length) tabs.Attention = () => attentionView(data, place, ask);
  if (data.patching) tabs.Patching = () => patchingView(data.patching, place);
  const [names, panel] = [Object.keys(tabs), element("div", { role: "tabpanel" })];
  const buttons = names.map((name) => element("button", { type: "button", role: "tab" }, name));
  function open(index) {
    buttons.forEach((own, number) => own.setAttribute("aria-selected", number === index));
    fill(panel, tabs[names[index]]());
  }
  const keep = (index) => place.set({ tab: names[index] });
  const tablist = navigable(element("div", { role: "tablist" }, buttons), buttons, 1, open, names.indexOf(place.state.tab), { onHover: false, keep });
  const off = data.off.length > 0 && ` with ${data.off.map((head) => head.join(".")).join(", ")} switched off`;
  const given = [data.answer && `The answer is ${data.answer}`, data.foil && `, and the foil ${data.foil}`, data.answer && "."];
  const input = element("pre", { class: "input", tabindex: 0 }, data.input);
  requestAnimationFrame(() => input.scrollTo(0, input.scrollHeight));
  return [
    element("p", {}, "The model's input:"),
    input,
    data.corrupt && [element("p", {}, "The second prompt:"), element("pre", { class: "input" }, data.corrupt)],
    element("p", {}, "The reply", off, ": ", element("code", { class: "reply" }, data.reply || "(nothing)")),
    data.answer && quiet(given),
    tablist,
    panel,
  ];
}

// It is made once, so that what is typed stays while the results change.
function promptForm(data, ask) {
  const fields = { prompt: element("textarea", { name: "prompt", rows: 2 }), answer: element("input", { name: "answer" }), foil: element("input", { name: "foil" }) };
  for (const [name, field] of Object.entries(fields)) field.value = data[name];
  const run = () => ask(Object.fromEntries(Object.entries(fields).map(([name, field]) => [name, field.value])));
  const labelled = Object.entries(fields).map(([name, field]) => element("label", { class: name === "prompt" && "grow" }, name, field));
  return element("div", { class: "controls" }, labelled, button("Run", run));
}

function lensView(data, place) {
  const layers = range(data.top[0].length);
  const token = (index) => visible(data.vocabulary[index]);
  const [detail, holder] = [element("div", { class: "detail" }), element("div")];

  function choose(row, layer) {
    const lines = data.top[row][layer].map((index, place) => [element("code", {}, token(index)), percent(data.probability[row][layer][place])]);
    fill(
      detail,
      element("h3", {}, `After ${visible(data.tokens[row])}, layer ${layer}`),
      table(["next token", "probability"], lines),
      element("p", { class: "rank" }, element("code", {}, visible(data.target)), ` has rank ${count(data.rank[row][layer])}.`),
    );
  }

  function draw(mode) {
    const cell = (row, layer) =>
      mode === "rank"
        ? { text: count(data.rank[row][layer]), share: 1 - Math.log10(data.rank[row][layer]) / 4 }
        : { text: token(data.top[row][layer][0]), share: data.probability[row][layer][0] };
    const last = data.tokens.length * layers.length - 1;
    const grid = heatGrid("Tokens by layers", data.tokens.map(visible), layers, SEQUENTIAL, cell, choose, last, place, "lens", true);
    fill(holder, grid, mode === "rank" ? legend(SEQUENTIAL, "10,000", "1", "Rank") : legend(SEQUENTIAL, "0", "1", "Probability of the top token"));
  }

  const changed = (cells) => (place.set({ cells }), draw(cells));
  const mode = choice("Each cell shows", [["top", "the likeliest next token"], ["rank", `the rank of ${visible(data.target)}`]], place.state.cells, changed, "cells");
  draw(mode.select.value);
  const marks = quiet("A dot is a space, \u21b5 a line break, \u27e8U+200B\u27e9 an invisible character, and \u27e8E4\u27e9 a byte of a character that spans tokens.");
  return element("div", { class: "beside wide-left" }, element("div", {}, element("div", { class: "controls" }, mode), holder, marks), detail);
}
