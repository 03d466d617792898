"""node_modules, which has absolute paths only from pnpm and manual links, and Plug'n'Play."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
lazy import glob

from worktree_tools.ecosystems.parsing import read_bytes
from worktree_tools.ecosystems.relocation.rewriter import (
    InstallDirectory,
    Location,
    PathRewriter,
    quote_for_shell,
    quote_for_string_literal,
    read_exact_text,
)
from worktree_tools.fs import list_directory, stat_if_exists

NODE_MODULES = "node_modules"
RECORD_NAMES = (".package-lock.json", ".modules.yaml", ".yarn-integrity", ".yarn-state.yml")
_PNPM_STATE_NAMES = (".pnpm-workspace-state-v1.json", ".pnpm-workspace-state.json")
_PNPM_HOISTED_SUFFIX = "/node_modules/.pnpm/node_modules"
_CACHE_NAMES = {".cache", ".tmp", ".vite", ".vite-temp", ".vitest", ".astro"}
_PACKAGE_LOCATION = r'(?<="packageLocation": ")[^"]*'
# A package with peers is reached through a virtual directory, with a count in place of `../`.
_VIRTUAL_LOCATION = r"(.*)(/(?:__virtual__|\$\$virtual)/[^/]+/)(\d+)/(.*)"


class NodeModules(InstallDirectory):
    def is_recognized(self) -> bool:
        return os.path.basename(self.location.relative_path) == NODE_MODULES

    def is_disposable(self, inner_path: str) -> bool:
        names = {*_CACHE_NAMES, *RECORD_NAMES, *_PNPM_STATE_NAMES}
        return inner_path.partition("/")[0] in names or inner_path in (
            ".pnpm/lock.yaml",
            ".package-map.json",
        )

    def relocate_paths(self, rewriter: PathRewriter) -> None:
        shims = dict(_iterate_shims([self.location.join(".bin"), *self._iterate_nested_bins()]))
        for former_root in set(filter(None, map(_get_install_root, shims.values()))):
            rewriter.add_former_path(former_root, self._find_workspace_root(rewriter))
        for path, text in shims.items():
            quote = _quote_in_single_quotes if "NODE_PATH='" in text else quote_for_shell
            directory = self.location.join(os.path.relpath(os.path.dirname(path), self.path))
            new_text = _rebase_store_paths(rewriter.rewrite_text(text, quote), directory, rewriter)
            rewriter.replace_content(path, text, new_text)
        text = read_exact_text(path := f"{self.path}/.modules.yaml")
        rewriter.replace_content(path, text, _rebase_store_paths(text, self.location, rewriter))
        for name in _PNPM_STATE_NAMES:
            self._relocate_pnpm_state(f"{self.path}/{name}", rewriter)
        for link in self._iterate_outward_links():
            rewriter.retarget_symlink(link)

    def find_external_reference(self, rewriter: PathRewriter) -> str | None:
        # One install wrote all the nested shims, so the first represents the rest.
        nested_shims = islice(_iterate_shims(self._iterate_nested_bins()), 1)
        for path, text in (*_iterate_shims([self.location.join(".bin")]), *nested_shims):
            root = _get_install_root(text)
            if root and (rewriter.is_in_other_checkout(root) or not rewriter.is_in_worktree(root)):
                return f"the command {os.path.basename(path)} loads packages from {root}"
        return rewriter.find_external_link(self._iterate_outward_links())

    def _relocate_pnpm_state(self, path: str, rewriter: PathRewriter) -> None:
        if not (text := read_exact_text(path)):
            return
        if first_project := re.search(r'"projects": ?\{\s*"(/[^"]*)"', text):
            rewriter.add_containing_checkout(first_project[1])
        new_text = rewriter.rewrite_text(text, quote_for_string_literal)
        # Before `pnpm run`, pnpm 11 reinstalls if a patch or pnpmfile is newer than this time,
        # as every file of a new checkout is.
        root = Path(self.location.relative_path).parent
        members = re.findall(r'"(/[^"]*)": ?\{\s*"name"', new_text)
        names = [
            "package.json",
            "pnpm-lock.yaml",
            "pnpm-workspace.yaml",
            ".pnpmfile.cjs",
            ".pnpmfile.mjs",
        ]
        paths = [f"{root}/{name}" for name in names]
        paths += (os.path.relpath(f"{m}/package.json", rewriter.worktree) for m in members)
        timestamp = re.search(r'"lastValidatedTimestamp": ?(\d+)', new_text)
        if timestamp and rewriter.has_same_files(paths):
            statuses = (stat_if_exists(f"{rewriter.source}/{name}") for name in paths)
            # Otherwise the source is not validated either, and pnpm has to compare the files.
            if all(s.st_mtime_ns // 1_000_000 <= int(timestamp[1]) for s in statuses if s):
                time_ms = time.time_ns() // 1_000_000
                new_text = new_text.replace(timestamp[0], f'"lastValidatedTimestamp": {time_ms}')
        rewriter.replace_content(path, text, new_text)

    def _iterate_outward_links(self) -> Iterator[Location]:
        """Yield the links to packages and commands that may leave this directory."""
        names = [name for name in list_directory(self.path) if name[0] == "@" or name == ".bin"]
        for directory in (self.location, *map(self.location.join, names)):
            outward_prefix = "../" if directory is self.location else "../../"
            for link in directory.list_symlinks():
                if os.readlink(link.path).startswith(("/", outward_prefix)):
                    yield link

    def _iterate_nested_bins(self) -> Iterator[Location]:
        """Yield each package's .bin in pnpm's virtual store, whose entries are named after it."""
        store = self.location.join(".pnpm")
        for entry in store.list_entries():
            if "@" in entry.name[1:]:
                package = entry.name[: entry.name.index("@", 1)].replace("+", "/")
                paths = [f"node_modules/{package}/node_modules/.bin"]
            elif entry.name == NODE_MODULES:
                paths = [".bin"]
            else:
                patterns = (f"node_modules/{name}/node_modules/.bin" for name in ("*", "@*/*"))
                paths = [path for p in patterns for path in glob.glob(p, root_dir=entry.path)]
            for path in paths:
                if not entry.is_symlink() and os.access(f"{entry.path}/{path}", os.F_OK):
                    yield store.join(f"{entry.name}/{path}")

    def _find_workspace_root(self, rewriter: PathRewriter) -> str:
        """Return the root of the pnpm workspace, relative to the checkout."""
        parents = Path(self.location.relative_path).parents
        roots = (
            parent
            for parent in parents
            if os.path.isdir(f"{rewriter.source}/{parent}{_PNPM_HOISTED_SUFFIX}")
            or os.path.exists(f"{rewriter.worktree}/{parent}/pnpm-lock.yaml")
        )
        return str(next(roots, parents[0]))


class YarnData(InstallDirectory):
    names = (".pnp.loader.mjs", ".yarn/cache", ".yarn/unplugged", ".yarn/install-state.gz")

    def is_recognized(self) -> bool:
        return self.location.relative_path.endswith(self.names)

    def is_disposable(self, inner_path: str) -> bool:
        return self.path.endswith("install-state.gz")


class PnpMap(InstallDirectory):
    """The Plug'n'Play map, whose relative paths to the global cache depend on its depth."""

    names = (".pnp.data.json", ".pnp.cjs", ".pnp.js")

    def is_recognized(self) -> bool:
        return os.path.basename(self.location.relative_path) in self.names

    def relocate_paths(self, rewriter: PathRewriter) -> None:
        root = os.path.dirname(self.location.relative_path)

        def relocate_location(match: re.Match[str]) -> str:
            base, path = ".", match[0]
            if virtual := re.fullmatch(_VIRTUAL_LOCATION, path):
                base, path = virtual[1], "../" * int(virtual[3]) + virtual[4]
            path = os.path.normpath(os.path.join(root, base, path))
            if not path.startswith("../"):
                return match[0]
            target = rewriter.rewrite_path(os.path.normpath(f"{rewriter.source}/{path}"))
            path = os.path.relpath(target, f"{rewriter.worktree}/{root}/{base}") + "/"
            if virtual:
                return f"{base}{virtual[2]}{path.count('../')}/{path.replace('../', '')}"
            return path if path.startswith("../") else f"./{path}"

        text = read_exact_text(self.path)
        rewriter.replace_content(
            self.path, text, re.sub(_PACKAGE_LOCATION, relocate_location, text)
        )


def _iterate_shims(bin_directories: Iterable[Location]) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each script."""
    for directory in bin_directories:
        for entry in directory.list_entries():
            if entry.is_file(follow_symlinks=False) and read_bytes(entry.path, 2) == b"#!":
                yield entry.path, read_exact_text(entry.path)


