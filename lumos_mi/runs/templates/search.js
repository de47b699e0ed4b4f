const fold = (text) => String(text ?? "").normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();

function searchable(box) {
  const rows = JSON.parse(box.querySelector("script").textContent);
  const folded = rows.map((row) => row.map(fold));
  const columns = [...box.querySelectorAll("th")].map((cell) => fold(cell.textContent));
  const [input, status, body, more] = ["input", "[role=status]", "tbody", "button"].map((s) => box.querySelector(s));
  const page = 200;
  let shown = page;

  const test = (word) => {
    const [name, ...rest] = word.split(":");
    const column = rest.length ? columns.indexOf(name) : -1;
    const value = rest.join(":");
    if (column < 0) return (cells) => cells.some((cell) => cell.includes(word));
    return (cells, row) => (typeof row[column] === "number" ? cells[column] === value : cells[column].includes(value));
  };

  const draw = () => {
    const tests = fold(input.value).split(/\s+/).filter(Boolean).map(test);
    const matches = rows.filter((row, index) => tests.every((passes) => passes(folded[index], row)));
    body.replaceChildren();
    for (const row of matches.slice(0, shown)) {
      const line = body.insertRow();
      for (const cell of row) line.insertCell().textContent = String(cell ?? "").replaceAll("\n", "\u21b5");
    }
    status.textContent = `${matches.length} of ${rows.length} rows`;
    more.hidden = matches.length <= shown;
  };

  input.addEventListener("input", () => { shown = page; draw(); });
  more.addEventListener("click", () => { shown += page; draw(); });
  draw();
}

// A table is read only once it is unfolded, so that a large report opens quickly.
for (const box of document.querySelectorAll(".searchable")) box.addEventListener("toggle", () => searchable(box), { once: true });
