"""Installing, refreshing and uninstalling the git hooks."""

import os
import shutil
from pathlib import Path

from worktree_tools.config.settings import Config
from worktree_tools.errors import WttError
from worktree_tools.fs import acquire_lock, read_ctime_ns
from worktree_tools.git.hooks import supports_config_hooks
from worktree_tools.git_hooks.backends import select_backend, uninstall_backends
from worktree_tools.git_hooks.pre_commit import redirect_pre_commit_scripts
from worktree_tools.git_hooks.record import (
    HookInstallation,
    InstallationKind,
    load_installation,
    save_installation,
)
from worktree_tools.git_hooks.shims import copy_shims, write_shim_settings
from worktree_tools.git_hooks.user_setup import UserHookSetup, list_worktree_config_files
from worktree_tools.merge.gate_scope import has_merge_checks
from worktree_tools.provision.dependencies.projects import list_install_input_pathspecs
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME, Lock, get_user_config_path


def install_hooks(snapshot: RepositorySnapshot, kind: InstallationKind) -> HookInstallation:
    """Install hooks that run this copy of the program."""
    with acquire_lock(snapshot.paths.get_lock(Lock.HOOKS)):
        previous = load_installation(snapshot.paths)
        # Hook files work with every git, so a user who also runs an older git keeps them.
        has_hook_files = previous is not None and not previous.uses_config_hooks
        uses_config_hooks = not has_hook_files and supports_config_hooks(snapshot.git)
        return _apply_installation(snapshot, HookInstallation(uses_config_hooks, kind))


def refresh_hooks(snapshot: RepositorySnapshot) -> None:
    """Adapt the hooks, if they are installed, to the config and to other hook managers."""
    if not load_installation(snapshot.paths):
        return
    with acquire_lock(snapshot.paths.get_lock(Lock.HOOKS)):
        if previous := load_installation(snapshot.paths):
            # The program that wrote a format 1 record, if it still exists, cannot run our shims.
            if not (previous.watched_ctimes and previous.is_program_present):
                previous = HookInstallation(
                    previous.uses_config_hooks, previous.kind, previous.gated_branch
                )
            _apply_installation(snapshot, previous)


def uninstall_hooks(snapshot: RepositorySnapshot) -> bool:
    """Restore the hook files and git's config. Return whether our hooks were installed."""
    with acquire_lock(snapshot.paths.get_lock(Lock.HOOKS)):
        was_installed = snapshot.paths.hooks_installation.exists()
        uninstall_backends(UserHookSetup(snapshot.repository, snapshot.git))
        shutil.rmtree(snapshot.paths.hooks_directory)
        return was_installed


def _apply_installation(
    snapshot: RepositorySnapshot, installation: HookInstallation
) -> HookInstallation:
    try:
        config, target = snapshot.config, snapshot.target
    except WttError:
        config, target = Config(), installation.gated_branch or "main"
    installation = installation._replace(
        gated_branch=target if has_merge_checks(snapshot) else None
    )
    paths, source = snapshot.paths, snapshot.source_directory
    user_setup = UserHookSetup(snapshot.repository, snapshot.source_git)
    watched_paths = [source / PROJECT_CONFIG_NAME, paths.local_config, get_user_config_path()]
    watched_paths += [user_setup.default_directory, installation.package_directory]
    if not installation.watched_ctimes:  # The shims need current settings as soon as they exist.
        write_shim_settings(paths, installation, source)
    copy_shims(paths.hooks_directory)
    try:
        backend = select_backend(user_setup, uses_config_hooks=installation.uses_config_hooks)
        watched_paths += backend.install(installation.hooks)
        redirect_pre_commit_scripts(snapshot)
    finally:  # Otherwise every later hook would repeat a failing refresh.
        watched_paths = list(dict.fromkeys(watched_paths))
        pathspecs = list_install_input_pathspecs(config)
        write_shim_settings(paths, installation, source, watched_paths, pathspecs)
        watched_paths += [paths.approval, *_list_git_config_files(snapshot)]
        watched_paths += [paths.hooks_directory / hook for hook in installation.hooks]
        if not snapshot.source_path:  # The target's worktree of a bare repository may be added.
            watched_paths.append(snapshot.common_directory / "worktrees")
        ctimes = {str(path): read_ctime_ns(path) for path in watched_paths}
        save_installation(paths, installation._replace(watched_ctimes=ctimes))
    return installation


def _list_git_config_files(snapshot: RepositorySnapshot) -> list[Path]:
    """Return the files that can set `core.hooksPath`, after which no shim runs to detect it."""
    return [
        snapshot.common_directory / "config",
        snapshot.common_directory / "config.worktree",
        *list_worktree_config_files(snapshot.repository),
        Path(os.environ.get("GIT_CONFIG_GLOBAL") or os.path.expanduser("~/.gitconfig")),
        get_user_config_path().parent.with_name("git") / "config",
    ]
