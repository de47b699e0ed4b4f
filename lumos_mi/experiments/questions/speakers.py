"""A model that replies to requests: one of ours, or one behind an OpenAI-compatible endpoint."""

import os
import re
from collections.abc import Sequence
from itertools import chain, cycle
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from lumos_mi.behavior.generation import write
from lumos_mi.core.credentials import Address, public, redact_logs, redacted, secrets_of, unsigned, without
from lumos_mi.core.errors import InputError, LumosError, require_clear_url
from lumos_mi.core.files import digest
from lumos_mi.facts.thoughts import after_thought
from lumos_mi.models.model import Model
from lumos_mi.models.sampling import Sampler
from lumos_mi.prompts.prompt import Turn

OPENAI_KEY, OPENAI_URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"
_PORTS = {"http": 80, "https": 443}
RETRIES = 6
_UNFINISHED = ("length", "max_tokens", "model_length", "content_filter", "abort", "error")
# A draft is whole after its third wrong answer, or when another begins.
_DRAFT_ENDS = re.compile(r"\S\s*\n(?:Passage|Right answer):|(?:Wrong answer.*\n){3}")
# The client adds other headers from OPENAI_ORG_ID, OPENAI_PROJECT_ID and OPENAI_CUSTOM_HEADERS.
_PLAIN_HEADERS = ("host", "accept", "accept-encoding", "connection", "content-type", "content-length", "user-agent")
# A shorter key, such as "EMPTY", is a placeholder, and may be a word of a reply.
_SHORTEST_KEY = 8

redact_logs("httpx", "httpx2")


def _service(url: str) -> tuple[str, str, int | None, str]:
    """The path counts, since a gateway may serve several providers."""
    parts = urlsplit(public(url.strip()))
    try:
        return parts.scheme, parts.hostname or "", parts.port or _PORTS.get(parts.scheme), parts.path.rstrip("/")
    except ValueError:
        return "", "", None, ""


def is_openais(url: str) -> bool:
    """Whether the OPENAI_ variables are meant for this address. OpenAI has regional ones, such as eu.api.openai.com."""
    scheme, host, port, _ = service = _service(url)
    is_own = (scheme, port) == ("https", 443) and f".{host}".endswith(".api.openai.com")
    return is_own or (bool(host) and service == _service(os.environ.get(OPENAI_URL, "")))


def authorization(url: str, variable: str | None) -> str:
    """The header: from the variable that the user names, or else the URL's own user, or else OpenAI's; or ""."""
    if variable == OPENAI_KEY and not is_openais(url):
        raise InputError(
            f"{OPENAI_KEY} goes only to OpenAI or to {OPENAI_URL}, and {public(url)} is neither. Put this endpoint's "
            f"key in another variable, or set {OPENAI_URL} to its address."
        )
    if variable is None and (address := Address.of(url)).user:
        return f"Basic {address.basic}"
    if variable is None and not is_openais(url):
        return ""
    key = os.environ.get(variable or OPENAI_KEY, "").strip()
    # The name is not repeated, since a user may have given the key itself.
    if variable is not None and not key:
        raise InputError("The variable that --api-key-env names is empty or not set. Give its name, and not the key.")
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise InputError(
            f"The key in {variable or OPENAI_KEY} has a space, a line break or a character outside ASCII within it. "
            "Copy it again."
        )
    return key and f"Bearer {key}"


class Reply(NamedTuple):
    """What follows any thought. `is_cut` if it was stopped before its end."""

    text: str
    is_cut: bool

    @classmethod
    def of(cls, output: str, is_cut: bool, opening: str = "") -> "Reply":
        """`opening` has the words that were put before the output. After a thought, the model may say them itself."""
        reply, is_thinking = after_thought(output)
        return cls(reply if reply.startswith(opening) else opening + reply, is_cut or is_thinking)


class Speaker(Protocol):
    """One that `stops_early` is cut off at our own limit, by which time it has usually answered."""

    name: str
    stops_early: bool

    def describe(self) -> dict[str, Any]: ...

    def reply(self, dialogues: Sequence[Sequence[Turn]], most: int) -> list[Reply]:
        """Each dialogue's greedy reply. Its last turn has the words that the reply should open with."""


