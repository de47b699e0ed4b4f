"""One level of a folder: on this machine, on a web server, or on any other file system of fsspec's.

fsspec's own `glob` and `find` pass over a folder that is linked or cannot be listed, so they are not used.
"""

import os
import re
import stat
from collections.abc import Hashable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from aiohttp import ClientResponseError
from bs4 import BeautifulSoup
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.http import HTTPFileSystem
from fsspec.implementations.local import LocalFileSystem

from lumos_mi.core.credentials import Address, redacted, secrets_of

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
    """Each method may raise whatever its file system does."""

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
        return (
            Stamp(found.st_size, (found.st_mtime_ns, found.st_ctime_ns))
            if stat.S_ISREG(found.st_mode)
            else Stamp(0, ())
        )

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


def folders_of(system: Any) -> Folders:
    # A cache, as in simplecache::https://..., is listed through what it caches.
    own = system.fs if issubclass(type(system), CachingFileSystem) else system
    if isinstance(own, HTTPFileSystem):
        return WebFolders(own)
    return LocalFolders(system) if isinstance(system, LocalFileSystem) else Folders(system)
