"""Cross-validation folds that keep groups whole."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lumos_mi.core.text import comparable, name_identity

# More texts than this that look like one are no spellings of it. They differ in something that matters.
MOST_SPELLINGS = 8
# What a text picks up when it is passed on or scraped.
_WRAPPING = re.compile(r"^(?:RT (?:@\w+:? )?|(?i:re|fwd?): )+|</?(?:br|p|div|span|b|i|em|strong) ?/?>")
# A sentence's marks close a word, where a formula's stand between its terms.
_SENTENCE_MARKS = re.compile(r"""(?<=[\w)\]])(?: (?=\W+$))?[.,;:!?"'\u201d\u3001\u3002]+(?!\w)""")


def codes(values: Iterable[Hashable]) -> Int[np.ndarray, "row"]:
    """Number the distinct values in order of first appearance."""
    return pd.factorize(pd.Series(list(values), dtype=object), use_na_sentinel=False)[0]


def linked(*labellings: Iterable[Hashable]) -> Int[np.ndarray, "row"]:
    """Groups, numbered in order, in which rows that share a label in any of the labellings are together."""
    numbered = [codes(labels) for labels in labellings]
    count = len(numbered[0])
    firsts = np.concatenate([np.unique(labels, return_index=True)[1][labels] for labels in numbered])
    rows = np.tile(np.arange(count), len(numbered))
    graph = coo_array((np.ones(len(rows)), (rows, firsts)), shape=(count, count))
    return codes(connected_components(graph, directed=False)[1])


def text_groups(texts: Sequence[str]) -> Int[np.ndarray, "row"]:
    """Texts that are equal but for spelling. Many that differ in brackets or operators, as formulas do, stay apart."""
    distinct = [_WRAPPING.sub(" ", text).strip() or text for text in dict.fromkeys(texts)]
    plain = codes(_SENTENCE_MARKS.sub("", text) for text in map(comparable, distinct))
    loose = codes(map(name_identity, distinct))
    is_many = pd.Series(plain).groupby(loose).transform("nunique") > MOST_SPELLINGS
    return linked(plain, np.where(is_many, -1 - plain, loose))[codes(texts)]


def assign_folds(
    groups: Int[np.ndarray, "row"], balance: Sequence[Int[np.ndarray, "row"]], count: int, seed: int
) -> Int[np.ndarray, "row"]:
    """Deal whole groups into folds, evening out each labelling in `balance`, the first above all.

    scikit-learn's StratifiedGroupKFold refuses labels that have one row each, as many relations do.
    """
    rng = np.random.default_rng(seed)
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    labellings = [*balance, np.zeros(len(groups), dtype=int)]
    tallies = [np.zeros((labels.max() + 1, count)) for labels in labellings]
    shuffled = list(members.values())
    rng.shuffle(shuffled)
    folds = np.empty(len(groups), dtype=int)
    for rows in sorted(shuffled, key=lambda rows: (-len(rows), labellings[0][rows[0]])):
        loads = [tally[labels[rows]].sum(0) for tally, labels in zip(tallies, labellings, strict=True)]
        folds[rows] = chosen = np.lexsort([rng.random(count), *reversed(loads)])[0]
        for tally, labels in zip(tallies, labellings, strict=True):
            np.add.at(tally, (labels[rows], chosen), 1)
    return folds


def split_subjects(
    groups: Int[np.ndarray, "row"], deal: Int[np.ndarray, "row"] | np.random.Generator, fitting: int = 1, of: int = 2
) -> Bool[np.ndarray, "row"]:
    """The rows that may fit or choose something. The others are held out, and share no subject with them.

    They are the first `fitting` folds: of those that `deal` gives, or else of `of` folds that it draws.
    """
    if isinstance(deal, np.random.Generator):
        deal = deal.permutation(groups.max() + 1)[groups] % of
    is_fitting = np.asarray(deal) < fitting
    assert not set(groups[is_fitting]) & set(groups[~is_fitting]), "a subject is on both sides of a split"
    return is_fitting
