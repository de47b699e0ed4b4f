"""A model that replies to requests: one of ours, or one behind an OpenAI-compatible endpoint."""

import os
import re
from collections.abc import Sequence
from typing import Any, Protocol

from lumos_mi.behavior.writing import write
from lumos_mi.core.errors import InputError, LumosError
from lumos_mi.exposure.shards import public
from lumos_mi.models.model import Model
from lumos_mi.models.sampling import Sampler
from lumos_mi.prompts.prompt import Turn

RETRIES = 6
# A draft is whole after its third wrong answer, or when another begins.
_DRAFT_ENDS = re.compile(r"\S\s*\n(?:Passage|Right answer):|(?:Wrong answer.*\n){3}")


class Speaker(Protocol):
    name: str

    def describe(self) -> dict[str, Any]: ...

    def reply(self, dialogues: Sequence[Sequence[Turn]], most: int) -> list[str]:
        """Each dialogue's greedy reply. Its last turn has the words that the reply should open with."""


class Local:
    def __init__(self, model: Model) -> None:
        self.name, self._model = model.name, model

    def describe(self) -> dict[str, Any]:
        return self._model.describe()

    def reply(self, dialogues: Sequence[Sequence[Turn]], most: int) -> list[str]:
        if not dialogues:
            return []
        prompts = [self._model.prompt().dialogue(turns) for turns in dialogues]
        written = write(self._model, prompts, [most] * len(prompts), _DRAFT_ENDS, Sampler([None] * len(prompts), 1))
        # A line that the limit cut short may look whole.
        whole = [own.text.rpartition("\n")[0] or own.text if own.is_cut else own.text for own in written]
        return [turns[-1][1] + text for turns, text in zip(dialogues, whole, strict=True)]


class Endpoint:
    """The client waits and tries again after a rate limit or a server's error."""

    def __init__(self, url: str, name: str) -> None:
        import openai

        self.name, self._url = name, public(url)
        self._client = openai.OpenAI(
            base_url=url, api_key=os.environ.get("OPENAI_API_KEY") or "none", max_retries=RETRIES
        )

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "served_as": self.name, "endpoint": self._url}

    def reply(self, dialogues: Sequence[Sequence[Turn]], most: int) -> list[str]:
        """No limit is sent, since a model that reasons first would spend it on that."""
        return [self._one(turns) for turns in dialogues]

    def _one(self, turns: Sequence[Turn]) -> str:
        import openai

        messages: Any = [
            {"role": role, "content": text}
            for turn in turns
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        try:
            found = self._client.chat.completions.create(model=self.name, messages=messages[:-1], temperature=0)
        except (
            openai.AuthenticationError,
            openai.PermissionDeniedError,
            openai.NotFoundError,
            openai.BadRequestError,
        ) as error:
            raise InputError(
                f"{self._url} refused the request for {self.name} ({public(str(error))[:300]}). Check the address "
                "(most end in /v1), the model's name and OPENAI_API_KEY."
            ) from error
        except (openai.APIError, ValueError) as error:
            raise LumosError(
                f"{self._url} gave no answer ({public(str(error))[:300]}). With a run folder, finished work is kept: "
                "run the same command again to go on."
            ) from error
        if (choices := getattr(found, "choices", None)) is None:
            raise LumosError(f"{self._url} does not answer as an OpenAI-compatible service does. Should it end in /v1?")
        return (choices[0].message.content or "") if choices else ""
