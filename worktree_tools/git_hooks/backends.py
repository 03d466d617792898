"""Making every version of git run our shims, without disabling another hook.

A shim is sourced from a line in each hook file. Where the hooks directory is shared, tracked or
regenerated, `core.hooksPath` points at hooks of ours that forward to it.

Our git settings are in a file that the repository's config includes. The include comes last, so
the settings still apply after husky sets `core.hooksPath` again.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from worktree_tools.fs import path_exists, read_bytes_if_exists, write_atomically
from worktree_tools.git.config import set_config_include
from worktree_tools.git.hooks import find_hook_manager_roots, get_user_hooks_path
from worktree_tools.git.runner import Git
from worktree_tools.git_hooks import hook_files
from worktree_tools.git_hooks.events import GitHook
from worktree_tools.repository import Repository
from worktree_tools.storage.paths import FORWARDING_HOOKS_PATH, HOOKS_INCLUDE_PATH, RepositoryPaths

# pre-commit and lefthook install correctly only while `core.hooksPath` is unset.
_DEFAULT_DIRECTORY_MANAGER_FILES = (
    *(".pre-commit-config.yaml", "lefthook.yml", ".lefthook.yml", "lefthook.yaml"),
    "lefthook.toml",
)
# These managers disable all of our hook files at once, so that no shim runs to detect it: husky
# sets `core.hooksPath`, and simple-git-hooks deletes every hook that it does not know.
_DISABLING_MANAGER_DIRECTORIES = (".husky", "node_modules/simple-git-hooks")
_DISABLING_MANAGER_PATTERN = '"husky|simple-git-hooks|core.hooksPath'
_MAX_TRIGGER_COUNT = 8  # Every git command tries to open a file for each.
_ALWAYS_FORWARDED_HOOKS = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg
    commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-receive update
    post-receive post-update pre-auto-gc post-rewrite sendemail-validate p4-changelist
    p4-prepare-changelist p4-post-changelist p4-pre-submit
"""
# Git runs the first two very often, and the mere existence of the others changes its behavior.
_HOOKS_FORWARDED_IF_PRESENT = (
    *(GitHook.REFERENCE_TRANSACTION, GitHook.POST_INDEX_CHANGE),
    *("push-to-checkout", "proc-receive"),
)
# Git 2.54 and later run a hook that is declared in the config whatever `core.hooksPath` is. This
# one restores our hooks after the user has set that key. An earlier git ignores it.
_REPAIR_COMMAND = (
    '[ "${WTT_SKIP:-0}${WTT_PROBE-}" = 0 ] || exit 0; '
    'wtt_hooks=${GIT_DIR:-.git}; [ ! -f "$wtt_hooks/commondir" ] || wtt_hooks=$wtt_hooks/../..; '
    "wtt_config=$wtt_hooks/config; wtt_hooks=$wtt_hooks/worktree-tools/hooks; "
    'for wtt_file in "$wtt_config" ~/.gitconfig; do '
    '[ "$wtt_file" -nt "$wtt_hooks/settings.sh" ] && [ -f "$wtt_hooks/common.sh" ] && '
    'grep -qi hookspath "$wtt_file" && . "$wtt_hooks/common.sh" && wtt_run_program hook refresh; '
    "done; exit 0"
)


class UserHookSetup:
    """The user's hook directories and hook managers, which decide how ours are installed."""

    def __init__(self, repository: Repository, source_git: Git) -> None:
        self.repository = repository
        self.source_git = source_git
        self.source_directory = source = source_git.directory
        self.default_directory = repository.common_directory / "hooks"
        self.has_default_layout = repository.common_directory == source / ".git"
        self.manager_files = [source / name for name in _DEFAULT_DIRECTORY_MANAGER_FILES]

    @cached_property
    def hooks_path(self) -> str | None:
        return get_user_hooks_path(self.source_git)

    @cached_property
    def worktree_hooks_paths(self) -> dict[Path, str]:
        """The `core.hooksPath` in each worktree's own config file, unless it disables hooks."""
        values = {
            config_file: get_user_hooks_path(self.repository.git, config_file)
            for config_file in list_worktree_config_files(self.repository)
            if b"hookspath" in config_file.read_bytes().lower()
        }
        return {file: value for file, value in values.items() if value and value != os.devnull}

    @property
    def hook_directories(self) -> list[Path]:
        paths = (self.hooks_path or self.default_directory, *self.worktree_hooks_paths.values())
        return [self.source_directory / path for path in paths]

    @property
    def needs_default_directory(self) -> bool:
        return any(map(Path.exists, self.manager_files))

    @cached_property
    def manager_roots(self) -> list[Path]:
        return find_hook_manager_roots(self.source_git, _DISABLING_MANAGER_PATTERN)

    @property
    def has_disabling_manager(self) -> bool:
        paths = (self.source_directory / name for name in _DISABLING_MANAGER_DIRECTORIES)
        return any(map(Path.exists, paths)) or bool(self.manager_roots)

    def list_forwarding_triggers(self) -> list[Path]:
        """Return the absent relative directories whose creation must start forwarding."""
        if self.hooks_path is not None or not self.has_default_layout:
            return []
        directories = list(map(Path, _DISABLING_MANAGER_DIRECTORIES))
        if self.needs_default_directory:  # Forward only after husky has taken the hooks over.
            directories = [root / ".husky/_" for root in self.manager_roots[:_MAX_TRIGGER_COUNT]]
        return [path for path in directories if not (self.source_directory / path).exists()]

    @property
    def needs_forwarding(self) -> bool:
        return self.hooks_path != os.devnull and bool(
            self.hooks_path
            or self.worktree_hooks_paths
            or self.default_directory.is_symlink()
            or (not self.needs_default_directory and self.has_disabling_manager)
        )


