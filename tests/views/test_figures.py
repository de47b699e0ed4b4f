"""Figures for papers: the user's own axes and size, and fonts."""

import io
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest

import lumos_mi as mi
from lumos_mi.views import figure
from tests.support import tiny_model, toy_facts

pytestmark = pytest.mark.filterwarnings("ignore::lumos_mi.LumosWarning")


def marks(panels):
    """Every line and heat map of some panels."""
    found = [line.get_xydata() for axes in panels for line in axes.lines]
    return found + [
        own.get_array().filled(0) for axes in panels for own in axes.collections if own.get_array() is not None
    ]


def test_every_plot_draws_the_same_in_the_users_axes_and_at_their_size():
    model = tiny_model()
    run, pair = mi.study(model, toy_facts(36), pairs=0), ("The capital of Peru", "The capital of Korea")
    results = [model.lens(pair, "red"), model.attribute(pair[0], "red", "blue"), mi.patch(model, *pair, answer="red")]
    results.append(mi.probe(run.settings["store"], positions="prompt_last"))
    plots = [(own.plot, ()) for own in results] + [(run.plot, (name,)) for name in ("ladder", "diagnoses")]
    for plot, given in plots:
        alone, (figure, (left, right)) = plot(*given, size=(3, 2)), plt.subplots(1, 2)
        assert plot(*given, ax=right) is figure and list(alone.get_size_inches()) == [3, 2]
        assert not left.has_data() and all(axes.get_position().x0 > 0.5 for axes in figure.axes[1:])
        np.testing.assert_equal(marks(figure.axes), marks(alone.axes))
        assert sum(len(axes.patches) for axes in figure.axes) == sum(len(axes.patches) for axes in alone.axes)
        plt.close(figure)
    with pytest.raises(mi.LumosError, match="a width and a height"):
        run.plot(size=3)


def test_a_figure_of_one_column_cuts_no_text_off():
    figure = mi.study(tiny_model(), toy_facts(), pairs=0).plot("separability", size=(3.3, 2.4))
    figure.draw_without_rendering()
    for part in (*figure.legends, figure.axes[0].yaxis.label):
        assert all(figure.bbox.padded(1).contains(*corner) for corner in part.get_window_extent().corners())


def test_a_pdf_embeds_truetype():
    mi.probe_layers(np.random.default_rng(0).normal(size=(30, 2, 3)), np.arange(30) % 2).plot().savefig(
        pdf := io.BytesIO(), format="pdf"
    )
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()


@pytest.mark.skipif(not any(figure._has(path, "한") for path in figure._installed()), reason="no CJK font is installed")
def test_chinese_japanese_and_korean_labels_have_glyphs():
    figure = tiny_model().lens("京都 きょうと 서울", "red").plot()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        figure.savefig(io.BytesIO(), format="png")
        figure.savefig(io.BytesIO(), format="pdf")
    assert "서울" in figure.legends[0].get_texts()[0].get_text()
