"""What `load_features` returns: a dictionary's features, listed, probed, edited and traced in a model."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from lumos_mi.core.errors import InputError, require_at_least
from lumos_mi.facts.factset import FactSet, columns_of
from lumos_mi.features.dictionary import Dictionary
from lumos_mi.features.effects import effects, states_of
from lumos_mi.features.quality import quality
from lumos_mi.models.edits import Edit
from lumos_mi.models.interventions import Read, points
from lumos_mi.models.model import Model, Prompts
from lumos_mi.patching.pairs import Side, align, text_side
from lumos_mi.probes.arrays import probe_layers
from lumos_mi.probes.sweep import ProbeSweep
from lumos_mi.prompts.inputs import Given, one_prompt
from lumos_mi.prompts.places import At
from lumos_mi.views.explorer.rows import rows_view
from lumos_mi.views.explorer.view import Explorer

_ROWS_AT_ONCE, _SHOWN_TOKENS = 256, 10


class Features(Dictionary):
    """A sparse autoencoder of one `site` at one `layer`. Its changes keep the reconstruction's error."""

    def activations(
        self, model: Model, texts: Prompts, *, position: int | str = -1, at: At | None = None
    ) -> Float[Tensor, "text feature"]:
        """Every feature at one token of each text, which is named as in `model.activations`."""
        self.require_model(model)
        site: Any = self.site
        return self.encode(model.activations(texts, site, layers=self.layer, position=position, at=at)[:, 0])

    @torch.no_grad()
    def top(
        self, model: Model, text: Given, *, position: int | str = -1, at: At | None = None, count: int = 10
    ) -> pd.DataFrame:
        """The most active features at one token."""
        require_at_least("count", count, 1)
        (codes,) = self.activations(model, [one_prompt(text)], position=position, at=at)
        values, features = codes.topk(min(count, int((codes > 0).sum())))
        return pd.DataFrame({"feature": features, "activation": values})

    @torch.no_grad()
    def probe(
        self, model: Model, texts: Prompts, labels: Any, groups: Any = None, *, position: int | str = -1, **how: Any
    ) -> ProbeSweep:
        """`probe_layers` on the features. Its only layer is numbered 0. `how` may also have `at`."""
        codes = self.activations(model, texts, position=position, at=how.pop("at", None))
        return probe_layers(codes[:, None], labels, groups, **how)

    def clamp(self, features: int | Sequence[int], value: Any, **where: Any) -> Edit:
        """An edit that holds features at a value, or at one each. `where` is its `position` or `at`."""
        chosen = self.chosen(features)
        for name in ("layer", "site"):
            if (given := where.pop(name, own := getattr(self, name))) != own:
                raise InputError(f"This dictionary's {name} is {own}, and its features mean nothing at {given}.")
        if unknown := where.keys() - {"position", "at"}:
            raise TypeError(f"A feature's edit takes position or at, and not {', '.join(unknown)}.")
        if (values := torch.as_tensor(value)).shape not in ((), (1,), (len(chosen),)) or not values.isfinite().all():
            raise InputError(
                f"Give one finite value, or one for each of the {len(chosen)} features, not {value!r:.60}."
            )

        def clamped(states: Float[Tensor, "token width"]) -> Float[Tensor, "token width"]:
            new = (old := self.encode(states)).clone()
            new[:, chosen] = values.to(new)
            return self.moved(states, old, new)

        clamped.__qualname__ = f"features {chosen} at {values.tolist()}"
        edit = Edit.apply(clamped, tokenwise=True, layer=self.layer, site=self.site, **where)
        return replace(edit, check=self.require_model)

    def ablate(self, features: int | Sequence[int], **where: Any) -> Edit:
        """`clamp`, at zero."""
        return self.clamp(features, 0.0, **where)

    def _side(self, model: Model, prompt: Given, answer: str, foil: str | None, subject: str | None = None) -> Side:
        self.require_model(model)
        model.require_shared_edits()
        text = model.prompt(chat=False).given(one_prompt(prompt))
        return text_side(model, text, [answer] if foil is None else [answer, foil], subject)

    @torch.no_grad()
    def attribute(
        self, model: Model, prompt: Given, answer: str, foil: str | None = None, *, top: int = 20
    ) -> pd.DataFrame:
        """The features, each at one token, that add most to the answer's log-probability, less the foil's.

        `estimated` is activation times gradient, and `effect` is what really ablating it loses. Feature -1 is the
        reconstruction's error.
        """
        require_at_least("top", top, 1)
        side = self._side(model, prompt, answer, foil)
        found = effects(self, model, side, list(range(side.prompt.prompt_length)), None, top)
        return found.drop(columns="patched").assign(estimated=-found["estimated"], effect=-found["effect"])

    @torch.no_grad()
    def patch(
        self,
        model: Model,
        clean: Given,
        corrupt: Given,
        answer: str,
        foil: str | None = None,
        *,
        subjects: Sequence[str] | None = None,
        top: int = 20,
    ) -> pd.DataFrame:
        """The features, each at one token, whose clean value most restores the score in the corrupt run.

        All are `estimated` from a gradient, and the `top` get a real patch, which is their `effect`. Feature -1 is the
        reconstruction's error. Two `subjects` align prompts of unequal length.
        """
        require_at_least("top", top, 1)
        if subjects is not None and (isinstance(subjects, str) or len(subjects) != 2):
            raise InputError("Give two subjects: clean, then corrupt.")
        both = zip((clean, corrupt), subjects or (None, None), strict=True)
        pair = align(model, *(self._side(model, prompt, answer, foil, subject) for prompt, subject in both))
        sources, targets = map(list, zip(*pair.aligned, strict=True))
        found = effects(self, model, pair.corrupt, targets, states_of(self, model, pair.clean, sources), top)
        return found.rename(columns={"activation": "corrupt", "patched": "clean"})

    @torch.no_grad()
    def quality(self, model: Model, texts: Prompts) -> pd.Series:
        """On your own texts: the variance that is explained, how many features are `active`, and the loss recovered."""
        self.require_model(model)
        model.require_shared_edits()
        return quality(self, model, model.rows(texts, "text"))

    def logit_effects(self, model: Model, feature: int) -> Float[Tensor, "vocab"]:
        """What a feature writes straight to each logit, less the mean, up to the final norm's scale."""
        self.require_model(model)
        (index,) = self.chosen([feature])
        return model.direct_logits(self.directions[index].float().cpu(), self.site, self.layer)

    @torch.no_grad()
    def page(self, model: Model, feature: int, texts: Prompts, *, count: int = 50) -> Explorer:
        """A view of the facts or texts where a feature is most active, and of the tokens that it raises and lowers."""
        require_at_least("count", count, 1)
        logits, rows, table = self.logit_effects(model, feature), model.rows(texts, "text"), []
        model.require_shared_edits()
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            at = points((index, position) for index, row in enumerate(some) for position in range(len(row.ids)))
            states = model.read(some, Read(self.site, [self.layer], at))[:, 0]
            codes = torch.cat([self.encode(own)[:, feature].clone() for own in states.split(_ROWS_AT_ONCE)])
            for row, own in zip(some, codes.split([len(row.ids) for row in some]), strict=True):
                # The first token's state is huge, and sets off features that mean nothing there.
                best = int(own[1:].argmax()) + 1 if len(own) > 1 else 0
                table.append({"activation": float(own[best]), "token": model.pieces(row)[best], "text": row.text})
        found, first = pd.DataFrame(table), ["text"]
        if isinstance(texts, FactSet):
            found, first = (
                found.join(columns_of(texts, "subject", "object", "relation", "stratum")),
                ["subject", "object"],
            )
        active = found[found["activation"] > 0]
        notes = [f"It is active in {len(active):,} of the {len(found):,} prompts, after their first token."]
        for verb, sign in (("raises", 1), ("lowers", -1)):
            tokens = np.argsort(-sign * logits.numpy())[:_SHOWN_TOKENS].tolist()
            named = ", ".join(f"{model.label(token)!r} ({logits[token]:+.2f})" for token in tokens)
            notes.append(f"Straight through the unembedding, it {verb} {named}.")
        title, shown = f"Feature {feature} of {self.site} at layer {self.layer}", active.nlargest(count, "activation")
        listed = [*first, "token", "activation"]
        return rows_view(title, "prompt", shown, listed=listed, filters=["relation", "object", "stratum"]).noting(
            [*model.alterations(), *notes]
        )
