// A patching sweep: a cell for each layer and column, and the pairs behind the chosen one.

function patchingView(data) {
  const { cells, layers, names } = data;
  const measure = cells.normalized.some((value) => value != null) ? "normalized" : "effect";
  const verb = data.restoring ? "restored" : "lost";
  const at = (row, column) => column * names.length + row;
  const sizes = cells[measure].map((value) => Math.abs(value ?? 0));
  const reach = Math.max(...sizes) || 1;
  const labels = names.map((name) => (data.areTokens ? visible(name) : words(name)));
  const detail = element("div", { class: "detail" });

  function choose(row, column) {
    const index = at(row, column);
    const estimate = (name) => {
      const [value, low, high] = ["", "_low", "_high"].map((end) => cells[name + end][index]);
      return value == null ? "none" : shown(value) + (low == null ? "" : ` (95% interval ${shown(low)} to ${shown(high)})`);
    };
    const about = Object.keys(data.pairs[0]).filter((name) => !["clean", "corrupt", "flagged", "relation"].includes(name));
    const lines = data.pairs.flatMap((pair, number) => {
      const score = data.scores[index][number];
      const effect = data.restoring ? score - pair.corrupt : pair.clean - score;
      return score == null ? [] : [[effect, score, pair.clean, pair.corrupt, ...about.map((name) => pair[name])]];
    });
    const pairs = table(["effect", "patched", "clean", "corrupt", ...about.map(words)], lines.sort((a, b) => Math.abs(b[0]) - Math.abs(a[0])));
    pairs.classList.add("tall");
    const summary = [["score after the patch", estimate("score")], [`score ${verb}`, estimate("effect")], [`share ${verb}`, estimate("normalized")]];
    fill(detail, element("h3", {}, `${labels[row]}, layer ${layers[column]}`), terms(summary), heading("Its pairs"), pairs);
  }

  const cell = (row, column) => {
    const value = cells[measure][at(row, column)];
    return value == null ? null : { text: Math.abs(value) < 0.005 ? "" : value.toFixed(2), share: 0.5 + value / (2 * reach) };
  };
  const largest = Math.max(sizes.indexOf(reach), 0);
  const first = (largest % names.length) * layers.length + Math.floor(largest / names.length);
  const grid = heatGrid(data.title, labels, layers, DIVERGING, cell, choose, first, { onHover: false });
  const scale = legend(DIVERGING, shown(-reach), shown(reach), measure === "effect" ? `Score ${verb}` : `Share of the clean margin ${verb}`);
  return element("div", { class: "beside wide-left" }, element("div", {}, heading(`${data.title}. Click a cell for its pairs.`), grid, scale), detail);
}
