"""Which key an endpoint is sent. A key goes only to the address that it was meant for."""

import os
from urllib.parse import urlsplit

from lumos_mi.core.credentials import Address, public
from lumos_mi.core.errors import InputError

OPENAI_KEY, OPENAI_URL = "OPENAI_API_KEY", "OPENAI_BASE_URL"
_PORTS = {"http": 80, "https": 443}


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
