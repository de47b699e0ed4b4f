"""`explore`: the lens, attention and patching for one prompt, as an interactive view."""

import base64
import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lumos_mi.core.errors import InputError, ModelError
from lumos_mi.core.settings import takes
from lumos_mi.experiments.explore.settings import ExploreSettings
from lumos_mi.models.edits import Edit
from lumos_mi.models.interventions import Read, points
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.patching.pairs import require_few_tokens
from lumos_mi.patching.patch import patch
from lumos_mi.prompts.inputs import Given, as_answers, one_prompt
from lumos_mi.prompts.prompt import for_own_prompts
from lumos_mi.prompts.rows import Row, Text
from lumos_mi.views.explorer.view import Data, Explorer, rounded

MOST_TOKENS, MOST_WEIGHTS = 128, 4_000_000
# Every head's whole pattern is computed before its last tokens are cut out.
_MOST_COMPUTED = 1 << 29
_TOP, _STRONGEST, _STATES_AT_ONCE = 5, 3, 256


@takes(ExploreSettings)
def explore(settings: ExploreSettings) -> Explorer:
    """Look inside the model on one prompt, by pointing. In a running notebook, you can change it or switch heads off.

    Args:
        prompt: A text, or a list of messages.
        corrupt: A second prompt, which adds a map of patches from the first into it.
    """
    prompt, corrupt = one_prompt(settings.prompt), None if settings.corrupt is None else one_prompt(settings.corrupt)
    for given in (settings.answer, settings.foil):
        if given is not None:
            as_answers(given)
    _require_usable(settings)
    model = as_model(settings.model)
    if model.encoder_layers:
        raise InputError(f"{model.name} is an encoder-decoder, and the explorer needs a decoder-only model.")
    model.require_shared_edits()
    settings, edits = replace(settings, lens=model.checked_lens(settings.lens)), model.edits

    def respond(request: Data) -> Data:
        """The view again, under the edits that it was made with, and with some heads off."""
        by_layer, asked = defaultdict(list), _reworded(prompt, request["prompt"])
        for layer, head in request["off"]:
            by_layer[layer].append(head)
        off = [Edit.zero(layer=layer, head=own) for layer, own in by_layer.items()]
        answer, foil = (request[name] if request[name].strip() else None for name in ("answer", "foil"))
        own = replace(settings, answer=answer, foil=foil, space=settings.space if answer == settings.answer else None)
        if not request["prompt"].strip():
            raise InputError("The prompt is empty. Type one, and press Run.")
        _require_usable(own)
        with model.edit([edit for edit in edits if edit not in model.edits]):
            altered = model.alterations()
            with model.edit(off):
                data = _data(model, asked, corrupt if asked == prompt else None, own) | {"off": request["off"]}
        lacking = ["Patching is shown only for the original prompt."] * (corrupt is not None and asked != prompt)
        return data | {"notes": [*altered, *data["notes"], *lacking]}

    return Explorer(f"Inside {model.name}", _data(model, prompt, corrupt, settings), respond).noting(
        model.alterations()
    )


def _require_usable(settings: ExploreSettings) -> None:
    if settings.foil is not None and settings.answer is None:
        raise InputError("A foil is set against an answer, so give answer= too.")
    if settings.answer and settings.foil and settings.answer.strip() == settings.foil.strip():
        raise InputError(f"The answer and the foil are both {settings.answer!r}. The foil must be another answer.")


def _editable(prompt: Any) -> str:
    """The text, or a chat's last message."""
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def _reworded(prompt: Any, words: str) -> Given:
    return words if isinstance(prompt, str) else [*prompt[:-1], {**prompt[-1], "content": words}]


def _data(model: Model, prompt: Given, corrupt: Given | None, settings: ExploreSettings) -> Data:
    (text,) = for_own_prompts(model, [prompt], settings.chat, settings.system)
    (row,), ends = model.encode([text]), model.end_tokens
    if corrupt is not None:
        require_few_tokens([len(row.ids)], "The explorer patches", "Leave out the second prompt, or use patch.")
    first = max(0, len(row.ids) - MOST_TOKENS)
    notes = [f"Only the last {MOST_TOKENS} of the {len(row.ids):,} tokens are shown."] if first else []
    if not text.opens_reply and text.text.endswith(" "):
        notes.append(
            "The prompt ends in a space. Most words' tokens begin with one, so the model may not expect a word."
        )
    (made,) = model.continue_rows(
        [row], min(settings.max_new_tokens, model.room(row) + 1), lambda _, own: own[-1] in ends
    )
    target = made[0]
    if settings.answer is not None:
        (answered,) = model.encode([text], [settings.answer], settings.space)
        target = answered.ids[answered.prompt_length]
    data: Data = {"kind": "prompt", "prompt": _editable(prompt), "answer": settings.answer or "", "off": []}
    data |= {
        "foil": settings.foil or "",
        "input": model.prompt().model_input(text),
        "corrupt": corrupt and _editable(corrupt),
    }
    data["earlier"] = [model.label(token) for token in row.ids[:first]]
    data |= {"tokens": [model.label(token) for token in row.ids[first:]], "target": model.label(target)}
    data |= {"reply": model.decode([token for token in made if token not in ends], after=row.ids), "notes": notes}
    lens, likeliest = _lens(model, row, first, target, settings.lens)
    rival = other_word(model, target, likeliest)
    data |= lens | _heads(model, text, row, first, (target, rival), settings, notes)
    if corrupt is not None:
        answer = settings.answer or model.decode([target], after=row.ids)
        asking = {name: getattr(settings, name) for name in ("foil", "subjects", "chat", "system", "space")}
        if settings.answer is None:
            # The model's own token is scored as the model wrote it.
            asking["space"] = None if text.opens_reply else answer.startswith(" ")
        try:
            data["patching"] = patch(model, prompt, corrupt, answer=answer, **asking).explore().data
        except InputError as error:
            if settings.answer is not None:
                raise
            raise InputError(
                f"{error} If {corrupt!r} is the answer and not a second prompt, give it as answer=."
            ) from error
    return data


