// Files that a reader takes away.

function download(name, text) {
  const link = element("a", { download: name, href: URL.createObjectURL(new Blob([text])) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

// Text that a spreadsheet would run gets an apostrophe, as in a run's own CSV files.
function csvOf(header, lines) {
  const safe = (cell) => (typeof cell === "number" ? String(cell) : shown(cell).replace(/^(?='*[=+\-@\t\r])/, "'"));
  const quoted = (text) => (/[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text);
  return [header, ...lines].map((line) => `${line.map((cell) => quoted(safe(cell))).join(",")}\r\n`).join("");
}

// `rules` come from Python: what to write for each character, and what stands around a short table and a long one.
function latexOf(header, lines, rules) {
  const spelled = (cell) => [...shown(cell).normalize("NFC")].map((own) => rules.characters[own] ?? own).join("");
  const escaped = (cell) => Object.entries(rules.mended).reduce((text, [pattern, written]) => text.replace(new RegExp(pattern, "g"), () => written), spelled(cell));
  const [top, ...body] = [header.map(words), ...lines].map((line) => `${line.map(escaped).join(" & ")} \\\\`);
  const alignment = header.map((_, column) => (lines.every((line) => typeof line[column] !== "string") ? "r" : "l")).join("");
  const parts = { columns: alignment, header: top, rows: body.join("\n") };
  return rules[lines.length > rules.longest ? "long" : "short"].replace(/<(columns|header|rows)>/g, (_, name) => parts[name]);
}

// The CSV has every column, and the LaTeX table those of `brief`.
function downloads(name, header, lines, brief, rules) {
  const some = (line) => brief.map((column) => line[column]);
  const csv = button("CSV", () => download(`${name}.csv`, csvOf(header, lines())));
  return element("p", { class: "downloads" }, "Download these rows:", csv, button("LaTeX", () => download(`${name}.tex`, latexOf(some(header), lines().map(some), rules))));
}
