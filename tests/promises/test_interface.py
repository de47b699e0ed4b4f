import pytest

from tests.promises.interface import breaks, current, described, recorded


def test_programs_written_for_the_recorded_interface_still_work():
    assert breaks(recorded(), current()) == []


def test_the_record_is_complete():
    assert recorded() == current(), "Run: python -m tests.promises.interface"


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, False),
        (lambda a=0, b=1, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, True),
        (lambda a, b, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
        (lambda a, b=1, *, renamed=2: None, True),
    ],
)
def test_which_changes_are_breaks(new, is_break):
    old = dict([described("f", lambda a, b=1, *, c=2: None)])
    assert bool(breaks(old, dict([described("f", new)]))) == is_break
