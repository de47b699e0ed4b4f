// Every head as a thumbnail, and the chosen one drawn over the text.

function attentionView(data, place, ask) {
  const size = data.tokens.length;
  const bytes = atob(data.attention);
  // Each head has the lower triangle of its pattern, as 255ths.
  const weight = (index, query, key) => bytes.charCodeAt((index * size * (size + 1)) / 2 + (query * (query + 1)) / 2 + key) / 255;
  const name = ({ layer, head }) => `${layer}.${head}`;
  const isOff = (own) => data.off.some(([layer, head]) => layer === own.layer && head === own.head);
  const shades = range(256).map((level) => [...mix(SEQUENTIAL, Math.sqrt(level / 255)), 255]);
  const detail = element("div", { class: "detail" });

  const thumbnails = data.heads.map((own, index) => {
    const canvas = element("canvas", { width: size, height: size });
    const image = new ImageData(size, size);
    for (const query of range(size)) {
      for (let key = 0; key <= query; key++) image.data.set(shades[Math.round(255 * weight(index, query, key))], 4 * (query * size + key));
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
    const effect = isOff(own) ? "off" : own.effect == null ? "" : own.effect.toFixed(2);
    return element("div", { class: "head", role: "button", "aria-label": `head ${name(own)}` }, canvas, element("b", {}, name(own)), " ", effect);
  });

  function choose(index) {
    const own = data.heads[index];
    const spans = data.tokens.map((token) => element("span", { class: "token" }, visible(token)));
    const strongest = element("p", { class: "reading" });
    const attend = (query) => {
      spans.forEach((span, key) => (key <= query ? paint(span, SEQUENTIAL, Math.sqrt(weight(index, query, key))) : span.removeAttribute("style")));
      // These are over the whole prompt, with the tokens that are not drawn.
      const named = (key) => (key < data.earlier.length ? `${visible(data.earlier[key])} [token ${key}, not drawn]` : visible(data.tokens[key - data.earlier.length]));
      const keys = own.strongest[query].slice(0, data.earlier.length + query + 1);
      const unseen = data.earlier.length > 0 && ` The ${count(data.earlier.length)} earlier tokens get ${own.onEarlier[query].toFixed(2)} in all.`;
      fill(strongest, `${visible(data.tokens[query])} attends most to `, keys.map((key, rank) => `${named(key)} (${own.weights[query][rank].toFixed(2)})`).join(", "), ".", unseen);
    };
    const text = navigable(element("p", { class: "text" }, spans), spans, 1, attend, Number(place.state.token ?? size - 1), { keep: (token, isStep) => place.set({ token }, isStep) });
    const others = data.off.filter(([layer, head]) => layer !== own.layer || head !== own.head);
    const toggle = () => {
      place.set({ head: name(own) });
      ask({ off: isOff(own) ? others : [...others, [own.layer, own.head]] });
    };
    fill(
      detail,
      element("h3", {}, `Head ${name(own)}`),
      quiet("Point at a token to see what it attends to."),
      text,
      strongest,
      legend(SEQUENTIAL, "0", "1", "Attention, on a square-root scale"),
      ask && button(isOff(own) ? "Switch this head on" : "Switch this head off", toggle, { name: "switch" }),
    );
  }

  const first = Math.max(data.heads.findIndex((own) => name(own) === place.state.head), 0);
  const keep = (index, isStep) => place.set({ head: name(data.heads[index]) }, isStep);
  const heads = reveal(navigable(element("div", { class: "heads scroll tall" }, thumbnails), thumbnails, null, choose, first, { onHover: false, keep }));
  const order = data.contrast ? `ranked by what each adds directly to the logit of ${visible(data.contrast[0])} over ${visible(data.contrast[1])}` : "in order";
  return element("div", { class: "beside" }, element("div", {}, heading(`The heads (layer.head), ${order}`), heads), detail);
}