class Local:
    stops_early = True

    def __init__(self, model: Model) -> None:
        self.name, self._model = model.name, model

    def describe(self) -> dict[str, Any]:
        return self._model.describe()

    def reply(self, dialogues: Sequence[Sequence[Turn]], most: int) -> list[Reply]:
        if not dialogues:
            return []
        prompts = [self._model.prompt().dialogue(turns) for turns in dialogues]
        written = write(self._model, prompts, [most] * len(prompts), _DRAFT_ENDS, Sampler([None] * len(prompts), 1))
        return [Reply.of(own.text, own.is_cut, turns[-1][1]) for turns, own in zip(dialogues, written, strict=True)]


class Endpoint:
    """The client waits and tries again after a rate limit or a server's error.

    It is given no credential, and so can log none. They are put into each request as it leaves.
    """

    stops_early = False

    def __init__(self, url: str, name: str, key_variable: str | None = None) -> None:
        import openai

        require_clear_url(url)
        self.name, self._served_as, self._url = public(name), name, public(url)
        self._address, self._is_openais = url, is_openais(url)
        self._authorization = authorization(url, key_variable)
        self._secrets = [self._authorization.partition(" ")[2], *secrets_of(url)]
        # A redirect would take the passages, and perhaps the key, to an address that the user did not give.
        web = openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"request": [self._authorise]})
        self._client = openai.OpenAI(base_url=self._url, api_key="none", max_retries=RETRIES, http_client=web)

    def _authorise(self, request: Any) -> None:
        for header in list(request.headers):
            if header == "authorization" or not (self._is_openais or header in _PLAIN_HEADERS):
                del request.headers[header]
        if self._authorization:
            request.headers["Authorization"] = self._authorization
        if query := Address.of(self._address).query:
            request.url = request.url.join(query)

    def describe(self) -> dict[str, Any]:
        """A query may choose the model, as a deployment's name does."""
        query = Address.of(unsigned(self._address)).query
        described = {"name": self.name, "served_as": self.name, "endpoint": self._url}
        return described | ({"query_fingerprint": digest(query)[:8]} if query else {})

    def reply(self, dialogues: Sequence[Sequence[Turn]], most: int) -> list[Reply]:
        """No limit is sent, since a model that reasons first would spend it on that."""
        return [self._one(turns) for turns in dialogues]

    def _one(self, turns: Sequence[Turn]) -> Reply:
        spoken = zip(cycle(("user", "assistant")), chain.from_iterable(turns))
        messages = [{"role": role, "content": text} for role, text in spoken]
        choices = getattr(self._completion(messages[:-1]), "choices", None)
        if not isinstance(choices, list):
            raise LumosError(f"{self._url} does not answer as an OpenAI-compatible service does. Should it end in /v1?")
        if not choices:
            return Reply("", False)
        content = getattr(choices[0].message, "content", None) or ""
        # Some services give a list of parts, among which is the thought.
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content if part.get("type") == "text")
        is_cut = choices[0].finish_reason in _UNFINISHED
        return Reply.of(without(str(content), self._secrets, _SHORTEST_KEY).lstrip(), is_cut)

    def _completion(self, messages: Any) -> Any:
        import openai

        # Our error is raised apart from the client's, which holds the server's words.
        try:
            return self._client.chat.completions.create(model=self._served_as, messages=messages, temperature=0)
        except (openai.APIError, ValueError) as error:
            status, said = getattr(error, "status_code", 0), redacted(str(error), self._secrets)[:300]
        if status in (401, 403):
            # A refusal may repeat any part of a key, so it is not quoted.
            advice = (
                "Check the key, and that it allows this model."
                if self._authorization
                else f"No key was sent: {OPENAI_KEY} goes only to OpenAI or to {OPENAI_URL}. For another endpoint, "
                "name the variable that holds its key with --api-key-env."
            )
            raise InputError(f"{self._url} refused the request for {self.name} (HTTP {status}). {advice}")
        if 300 <= status < 400:
            raise InputError(f"{self._url} redirects (HTTP {status}), which is not followed. Give the final address.")
        if status in (400, 404):
            raise InputError(
                f"{self._url} refused the request for {self.name} ({said}). Check the address (most end in /v1) and "
                "the model's name."
            )
        raise LumosError(
            f"{self._url} gave no answer ({said}). With a run folder, finished work is kept: run the same command "
            "again to go on."
        )
