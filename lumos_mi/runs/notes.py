"""What a reader of any study must know about the model that it ran on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lumos_mi.behavior.replies import Replies
from lumos_mi.core.names import CUT_OFF
from lumos_mi.facts.factset import FactSet
from lumos_mi.models.loading.aliases import resolve_alias
from lumos_mi.runs.folder import RunFolder


def reply_notes(replies: Replies, limit: int) -> Iterator[str]:
    if count := int((replies.outcome == CUT_OFF).sum()):
        yield (
            f"The limit of {limit} tokens cut off {count} of {(replies.outcome != '').sum()} replies before any "
            "answer. Those count as neither right nor wrong. A larger --max-new-tokens lets them finish."
        )


def _counts_are_for(model: dict[str, Any], facts: FactSet) -> bool:
    """Planted counts lie beside their model's fingerprint, which still holds after the folder has been moved."""
    requests = (RunFolder(file.parent).request() for file in facts.files if file.name == "exposure.csv")
    if model["fingerprint"] in {r["model"]["fingerprint"] for r in requests if r.get("command") == "plant"}:
        return True
    return len({Path(resolve_alias(name)).expanduser().resolve() for name in (facts.source.model, model["name"])}) == 1


def model_notes(facts: FactSet, model: dict[str, Any]) -> Iterator[str]:
    """`model` is as `Model.describe` gives it."""
    if (counted_for := facts.source.model) and not _counts_are_for(model, facts):
        yield (
            f"The exposure counts are for {counted_for}. Unless {model['name']} was trained on the "
            "same data, they are only a proxy for it, and none of these facts is known to be unseen."
        )
    yield from alteration_notes(model)


def alteration_notes(model: dict[str, Any]) -> Iterator[str]:
    if model["processed"]:
        yield "TransformerLens has folded or centred this model's weights, so its states are not transformers' own."
    if model["edits"]:
        yield f"{len(model['edits'])} edits were active throughout, so this is not the unedited model."
    if model["user_hooks"]:
        yield "The model had hooks of your own attached. They ran, and the fingerprint does not describe them."
