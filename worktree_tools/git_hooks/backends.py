"""The three ways to make git run our shims. None of them disables another hook.

Our git settings are in a file that the repository's config includes. The include comes last, so
the settings still apply after husky sets `core.hooksPath` again.
"""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from worktree_tools.fs import path_exists, write_atomically
from worktree_tools.git.config import read_config_boolean, set_config_include
from worktree_tools.git.hooks import (
    get_hook_path,
    get_user_hooks_path,
    list_config_hooks,
    run_config_hook,
    run_hook,
)
from worktree_tools.git.runner import Git
from worktree_tools.git_hooks import hook_files
from worktree_tools.git_hooks.events import GitHook
from worktree_tools.git_hooks.pre_commit import is_pre_commit_script
from worktree_tools.git_hooks.shims import write_if_changed
from worktree_tools.git_hooks.user_setup import UserHookSetup, list_worktree_config_files
from worktree_tools.storage.paths import FORWARDING_HOOKS_PATH, HOOKS_INCLUDE_PATH

_PROBE_RESPONSE = "wtt-reached"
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
# Git runs this hook about ten times for one switch, so it exits before it opens a file.
_SKIP_UNUSED_PHASES_COMMAND = (
    "case $1 in prepared|aborted) exit;; "
    'committed) [ -d "${GIT_DIR:-.git}/rebase-merge" ] || exit 0; esac; '
)
_LOCATE_SHIMS_COMMAND = (
    'wtt_hooks=${GIT_DIR:-.git}; [ ! -f "$wtt_hooks/commondir" ] || wtt_hooks=$wtt_hooks/../..; '
    '[ -d "$wtt_hooks" ] || wtt_hooks=$(git rev-parse --git-common-dir); '
    "wtt_hooks=$wtt_hooks/worktree-tools/hooks; "
)


class HookBackend(ABC):
    def __init__(self, user_setup: UserHookSetup) -> None:
        self._user_setup = user_setup
        self._repository = user_setup.repository
        self._paths = user_setup.repository.paths

    @abstractmethod
    def install(self, hooks: Collection[GitHook]) -> list[Path]:
        """Make git run the shims of `hooks` only. Return the paths whose change can undo that."""

    @abstractmethod
    def uninstall(self) -> None: ...

    @abstractmethod
    def verify(self, git: Git, hook: GitHook, probe_env: Mapping[str, str]) -> bool:
        """Return whether `git` reaches the shim of `hook`, without running any user's hook."""

    @abstractmethod
    def find_disabling_key(self, git: Git, hook: GitHook) -> str | None:
        """Return the git config key with which the user has disabled `hook`, if any."""

    def _include_git_config(self, text: str, worktree_config_files: Collection[Path] = ()) -> None:
        git, common_config = self._repository.git, self._repository.common_directory / "config"
        write_if_changed(self._paths.hooks_include, os.fsencode(text))
        set_config_include(git, common_config, HOOKS_INCLUDE_PATH, enabled=bool(text))
        for file in list_worktree_config_files(self._repository):
            # Git copies this file into new worktrees, whose git directory is two levels deeper.
            for include_path in (HOOKS_INCLUDE_PATH, f"../../{HOOKS_INCLUDE_PATH}"):
                set_config_include(git, file, include_path, enabled=file in worktree_config_files)


class ConfigHooks(HookBackend):
    """Declares the hooks in git's config, which git 2.54 and later support."""

    def install(self, hooks: Collection[GitHook]) -> list[Path]:
        text = ""
        for hook in hooks:
            command = _LOCATE_SHIMS_COMMAND + hook_files.format_source_command(hook)
            if hook is GitHook.REFERENCE_TRANSACTION:
                command = _SKIP_UNUSED_PHASES_COMMAND + command
            text += f'[hook "worktree-tools-{hook}"]\n\tevent = {hook}\n'
            text += f"\tcommand = {_quote_config(command)}\n"
        self._include_git_config(text)
        return []

    def uninstall(self) -> None:
        self._include_git_config("")

    def verify(self, git: Git, hook: GitHook, probe_env: Mapping[str, str]) -> bool:
        name = f"worktree-tools-{hook}"
        is_enabled = name in list_config_hooks(git, hook)
        return is_enabled and _PROBE_RESPONSE in run_config_hook(git, name, probe_env).stderr

    def find_disabling_key(self, git: Git, hook: GitHook) -> str | None:
        keys = (f"hook.worktree-tools-{hook}.enabled", f"hook.{hook}.enabled")
        return next((key for key in keys if read_config_boolean(git, key) is False), None)


