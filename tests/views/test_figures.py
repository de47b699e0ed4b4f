"""Figures for papers: the user's own axes and size, and fonts."""

import io
import warnings
from contextlib import nullcontext
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pytest

import lumos_mi as mi
from lumos_mi.views import figure
from lumos_mi.views.panels import drawn, new_figure
from tests.support import tiny_model, toy_facts
from tests.views.legible import COLUMN, assert_fit_a_column, faults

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
        alone, (figure, (left, right)) = plot(*given, size=(9, 7)), plt.subplots(1, 2)
        assert plot(*given, ax=right) is figure and list(alone.get_size_inches()) == [9, 7]
        assert not left.has_data() and all(axes.get_position().x0 > 0.5 for axes in figure.axes[1:])
        np.testing.assert_equal(marks(figure.axes), marks(alone.axes))
        assert sum(len(axes.patches) for axes in figure.axes) == sum(len(axes.patches) for axes in alone.axes)
        plt.close(figure)
    with pytest.raises(mi.LumosError, match="a width and a height"):
        run.plot(size=3)
    with pytest.raises(mi.LumosError, match="up to 50"):
        run.plot(size=(51, 2))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return mi.study(tiny_model(), toy_facts(), pairs=3, store=tmp_path_factory.mktemp("figures") / "states.h5")


def test_the_judge_of_legibility_finds_each_fault():
    made = figure.Figure(figsize=COLUMN)
    for across, text, size in ((0.1, "first", 8), (0.15, "second", 8), (0.5, "tiny", 3), (0.95, "outside", 8)):
        made.text(across, 0.5, text, fontsize=size)
    assert faults(made) == ["'tiny' is 3.0 pt", "'outside' is clipped", "'first' meets 'second'"]


def test_a_studys_figures_read_at_column_width(run):
    assert_fit_a_column(run)


def test_the_other_results_read_at_column_width_whatever_their_labels(run):
    model, long = tiny_model(), "The capital of {} is " + "very much in " * 8
    pair, texts = [long.format(name) for name in ("Peru", "Korea")], [f"{'word ' * n}in" for n in range(10, 18)]
    results = [model.lens(pair[0]), model.lens(texts, "red"), model.attribute(pair[0], "red", "blue")]
    results += [mi.patch(model, *pair, answer="red", site=site) for site in ("resid_post", "z")]
    results += [mi.knockout(model, toy_facts(), pairs=3), mi.probe(run.settings["store"])]
    results += [
        mi.fit_lens(model, [f"{n} {long}" for n in range(12)], steps=1),
    ]
    names = [f"a claim with a very long name, which is number {n}" for n in range(9)]
    claims = [mi.Claim.paired(name, np.arange(20.0), {"none": 0}, np.arange(20)) for name in names]
    subject = run.to_frame("per_fact")["subject"][0]
    plots = [own.plot for own in (*results, mi.report(claims))]
    plots += [partial(run.story, subject, model=model, panels=name) for name in ("probes", "tracing", "knockout")]
    assert [faults(plot(size=COLUMN)) for plot in plots] == [[]] * len(plots)


def test_the_user_chooses_panels_strata_and_rungs(run):
    made = run.plot("ladder", size=COLUMN, panels="full", strata=["common", "all"], rungs=["probe", "says"])
    (axes,) = made.axes
    rows = run.to_frame("ladder").query("option_set == 'full' and subset == 'all'").set_index(["stratum", "rung"])
    expected = [rows["value"][stratum, rung] for stratum in ("common", "all") for rung in ("probe", "says")]
    assert [bar.get_height() for bar in axes.patches] == expected
    assert [own.get_text() for own in (*axes.get_xticklabels(), *made.legends[0].texts)] == [
        "probe",
        "says",
        "common",
        "all",
    ]
    assert list(run.plot("curves", panels="prompt_last", strata="rare").panels) == ["answer, prompt_last, rare"]
    assert len(run.plot("diagnoses", panels="shares", strata="mid").axes[0].get_yticks()) == 1
    with pytest.warns(mi.LumosWarning, match="no room for the panels 'subject_probe', 'last_probe', 'lens'"):
        run.plot("diagnoses", size=COLUMN)
    with pytest.warns(mi.LumosWarning, match="do not fit"):
        run.plot("curves", size=COLUMN, panels=["rare", "mid", "common"])
    for name, chosen, message in [
        ("ladder", {"strata": "rear"}, "Did you mean 'rare'"),
        ("ladder", {"panels": "ful"}, "Did you mean 'full'"),
        ("ladder", {"rungs": []}, "rungs is empty"),
        ("patching", {"strata": "rare"}, "no strata to choose from"),
    ]:
        with pytest.raises(mi.LumosError, match=message):
            run.plot(name, **chosen)


@pytest.mark.parametrize("second, fits", [(0.1, False), (0.8, True)])
def test_a_figure_that_must_hide_a_text_does_not_fit(second, fits):
    def draw():
        figure, axes = new_figure(*COLUMN)
        axes.plot([0, 1], [0, 1])
        axes.text(0.1, 0.5, "one"), axes.text(second, 0.5, "other")
        return figure

    with nullcontext() if fits else pytest.warns(mi.LumosWarning, match="do not fit"):
        figure = drawn(draw, None, COLUMN)
    assert [text.get_visible() for text in figure.axes[0].texts] == [fits, True]


def test_a_lens_names_each_line_by_what_tells_its_prompt_apart():
    def legend(prompts):
        made = tiny_model().lens(prompts, "red").plot().legends[0]
        assert len({own.get_color() for own in made.legend_handles}) == len(made.texts)
        return [own.get_text() for own in made.texts]

    prompts = [f"The city of {name} is in the US state of" for name in ["Arvin", "Arvada Heights", *"ABCDEF"]]
    assert legend(prompts[:7])[:2] == ["0: …Arvin … > red", "1: …Arvada Heights … > red"]
    assert legend(prompts[:1]) == ["0: …y of Arvin is in the US state of > red"]
    assert legend(["Peru is", "Chad is"]) == ["0: Peru is > red", "1: Chad is > red"]
    assert legend(prompts) == ["each of 8 prompts"]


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
