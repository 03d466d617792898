"""Check out commits by force in a worktree that we own, without running the user's hooks."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
lazy import shutil

from worktree_tools.fs import path_exists
from worktree_tools.git.diff import RAW_DIFF_OPTIONS
from worktree_tools.git.hooks import DISABLED_HOOKS_ENV, build_disabled_hook_options
from worktree_tools.git.index import list_index_entries
from worktree_tools.git.runner import Git, GitResult, build_config_options, encode_fields
lazy from worktree_tools.git.submodules import SubmoduleUpdater

_MAX_PATH_ARGUMENT_COUNT = 200
# Each overrides a setting under which git would skip a changed file.
_FIXED_OPTIONS = build_config_options(
    *("core.sparseCheckout=false", "core.fsmonitor=false", "core.ignoreStat=false"),
    *("core.trustctime=true", "core.checkStat=default"),
)


class ForcedCheckout:
    """Operations on the worktree of `git`. Every git process gets the variables in `env`."""

    def __init__(self, git: Git, env: Mapping[str, str]) -> None:
        self._git, self._env = git, {**env, **DISABLED_HOOKS_ENV}
        self._options = [*_FIXED_OPTIONS, *build_disabled_hook_options(git)]

    def add_empty_worktree(self, path: Path, commit: str) -> None:
        self._run("worktree", "add", "--quiet", "--detach", "--no-checkout", "--", path, commit)

    def check_out_commit(self, commit: str, source: Path | None) -> None:
        """Make every tracked file equal to `commit`, whatever state the worktree is in.

        A submodule is populated unless the checkout `source` has it without content.
        """
        # A skip-worktree or assume-unchanged flag would leave its file unchanged.
        tags = {e.path: e.tag for e in list_index_entries(self._git) if e.tag != "H"}
        if set(tags.values()) == {"h"}:
            self._update_index(self._git, tags, "--no-assume-unchanged")
        elif tags:
            (self._git.git_directory / "index").unlink()
        self._run("checkout", "--quiet", "--force", "--no-recurse-submodules", "--detach", commit)
        if path_exists(self._git.directory / ".gitmodules"):
            self._check_out_submodules(source)

    def restore_paths(self, commit: str, paths: Sequence[str]) -> None:
        self._run("--literal-pathspecs", "checkout", "--quiet", commit, "--", *paths)

    def write_tree_with_paths(self, paths: Sequence[str]) -> str:
        """Stage the files `paths`, and return the tree of the index."""
        self._update_index(self._git, paths)
        return self._run("write-tree").text

    @contextmanager
    def copy_index(self) -> Iterator[Git]:
        """Yield a baseline for `diff_tracked_files` that no command in the worktree can change."""
        with self._git.temporary_index(self._git.git_directory / "index") as baseline:
            yield baseline

    def diff_tracked_files(self, baseline: Git) -> str:
        """Return the patch from `baseline` to the files, which is empty if they are equal."""
        return self._run("diff-files", "-p", "--ignore-submodules=untracked", git=baseline).text

    def accept_expected_changes(self, baseline: Git, hidden_paths: Collection[str]) -> None:
        """Hide `hidden_paths` from git, and update `baseline` for files with the committed bytes.

        npm makes a package's `bin` files executable, and git reports a file as modified if it
        was committed with line endings that its attributes now normalize.
        """
        fields = self._run("diff-files", *RAW_DIFF_OPTIONS, git=baseline).fields
        old_ids = {
            path: metadata.split()[2]
            for metadata, path in zip(fields[::2], fields[1::2], strict=True)
            if metadata.startswith(":100") and metadata.endswith("M")
        }
        for git in (self._git, baseline):
            self._update_index(git, old_ids.keys() & hidden_paths, "--assume-unchanged")
        for paths in itertools.batched(old_ids, _MAX_PATH_ARGUMENT_COUNT, strict=False):
            new_ids = self._run("hash-object", "--no-filters", "--", *paths).lines
            equal = (p for p, new_id in zip(paths, new_ids, strict=True) if new_id == old_ids[p])
            self._update_index(baseline, equal)

    def _update_index(self, git: Git, paths: Iterable[str], *options: str) -> None:
        if fields := encode_fields(paths):
            self._run("update-index", *options, "-z", "--stdin", git=git, stdin=fields)

    def _check_out_submodules(self, source: Path | None) -> None:
        updater = SubmoduleUpdater(is_forced=True, git_options=self._options, env=self._env)
        submodules = updater.update(self._git, source)
        populated_directories = {submodule.directory for submodule in submodules}
        for submodule in submodules:
            self._run("clean", "-ffdxq", git=submodule)
        for git in (self._git, *submodules):
            for entry in list_index_entries(git):
                directory = git.directory / entry.path if entry.is_submodule else None
                if directory and directory not in populated_directories:
                    shutil.rmtree(directory, ignore_errors=True)
                    directory.mkdir()

    def _run(
        self, *args: str | Path, git: Git | None = None, stdin: bytes | None = None
    ) -> GitResult:
        return (git or self._git).run(*self._options, *args, stdin=stdin, env=self._env)
