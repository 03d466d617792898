"""Which checks apply to a tree, and which of them it has passed under the present conditions."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from worktree_tools.config.settings import Check
from worktree_tools.databases.isolation import restore_source_names
from worktree_tools.ecosystems.environment import PATH_LIST_VARIABLES
from worktree_tools.git.diff import diff_trees
from worktree_tools.git.runner import Git
from worktree_tools.hashing import hash_values
from worktree_tools.merge.results import CHECK_FAILURE_CODEC, CheckFailure
from worktree_tools.provision.environment import build_caller_environment
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.cache import ResultCache
from worktree_tools.storage.records import NUMBER, STRING, define_record, define_sequence
lazy from worktree_tools.ecosystems.toolchain import identify_program
lazy from worktree_tools.provision.check_setup import compute_provisioning_key

# Callers that arrive one after another share one run on a failing target. Its failure may be
# intermittent, so the record expires soon.
_TARGET_FAILURE_EXPIRY_SECONDS = 300
# Every variable counts unless it is listed here, so an unknown one costs time but never a pass.
_IGNORED_NAMES = frozenset(
    (
        # Terminals and login sessions.
        *("TERM", "COLORTERM", "COLORFGBG", "COLUMNS", "LINES", "TERMCAP", "TTY", "GPG_TTY"),
        *("WINDOW", "WINDOWID", "WINDOWPATH", "STY", "TMUX", "VTE_VERSION", "SECURITYSESSIONID"),
        *("SSH_TTY", "SSH_CLIENT", "SSH_CONNECTION", "SSH_AUTH_SOCK", "SSH_AGENT_PID"),
        *("XDG_VTNR", "XDG_SEAT", "XDG_ACTIVATION_TOKEN", "DESKTOP_STARTUP_ID", "SESSION_MANAGER"),
        *("INVOCATION_ID", "JOURNAL_STREAM", "SYSTEMD_EXEC_PID", "WSL_INTEROP", "WT_SESSION"),
        *("WT_PROFILE_ID", "LaunchInstanceID", "__CFBundleIdentifier", "NVIM", "INSIDE_EMACS"),
        *("TERM_SESSION_ID", "TERM_FEATURES", "TERMINAL_EMULATOR"),
        # Shells and prompts.
        *("_", "PWD", "OLDPWD", "SHLVL", "PS1", "PS2", "PS4", "PROMPT", "PROMPT_COMMAND"),
        *("RPROMPT", "HISTFILE", "HISTSIZE", "HISTCONTROL", "LS_COLORS", "LSCOLORS", "LESS"),
        *("PAGER", "GH_PAGER", "EDITOR", "VISUAL", "VIRTUAL_ENV_PROMPT", "CONDA_PROMPT_MODIFIER"),
        *("FNM_MULTISHELL_PATH", "SHELL_SESSION_ID", "SHELL_PID"),
        # Git.
        *("GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "GIT_PAGER", "GIT_EXEC_PATH", "GIT_ASKPASS"),
        *("GIT_TERMINAL_PROMPT", "GIT_OPTIONAL_LOCKS", "GIT_MERGE_AUTOEDIT", "GIT_PAGER_IN_USE"),
        # Agents.
        *("CLAUDECODE", "CLAUDE_PID", "CLAUDE_PROJECT_DIR", "CLAUDE_ENV_FILE", "CLAUDE_SESSION_ID"),
        *("CODEX_THREAD_ID", "CODEX_SESSION_ID", "CODEX_SANDBOX", "CODEX_CI", "GEMINI_SESSION_ID"),
        *("GEMINI_PROJECT_DIR", "GEMINI_CWD", "CURSOR_AGENT", "CURSOR_CLI", "CURSOR_TRACE_ID"),
        *("CURSOR_CONVERSATION_ID", "CURSOR_PROJECT_DIR", "AI_AGENT"),
        # Our own.
        *("WTT_PATH", "WTT_BRANCH", "WTT_SOURCE", "WTT_SLUG", "WTT_PORT", "WTT_BASE", "WTT_DEBUG"),
        *("WTT_SESSION", "WTT_FEEDBACK", "WTT_PREVIOUS_DIRECTORY"),
    )
)
# A prefix is listed only if no application would use it for a variable of its own.
_IGNORED_PREFIXES = (
    *("TERM_PROGRAM", "LC_TERMINAL", "TERMINATOR_", "TMUX_", "ZELLIJ", "ITERM_", "KITTY_"),
    *("WEZTERM_", "ALACRITTY_", "GHOSTTY_", "KONSOLE_", "GNOME_TERMINAL_", "TILIX_"),
    *("WARP_SESSION", "WARP_TERMINAL", "WARP_FOCUS", "VSCODE_", "XPC_", "XDG_SESSION_"),
    *("STARSHIP_", "ATUIN_", "POSH_", "P9K_", "_P9K_", "MCFLY_", "DIRENV_", "__MISE_"),
    *("_OLD_VIRTUAL_", "GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_TRACE", "CLAUDE_CODE_"),
    *("CODEX_MANAGED_", "GEMINI_CLI", "WTT_COMMAND_"),
)
# Codex adds a directory of helper programs to PATH for each session.
_CODEX_SESSION_DIRECTORY = "/tmp/arg0/"
# Checks commonly start these through a script, so that no command names them.
_TOOLCHAIN_PROGRAMS = (
    *("node", "npm", "pnpm", "yarn", "bun", "deno", "python", "python3", "uv", "cargo", "rustc"),
    *("go", "java", "ruby", "php", "cc", "c++", "make"),
)


class PassRecord(NamedTuple):
    base_commit: str  # The value of WTT_BASE, by which a check may have selected its tests.
    commands: Sequence[str]
    merged_commits: Sequence[str]  # A check may have read their history.


class _TargetFailure(NamedTuple):
    time: float
    failure: CheckFailure


_PASS_CODEC = define_record(
    PassRecord,
    base_commit=("base", STRING),
    commands=("commands", define_sequence(STRING)),
    merged_commits=("merged", define_sequence(STRING)),
)
_TARGET_FAILURE_CODEC = define_record(
    _TargetFailure, time=("time", NUMBER), failure=("failure", CHECK_FAILURE_CODEC)
)


def select_check_commands(snapshot: RepositorySnapshot, base_commit: str, tree: str) -> list[str]:
    """Return the checks that apply to the change from `base_commit` to `tree`."""
    return [
        check.command
        for check in snapshot.config.checks
        if not check.path_patterns
        or _has_matching_path(check, _list_changed_paths(snapshot.git, base_commit, tree))
    ]


def has_pass(snapshot: RepositorySnapshot, tree: str, expected: PassRecord) -> bool:
    """Return whether `tree` has passed the commands of `expected`, with the same history."""
    record = find_pass(snapshot, tree)
    return bool(
        record
        and record.base_commit == expected.base_commit
        and sorted(record.merged_commits) == sorted(expected.merged_commits)
        and set(expected.commands) <= set(record.commands)
    )


def find_pass(snapshot: RepositorySnapshot, tree: str) -> PassRecord | None:
    return ResultCache(snapshot.database, "passes", _PASS_CODEC).get(_compute_key(snapshot, tree))


def record_pass(snapshot: RepositorySnapshot, tree: str, record: PassRecord) -> None:
    ResultCache(snapshot.database, "passes", _PASS_CODEC).put(_compute_key(snapshot, tree), record)


def find_target_failure(
    snapshot: RepositorySnapshot, commit: str, commands: Sequence[str]
) -> CheckFailure | None:
    cache = ResultCache(snapshot.database, "target-failures", _TARGET_FAILURE_CODEC)
    record = cache.get(_compute_key(snapshot, commit, commands))
    is_recent = record and 0 <= time.time() - record.time < _TARGET_FAILURE_EXPIRY_SECONDS
    return record.failure if record and is_recent else None


def record_target_failure(
    snapshot: RepositorySnapshot, commit: str, commands: Sequence[str], failure: CheckFailure
) -> None:
    cache = ResultCache(snapshot.database, "target-failures", _TARGET_FAILURE_CODEC)
    cache.put(_compute_key(snapshot, commit, commands), _TargetFailure(time.time(), failure))


def compute_environment_key(snapshot: RepositorySnapshot) -> str:
    return hash_values(_read_relevant_environment(snapshot))


def _compute_key(snapshot: RepositorySnapshot, *values: object) -> str:
    return hash_values(*values, _compute_conditions_key(snapshot))


# The cache also makes a pass be recorded under the conditions from before its run.
@lru_cache(maxsize=1)
def _compute_conditions_key(snapshot: RepositorySnapshot) -> str:
    """Return a digest of everything outside the tree that the result of a check depends on."""
    config, environment = snapshot.config, _read_relevant_environment(snapshot)
    return hash_values(
        (config.checks, config.setup_commands, config.check_cache_paths),
        environment,
        _identify_toolchain(snapshot, environment.get("PATH", os.defpath)),
        compute_provisioning_key(snapshot, build_caller_environment()),
    )


def _identify_toolchain(snapshot: RepositorySnapshot, search_path: str) -> list[object]:
    """Identify the programs outside the worktrees that the commands can start."""
    config = snapshot.config
    commands = " ".join(entry.command for entry in (*config.setup_commands, *config.checks))
    names = sorted({*_TOOLCHAIN_PROGRAMS, *re.findall(r"[\w./+-]+", commands)})
    directories = list(filter(os.path.isabs, search_path.split(os.pathsep)))
    environment = build_caller_environment() | {"PATH": os.pathsep.join(directories)}
    identities: list[object] = [
        identify_program(name, environment, snapshot.source_directory)
        for name in names
        if "/" not in name or (os.path.isabs(name) and os.access(name, os.X_OK))
    ]
    # Installing, upgrading or removing any other program or package changes a directory's mtime.
    for directory in map(Path, directories):
        for path in (directory, *sorted(directory.parent.glob("lib/python*/site-packages"))):
            with suppress(OSError):
                identities.append(path.stat().st_mtime_ns)
    return identities


@lru_cache(maxsize=64)
def _list_changed_paths(git: Git, base_commit: str, tree: str) -> list[PurePosixPath]:
    return [PurePosixPath(change.path) for change in diff_trees(git, base_commit, tree)]


def _has_matching_path(check: Check, paths: Sequence[PurePosixPath]) -> bool:
    """Return whether a pattern matches one of `paths`, or a directory that contains one."""
    patterns = [f"{p.strip('/')}{suffix}" for p in check.path_patterns for suffix in ("", "/**")]
    return any(path.full_match(pattern) for path in paths for pattern in patterns)


def _read_relevant_environment(snapshot: RepositorySnapshot) -> dict[str, str]:
    """Return the relevant variables, sorted, with paths into any worktree made relative to it."""
    # A check gets a fresh copy of the original, whichever worktree's database the caller names.
    caller_environment = restore_source_names(snapshot, build_caller_environment())
    environment = {
        name: value
        for name, value in sorted(caller_environment.items())
        # The check worktree has its own values for `worktree.env`.
        if not _is_ignored(name) and name not in snapshot.config.env_templates
    }
    for name in environment.keys() & PATH_LIST_VARIABLES:
        entries = environment[name].split(os.pathsep)
        if name == "PATH":
            entries = [e for e in entries if not _is_session_directory(e, caller_environment)]
        normalized = (_normalize_path(snapshot, entry) for entry in entries)
        environment[name] = os.pathsep.join(dict.fromkeys(normalized))
    return environment


def _is_ignored(name: str) -> bool:
    return name in _IGNORED_NAMES or name.startswith(_IGNORED_PREFIXES)


def _is_session_directory(entry: str, environment: Mapping[str, str]) -> bool:
    """Return whether git or an agent put `entry` on PATH for its own programs."""
    is_codex_directory = _CODEX_SESSION_DIRECTORY in entry and "codex" in entry
    return is_codex_directory or entry == environment.get("GIT_EXEC_PATH")


def _normalize_path(snapshot: RepositorySnapshot, entry: str) -> str:
    if not os.path.isabs(entry):
        return entry
    resolved = Path(os.path.realpath(entry))  # A version manager has a symlink for each shell.
    for path in (Path(os.path.normpath(entry)), resolved):
        owners = [tree.path for tree in snapshot.worktrees if path.is_relative_to(tree.path)]
        if owners:
            return f"$WTT_PATH/{path.relative_to(max(owners))}"
    return str(resolved)
