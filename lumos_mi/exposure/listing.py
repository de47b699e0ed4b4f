"""Everything that one path, folder, glob or URL names, with each place that could not be looked into.

fsspec's own `glob` and `find` pass over a folder that is linked or cannot be listed, so they are not used.
"""

import os
import posixpath
import re
import stat
from collections.abc import Hashable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import fsspec
from aiohttp import ClientResponseError, ClientTimeout
from bs4 import BeautifulSoup
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.http import HTTPFileSystem
from fsspec.implementations.local import LocalFileSystem

from lumos_mi.core.credentials import Address, is_url, public, redact_logs, redacted, secrets_of, unsigned
from lumos_mi.core.errors import InputError, require_clear_url

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
JSON_LINES = (".json", ".jsonl", ".ndjson")
CORPUS = (*COMPRESSED, *JSON_LINES, ".parquet", ".txt", ".text")
PAGES = (".html", ".htm")
WEB_PAGE = re.compile(
    rb"(?is)(\xef\xbb\xbf)?\s*(?><\?xml[^>]*>\s*|<!--.*?-->\s*)*"
    rb"<(!doctype\s+html|html|head|body|title|meta|script|form|h1|pre|ul|a\s+href|error|listbucketresult)\b"
)
# What each file system calls a checksum or a time of change.
_CHANGES = "ETag etag CRC blob_id sha mtime LastModified Last-Modified last_modified updated modify created"
_INDEX = re.compile(r"(?i)\s*(index of|directory listing)")
_NEXT_PAGE = re.compile(r"(?i)(^|&)(page|offset|start|marker|cursor|after|continuation[\w-]*)=")

MOST_DEPTH = 64
# By default a whole request may take five minutes, and a large file takes longer. Only silence is limited here.
_PATIENT = {"client_kwargs": {"timeout": ClientTimeout(total=None, sock_connect=300, sock_read=300)}}
WILD = re.compile(r"[*?\[]")

redact_logs("fsspec", "fsspec.http", "fsspec.cached")


class Entry(NamedTuple):
    """`problem` says why it is not even known to be a file or a folder."""

    path: str
    name: str
    is_folder: bool
    problem: str = ""
    info: dict[str, Any] | None = None


class Stamp(NamedTuple):
    """`signs` change when the file does. A size alone is no such sign."""

    size: int
    signs: tuple[object, ...]
    is_served_as_page: bool = False


def cause_of(error: BaseException, url: str) -> str:
    """What went wrong with a file, in a few words and without its credentials."""
    if isinstance(error, FileNotFoundError) and error.__cause__:
        return cause_of(error.__cause__, url)
    if isinstance(error, ClientResponseError):
        return f"HTTP {error.status}"
    if isinstance(error, FileNotFoundError):
        return "not found"
    words = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return redacted(words, secrets_of(url)).partition("\n")[0][:200] or type(error).__name__


class Folders:
    """Lists one level of a folder, on any file system of fsspec's. Each method may raise whatever that does."""

    def __init__(self, system: Any) -> None:
        self.system = system

    def entry(self, path: str) -> Entry:
        info = self.system.info(path)
        return Entry(path, PurePosixPath(path).name, info["type"] == "directory", info=info)

    def children(self, folder: str) -> list[Entry]:
        # An object store may list a folder within itself.
        listed = [info for info in self.system.ls(folder, detail=True) if info["name"].strip("/") != folder.strip("/")]
        return [
            self.entry(info["name"])
            if info["type"] == "link"
            else Entry(info["name"], PurePosixPath(info["name"]).name, info["type"] == "directory", info=info)
            for info in listed
        ]

    def stamp(self, file: Entry) -> Stamp:
        info = file.info or self.system.info(file.path)
        signs = [str(info[key]) for key in _CHANGES.split() if info.get(key)]
        return Stamp(int(info.get("size") or 0), tuple(signs), info.get("mimetype") == "text/html")

    def identity(self, entry: Entry) -> Hashable | None:
        """What two links to one file or folder share, where that can be known."""
        return None


class LocalFolders(Folders):
    def entry(self, path: str) -> Entry:
        return Entry(path, Path(path).name, stat.S_ISDIR(Path(path).stat().st_mode))

    def children(self, folder: str) -> list[Entry]:
        return [self._child(path) for path in Path(folder).iterdir()]

    def _child(self, path: Path) -> Entry:
        try:
            return self.entry(path.as_posix())
        except OSError as error:
            what = "it is a broken link" if os.path.islink(path) else "it could not be read"  # noqa: PTH114 (no raising)
            return Entry(path.as_posix(), path.name, False, f"{what} ({error.strerror})")

    def stamp(self, file: Entry) -> Stamp:
        """A copy may keep the time of modification, but not that of the last change. A pipe has neither."""
        found = Path(file.path).stat()
        is_regular = stat.S_ISREG(found.st_mode)
        return Stamp(found.st_size, (found.st_mtime_ns, found.st_ctime_ns)) if is_regular else Stamp(0, ())

    def identity(self, entry: Entry) -> Hashable:
        """Some mounts give many files one inode, so that is trusted only for hard links."""
        found = Path(entry.path).stat()
        is_hard_link = not entry.is_folder and found.st_nlink > 1 and found.st_ino
        return (found.st_dev, found.st_ino) if is_hard_link else os.path.realpath(entry.path)


