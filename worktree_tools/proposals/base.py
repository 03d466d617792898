"""The types that the proposals of all ecosystems share."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from worktree_tools.ecosystems.parsing import read_text
from worktree_tools.formatting import escape_control_characters
from worktree_tools.merge.results import CheckFailure


class Purpose(Enum):
    SETUP = auto()
    MIGRATION = auto()  # A setup command that is safe only on a worktree's own database.
    CHECK = auto()


class Proposal(NamedTuple):
    purpose: Purpose
    directory: str  # Relative to the checkout.
    command: str  # Runs in `directory`.
    paths: Sequence[str] = ()  # Relative to `directory`. A change to one repeats the command.
    failure: CheckFailure | None = None  # Why verification rejected it.

    @property
    def shell_line(self) -> str:
        """The command as it runs from the top of the checkout."""
        if self.directory == ".":
            return self.command
        directory = f"./{self.directory}" if self.directory.startswith("-") else self.directory
        return f"cd {shlex.quote(directory)} && {self.command}"

    @property
    def rejection_reason(self) -> str:
        """The `failure` in one line, such as "failed (exit 1)", or "" if there is none."""
        if not (failure := self.failure):
            return ""
        reason = (
            failure.cause if failure.command else failure.detail.partition("\n")[0] or failure.cause
        )
        return escape_control_characters(reason.removeprefix(f"`{self.shell_line}` "))

    @property
    def config_value(self) -> str | dict[str, str | list[str]]:
        paths = [posixpath.normpath(f"{self.directory}/{path}") for path in self.paths]
        return {"run": self.shell_line, "paths": paths} if paths else self.shell_line


class Directory(NamedTuple):
    """A directory of a checkout, with the tracked files below it."""

    checkout: Path
    name: str  # Relative to the checkout.
    tracked_paths: Sequence[str]  # Relative to the directory.

    @property
    def path(self) -> Path:
        return self.checkout / self.name

    def read_file(self, relative_path: str) -> str:
        return read_text(self.path / relative_path)

    def open_subdirectory(self, relative_path: str) -> Directory:
        prefix = "" if relative_path == "." else f"{relative_path}/"
        paths = [p.removeprefix(prefix) for p in self.tracked_paths if p.startswith(prefix)]
        return Directory(self.checkout, posixpath.normpath(f"{self.name}/{relative_path}"), paths)

    def find_files(self, pattern: str) -> list[str]:
        """Return the tracked files that the regular expression matches, the outermost first."""
        paths = filter(re.compile(pattern).fullmatch, self.tracked_paths)
        return sorted(paths, key=lambda path: path.count("/"))

    def list_members(self, manifest_name: str, globs: Iterable[str]) -> list[Directory]:
        """Return the workspace members that `globs` select. A glob with `!` excludes."""
        rules = [(not glob.startswith("!"), posixpath.normpath(glob.lstrip("!"))) for glob in globs]
        members = []
        for name in map(posixpath.dirname, self.find_files(f".+/{re.escape(manifest_name)}")):
            matches = [value for value, glob in rules if PurePosixPath(name).full_match(glob)]
            if matches and matches[-1]:
                members.append(self.open_subdirectory(name))
        return members

    def propose_check(self, command: str) -> Proposal:
        return Proposal(Purpose.CHECK, self.name, command)

    def propose_setup(self, command: str, *paths: str) -> Proposal:
        return Proposal(Purpose.SETUP, self.name, command, paths)

    def propose_migration(self, command: str, *paths: str) -> Proposal:
        return Proposal(Purpose.MIGRATION, self.name, command, paths)
