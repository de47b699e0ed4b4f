"""How a model differs from the one that was loaded, in words. Every view and report of it says so."""

from collections.abc import Iterator, Mapping
from typing import Any

from lumos_mi.core.errors import counted, some


def _edit(edit: Mapping[str, Any]) -> str:
    layer = "every layer" if edit.get("layer") == "None" else f"layer {edit.get('layer')}"
    head = "" if edit.get("head", "None") == "None" else f", head {edit['head']}"
    place = edit.get("at") or edit.get("position")
    return f"{edit.get('operation')} at {edit.get('site')}, {layer}{head}" + f", at {place}" * (place != "all")


def alteration_notes(model: Mapping[str, Any]) -> Iterator[str]:
    """`model` is as `Model.describe` gives it."""
    if model.get("processed"):
        yield "TransformerLens has folded or centred this model's weights, so its states are not transformers' own."
    if rewrites := model.get("rewrites"):
        yield f"The weights were changed to rewrite {counted(len(rewrites), 'fact')}, so it is not as loaded."
    if edits := model.get("edits"):
        active = f"{counted(len(edits), 'edit')} {'was' if len(edits) == 1 else 'were'} active throughout"
        yield f"{active}, so this is not the unedited model: {some(list(map(_edit, edits)), 4, '; ')}."
    if model.get("user_hooks"):
        yield "The model had hooks or functions of your own. They ran, and the fingerprint does not describe them."
