"""Each list as an interactive view, with the stop margin after each item."""

from collections import defaultdict
from typing import Any

from lumos_mi.runs.tables import Tables
from lumos_mi.views.explorer.rows import rows_view
from lumos_mi.views.explorer.view import Explorer

_KEYS = ["relation", "subject"]


def lists_view(tables: Tables, settings: dict[str, Any]) -> Explorer:
    lists, items, boundaries = tables["per_list"], tables["per_item"], defaultdict(list)
    is_cut = lists["cut_off"].astype(bool)
    if len(items):
        items = items.merge(lists[_KEYS].reset_index(names="list"), on=_KEYS)
        items = (
            items.merge(tables["boundaries"], "left", on=[*_KEYS, "number", "forced"])
            if "boundaries" in tables
            else items
        )
    for item in items.to_dict("records"):
        remarks = [item["verdict"], item["forced"] and "forced", item.get("stopped") is True and "it stopped here"]
        remarks.append(item.get("is_last") is True and "the list is whole")
        remarks.append(is_cut[item["list"]] and "no margin is read, since the token limit cut the reply off")
        about = {"text": item["item"], "margin": item.get("margin"), "remark": "; ".join(own for own in remarks if own)}
        boundaries[item["list"]].append(about)
    return rows_view(
        f"The lists of {settings['request']['model']['name']}",
        "list",
        lists,
        listed=["subject", "relation", "members", "items", "precision", "recall"],
        filters=["relation", "exact", "stopped_early", "overran"],
        verbatim={"question": "The question", "said": "The reply", "model_input": "The model's input"},
        boundaries=boundaries,
    )
