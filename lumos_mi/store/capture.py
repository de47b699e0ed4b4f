"""`capture`: from a model and facts, or raw texts, to one HDF5 file."""

import os
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lumos_mi.core.errors import InputError, require_choice
from lumos_mi.core.files import as_path, digest, plain, slug
from lumos_mi.core.names import PROMPT_ROLES, ROLES, resolve_layers, role_or_index
from lumos_mi.core.progress import notify
from lumos_mi.core.settings import takes
from lumos_mi.core.sites import SITES
from lumos_mi.core.version import CAPTURED_AS
from lumos_mi.facts.fact import Fact
from lumos_mi.facts.factset import FactSet, to_plain
from lumos_mi.facts.load import as_facts
from lumos_mi.facts.trials import Trials, make_trials
from lumos_mi.models.loading.load import as_model
from lumos_mi.models.model import Model
from lumos_mi.prompts.inputs import Given, as_prompts
from lumos_mi.prompts.places import EVERY_TOKEN, as_list, one_each
from lumos_mi.prompts.prompt import Prompt, for_own_prompts, set_aside
from lumos_mi.prompts.rows import Text
from lumos_mi.prompts.settings import Asking
from lumos_mi.store.jobs import FactJob, Job, Selection, TextJob
from lumos_mi.store.layout import LAST
from lumos_mi.store.reader import Store
from lumos_mi.store.settings import CaptureSettings
from lumos_mi.store.writer import StaleError, is_rewired, request_id, require_writable, write_store

DEFAULT_FOLDER = Path("activations")
DEFAULT_POSITIONS = ("subject_last", "prompt_last", "answer_last")


class Planned(NamedTuple):
    """The trials to capture, and the facts that were set aside as worked examples."""

    trials: Trials
    examples: tuple[Fact, ...]

    @classmethod
    def of(cls, facts: FactSet, settings: CaptureSettings) -> "Planned":
        scored, examples = set_aside(facts, settings.shots, settings.seed)
        largest = settings.max_answers if settings.behavior else None
        wordings, options = settings.wordings, settings.options
        trials = make_trials(scored, wordings=wordings, options=options, max_answers=largest, seed=settings.seed)
        return cls(trials, examples)

    def prompt(self, model: Model, asking: Asking) -> Prompt:
        return model.prompt(asking.chat, asking.system, asking.shots, self.examples)


@takes(CaptureSettings)
def capture(settings: CaptureSettings) -> Store:
    """Store hidden states, and each option's score. The same request resumes or reuses its earlier work.

    Before it does, it computes a few rows again, to see that the model still behaves as it did. With `overwrite`, a
    finished file is always computed anew.

    Args:
        facts: Anything that `load_facts` takes, or a list of prompts: raw texts, or lists of messages.
        out: By default a file in activations/, named after the request.
    """
    model, facts = settings.model, settings.facts
    if isinstance(facts, str) and " " in facts and not os.path.exists(Path(facts).expanduser()):  # noqa: PTH110
        raise InputError(f"There is no file or folder {facts[:80]!r}. To capture raw text, give a list of texts.")
    loaded = partial(cache(lambda: _afresh(model)))
    settings = replace(settings, model=loaded)
    if isinstance(facts, np.ndarray | pd.Series):
        facts = facts.tolist()
    if isinstance(facts, list | tuple) and facts and all(map(_is_prompt, facts)):
        prompts = as_prompts([str(item) if isinstance(item, str) else item for item in facts], "text")
        store = _capture_texts(prompts, settings)
    else:
        store = capture_trials(Planned.of(as_facts(facts), settings), settings)
    if error := loaded().rounding_error():
        notify(str(error))
    return store


def _afresh(given: Any) -> Model:
    (model := as_model(given)).forget_rows()
    return model


