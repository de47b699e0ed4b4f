"""Everything that one path, folder, glob or URL names, with each place that could not be looked into."""

import os
import posixpath
import re
from collections.abc import Hashable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

import fsspec
from aiohttp import ClientTimeout

from lumos_mi.core.credentials import Address, is_url, public, redact_logs, unsigned
from lumos_mi.core.errors import InputError, require_clear_url
from lumos_mi.exposure.folders import Entry, LocalFolders, WebFolders, cause_of, folders_of

MOST_DEPTH = 64
# By default a whole request may take five minutes, and a large file takes longer. Only silence is limited here.
_PATIENT = {"client_kwargs": {"timeout": ClientTimeout(total=None, sock_connect=300, sock_read=300)}}
_WILD = re.compile(r"[*?\[]")

redact_logs("fsspec", "fsspec.http", "fsspec.cached")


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
            self.folders = folders_of(self.system)
            self._start, self._parts = self._split(path)
            self._top = self.folders.children(self._start.path) if self._start.is_folder else []
            return
        except Exception as error:
            is_absent = isinstance(error, FileNotFoundError) and not error.__cause__
            cause = cause_of(error, pattern)
        shown = public(pattern)
        raise InputError(
            f"There is no corpus at {shown}." if is_absent else f"Cannot list the corpus {shown}: {cause}."
        )

    def _split(self, path: str) -> tuple[Entry, list[str]]:
        is_web = isinstance(self.folders, WebFolders)
        query = Address.of(path if is_web else self.pattern).query
        names = path.removesuffix(query).rstrip("/").split("/")
        # A web address opens with its scheme and its host.
        first = next((n for n in range(3 * is_web, len(names)) if _WILD.search(names[n])), None)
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
        for child in sorted(children, key=lambda child: child.path):
            fitting = {n: self._parts[n] for n in states - staying if _fits(child.name, self._parts[n])}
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


def _fits(name: str, part: str) -> bool:
    return name == part or fnmatchcase(name, part)


def location(address: str) -> str:
    """One spelling of where a file is, which renewed credentials leave alone."""

    def spelt(link: str) -> str:
        if not is_url(link) or link.startswith("file:"):
            return os.path.realpath(fsspec.core.strip_protocol(link))
        own = Address.of(unsigned(link))
        return own.start + posixpath.normpath(unquote(own.place)).lstrip("/") + own.query

    return "::".join(map(spelt, address.split("::") if is_url(address) else [address]))