class HookFiles(HookBackend):
    """Adds a line to each hook in the repository's default hooks directory."""

    def install(self, hooks: Collection[GitHook]) -> list[Path]:
        setup, git_config = self._user_setup, ""
        directory = setup.default_directory
        self._set_shim_lines(directory, () if directory.is_symlink() else hooks)
        has_default_layout = self._repository.common_directory == setup.source_directory / ".git"
        can_forward = has_default_layout and setup.hooks_path is None
        triggers = setup.list_forwarding_triggers() if can_forward else []
        if triggers:
            forwarder = HooksPathForwarder(setup)
            forwarder.write_forwarding_hooks(hooks)
            # Git ignores an include that it cannot open. Each of these paths leads through a
            # trigger directory, so forwarding starts as soon as that directory exists.
            for trigger in triggers:
                detour = f"../../../{trigger}{'/..' * len(trigger.parts)}"
                git_config += forwarder.build_git_config(f"{detour}/.git/worktree-tools/hooks/")
        self._include_git_config(git_config)
        trigger_paths = [setup.source_directory / trigger for trigger in triggers]
        return self._list_watched_paths(directory, hooks) + trigger_paths

    def uninstall(self) -> None:
        self._include_git_config("")
        self._set_shim_lines(self._user_setup.default_directory, ())

    def verify(self, git: Git, hook: GitHook, probe_env: Mapping[str, str]) -> bool:
        hook_path = get_hook_path(git, hook)
        if hook_files.has_shim_line(hook_path):
            return _PROBE_RESPONSE in run_hook(git, hook, probe_env).stderr
        legacy_path = Path(f"{hook_path}.legacy")  # pre-commit and prek run the file they replaced.
        return is_pre_commit_script(hook_path) and hook_files.has_shim_line(legacy_path)

    def find_disabling_key(self, git: Git, hook: GitHook) -> str | None:
        return "core.hooksPath" if get_user_hooks_path(git) == os.devnull else None

    def _set_shim_lines(self, directory: Path, hooks: Collection[GitHook]) -> None:
        for hook in GitHook:
            if hook in hooks:
                hook_files.add_shim_line(directory / hook, self._paths.hooks_directory)
            else:
                hook_files.remove_shim_line(directory / hook)

    def _list_watched_paths(self, directory: Path, hooks: Collection[GitHook]) -> list[Path]:
        setup = self._user_setup
        user_paths = [*setup.hook_directories, *setup.manager_files]
        return [directory, *(directory / hook for hook in hooks), *user_paths]


class HooksPathForwarder(HookFiles):
    """Points `core.hooksPath` at hooks that run our shims and then the user's hooks.

    The user's directory is shared, tracked or regenerated, so it is not edited.
    """

    def install(self, hooks: Collection[GitHook]) -> list[Path]:
        setup = self._user_setup
        self.write_forwarding_hooks(hooks)
        self._include_git_config(self.build_git_config(), setup.worktree_hooks_paths)
        self._set_shim_lines(setup.default_directory, ())
        return self._list_watched_paths(self._paths.forwarding_hooks_directory, hooks)

    def uninstall(self) -> None:
        self._include_git_config("")
        for hook_path in self._paths.forwarding_hooks_directory.glob("*"):
            if hook_files.read_generated_body(hook_path) is not None:
                hook_path.unlink()
        with suppress(OSError):  # Another tool may have installed a hook in this directory.
            self._paths.forwarding_hooks_directory.rmdir()

    def write_forwarding_hooks(self, hooks: Collection[GitHook]) -> None:
        directory = self._paths.forwarding_hooks_directory
        call = hook_files.format_shim_call(directory, self._paths.hooks_directory, "forward.sh")
        names = _ALWAYS_FORWARDED_HOOKS.split() + [
            name
            for name in _HOOKS_FORWARDED_IF_PRESENT
            if any((path / name).exists() for path in self._user_setup.hook_directories)
        ]
        for path in (directory / name for name in names):
            if not path_exists(path) or hook_files.read_generated_body(path) == b"":
                script = hook_files.build_hook_script(f"wtt_event={path.name}; {call}\n")
                write_atomically(path, script, 0o755)
        self._set_shim_lines(directory, hooks)

    def build_git_config(self, include_prefix: str = "") -> str:
        """Return the git config that activates forwarding, and write the files that it includes."""
        directory = self._paths.forwarding_hooks_directory
        # The absolute path applies only at the repository's current location. After a move the
        # relative path applies in the main checkout, whose next hook refreshes both.
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", str(self._repository.common_directory))
        git_config = ""
        for condition, name, hooks_path in (
            ("gitdir:**/.git", "git-config-relative", f".git/{FORWARDING_HOOKS_PATH}"),
            (f"gitdir:{pattern}", "git-config-absolute", str(directory)),
            (f"gitdir:{pattern}/worktrees/", "git-config-absolute", str(directory)),
        ):
            setting = f"[core]\n\thooksPath = {_quote_config(hooks_path)}\n"
            write_if_changed(self._paths.hooks_directory / name, os.fsencode(setting))
            git_config += f"[includeIf {_quote_config(condition)}]\n"
            git_config += f"\tpath = {_quote_config(include_prefix + name)}\n"
        return git_config


def select_backend(user_setup: UserHookSetup, *, uses_config_hooks: bool) -> HookBackend:
    if uses_config_hooks:
        return ConfigHooks(user_setup)
    return HooksPathForwarder(user_setup) if user_setup.needs_forwarding else HookFiles(user_setup)


def uninstall_backends(user_setup: UserHookSetup) -> None:
    for backend_type in (ConfigHooks, HookFiles, HooksPathForwarder):
        backend_type(user_setup).uninstall()


def _quote_config(text: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'
