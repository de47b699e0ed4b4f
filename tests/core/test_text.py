"""When two spellings are one name."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumos_mi.core.text import name_identity

SPELLINGS = [
    ["St. Orm", "St Orm", "Saint Orm", "Saint-Orm", "ST.ORM", "Saint\xa0Orm"],
    ["The Velia", "Velia", "Velia, The", '"Velia"', "Ｖｅｌｉａ", "Ve\u200blia", "\ufeffVe\xadlia", "Velia™"],
    ["Kesk-on-Sea", "Kesk on Sea", "Kesk–on–Sea", "Kesk_on_Sea", "KeskOnSea"],
    ["Zürm", "Zurm", "Zuerm", "Zu\u0308rm"],
    ["O'Tor", "O’Tor", "OʻTor", "O`Tor", "O´Tor", "OTor", "O&#39;Tor", "O&#x27;Tor", "O&rsquo;Tor"],
    ["U.V.W.", "UVW", "U. V. W."],
    ["Orm & Kesk", "Orm and Kesk", "Orm &amp; Kesk"],
    ["1,000 Orms", "1000 Orms"],
    ["Orm 1914–18", "Orm 1914-18"],
    *[
        [name]
        for name in ("1.25", "12.5", "125", "C", "C++", "!!!", "?", "The The", "🙂", "🙁", "東京", "京都", "कल", "काल")
    ],
]


def test_spellings_of_one_name_share_a_key_that_no_other_name_has():
    keys = [{name_identity(name) for name in names} for names in SPELLINGS]
    assert [own for own in keys if len(own) > 1] == []
    assert len(set.union(*keys)) == len(SPELLINGS)


@pytest.mark.parametrize("mark", ["\u200b", "\u200d", "\u2060", "\xad", "\ufe0f", "\u202e"])
@given(st.text("abeST .-1é", min_size=1).map("x{}".format), st.integers(0, 9))
def test_an_invisible_character_changes_nothing_wherever_it_stands(mark, name, place):
    assert name_identity(name[:place] + mark + name[place:]) == name_identity(name)
