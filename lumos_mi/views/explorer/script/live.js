// A view with a kernel behind it. The kernel hears of each change, and can run the model again.

const PATIENCE = 6000;
const SILENT = "The kernel does not answer. If it is busy, the result will come. If it was stopped or restarted, run the cell again.";

async function liveView(model) {
  const [root, results, status] = [prepared(element("div", { "data-live": "" })), element("div"), element("p", { class: "lumos-status", role: "alert" })];
  const place = placeOf(model.get("state"), (state) => (model.set("state", state), model.save_changes()));
  let [data, timer] = [await unpacked(model.get("view")), null];

  // The kernel says every few seconds that it is still running.
  function hear({ isRunning, problem }) {
    clearTimeout(timer);
    if (isRunning) timer = setTimeout(() => fill(status, SILENT), PATIENCE);
    fill(status, isRunning ? "Running the model\u2026" : problem && `${problem} The results below are from before.`);
    results.classList.toggle("stale", Boolean(isRunning || problem));
  }

  function ask(change) {
    hear({ isRunning: true });
    model.send({ prompt: data.prompt, answer: data.answer, foil: data.foil, off: data.off, ...change });
  }

  const draw = () => show(results, data, place, model.get("is_live") ? ask : null);
  model.on("change:view", async () => {
    data = await unpacked(model.get("view"));
    draw();
  });
  model.on("msg:custom", hear);
  draw();
  return fill(root, model.get("is_live") && promptForm(data, ask), status, results);
}

// A widget that is itself an output reads "model not found" in a reopened notebook. So this one is never displayed. It
// fills an empty output, and hides the stored one, which the kernel keeps up to date, for as long as this page is open.
function initialize({ model }) {
  const token = model.get("token");
  if (!token) return;
  const observer = new MutationObserver(attach);
  async function attach() {
    const anchor = document.querySelector(`[data-anchor="${token}"]`);
    if (!anchor) return;
    observer.disconnect();
    const root = await liveView(model);
    fill(anchor, element("style", {}, `[data-kept="${token}"] { display: none; }`), root);
  }
  observer.observe(document.body, { childList: true, subtree: true });
  attach();
  return () => observer.disconnect();
}

export default { initialize, render: async ({ model, el }) => void fill(el, await liveView(model)) };