def list_worktree_config_files(repository: Repository) -> list[Path]:
    patterns = ("config.worktree", "worktrees/*/config.worktree")
    return [file for pattern in patterns for file in repository.common_directory.glob(pattern)]


def install_hook_files(setup: UserHookSetup, hooks: Collection[GitHook]) -> list[Path]:
    """Make git run the shims of `hooks` only. Return the paths whose change can undo that."""
    paths, directory = setup.repository.paths, setup.default_directory
    git_config = f'[hook "worktree-tools-repair"]\n\tevent = {GitHook.POST_INDEX_CHANGE}\n'
    git_config += f"\tcommand = {_quote_config(_REPAIR_COMMAND)}\n"
    triggers = []
    if setup.needs_forwarding:
        git_config += _format_include(_write_forwarder(setup, hooks))
        _include_git_config(setup.repository, git_config, setup.worktree_hooks_paths)
        _set_shim_lines(paths, directory, ())
        directory = paths.forwarding_hooks_directory
    else:
        _set_shim_lines(paths, directory, () if directory.is_symlink() else hooks)
        if triggers := setup.list_forwarding_triggers():
            name = _write_forwarder(setup, hooks)
        # Git ignores an include that it cannot open. Each of these paths leads through a trigger
        # directory, so forwarding starts as soon as that directory exists.
        for trigger in triggers:
            source = f"../../../{trigger}{'/..' * len(trigger.parts)}"
            git_config += _format_include(f"{source}/.git/worktree-tools/hooks/{name}")
        _include_git_config(setup.repository, git_config)
    return [
        directory,
        *(directory / hook for hook in hooks),
        *setup.hook_directories,
        *setup.manager_files,
        *(setup.source_directory / trigger for trigger in triggers),
    ]


def uninstall_hook_files(repository: Repository) -> None:
    paths = repository.paths
    _include_git_config(repository, "")
    _set_shim_lines(paths, repository.common_directory / "hooks", ())
    for hook_path in paths.forwarding_hooks_directory.glob("*"):
        if hook_files.read_generated_body(hook_path) is not None:
            hook_path.unlink()
    with suppress(OSError):  # Another tool may have installed a hook in this directory.
        paths.forwarding_hooks_directory.rmdir()


def write_if_changed(path: Path, data: bytes) -> None:
    if read_bytes_if_exists(path) != data:
        write_atomically(path, data)


def _set_shim_lines(paths: RepositoryPaths, directory: Path, hooks: Collection[GitHook]) -> None:
    for hook in GitHook:
        if hook in hooks:
            hook_files.add_shim_line(directory / hook, paths.hooks_directory)
        else:
            hook_files.remove_shim_line(directory / hook)


def _write_forwarder(setup: UserHookSetup, hooks: Collection[GitHook]) -> str:
    """Write hooks that run our shims and then the user's hooks.

    Return the name of the git config file that points `core.hooksPath` at them.
    """
    paths = setup.repository.paths
    directory = paths.forwarding_hooks_directory
    call = hook_files.format_shim_call(directory, paths.hooks_directory, "forward.sh")
    names = _ALWAYS_FORWARDED_HOOKS.split() + [
        name
        for name in _HOOKS_FORWARDED_IF_PRESENT
        if any((path / name).exists() for path in setup.hook_directories)
    ]
    for path in (directory / name for name in names):
        if not path_exists(path) or hook_files.read_generated_body(path) == b"":
            script = hook_files.build_hook_script(f"wtt_event={path.name}; {call}\n")
            write_atomically(path, script, 0o755)
    _set_shim_lines(paths, directory, hooks)
    # Linked worktrees need the absolute path. It is included by an absolute path too, so after a
    # move of the repository the relative one applies in the main checkout, whose next hook
    # refreshes both. Claude Code creates no worktree in a repository that uses `includeIf`.
    absolute_config = paths.hooks_directory / "git-config-absolute"
    write_if_changed(absolute_config, os.fsencode(_format_hooks_path(str(directory))))
    text = _format_hooks_path(f".git/{FORWARDING_HOOKS_PATH}") if setup.has_default_layout else ""
    text += _format_include(str(absolute_config))
    write_if_changed(paths.hooks_directory / "git-config-forwarding", os.fsencode(text))
    return "git-config-forwarding"


def _include_git_config(
    repository: Repository, text: str, worktree_config_files: Collection[Path] = ()
) -> None:
    git, common_config = repository.git, repository.common_directory / "config"
    write_if_changed(repository.paths.hooks_include, os.fsencode(text))
    set_config_include(git, common_config, HOOKS_INCLUDE_PATH, enabled=bool(text))
    for file in list_worktree_config_files(repository):
        # Git copies this file into new worktrees, whose git directory is two levels deeper.
        for include_path in (HOOKS_INCLUDE_PATH, f"../../{HOOKS_INCLUDE_PATH}"):
            set_config_include(git, file, include_path, enabled=file in worktree_config_files)


def _format_hooks_path(path: str) -> str:
    return f"[core]\n\thooksPath = {_quote_config(path)}\n"


def _format_include(path: str) -> str:
    return f"[include]\n\tpath = {_quote_config(path)}\n"


def _quote_config(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'
