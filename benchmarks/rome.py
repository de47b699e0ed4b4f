"""ROME's causal tracing, by token role: the residual stream, then MLPs and attention in windows.

python benchmarks/rome.py known_1000.json [--model gpt2] [--figure docs/figures/rome.png]
"""

import argparse
from pathlib import Path

import lumos_mi as mi
from lumos_mi.views.heatmap import draw_heatmap, patching_grid
from lumos_mi.views.panels import new_panels

SITES = ("resid_post", "mlp_out", "attn_out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("facts")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--window", type=int, default=3, help="ROME's 10 of 48 layers, scaled to gpt2's 12")
    parser.add_argument("--figure", type=Path)
    args = parser.parse_args()

    # ROME's prompts have no leading token, and its metric is the answer's probability.
    model, facts = mi.load_model(args.model, bos=False), mi.load_facts(args.facts)
    settings = {"noise": 3, "draws": args.draws, "metric": "probability", "pairs": args.pairs, "answered": True}
    figure, panels = new_panels(SITES, (3.5, 2.3), 3, sharey=True)
    for site, axes in panels.items():
        window = 1 if site == "resid_post" else args.window
        result = mi.patch(model, facts, site=site, window=window, **settings)
        cells = result.to_frame()
        print(f"\n{result}\n{cells.pivot(index='role', columns='layer', values='effect').round(3).to_string()}")
        for row in cells.loc[cells.groupby("role", sort=False)["effect"].idxmax()].itertuples():
            peak = f"{row.effect:.3f} [{row.effect_low:.3f}, {row.effect_high:.3f}]"
            print(f"{row.role} (n = {row.n}) peaks at layer {row.layer}: {peak}", flush=True)
        draw_heatmap(axes, *patching_grid(cells, "effect"), "probability restored")
        axes.set_title(site + f", windows of {window}" * (window > 1), fontsize=9)
    if args.figure:
        args.figure.write_bytes(figure.render("png", 110))


if __name__ == "__main__":
    main()
