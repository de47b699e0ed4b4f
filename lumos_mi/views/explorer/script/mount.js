// From packed data to a view, in a saved page or in a widget.

async function unpacked(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

async function show(root, text, state = {}, ask = null) {
  const data = await unpacked(text);
  const view = { rows: rowsView, patching: patchingView, prompt: promptView }[data.kind];
  const request = ask && ((change) => ask({ prompt: data.prompt, answer: data.answer, off: data.off, ...change }));
  root.classList.add("lumos", "tex2jax_ignore", "mathjax_ignore");
  fill(root, view(data, state, request), data.notes.map((note) => element("p", { class: "note" }, note)));
}

function mountPage() {
  for (const root of document.querySelectorAll("[data-view]")) show(root, root.dataset.view);
}

function mountWidget({ model, el }) {
  const [root, status, state] = [element("div"), element("p", { class: "lumos-status", role: "alert" }), {}];
  const ask = (request) => {
    fill(status, "Running the model\u2026");
    model.send(request);
  };
  const draw = () => show(root, model.get("view"), state, model.get("is_live") ? ask : null);
  // The notebook would take the arrow keys and letters for its own commands.
  root.setAttribute("data-lm-suppress-shortcuts", "true");
  root.addEventListener("keydown", (event) => event.stopPropagation());
  model.on("change:view", draw);
  model.on("msg:custom", ({ problem }) => fill(status, problem));
  fill(el, status, root);
  draw();
}
