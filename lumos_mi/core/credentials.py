"""Keeping the passwords, tokens and signatures of URLs out of all that is shown or saved.

`public` is for a value that may be a URL, and `redacted` for a message. Every LumosError, warning and notice passes
through the second. Users' own texts in tables pass through neither.
"""

import logging
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_plus

HIDDEN = "***"
# A Path has made one slash of the two. A scheme of one letter would be a Windows drive.
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,30}:/"
_URL = re.compile(rf"\s*(?:\w+::)*{_SCHEME}")
_URL_IN_TEXT = re.compile(rf"(?<![A-Za-z0-9]){_SCHEME}\S*[^\s.,;:'\")\]>]")
# What is left to recognise where the scheme was forgotten.
_BARE_QUERY = re.compile(r"(?<=[\w/])\?[\w.%-]+=[^\s'\"]*")
_BARE_USER = re.compile(r"(?<![^\s'\"=(])[\w.%-]+:(?!/|:)\S{1,2000}@(?=\w)")
_LINKS = re.compile(rf"::(?={_SCHEME}|\w+::)")
_HOST = re.compile(r"(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\w:.%]+\])(?::\d*)?")
_HAS_NO_HOST = ("file", "local", "memory", "zip", "tar")
# The fields of a query that change when it is signed again: S3's, Google's, CloudFront's and Azure's, and the usual.
_SIGNING = re.compile(
    r"(?i)x-(amz|goog|oss)-.*|.*(token|signature|secret|passw|credential|expir|auth|access_?(key)?_?id|api[-_]?key).*"
    r"|key|key-pair-id|policy|sig|hmac|jwt|code|nonce|pass|pwd|s[eptv]|sk(oid|tid|[tesv])"
)


class Address(NamedTuple):
    """One URL in four parts. `start` is the scheme with its slashes, and `place` the host and the path."""

    start: str
    user: str
    place: str
    query: str

    @classmethod
    def of(cls, url: str) -> "Address":
        """A password may be typed with a "/" or an "@" in it, which `urlsplit` would misread."""
        found = re.match(rf"\s*(?:\w+::)*{_SCHEME}/?", url)
        start, rest = (found[0], url[found.end() :]) if found else ("", url)
        scheme = start.strip().rstrip(":/").rpartition(":")[2].lower()
        if not scheme or scheme in _HAS_NO_HOST:
            return cls(start, "", rest, "")
        is_web = scheme.startswith(("http", "ws"))
        rest, query = _parted(rest, r"[?#](?=[^@/?#=]*=)")
        authority, user = re.split(r"[/?#]", rest)[0], ""
        is_bucket = not is_web and not re.search("[:@]", authority)
        if not is_bucket and not _HOST.fullmatch(authority):
            ends_at_host = _HOST.fullmatch(authority.rpartition("@")[2])
            user = (authority if ends_at_host else rest).rpartition("@")[0]
            rest = rest[len(user) :].removeprefix("@")
        # Elsewhere a question mark without a field is a glob's.
        rest, bare = _parted(rest, "[?#]") if is_web else (rest, "")
        return cls(start, user, rest, bare + query)

    @property
    def has_bad_port(self) -> bool:
        """As where a message was cut short within a password."""
        has_host = self.start and self.start.strip().rstrip(":/").lower() not in _HAS_NO_HOST
        return bool(has_host and re.match(r"[^/:\[]*:(?!:|\d*(?:/|$))", self.place))

    @property
    def fields(self) -> list[str]:
        return [field for field in re.split("[&?#]", self.query) if field]

    @property
    def basic(self) -> str:
        """The user and the password as an Authorization header has them."""
        return b64encode(unquote(self.user if ":" in self.user else f"{self.user}:").encode()).decode()


def _parted(text: str, mark: str) -> tuple[str, str]:
    place = found.start() if (found := re.search(mark, text)) else len(text)
    return text[:place], text[place:]


def is_url(value: object) -> bool:
    return _URL.match(str(value)) is not None


def addresses(url: str) -> list[Address]:
    """One for each link of an fsspec chain, such as zip://a.jsonl::https://host/a.zip."""
    return [Address.of(link) for link in _LINKS.split(url)]


def public(value: str) -> str:
    """A URL without its user, its password and its query, any field of which may be a key. Other text stays."""
    if not is_url(value):
        return value
    return "::".join(link.start + (HIDDEN if link.has_bad_port else link.place) for link in addresses(value))


def unsigned(value: str) -> str:
    """What stays of a URL when its credentials are renewed. It may hold a key of unusual name: save only its hash."""
    if not is_url(value):
        return value

    def kept(link: Address) -> str:
        fields = [field for field in link.fields if not _SIGNING.fullmatch(field.partition("=")[0])]
        return link.start + link.place + (f"?{'&'.join(fields)}" if fields else "")

    return "::".join(map(kept, addresses(value)))


def secrets_of(url: str) -> Iterator[str]:
    """The parts of a URL that a server or a library might repeat on their own."""
    for link in addresses(url):
        if link.user:
            name, _, password = link.user.partition(":")
            # Some services take a token as the name, beside a password that means nothing.
            yield from (link.basic, password, name if len(name) > len(password) else "")
        for name, _, value in (field.partition("=") for field in link.fields):
            yield value if _SIGNING.fullmatch(name) or len(value) >= 8 else name if not value else ""


def without(text: str, secrets: Iterable[str], shortest: int = 3) -> str:
    """The text with these secrets hidden, however they are quoted."""
    forms = {
        form
        for secret in secrets
        for plain in (secret, unquote(secret), unquote_plus(secret))
        for form in (plain, quote(plain), quote(plain, safe=""), plain.replace("/", r"\/"), repr(plain)[1:-1])
        if len(plain) >= shortest
    }
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, HIDDEN)
    return text


def redacted(message: str, secrets: Iterable[str] = ()) -> str:
    """A message without these secrets, and with each URL in it made public. Redact before you cut a message short."""
    message = _URL_IN_TEXT.sub(lambda found: public(found[0]), without(message, secrets))
    return _BARE_USER.sub("", _BARE_QUERY.sub("", message))


def redact_errors(error: BaseException | None) -> None:
    """Redact an error and those that led to it, in place, since a traceback prints them all."""
    waiting, seen = [error], set()
    while waiting:
        if (error := waiting.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        error.args = tuple(redacted(given) if isinstance(given, str) else given for given in error.args)
        if isinstance(error, OSError) and isinstance(error.filename, str):
            error.filename = redacted(error.filename)
        waiting += [error.__cause__, error.__context__]


def _redact_record(record: logging.LogRecord) -> bool:
    """The words after a status are the server's own, and may repeat a key."""
    record.msg = re.sub(r'("HTTP/[\d.]+ \d+) .*', r'\1"', redacted(record.getMessage()))
    record.args, record.exc_info = (), None
    return True


def redact_logs(*loggers: str) -> None:
    """For libraries that log each URL that they fetch."""
    for name in loggers:
        logging.getLogger(name).addFilter(_redact_record)
