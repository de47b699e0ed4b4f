"""A run's folder: which of its files the run made, and how a new run takes the old one's place.

A new run is put together in .lumos_mi/new. Writing the list of its files to .lumos_mi/commit.json decides that it
replaces the old one. The renames come after that. If they are cut short, whoever opens the folder next finishes them.
"""

import shutil
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import Any

from lumos_mi.core.errors import StoreError, require_local
from lumos_mi.core.files import PathLike, as_path, file_digest, read_record, sole_writer, write_json
from lumos_mi.runs.migrations import unlisted_files
from lumos_mi.runs.registry import COMMANDS, report_of
from lumos_mi.runs.report import RESULTS, SETTINGS, SKIPPED, Report

PRIVATE, PARTS = ".lumos_mi", "parts"
# Each file's digest, by its path within the folder.
Files = dict[str, str | None]


def top_of(name: str) -> str:
    return name.partition("/")[0]


def own_paths(out: PathLike | None, report: Report[Any]) -> list[Path]:
    """What a run writes in its folder, which is no input even if the folder lies among the inputs."""
    names = (*report.names, f"{SKIPPED}.csv", "figures", PARTS, PRIVATE)
    return [] if out is None else [RunFolder(out).path / name for name in names]


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        require_local(**{"a run's folder": path})
        self.path = as_path(path)
        self.private = self.path / PRIVATE
        self.stage = self.private / "new"
        self._commit, self._made = self.private / "commit.json", self.private / "made.json"

    def locked(self, wait: float = 0) -> AbstractContextManager[None]:
        if self.path.is_file():
            raise StoreError(f"{self.path} is a file. Give a folder for the run.")
        return sole_writer(self.private / "lock", "run", self.path, wait)

    def request(self) -> dict[str, Any]:
        """What the run that the folder holds was asked to do."""
        request = read_record(self.path / SETTINGS).get("request")
        return request if isinstance(request, dict) and request.get("command") in COMMANDS else {}

    def made(self) -> Files:
        """The files that the folder's run made, less any that have been changed since, which are now the user's."""
        if listed := read_record(self._made):
            return self._unchanged(listed["files"])
        if not (request := self.request()):
            return {}
        unlisted = unlisted_files(self.path, report_of(request["command"]))
        return {self._name(path): found for path, found in unlisted.items()}

    def require_ours(self, names: Iterable[str], made: Collection[str]) -> None:
        for name in names:
            path = self.path / name
            taken = [path.parent] if path.parent.is_file() else [path] if path.is_file() and name not in made else []
            if taken:
                raise StoreError(
                    f"{self.path} holds {self._name(taken[0])}, which lumos_mi did not write or which has been changed "
                    "since. The run needs that name, and never replaces a file of yours. Move it, or choose another "
                    "folder."
                )

    def commit(self, kept: Collection[str], spared: Collection[str]) -> None:
        """Replace the old run by the staged one.

        Of the old run's files and folders, those `kept` join the new run, and those `spared` are left to the user.
        """
        staged = [file for file in self.stage.rglob("*") if file.is_file()]
        new: Files = {file.relative_to(self.stage).as_posix(): file_digest(file) for file in staged}
        new = {name: value for name, value in new.items() if "/." not in f"/{name}"}
        made = self.made()
        self.require_ours(new, made)
        if folders := [name for name in new if (self.path / name).is_dir()]:
            raise StoreError(f"{self.path / folders[0]} is a folder, and the run needs its name. Move it.")
        kept = set(kept) - set(map(top_of, new))
        files = {name: value for name, value in made.items() if top_of(name) in kept} | new
        stale = {name: value for name, value in made.items() if name not in files and top_of(name) not in spared}
        try:
            write_json(self._commit, {"files": files, "stale": stale})
            self.finish_commit()
        except BaseException:
            self.finish_commit()
            raise

    @property
    def is_committing(self) -> bool:
        return self._commit.exists()

    def finish_commit(self) -> None:
        """It can be repeated. results.json goes first and comes back last, so a folder that has one is whole."""
        if not (plan := read_record(self._commit)):
            return
        try:
            if (self.stage / RESULTS).exists():
                (self.path / RESULTS).unlink(missing_ok=True)
            for name, digest in self._unchanged(plan["stale"]).items():
                if digest is not None:
                    (self.path / name).unlink()
            for name in sorted(filter(_stays_inside, plan["files"]), key=RESULTS.__eq__):
                if (self.stage / name).exists():
                    (self.path / name).parent.mkdir(exist_ok=True)
                    (self.stage / name).replace(self.path / name)
            self.discard_unfinished()
            self._commit.replace(self._made)
        except OSError as error:
            raise StoreError(f"Could not move the new run into {self.path}: {error}. Nothing of it is lost.") from error

    def discard_unfinished(self) -> None:
        for file in (*self.private.glob("unfinished-*.json"), *self.private.glob(".*.tmp")):
            file.unlink()
        shutil.rmtree(self.stage, ignore_errors=True)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _unchanged(self, files: Files) -> Files:
        present = {name: value for name, value in files.items() if _stays_inside(name) and (self.path / name).is_file()}
        return {name: value for name, value in present.items() if value in (None, file_digest(self.path / name))}


def _stays_inside(name: str) -> bool:
    """A folder may come from someone else, so its lists are not trusted."""
    return not Path(name).anchor and ".." not in (*PurePosixPath(name).parts, *Path(name).parts)
