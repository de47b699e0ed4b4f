// One prompt: the lens by token and layer, attention, and patching. With a kernel, `ask` runs the model again.

function promptView(data, state, ask) {
  const tabs = { Lens: () => lensView(data, state) };
  if (data.heads.length) tabs.Attention = () => attentionView(data, state, ask);
  if (data.patching) tabs.Patching = () => patchingView(data.patching);
  const panel = element("div", { role: "tabpanel" });
  const buttons = Object.keys(tabs).map((name) => element("button", { type: "button", role: "tab" }, name));
  function open(name) {
    state.tab = name;
    for (const own of buttons) own.setAttribute("aria-selected", own.textContent === name);
    fill(panel, tabs[name]());
  }
  const names = Object.keys(tabs);
  const first = Math.max(names.indexOf(state.tab), 0);
  const tablist = navigable(element("div", { role: "tablist" }, buttons), buttons, 1, (index) => open(names[index]), first, { onHover: false });

  const prompt = element("textarea", { name: "prompt", rows: 2 }, data.prompt);
  const answer = element("input", { name: "answer", value: data.answer });
  const run = button("Run", () => ask({ prompt: prompt.value, answer: answer.value }));
  const off = data.off.length > 0 && ` with ${data.off.map((head) => head.join(".")).join(", ")} switched off`;
  return [
    ask && element("div", { class: "controls" }, element("label", { class: "grow" }, "prompt", prompt), element("label", {}, "answer", answer), run),
    element("p", {}, "The reply", off, ": ", element("code", { class: "reply" }, data.reply || "(nothing)")),
    tablist,
    panel,
  ];
}

function lensView(data, state) {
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
    state.colour = mode;
    const cell = (row, layer) =>
      mode === "rank"
        ? { text: count(data.rank[row][layer]), share: 1 - Math.log10(data.rank[row][layer]) / 4 }
        : { text: token(data.top[row][layer][0]), share: data.probability[row][layer][0] };
    const last = data.tokens.length * layers.length - 1;
    const grid = heatGrid("Tokens by layers", data.tokens.map(visible), layers, SEQUENTIAL, cell, choose, last);
    fill(holder, grid, mode === "rank" ? legend(SEQUENTIAL, "10,000", "1", "Rank") : legend(SEQUENTIAL, "0", "1", "Probability of the top token"));
    requestAnimationFrame(() => grid.scrollTo(grid.scrollWidth, grid.scrollHeight));
  }

  const mode = choice("Each cell shows", [["top", "the likeliest next token"], ["rank", `the rank of ${visible(data.target)}`]], draw, "cells");
  draw((mode.select.value = state.colour ?? "top"));
  const marks = quiet("A dot is a space, \u21b5 a line break, \u27e8U+200B\u27e9 an invisible character, and \u27e8E4\u27e9 a byte of a character that spans tokens.");
  return element("div", { class: "beside wide-left" }, element("div", {}, element("div", { class: "controls" }, mode), holder, marks), detail);
}
