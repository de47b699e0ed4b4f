"""What a lens reads at each layer, and how close that is to the output."""

import pandas as pd

from lumos_mi.views.figure import Figure, band, legend_below, literal, new_figure, tidy

_MOST_NAMED = 8


def plot_lens(frame: pd.DataFrame) -> Figure:
    """Each answer's probability and rank; without answers, the probability of the top token."""
    measures = ["probability", "rank"] if "rank" in frame else ["top_probability"]
    figure = new_figure(7.2, 3.0)
    panels = figure.subplots(1, len(measures), squeeze=False)[0]
    texts, legend = frame.groupby("text"), {}
    for axes, measure in zip(panels, measures, strict=True):
        for text, rows in texts:
            (line,) = axes.plot(rows["layer"], rows[measure], "o-", markersize=3, alpha=1 if len(texts) < 20 else 0.2)
            label = f"{rows['prompt'].iloc[0][-32:]} >{rows['answer'].iloc[0] if 'answer' in rows else ''}"
            legend[f"{text}: {literal(label)}"] = line
            for row in rows.itertuples() if measure == "top_probability" and len(texts) == 1 else ():
                axes.annotate(literal(row.top_token), (row.layer, row.top_probability), fontsize=7, rotation=45)
        if measure != "top_probability":
            axes.set_yscale("log")
        if measure == "rank":
            axes.invert_yaxis()
        tidy(axes, across="layer", up=measure.replace("_", " "))
    return legend_below(figure, 2, legend) if len(legend) <= _MOST_NAMED else figure


def plot_divergence(frame: pd.DataFrame) -> Figure:
    """How far each lens is from the model's own output."""
    figure = new_figure(5.2, 3.0)
    axes = figure.subplots()
    for name, shade in (("logit", "#D55E00"), ("tuned", "#0072B2")):
        band(axes, frame["layer"], frame, name, color=shade, label=f"{name} lens")
    axes.set_ylim(bottom=0)
    tidy(axes, across="layer", up="KL divergence from the output, in nats", legend=True)
    return figure
