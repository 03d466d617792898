"""Rewriting the paths by which a copied directory refers to other checkouts."""

import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Self

from worktree_tools.ecosystems.parsing import read_bytes
from worktree_tools.fs import is_directory, write_atomically

# Quotes a path for a file, given the quote or other character that precedes it.
type QuoteFunction = Callable[[str, str], str]


class Location(NamedTuple):
    path: str  # The current absolute path, which may be in a staging directory.
    relative_path: str  # The final path in the checkout.

    def join(self, name: str) -> Self:
        return type(self)(f"{self.path}/{name}", f"{self.relative_path}/{name}")

    def list_entries(self) -> list[os.DirEntry[str]]:
        """Return no entries for a symlink, since a write behind it would alter the original."""
        if not is_directory(self.path, follow_symlinks=False):
            return []
        with os.scandir(self.path) as entries:
            return list(entries)

    def list_symlinks(self) -> list[Self]:
        return [self.join(entry.name) for entry in self.list_entries() if entry.is_symlink()]


class PathRewriter:
    """Maps paths in other checkouts to paths in `worktree`.

    A copy may name the source, the path that the source was copied or moved from, or any of
    `checkouts` that a package was installed from. Each of `siblings`, the worktrees of other
    repositories beside `worktree`, replaces the directory of its name beside the source.
    """

    def __init__(
        self,
        worktree: Path,
        source: Path,
        checkouts: Iterable[Path] = (),
        siblings: Iterable[Path] = (),
    ) -> None:
        self.worktree = str(worktree)
        self.source = str(source)
        self._other_checkouts = set(map(str, checkouts)) - {self.worktree}
        # The worktree maps to itself, since it may be inside the source.
        self._prefixes = {self.source: self.worktree, self.worktree: self.worktree}
        for sibling in siblings:
            self._prefixes.setdefault(str(source.with_name(sibling.name)), str(sibling))
        self._examined_paths: set[str] = set()
        self._real_paths: dict[str, str] = {}
        self.rewritten_paths: list[str] = []

    def get_final_path(self, location: Location) -> str:
        return f"{self.worktree}/{location.relative_path}"

    def add_former_path(self, former_path: str, relative_path: str) -> None:
        """Record that `relative_path` of the worktree was once at `former_path`."""
        final_path = os.path.normpath(f"{self.worktree}/{relative_path}")
        if os.path.realpath(former_path) != final_path:
            root = former_path.removesuffix(f"/{relative_path}")
            has_root = root not in ("", former_path)
            self._prefixes |= {root: self.worktree} if has_root else {former_path: final_path}

    def add_containing_checkout(self, path: str) -> None:
        """Record the checkout that contains `path`, spelled as it is in `path`."""
        while len(path) > 1 and path not in self._examined_paths and path != self.worktree:
            self._examined_paths.add(path)
            if self._resolve_path(path) in self._other_checkouts:
                self._prefixes[path] = self.worktree
            path = os.path.dirname(path)

    def _resolve_path(self, path: str) -> str:
        """Return the real path with one `lstat`, since an editable install may name thousands."""
        if path not in self._real_paths:
            parent, name = os.path.split(path)
            is_plain = name not in ("", ".", "..") and not os.path.islink(path)
            self._real_paths[path] = (
                os.path.join(self._resolve_path(parent), name)
                if is_plain
                else os.path.realpath(path)
            )
        return self._real_paths[path]

    def rewrite_path(self, path: str) -> str:
        self.add_containing_checkout(path)
        prefixes = [prefix for prefix in self._prefixes if f"{path}/".startswith(f"{prefix}/")]
        prefix = max(prefixes, key=len, default=None)
        return path if prefix is None else self._prefixes[prefix] + path[len(prefix) :]

    def rewrite_text(self, text: str, quote: QuoteFunction) -> str:
        """Replace every recorded prefix in `text`, in one pass."""
        replacements = {
            spelling: new
            for old, new in self._prefixes.items()
            for spelling in (old, *(old.replace("'", q) for q in ("'\"'\"'", "'\\''", "\\'")))
        } | {quote(old, '"'): new for old, new in self._prefixes.items()}
        alternatives = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))

        def replace(match: re.Match[str]) -> str:
            preceding, new = text[match.start() - 1 : match.start()], replacements[match[0]]
            is_in_longer_path = preceding.isalnum() or preceding in ("/", ".", "_", "-")
            return match[0] if is_in_longer_path or new == match[0] else quote(new, preceding)

        return re.sub(rf"(?:{alternatives})(?=[/\"':;)\n\r]|$| +(?:\]|\"))", replace, text)

    def replace_content(self, path: str, old_text: str, new_text: str) -> bool:
        """Replace `path` if the texts differ, keeping its mode and times. Return whether they do.

        The file is never written in place, because it may be a hard link into a store.
        """
        if new_text != old_text:
            status = os.stat(path)
            write_atomically(Path(path), os.fsencode(new_text))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
            self.rewritten_paths.append(path)
        return new_text != old_text

    def rewrite_file(self, path: str, quote: QuoteFunction) -> None:
        text = read_exact_text(path)
        self.replace_content(path, text, self.rewrite_text(text, quote))

    def has_same_files(self, relative_paths: Iterable[str]) -> bool:
        """Return whether the files have the same content in the source and in the worktree."""
        return all(
            read_bytes(f"{self.source}/{path}") == read_bytes(f"{self.worktree}/{path}")
            for path in relative_paths
        )

    def is_in_other_checkout(self, path: str) -> bool:
        return self.rewrite_path(path) != path

    def is_in_worktree(self, path: str) -> bool:
        return f"{os.path.realpath(path)}/".startswith(f"{self.worktree}/")

    def find_external_reference(self, location: Location, paths: Iterable[str]) -> str | None:
        path = next(filter(self.is_in_other_checkout, paths), None)
        return path and f"{location.relative_path} refers to {path}"

    def find_external_link(self, links: Iterable[Location]) -> str | None:
        references = (
            self.find_external_reference(link, [self.resolve_symlink(link)]) for link in links
        )
        return next(filter(None, references), None)

    def resolve_symlink(self, link: Location) -> str:
        """Return the target that `link` has once it is in the worktree."""
        parent = os.path.dirname(self.get_final_path(link))
        return os.path.normpath(os.path.join(parent, os.readlink(link.path)))

    def retarget_symlink(self, link: Location) -> None:
        """Point `link` into the worktree. A link that leaves the checkout keeps its target."""
        parent = os.path.dirname(link.relative_path)
        target = os.path.normpath(os.path.join(parent, os.readlink(link.path)))
        if not target.startswith(("/", "../")):
            return
        target = self.rewrite_path(os.path.normpath(os.path.join(self.source, target)))
        if target != self.resolve_symlink(link):
            status = os.lstat(link.path)
            os.unlink(link.path)
            os.symlink(target, link.path)
            os.utime(link.path, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
            self.rewritten_paths.append(link.path)


class InstallDirectory:
    """A directory or file that a tool generated. Subclasses know the layout of one tool."""

    is_dependencies = True  # Whether a package manager can generate it again.

    def __init__(self, location: Location) -> None:
        self.location = location
        self.path = location.path

    def is_recognized(self) -> bool:
        """Return whether the location has this class's layout."""
        return False

    def relocate_paths(self, rewriter: PathRewriter) -> None:
        """Rewrite every reference to another checkout that can be rewritten."""

    def find_external_reference(self, rewriter: PathRewriter) -> str | None:
        return None

    def is_disposable(self, inner_path: str) -> bool:
        """Return whether `inner_path` is a cache or the tool's own bookkeeping."""
        return False


def read_exact_text(path: str) -> str:
    """Return text that `PathRewriter.replace_content` writes back byte for byte."""
    return os.fsdecode(read_bytes(path))


def quote_nothing(path: str, preceding: str) -> str:
    return path


def quote_for_string_literal(path: str, preceding: str) -> str:
    return re.sub(rf"[\\{preceding}]", r"\\\g<0>", path) if preceding in ("'", '"') else path


def quote_for_shell(path: str, preceding: str) -> str:
    if preceding == "'":
        return path.replace("'", "'\"'\"'")
    if preceding in ('"', ":"):
        return re.sub(r'[\\"$`]', r"\\\g<0>", path)
    return shlex.quote(path)
