// From packed data to a view: in a page, whose address holds its state, or in a notebook's stored output.

async function unpacked(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// A view's state is a few named texts. A step, such as an arrow key or a typed letter, continues the change before it.
function placeOf(state, tell = null) {
  let stepping = null;
  const place = {
    state,
    set(changes, isStep = false) {
      const next = Object.entries({ ...place.state, ...changes }).map(([key, value]) => [key, String(value)]).filter(([, value]) => value);
      if (JSON.stringify(next) === JSON.stringify(Object.entries(place.state))) return;
      const keys = isStep ? Object.keys(changes).join() : null;
      place.state = Object.fromEntries(next);
      tell?.(place.state, isStep && keys === stepping);
      stepping = keys;
    },
  };
  return place;
}

function show(root, data, place, ask = null) {
  const view = { rows: rowsView, patching: patchingView, prompt: promptView }[data.kind];
  const focused = root.contains(document.activeElement) && document.activeElement.getAttribute("name");
  fill(root, data.notes.map((note) => element("p", { class: "note" }, note)), view(data, place, ask));
  [...root.querySelectorAll("[name]")].find((own) => own.getAttribute("name") === focused)?.focus();
}

function prepared(root) {
  root.classList.add("lumos", "tex2jax_ignore", "mathjax_ignore");
  // A notebook would take the arrow keys and letters for its own commands.
  root.setAttribute("data-lm-suppress-shortcuts", "true");
  root.addEventListener("keydown", (event) => event.stopPropagation());
  return root;
}

function mountKept() {
  for (const root of document.querySelectorAll("[data-kept]:not(.lumos)")) {
    const place = placeOf(JSON.parse(prepared(root).dataset.state));
    unpacked(root.dataset.view).then((data) => show(root, data, place));
  }
}

// The address is #at=NAME&NAME.key=value, where NAME is a view's. Without one, a view is as it was saved.
async function mountPage() {
  const address = () => new URLSearchParams(location.hash.slice(1));
  const stateOf = (root) => {
    const own = [...address()].filter(([key]) => key.startsWith(`${root.id}.`)).map(([key, value]) => [key.slice(root.id.length + 1), value]);
    return own.length || address().get("at") === root.id ? Object.fromEntries(own) : JSON.parse(root.dataset.state ?? "{}");
  };
  const written = (root, state) => {
    const others = [...address()].filter(([key, value]) => value && key !== "at" && !key.startsWith(`${root.id}.`));
    return `#${new URLSearchParams([["at", root.id], ...others, ...Object.entries(state).map(([key, value]) => [`${root.id}.${key}`, value])])}`;
  };
  // A page inside a frame has no address of its own.
  const tell = (root) => (state, continues) => window === top && history[continues ? "replaceState" : "pushState"](null, "", written(root, state));
  const views = await Promise.all([...document.querySelectorAll("[data-view]")].map(async (root) => [prepared(root), await unpacked(root.dataset.view), placeOf(null, tell(root))]));
  function follow() {
    for (const [root, data, place] of views) {
      if (JSON.stringify(place.state) === JSON.stringify(stateOf(root))) continue;
      place.state = stateOf(root);
      show(root, data, place);
    }
    const target = document.getElementById(address().get("at") ?? location.hash.slice(1));
    (target?.querySelector(".controls") ?? target)?.scrollIntoView();
  }
  addEventListener("hashchange", follow);
  follow();
  for (const link of document.querySelectorAll("[data-file]")) link.addEventListener("click", async () => download(link.name, await unpacked(link.dataset.file)));
  for (const link of document.querySelectorAll("a[data-picture]")) link.href = link.closest("figure").querySelector("img").src;
}