def _get_install_root(shim: str) -> str | None:
    """Return the directory that pnpm ran in, if `shim` names it. pnpm 12 writes relative paths."""
    if setting := re.search(r"export NODE_PATH='(.*)'$", shim, re.M):
        value = setting[1].replace("'\\''", "'").replace("'\"'\"'", "'")
    elif setting := re.search(r'export NODE_PATH="(.*)"$', shim, re.M):
        value = re.sub(r"\\(.)", r"\1", setting[1])
    else:
        return None
    paths = (p for p in value.split(":") if p.startswith("/") and p.endswith(_PNPM_HOISTED_SUFFIX))
    return next((path.removesuffix(_PNPM_HOISTED_SUFFIX) for path in paths), None)


def _quote_in_single_quotes(path: str, preceding: str) -> str:
    return quote_for_shell(path, "'" if preceding == ":" else preceding)


def _rebase_store_paths(text: str, directory: Location, rewriter: PathRewriter) -> str:
    """Adjust the relative paths from `directory` to pnpm's global store to the new depth."""
    final_directory = rewriter.get_final_path(directory)

    def rebase_path(match: re.Match[str]) -> str:
        path = os.path.normpath(f"{directory.relative_path}/{match[2]}")
        target = os.path.normpath(f"{rewriter.source}/{path}")
        if not path.startswith("../") or not os.path.exists(target):
            return match[0]
        path = os.path.relpath(rewriter.rewrite_path(target), final_directory)
        return match[1] + quote_for_shell(path, "'" if match[1].endswith("'") else '"')

    prefix = r"""(\$basedir\w*(?:"/'|/)|virtualStoreDir"?: ["']?)"""
    return re.sub(prefix + r"""(\.\./\.\./[^"'\n]*)""", rebase_path, text)
