// A patching sweep: a cell for each layer and column, and the pairs behind the chosen one.

function patchingView(data, place) {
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
      const shares = measure === "effect" ? [] : [pair.flagged ? "left out" : effect / (pair.clean - pair.corrupt)];
      return score == null ? [] : [[...shares, effect, score, pair.clean, pair.corrupt, ...about.map((name) => pair[name])]];
    });
    const size = (line) => (typeof line[0] === "number" ? Math.abs(line[0]) : -1);
    const means = { normalized: `share ${verb}`, effect: `score ${verb}`, score: "score after the patch" };
    const names = Object.keys(means).slice(Number(measure === "effect"));
    const header = [...names.map((name) => means[name]), "clean", "corrupt", ...about.map(words)];
    const over = (name) => `, the mean of ${count(cells[name === "normalized" ? "normalized_n" : "n"][index])} pairs`;
    const left = lines.filter((line) => size(line) < 0).length;
    const pairs = table(header, lines.sort((a, b) => size(b) - size(a)));
    pairs.classList.add("tall");
    fill(
      detail,
      element("h3", {}, `${labels[row]}, layer ${layers[column]}`),
      terms(names.map((name) => [means[name], estimate(name) + over(name)])),
      quiet(measure !== "effect" && "The cell shows the share: a pair's effect over its clean score less its corrupt one.", left > 0 && ` It leaves out ${count(left)} whose two scores barely differ.`),
      pairs,
      downloads("pairs", header, () => lines, range(Math.min(header.length, names.length + 4)), data.latex),
    );
  }

  const cell = (row, column) => {
    const value = cells[measure][at(row, column)];
    return value == null ? null : { text: Math.abs(value) < 0.005 ? "" : value.toFixed(2), share: 0.5 + value / (2 * reach) };
  };
  const largest = Math.max(sizes.indexOf(reach), 0);
  const first = (largest % names.length) * layers.length + Math.floor(largest / names.length);
  const grid = heatGrid(data.title, labels, layers, DIVERGING, cell, choose, first, place, "cell", false);
  const scale = legend(DIVERGING, shown(-reach), shown(reach), measure === "effect" ? `Score ${verb}` : `Share of the clean margin ${verb}`);
  return [heading(`${data.title}. Click a cell for its pairs.`), grid, scale, detail];
}
