"""`capture`: from a model and facts, or raw texts, to one HDF5 file."""

import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lumos_mi.core.errors import InputError, require_at_least, require_choice
from lumos_mi.core.files import PathLike, digest, plain, slug
from lumos_mi.core.names import REPLY_TOKENS, ROLES, SITES, resolve_layers
from lumos_mi.core.version import VERSION
from lumos_mi.facts.factset import to_plain
from lumos_mi.facts.load import FactSource, as_facts
from lumos_mi.facts.trials import make_trials
from lumos_mi.models.loading import as_model
from lumos_mi.prompts.encoder import Given, as_prompts
from lumos_mi.prompts.examples import check_asking, set_aside
from lumos_mi.prompts.prompt import Prompt, for_own_prompts
from lumos_mi.prompts.rows import Text
from lumos_mi.store.jobs import FactJob, Selection, TextJob
from lumos_mi.store.reader import Store
from lumos_mi.store.writer import Job, require_writable, write_store

DEFAULT_FOLDER = Path("activations")
DEFAULT_POSITIONS = ("subject_last", "prompt_last", "answer_last")


def capture(
    model: Any,
    facts: FactSource | Sequence[Given],
    path: PathLike | None = None,
    *,
    sites: str | Sequence[str] = "resid_post",
    layers: int | Iterable[int] | None = None,
    positions: str | Sequence[str] | None = None,
    wordings: int = 1,
    options: int = 4,
    behavior: bool = False,
    max_answers: int = 100,
    whole_statements: bool = False,
    chat: bool | None = None,
    shots: int = 0,
    system: str | None = None,
    max_new_tokens: int = REPLY_TOKENS,
    dtype: str = "float32",
    seed: int = 0,
    overwrite: bool = False,
) -> Store:
    """Store states, and each option's score. The same request resumes or reuses its earlier work.

    Args:
        model: A model, or anything that `load_model` takes.
        facts: Anything that `load_facts` takes, or a list of prompts: raw texts, or lists of messages.
        path: By default a file in activations/, named after the request.
        positions: For facts, any of subject_first, subject_last, prompt_last and answer_last; by default
            the last three. For raw texts, "last" (the default) or "all".
        wordings: How many of each fact's templates to use.
        options: How many statements each fact gets: the true one, and wrong ones.
        behavior: Also generate greedily, and score whole answer sets, as a study needs.
        max_answers: With `behavior`, the largest answer set that is scored whole.
        whole_statements: Score from each statement's second token, even where it ends in the object.
        chat: Whether to ask through the chat template. By default facts are, if the tokenizer has one, and raw texts
            are not.
        shots: Worked examples before each fact. They are set aside from its relation, and are not captured.
        system: Text that goes before everything else; in a chat, the system message.
        max_new_tokens: With `behavior`, the most tokens of a reply in a chat or to a question.
        dtype: "float32", or "float16" for half the space. A value that float16 cannot hold is an error.
        seed: Fixes the folds and the wrong options.
        overwrite: Replace a different capture at `path`, once the new one is whole.
    """
    dtype = str(dtype).removeprefix("torch.")
    require_choice("storage dtype", dtype, ("float32", "float16"))
    require_at_least("max_answers", max_answers, 0)
    require_at_least("max_new_tokens", max_new_tokens, 1)
    check_asking(chat, shots, system)
    site_names = _names("site", sites, SITES)
    if isinstance(facts, str) and " " in facts and not os.path.exists(Path(facts).expanduser()):  # noqa: PTH110
        raise InputError(f"There is no file or folder {facts[:80]!r}. To capture raw text, give a list of texts.")
    if isinstance(facts, np.ndarray | pd.Series):
        facts = facts.tolist()
    if isinstance(facts, list | tuple) and facts and all(map(_is_prompt, facts)):
        given, trials = as_prompts([str(item) if isinstance(item, str) else item for item in facts], "text"), None
        if shots:
            raise InputError("Worked examples are drawn from facts. Write them into your own prompts instead.")
        position_names = _names("position", positions or "last", ("last", "all"))
        if len(position_names) > 1:
            raise InputError('Raw texts are captured at "last" or at "all", which includes it.')
    else:
        position_names = _names("position", positions or DEFAULT_POSITIONS, ROLES)
        largest = max_answers if behavior else None
        scored, examples = set_aside(as_facts(facts), shots, seed)
        trials = make_trials(scored, wordings=wordings, options=options, max_answers=largest, seed=seed)
    if path is not None:
        path = Path(path).expanduser()
        require_writable(path)

    model = as_model(model)
    selection = Selection(site_names, sorted(set(resolve_layers(layers, model.n_layers))), position_names, dtype)
    request: dict[str, Any] = {"lumos_mi": VERSION, "model": model.describe(), "settings": asdict(selection)}
    model.engine.require_texts(len(given if trials is None else trials.rows))
    job: Job
    if trials is None:
        texts = for_own_prompts(model, given, chat, system)
        job = TextJob(model, texts, selection)
        request["texts"] = {"name": "texts", "fingerprint": digest([text.text for text in texts])[:16]}
        if any(text.literal for text in texts):
            request["format"] = texts[0].format._asdict() | {"literal": digest([text.literal for text in texts])[:16]}
    else:
        prompt, limit = Prompt.of(model, chat, system, shots, examples), max_new_tokens if behavior else None
        job = FactJob(model, prompt, trials, selection, limit=limit, whole=whole_statements)
        request |= prompt.request()
        request["settings"] |= {"max_new_tokens": limit} if job.has_replies else {}
        request["facts"] = {"name": trials.facts.name, "fingerprint": digest(to_plain(trials.facts))[:16]}
        request["settings"] |= {"wordings": wordings, "options": options, "seed": seed, "behavior": behavior}
        request["settings"] |= {"max_answers": largest, "whole_statements": whole_statements}
        request["trials_fingerprint"] = digest([trials.rows["fold"].to_numpy(), trials.candidates])[:16]
    request["rows"] = job.starts[-1]
    if request["model"]["user_hooks"]:
        # There is no telling what a hook did last time, so such a capture is never reused.
        request["run_with_user_hooks"] = uuid.uuid4().hex
    if path is None:
        what = trials.facts.name if trials else "texts"
        path = DEFAULT_FOLDER / f"{slug(model.name)}-{slug(what)}-{digest(request)[:8]}.h5"
    return write_store(job, plain(request), Path(path), overwrite=overwrite)


def _is_prompt(item: object) -> bool:
    return isinstance(item, str | Text | list | tuple) or (
        isinstance(item, Mapping) and {"role", "content"} <= set(item)
    )


def _names(what: str, given: str | Sequence[str], choices: Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if not names:
        raise InputError(f"No {what}s were given.")
    for name in names:
        require_choice(what, name, choices)
    return [name for name in choices if name in names]