class WebFolders(Folders):
    """A folder is a page of links to what lies in it. Its query, which may be a signature, is passed on to them."""

    def entry(self, path: str) -> Entry:
        address = Address.of(path)
        name = unquote(PurePosixPath(address.place).name)
        if address.place.endswith("/") and not address.query:
            return Entry(path, name, True)
        info = self.system.info(path)
        # Scripts often serve data under the type of a page.
        if info.get("mimetype") == "text/html" and not name.lower().endswith((*CORPUS, *PAGES)):
            with self.system.open(path, block_size=0) as file:
                return Entry(path, name, bool(WEB_PAGE.match(file.read(1024))), info=info)
        return Entry(path, name, False, info=info)

    def children(self, folder: str) -> list[Entry]:
        address = Address.of(folder)
        place = address.place.rstrip("/") + "/"
        opening = address.start + (f"{address.user}@" if address.user else "") + place
        page = BeautifulSoup(self.system.cat_file(opening + address.query), "html.parser")
        here, found = urlsplit(address.start + place), {}
        for link in page.find_all("a", href=True):
            target = urlsplit(urljoin(here.geturl(), str(link["href"]).strip()))
            if target.hostname != here.hostname or not unquote(target.path).startswith(unquote(here.path)):
                continue
            first, slash, _ = target.path.split("/", here.path.count("/"))[-1].partition("/")
            if not first and ("next" in (link.get("rel") or ()) or _NEXT_PAGE.search(target.query)):
                raise OSError("its listing has several pages")
            if first:
                query = address.query or (f"?{target.query}" if target.query and not slash else "")
                found[opening + first + slash + query] = unquote(first), bool(slash)
        is_index = any(_INDEX.match(heading.get_text()) for heading in page.find_all(["title", "h1", "h2"]))
        has_corpus = any(is_folder or name.lower().endswith(CORPUS) for name, is_folder in found.values())
        if not is_index and (not has_corpus or page.find("input", type="password")):
            raise OSError("the server sent a page that lists no files, such as an error or a login page")
        return [self._child(path, name, is_folder) for path, (name, is_folder) in found.items()]

    def _child(self, path: str, name: str, is_folder: bool) -> Entry:
        """Not every server ends a folder's link with a slash."""
        if is_folder or name.lower().endswith(CORPUS):
            return Entry(path, name, is_folder)
        try:
            return self.entry(path)
        except Exception as error:
            return Entry(path, name, False, f"it could not be read ({cause_of(error, path)})")


def _folders_of(system: Any) -> Folders:
    # A cache, as in simplecache::https://..., is listed through what it caches.
    own = system.fs if issubclass(type(system), CachingFileSystem) else system
    if isinstance(own, HTTPFileSystem):
        return WebFolders(own)
    return LocalFolders(system) if isinstance(system, LocalFileSystem) else Folders(system)


class Listed(NamedTuple):
    """A file, a folder that is set aside, or a place with a problem.

    Attributes:
        below: The names that lead to it from the pattern's fixed start.
        is_asked: Whether the pattern says what kind of file it wants. data/* names a README too, but *.md means it.
        is_aside: Whether it is hidden or is Dolma's attributes/, and was reached by a wildcard alone.
    """

    entry: Entry
    below: tuple[str, ...] = ()
    is_asked: bool = False
    is_aside: bool = False