def other_word(model: Model, target: int, likeliest: list[int]) -> int:
    """The likeliest other token. "japan" and "J" come last, since the heads that carry "Japan" would carry them too."""
    own = model.label(target).strip().casefold()

    def is_alike(token: int) -> bool:
        other = model.label(token).strip().casefold()
        return own.startswith(other) or other.startswith(own)

    return min((token for token in likeliest if token != target), key=is_alike)


def _lens(model: Model, row: Row, first: int, target: int, lens: Any) -> tuple[Data, list[int]]:
    """Each token's and layer's likeliest next tokens and the target's rank; and the model's own likeliest."""
    at = points((0, position) for position in range(first, len(row.ids)))
    states, found = model.read([row], Read("resid_post", range(model.n_layers), at)), []
    for part in (lens(states) if lens else states).flatten(0, 1).split(_STATES_AT_ONCE):
        logits = model.logits(part)
        best, tokens = logits.topk(_TOP)
        rank = 1 + (logits > logits[:, target, None]).count_nonzero(1)
        found.append(((best - logits.logsumexp(1, keepdim=True)).exp(), tokens, rank))
    probability, tokens, rank = (torch.cat(own).unflatten(0, states.shape[:2]) for own in zip(*found, strict=True))
    vocabulary, top = tokens.unique(return_inverse=True)
    data = {"vocabulary": [model.label(token) for token in vocabulary.tolist()], "top": top.tolist()}
    return data | {"probability": rounded(probability), "rank": rank.tolist()}, tokens[-1, -1].tolist()


def _heads(
    model: Model, text: Text, row: Row, first: int, tokens: tuple[int, int], settings: ExploreSettings, notes: list[str]
) -> Data:
    """The heads by their direct effect, with their patterns. Some backends give only the patterns, or neither."""
    effects, contrast = np.full((model.n_layers, model.n_heads), np.nan), None
    if effects.size * len(row.ids) ** 2 > _MOST_COMPUTED:
        longest = math.isqrt(_MOST_COMPUTED // effects.size)
        notes.append(
            f"Attention is not shown. With this model's heads, it takes a prompt of at most {longest:,} tokens."
        )
        return {"heads": []}
    try:
        patterns = model.attention(text).flatten(0, 1)[:, first:]
    except ModelError as error:
        notes.append(f"Attention is not shown. {error}")
        return {"heads": []}
    if model.backend == "native" and settings.answer is not None and settings.foil is not None:
        found = model.attribute(text, settings.answer, settings.foil, space=settings.space)
        effects, contrast = found.heads, list(found.tokens)
    elif model.backend == "native":
        effects, contrast = model.direct_effects([row], np.array([tokens]))[0, :, :-1], list(map(model.label, tokens))
    queries, keys = np.tril_indices(patterns.shape[1])
    order = np.argsort(-np.abs(effects), axis=None, kind="stable")[: MOST_WEIGHTS // len(keys)]
    if len(order) < effects.size:
        notes.append(f"Only the {len(order)} heads with the largest effects are shown, of {effects.size:,}.")
    order = order[np.argsort(-effects.flat[order], kind="stable")]
    weights = (255 * patterns[:, :, first:][order][:, queries, keys]).round().clamp(0, 255).to(torch.uint8).numpy()
    # Keys after the query have weight zero, and must lose even to one that has rounded to zero.
    later = torch.ones(patterns.shape[1:]).triu(first + 1)
    strongest = {i: (patterns[i].float() - later).topk(min(_STRONGEST, len(row.ids))) for i in order.tolist()}
    heads = [
        {"layer": i // model.n_heads, "head": i % model.n_heads, "effect": rounded(effects.flat[i])}
        | {"strongest": own.indices.tolist(), "weights": own.values.double().round(decimals=2).tolist()}
        | {"onEarlier": patterns[i, :, :first].sum(1).double().round(decimals=2).tolist() if first else None}
        for i, own in strongest.items()
    ]
    return {"heads": heads, "contrast": contrast, "attention": base64.b64encode(weights.tobytes()).decode()}