def capture_trials(planned: Planned, settings: CaptureSettings) -> Store:
    trials, limit = planned.trials, settings.max_new_tokens if settings.behavior else None
    if settings.at is not None:
        raise InputError("at= is for raw texts. Facts are captured at positions= such as subject_last.")
    if "all" in as_list(settings.positions):
        raise InputError(f"Facts are captured at single tokens. Take their prompts as texts instead. {EVERY_TOKEN}")
    positions = _positions(settings.positions, ROLES) or list(DEFAULT_POSITIONS)
    model, selection, request = _begin(settings, positions, len(trials.rows))
    prompt = planned.prompt(model, settings)
    job = FactJob(model, prompt, trials, selection, limit=limit, whole=settings.whole_statements)
    request |= {} if prompt.is_bare else {"format": prompt.describe()}
    request["facts"] = {"name": trials.facts.name, "fingerprint": digest(to_plain(trials.facts))[:16]}
    request["trials_fingerprint"] = digest([trials.rows["fold"].to_numpy(), trials.candidates])[:16]
    request["settings"] |= (
        {name: getattr(settings, name) for name in ("wordings", "options", "seed", "behavior", "whole_statements")}
        | {"max_answers": settings.max_answers if settings.behavior else None}
        | ({"max_new_tokens": limit} if limit else {})
    )
    store = _write(job, request, trials.facts.name, settings)
    store.trials = trials
    return store


def _capture_texts(prompts: list[Given], settings: CaptureSettings) -> Store:
    if settings.shots:
        raise InputError("Worked examples are drawn from facts. Write them into your own prompts instead.")
    positions = _positions(settings.positions, (*PROMPT_ROLES, LAST, "all"))
    if "all" in positions and len(positions) > 1:
        raise InputError('The position "all" includes every other, so give it alone.')
    places = None if settings.at is None else one_each(settings.at, len(prompts))
    if places and positions:
        raise InputError("Give positions= or at=, and not both.")
    model, selection, request = _begin(settings, ["at"] if places else positions or [LAST], len(prompts))
    texts = for_own_prompts(model, prompts, settings.chat, settings.system)
    request["texts"] = {"name": "texts", "fingerprint": digest([text.text for text in texts])[:16]}
    if any(text.literal for text in texts):
        request["format"] = texts[0].format._asdict() | {"literal": digest([text.literal for text in texts])[:16]}
    request["texts"] |= {"at": digest(list(map(str, places)))[:16]} if places else {}
    return _write(TextJob(model, texts, selection, places), request, "texts", settings)


def _begin(settings: CaptureSettings, positions: list[str], count: int) -> tuple[Model, Selection, dict[str, Any]]:
    """The last checks, and then the model, the states to keep, and the start of the request."""
    if not (sites := _names("site", as_list(settings.sites), list(SITES))):
        raise InputError("No sites were given.")
    if settings.out is not None:
        require_writable(as_path(settings.out))
    model = as_model(settings.model)
    model.engine.require_texts(count)
    layers = sorted(set(resolve_layers(settings.layers, model.n_layers)))
    selection = Selection(sites, layers, positions, settings.dtype)
    request = {"lumos_mi": CAPTURED_AS, "model": model.describe(), "settings": asdict(selection)}
    return model, selection, request | ({"key_heads": model.parts("k")} if {"k", "v"} & set(sites) else {})


def _write(job: Job, request: dict[str, Any], what: str, settings: CaptureSettings) -> Store:
    request["rows"] = job.starts[-1]
    if request["model"]["user_hooks"]:
        # There is no telling what a hook did last time, so such a capture is never reused.
        request["run_with_user_hooks"] = uuid.uuid4().hex
    write = partial(write_store, job, plain(request), overwrite=settings.overwrite)
    if settings.out:
        return write(as_path(settings.out))
    # A model may have several states, such as with its adapter on and off, and each keeps a file of its own.
    stem, number = f"{slug(request['model']['name'])}-{slug(what)}-{request_id(request)[:8]}", 0
    while True:
        number += 1
        file = DEFAULT_FOLDER / (f"{stem}.h5" if number == 1 else f"{stem}-{number}.h5")
        with suppress(StaleError):
            if not (settings.overwrite and is_rewired(file, request)):
                return write(file)


def _is_prompt(item: object) -> bool:
    is_message = isinstance(item, Mapping) and {"role", "content"} <= set(item)
    return is_message or isinstance(item, str | Text | list | tuple)


def _positions(given: Any, words: Sequence[str]) -> list[str]:
    """As a file names them: the words in their usual order, and then the indices."""
    listed = [] if given is None else list(map(role_or_index, as_list(given)))
    named = _names("position", [own for own in listed if not isinstance(own, Integral)], words)
    return named + [str(index) for index in sorted({int(own) for own in listed if isinstance(own, Integral)})]


def _names(what: str, names: Sequence[str], choices: Sequence[str]) -> list[str]:
    for name in names:
        require_choice(what, name, choices)
    return [name for name in choices if name in names]