class Listing:
    """A pattern is a fixed start, and then parts that are matched against one level of folders each."""

    def __init__(self, pattern: str) -> None:
        require_clear_url(pattern)
        self.pattern = pattern.strip() if is_url(pattern) else os.path.expanduser(pattern)  # noqa: PTH111 (as typed)
        options = {scheme: dict(_PATIENT) for scheme in re.findall(r"(?:^|::)(https?)://", self.pattern)}
        # The error is raised apart from its cause, which may hold the URL in any form.
        try:
            self.system, path = fsspec.url_to_fs(self.pattern, **options)
            self.system.invalidate_cache()
            self.folders = _folders_of(self.system)
            self._start, self._parts = self._split(path)
            self._top = self.folders.children(self._start.path) if self._start.is_folder else []
            return
        except Exception as error:
            is_absent = isinstance(error, FileNotFoundError) and not error.__cause__
            cause = cause_of(error, pattern)
        if is_absent:
            raise InputError(f"There is no corpus at {public(pattern)}.")
        raise InputError(f"Cannot list the corpus {public(pattern)}: {cause}.")

    def _split(self, path: str) -> tuple[Entry, list[str]]:
        is_web = isinstance(self.folders, WebFolders)
        query = Address.of(path if is_web else self.pattern).query
        names = path.removesuffix(query).rstrip("/").split("/")
        # A web address opens with its scheme and its host.
        first = next((n for n in range(3 * is_web, len(names)) if WILD.search(names[n])), None)
        if first is None or (not is_web and self.system.exists(path)):
            return self.folders.entry(path), []
        if any("**" in name and name != "**" for name in names[first:]):
            raise ValueError("** must stand alone between slashes, as in data/**/*.jsonl")
        start = "/".join(names[:first]) + ("/" + query if is_web else "/" if names[:first] == [""] else "")
        return Entry(start, "", True), [unquote(name) if is_web else name for name in names[first:] if name]

    def __iter__(self) -> Iterator[Listed]:
        if not self._start.is_folder:
            yield Listed(self._start, is_asked=True)
            return
        states = self._with_skips({0})
        seen = {(self.folders.identity(self._start), states)}
        yield from self._walk(self._top, (), states, seen, [])

    def _with_skips(self, states: set[int]) -> frozenset[int]:
        """A state is the number of parts that are matched so far, and ** may match nothing."""
        for state, part in enumerate(self._parts):
            if part == "**" and state in states:
                states.add(state + 1)
        return frozenset(states)

    def _walk(
        self,
        children: list[Entry],
        above: tuple[str, ...],
        states: frozenset[int],
        seen: set[tuple[Hashable, frozenset[int]]],
        outer_names: list[set[str]],
    ) -> Iterator[Listed]:
        end, names = len(self._parts), {child.name for child in children}
        staying = {state for state in states if state == end or self._parts[state] == "**"}
        awaited = {state: self._parts[state] for state in states - staying}
        for child in sorted(children, key=lambda child: child.path):
            fitting = {n: part for n, part in awaited.items() if child.name == part or fnmatchcase(child.name, part)}
            reached, below = self._with_skips(staying | {state + 1 for state in fitting}), (*above, child.name)
            if not (reached if child.is_folder or child.problem else end in reached):
                continue
            is_named = any(part.startswith(".") or part == child.name for part in fitting.values())
            # Dolma's attributes/ mirrors documents/, and holds scores.
            if not is_named and (child.name.startswith(".") or (child.name == "attributes" and "documents" in names)):
                yield Listed(child, below, is_aside=True)
            elif not child.is_folder:
                yield Listed(child, below, is_asked=not fitting.get(end - 1, "*").endswith("*"))
            elif (key := (self.folders.identity(child), reached)) not in seen or key[0] is None:
                seen.add(key)
                inner, problem = self._inside(child, [*outer_names, names])
                if problem:
                    yield Listed(child._replace(problem=problem), below)
                yield from self._walk(inner, below, reached, seen, [*outer_names, names])

    def _inside(self, folder: Entry, outer_names: list[set[str]]) -> tuple[list[Entry], str]:
        """A folder's children, or why there are none to be had."""
        if len(outer_names) > MOST_DEPTH:
            return [], f"the folder lies more than {MOST_DEPTH} deep"
        try:
            inner = self.folders.children(folder.path)
        except Exception as error:
            return [], f"the folder could not be listed ({cause_of(error, self.pattern)})"
        # A server follows a loop of links without saying so.
        if not self.is_local and len(inner) > 1 and {child.name for child in inner} in outer_names:
            return [], "the folder lists the same names as one above it, as a loop of links does"
        return inner, ""

    @property
    def is_local(self) -> bool:
        return isinstance(self.folders, LocalFolders)

    def address(self, listed: Listed) -> str:
        """A path or URL of this one alone, credentials and all. A file system's own path may lack host and archive."""
        if self.is_local or isinstance(self.folders, WebFolders):
            return listed.entry.path
        links = self.pattern.split("::")
        own = next((number for number, link in enumerate(links) if "/" in link), 0)
        address = Address.of(links[own])
        fixed = address.place.rstrip("/").split("/")
        place = "/".join(filter(None, ["/".join(fixed[: len(fixed) - len(self._parts)]), *listed.below]))
        links[own] = address.start + (f"{address.user}@" if address.user else "") + place + address.query
        return "::".join(links)


def location(address: str) -> str:
    """One spelling of where a file is, which renewed credentials leave alone."""

    def spelt(link: str) -> str:
        if not is_url(link) or link.startswith("file:"):
            return os.path.realpath(fsspec.core.strip_protocol(link))
        own = Address.of(unsigned(link))
        return own.start + posixpath.normpath(unquote(own.place)).lstrip("/") + own.query

    return "::".join(map(spelt, address.split("::") if is_url(address) else [address]))
