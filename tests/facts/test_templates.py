"""No mark in a template reaches the model as text."""

import pytest

import lumos_mi as mi

ROW = {"subject": "Orm", "object": "Velia", "Founding Year": "1204", "land": "Velia", "note": ""}


def wordings(template):
    """As a cell, as a prompt with its subject written out, and as an option."""
    yield lambda: mi.load_facts([ROW | {"template": [template]}])
    yield lambda: mi.load_facts([ROW | {"prompt": template.replace("[X]", "Orm")}])
    yield lambda: mi.load_facts([ROW], templates=template)


@pytest.mark.parametrize(
    "blank",
    ["_", "__", "______", r"\_\_", "_X_", "[BLANK]", "<blank>", "[mask]", "<extra_id_0>", "[ ]", "…", "{{object}}"],
)
def test_a_blank_is_the_objects_slot(blank):
    for load in wordings(f"[X] pays its taxes to {blank}."):
        assert load()[0].templates == ("{subject} pays its taxes to {object}.",)


@pytest.mark.parametrize(
    ("template", "meant"),
    [
        ("___ is taxed by [X]", "{object} is taxed by {subject}"),
        ("[X]的首都是____。", "{subject}的首都是{object}。"),
        ("Fill in: [X] is in ___. Answer:", "Fill in: {subject} is in ___. Answer: {object}"),
        ("[X] is in ___, that is, [Y]", "{subject} is in ___, that is, {object}"),
        ("In {founding_year}, [X] was in [Y]", "In 1204, {subject} was in {object}"),
        ("[INST] Where is [X]? [/INST]", "[INST] Where is {subject}? [/INST] {object}"),
        (r"Oss ( ) __NOTOC__ [X] [km/h] \frac{a}{b} is", r"Oss ( ) __NOTOC__ {subject} [km/h] \frac{a}{b} is {object}"),
    ],
)
def test_other_text_stays_and_columns_fill_slots(template, meant):
    for load in wordings(template):
        assert load()[0].templates == (meant,)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("[X] was born in [Y.Loc]", r"mark \[Y.Loc\]"),
        ("[X] [né;X-Gender=MASC|née;X-Gender=FEM] à [Y]", r"mark \[né;"),
        ("[X] {is/are} in [Y]", "mark {is/are}"),
        ("[X] and [Z] are in [Y]", r"mark \[Z\]"),
        ("[X] is in [COUNTRY].", r"mark \[COUNTRY\]"),
        ("In {year}, [X] was in {object}", "{year}, which no column fills"),
        ("[X] {note} is in [Y]", "{note}, which no column fills"),
        ("[X] is in {land}", "{land}, which no column fills"),
        ("[X] is __ in __", "two object slots or blanks"),
        (r"Q: [X]\nA:", "backslash"),
    ],
)
def test_a_mark_that_nothing_fills_is_refused(template, message):
    for load in wordings(template):
        with pytest.raises(mi.LumosError, match=message):
            load()
