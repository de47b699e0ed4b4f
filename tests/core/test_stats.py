import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lumos_mi.core import metrics
from lumos_mi.core.errors import StoreError
from lumos_mi.core.files import atomic, read_csv, write_csv
from lumos_mi.core.folds import assign_folds, linked
from lumos_mi.core.stats import Estimate, bootstrap, means, rates, top_hits, widened_difference


def test_ties_share_credit_and_missing_options_do_not_count():
    scores = np.array([[1, 1, 1, 1], [2, 1, np.nan, 0], [0, 1, 0, 0], [np.nan, 1, 0, 0], [3, 3, 0, np.nan]])
    np.testing.assert_array_equal(top_hits(scores), [0.25, 1, 0, np.nan, 0.5])


def test_intervals_match_scipy_and_ignore_repeats_within_a_cluster():
    values = np.random.default_rng(0).random(200) < 0.3
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    (found,) = rates(np.repeat(values, 5)[:, None].astype(float), np.repeat(np.arange(200), 5), 0)
    assert (found.low, found.high) == pytest.approx(tuple(expected), abs=0.011)


def test_a_rate_near_zero_is_no_narrower_than_wilsons():
    (found,) = rates(1.0 * (np.arange(45) == 0)[:, None], np.arange(45), 0)
    assert found.high == pytest.approx(stats.binomtest(1, 45).proportion_ci(method="wilson").high)


def test_a_rate_of_zero_gets_wilsons_interval():
    (found,) = rates(np.zeros((20, 1)), np.arange(20), 0)
    assert (found.low, found.high) == pytest.approx(tuple(stats.binomtest(0, 20).proportion_ci(method="wilson")))


@pytest.mark.parametrize("count", [3, 5, 8])
def test_the_interval_of_a_few_clusters_holds_the_true_mean_about_95_times_in_100(count):
    found = means(np.random.default_rng(0).normal(size=(count, 1000)), np.arange(count), 0)
    assert 0.92 < np.mean([own.low < 0 < own.high for own in found]) < 0.98


def test_a_side_of_one_cluster_leaves_a_difference_open():
    hits, is_upper = 1.0 * (np.arange(48) >= 8), np.arange(48) == 0

    def difference(weights):
        return {"gap": metrics.mean(weights * ~is_upper, hits) - metrics.mean(weights * is_upper, hits)}

    assert bootstrap(difference, np.arange(48), 0, bounds=(-1, 1))["gap"].low < 0.1


def test_a_difference_from_a_side_that_never_varies_gets_newcombes_interval():
    for hits, size, others, other_size in ((9, 10, 0, 12), (10, 10, 0, 20)):
        upper = np.r_[np.arange(size) < hits, [np.nan] * other_size]
        lower = np.r_[[np.nan] * size, np.arange(other_size) < others]
        gap = hits / size - others / other_size
        found = widened_difference(Estimate(gap, gap, gap, 0), upper, lower, np.arange(len(upper)), 0)
        first, second = (
            stats.binomtest(*own).proportion_ci(method="wilson") for own in ((hits, size), (others, other_size))
        )
        assert gap - found.low == pytest.approx(np.hypot(hits / size - first.low, second.high - others / other_size))


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=15))
def test_linked_rows_are_those_that_a_path_of_shared_labels_joins(rows):
    labels = np.array(rows)
    reach = np.linalg.matrix_power((labels[:, None] == labels).any(-1), len(rows))
    groups = linked(*labels.T)
    np.testing.assert_array_equal(groups[:, None] == groups, reach)


@given(st.lists(st.tuples(st.integers(0, 15), st.integers(0, 3)), min_size=1, max_size=60), st.integers(0, 9))
def test_folds_keep_groups_whole(rows, seed):
    groups, labels = np.array(rows).T
    folds = assign_folds(groups, [labels], 5, seed)
    assert all(len(set(folds[groups == group])) == 1 for group in groups)
    alone = assign_folds(np.arange(len(rows)), [labels], 5, seed)
    assert all(np.ptp(np.bincount(alone[labels == label], minlength=5)) <= 1 for label in labels)


def test_csv_text_is_inert_and_comes_back_as_typed(tmp_path):
    texts = ["=SUM(A1)", "+1", "-x", "@a", "'=b", "'plain", "NA", "007", "", "two\nlines", "a\rb", 'q"q']
    frame = pd.DataFrame({"text": texts, "number": [-1.5, np.nan] * 6})
    write_csv(tmp_path / "t.csv", frame)
    assert "'=SUM(A1),-1.5" in (tmp_path / "t.csv").read_text()
    pd.testing.assert_frame_equal(read_csv(tmp_path / "t.csv", ["text"]), frame)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(StoreError, match="No space left"), atomic(path) as temporary:
        temporary.write_text("half")
        raise OSError(28, "full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
