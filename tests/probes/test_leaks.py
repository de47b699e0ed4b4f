"""Labels that mean nothing score at chance, however the rows repeat; and masks choose the rows that they name."""

from itertools import product

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lumos_mi as mi
from lumos_mi.core.folds import text_groups
from lumos_mi.core.masks import chosen_indices
from lumos_mi.probes.repeats import equal_rows, token_groups
from lumos_mi.store.layout import activations_name
from tests.support import COLOURS, name_vectors, rewrite_store, tiny_model, toy_facts

TWICE = np.tile(np.arange(100), 2)


def noise(rows=100, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(rows, 2, 200)).astype(np.float32), rng.integers(2, size=rows)


def words(count, seed=0):
    return ["".join(letters) for letters in np.random.default_rng(seed).choice(list("bcdfghiklmnprs"), (count, 7))]


def assert_at_chance(sweep):
    assert sweep.accuracy < 0.65 and not sweep.summary["beats_controls"].any()


@pytest.mark.parametrize("rounding", [0, 1e-5, 5e-3])
@pytest.mark.parametrize("groups", [None, np.arange(200), np.arange(200) // 4])
def test_equal_rows_share_a_fold(groups, rounding):
    x, labels = noise()
    x = x[TWICE] * (1 + rounding * np.random.default_rng(1).normal(size=(200, 2, 200)))
    assert_at_chance(mi.probe_layers(x, labels[TWICE], groups))


@pytest.mark.parametrize(("copies", "rounding"), [(9, 0.004), (20, 0.004), (3, 0.05), (4, 0.2)])
@pytest.mark.parametrize("numeric", [False, True])
def test_copies_share_a_fold_however_many_and_however_coarsely_rounded(copies, rounding, numeric):
    (x, labels), rng = noise(60), np.random.default_rng(1)
    of_row = rng.permutation(np.repeat(np.arange(60), copies))
    x = x[of_row] * (1 + rounding * rng.random((len(of_row), 1, 1)) * rng.normal(size=x[of_row].shape))
    sweep = mi.probe_layers(x, (rng.normal(size=60) if numeric else labels)[of_row], numeric=numeric)
    assert sweep._rows["group"].tolist() == pd.factorize(of_row)[0].tolist()
    assert not sweep.summary["beats_controls"].any()


@pytest.mark.parametrize(
    ("clusters", "classes", "subjects"),
    [(3, 3, 300), (30, 30, 300), (6, 2, 300), (20, 7, 300), (20, 2, 43)],
    ids=["tight classes", "many tight classes", "few templates", "mixed labels", "every subject in several"],
)
def test_clusters_that_are_no_copies_keep_their_groups(clusters, classes, subjects):
    rows = np.arange(300)
    x = noise(clusters)[0][rows % clusters] + 0.1 * noise(300, seed=1)[0]
    sweep = mi.probe_layers(x, rows % classes, rows % subjects)
    assert sweep._rows["group"].tolist() == (rows % subjects).tolist() and not sweep.notes


def test_a_store_joins_chosen_tokens_whose_states_are_coarse_copies():
    x, labels = noise()
    mi.capture(tiny_model("gpt2"), words(200), "a.h5", at=words(200)).close()
    with h5py.File("a.h5", "r+") as file:
        states = file[activations_name("resid_post", "at")]
        states[:] = (x[TWICE] + 0.1 * noise(200, seed=1)[0])[:, 0, : states.shape[-1]]
    sweep = mi.probe("a.h5", label=labels[TWICE])
    assert sweep._rows["group"].tolist() == TWICE.tolist()
    assert_at_chance(sweep)


def test_a_split_of_ones_own_cannot_part_equal_rows():
    x, labels = noise()
    is_test = np.arange(200) >= 140
    assert_at_chance(mi.probe_layers(x[TWICE], labels[TWICE], test=is_test))
    with pytest.raises(mi.LumosError, match=r"60 training rows.* or equal one"):
        mi.probe_layers(x[TWICE], labels[TWICE], train=~is_test, test=is_test)


def test_rows_that_would_chain_every_group_are_scored_but_not_trained_on():
    x, labels = noise(300)
    x[::3], groups = x[0], np.arange(300) // 3
    sweep = mi.probe_layers(x, labels, groups)
    assert sweep.summary["n"].iloc[0] == 300 and "100 rows" in sweep.notes[0]
    others = mi.probe_layers(x, np.where(np.arange(300) % 3, labels, 1 - labels), groups)
    np.testing.assert_array_equal(sweep.fit(0).directions, others.fit(0).directions)
    chained = np.r_[np.arange(100), np.roll(np.arange(100), 1)]
    with pytest.raises(mi.LumosError, match="equal rows of other groups"):
        mi.probe_layers(noise()[0][chained], labels[chained], np.arange(200) // 2)


def test_tight_classes_and_smooth_curves_are_not_taken_for_copies():
    rng = np.random.default_rng(0)
    classes = rng.normal(size=(3, 1, 40))[np.arange(150) % 3] + 0.01 * rng.normal(size=(150, 1, 40))
    assert len(set(equal_rows(classes))) == 150
    assert len(set(equal_rows(np.linspace(0, 1, 5000)[:, None, None] * rng.normal(size=4)))) > 1000


def test_group_names_and_texts_are_equal_whatever_their_spelling():
    assert text_groups(["St. Orm", "Kesk", "saint orm", "Kesk\u200b", "Velia"]).tolist() == [0, 1, 0, 1, 2]
    brackets = [f"Balanced? {number:06b}".translate(str.maketrans("01", "()")) for number in range(64)]
    assert len(set(text_groups(brackets))) == 64
    sums = [f"Work out {n} {a} 2 {b} (3 {c} 4)." for n in range(9) for a, b, c in product("-*/", repeat=3)]
    assert len(set(text_groups(sums))) == len(sums)


def test_a_text_is_one_under_any_number_of_endings_and_wrappings():
    forms = ["{}" + end for end in ("", ".", "!", "?", "...", "!!", "!!!", ",", ";", " ?!", "…", " :)", "<br />")]
    forms += ["RT {}", "RT @orm: {}", "Re: {}", "Fwd: RE: {}", '"{}"', "<p>{}&nbsp;</p>"]
    texts = [f"{name} is a city" for name in ("York", "New York", "Re", "Fwd")]
    groups = text_groups([form.format(text) for form in forms for text in texts])
    assert groups.tolist() == [0, 1, 2, 3] * len(forms)


@pytest.mark.parametrize("kind", ["last", "all", "at"])
def test_texts_that_are_captured_twice_share_a_fold(kind):
    texts, labels = [" ".join(words(1 if kind == "all" else 2, seed)) for seed in range(100)], noise()[1]
    again = [f"{text} and so on" for text in texts] if kind == "at" else texts
    where = {"at": [text.split()[-1] for text in texts] * 2} if kind == "at" else {"positions": kind}
    store = mi.capture(tiny_model("gpt2"), texts + again, **where)
    of_text = store.rows["group"].to_numpy()
    sweep = mi.probe(store, label=labels[TWICE][of_text])
    assert_at_chance(sweep)
    assert sweep._rows["group"].tolist() == TWICE[of_text].tolist()


def test_texts_that_are_mostly_one_opening_share_a_group_unless_it_is_a_template():
    texts = [[1, 2, 3, 4], [1, 2, 3, 5], [1, 6, 7, 8], *([9, 9, 9, end] for end in range(20))]
    rows = [(index, str(ids), *token) for index, ids in enumerate(texts) for token in enumerate(ids)]
    groups = token_groups(pd.DataFrame(rows, columns=["group", "text", "position", "token_id"]))
    assert groups[::4].tolist() == [0, *range(22)]


def test_a_file_whose_stored_folds_part_a_subject_is_probed_without_the_leak():
    names = words(60)
    facts = [
        mi.Fact(f"{title} {name}", "r", COLOURS[index % 6], templates=("{subject} is {object}",))
        for title in ("St.", "St")
        for index, name in enumerate(names)
    ]
    mi.capture(tiny_model(), facts, "a.h5", positions="prompt_last").close()
    with h5py.File("a.h5", "r+") as file:
        file["rows/group"][:], file["rows/fold"][:] = np.arange(120), np.arange(120) // 6 % 5
        file["rows/fold"][60:] = (file["rows/fold"][:60] + 1) % 5
    store = rewrite_store("a.h5", states=lambda *_: name_vectors(np.array(names * 2)[:, None]))
    sweep = mi.probe(store)
    assert sweep.accuracy < 0.3 and "dealt again" in sweep.notes[0]
    assert store.rows["group"].tolist() == list(range(120))
    assert mi.probe(store, label="object").accuracy < 0.3


def test_a_control_or_a_flag_of_another_format_is_refused():
    store, control = (mi.capture(tiny_model(), toy_facts(), system=system) for system in (None, "Hi"))
    with pytest.raises(mi.LumosError, match="do not compare"):
        mi.probe(store, untrained=control)
    with pytest.raises(mi.LumosError, match="For chat=True, capture it again"):
        mi.probe(store, chat=True)


MASKS = [
    np.asarray,
    list,
    torch.tensor,
    *(lambda mask, kind=kind: mask.astype(kind) for kind in (int, float, np.uint8, object)),
    *(lambda mask, kind=kind: pd.Series(mask, mask.cumsum()).astype(kind) for kind in (bool, "boolean", "Int64")),
    lambda mask: torch.tensor(mask).bfloat16(),
    lambda mask: mask[:, None] * 1,
    np.flatnonzero,
    np.nonzero,
    lambda mask: set(np.flatnonzero(mask)),
    lambda mask: np.flatnonzero(mask) - 1.0 * len(mask),
]


@given(st.lists(st.booleans(), min_size=5, max_size=12).map(np.array))
def test_every_kind_of_mask_chooses_the_same_rows(mask):
    for kind in MASKS:
        assert sorted(chosen_indices(kind(mask), len(mask), "test")) == np.flatnonzero(mask).tolist()


@pytest.mark.parametrize(
    "chosen", [[0, 1, 1, 0], [True, False], [1, -1, 1, -1, 1], [0.5] * 5, [1, 0, np.nan, 0, 1], 0.2, 3, [5], ["1"]]
)
def test_what_is_neither_a_mask_nor_indices_is_refused(chosen):
    with pytest.raises(mi.LumosError, match="test must be a mask or indices of the 5 rows"):
        chosen_indices(chosen, 5, "test")


def test_a_mask_of_zeros_and_ones_scores_its_own_rows():
    x, labels = noise()
    held = mi.probe_layers(x, labels, test=(np.arange(100) >= 60) * 1).held_out()
    assert held["row"].unique().tolist() == list(range(60, 100))


def test_a_study_saves_the_series_that_it_was_trained_on():
    mask = pd.Series(np.arange(36) < 30) * 1
    mi.study(tiny_model(), toy_facts(36), "out", train=mask, pairs=0, max_new_tokens=2)
    assert mi.load_run("out").settings["request"]["settings"]["train"] == mask.tolist()
