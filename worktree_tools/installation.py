"""Installing and uninstalling everything that connects a repository to git and to agents."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from worktree_tools.agents.settings import install_agent_hooks, uninstall_agent_hooks
from worktree_tools.config.layers import combine_layers
from worktree_tools.config.schema import ConfigLayer
from worktree_tools.config.settings import Config
from worktree_tools.errors import WttError
from worktree_tools.git_hooks.installer import (
    install_hooks,
    uninstall_hooks,
    verify_gate_blocks_fast_forward,
    verify_hooks_run,
)
from worktree_tools.git_hooks.pre_commit import list_configured_ids
from worktree_tools.git_hooks.repair import HookInstallation, InstallationKind
from worktree_tools.provision.prebuilt.spares import remove_all_spares, request_spares
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.merge.check_worktree import remove_check_worktree
lazy from worktree_tools.provision.check_setup import delete_discarded_installs
lazy from worktree_tools.provision.files.links import remove_unused_link_excludes
lazy from worktree_tools.snapshots.store import migrate_stores
lazy from worktree_tools.trash.retention import measure_trash_size


class InstallResult(NamedTuple):
    hook_installation: HookInstallation
    approved_layer: ConfigLayer
    had_unapproved_keys: bool
    agent_settings_paths: dict[str, Path]


class UninstallResult(NamedTuple):
    had_git_hooks: bool
    agent_settings_paths: list[Path]
    has_pre_commit_ids: bool
    has_trash: bool


def install_all(snapshot: RepositorySnapshot, agent_names: Sequence[str]) -> InstallResult:
    """Approve the config, install the git and agent hooks, and verify that git runs them."""
    # An invalid config or agent settings file fails here, before anything else has changed.
    had_unapproved_keys = bool(snapshot.config.unapproved_keys)
    settings_paths = {name: install_agent_hooks(snapshot, name) for name in agent_names}
    approved_layer = snapshot.approve_config()
    snapshot = snapshot.reload()
    installation = install_hooks(snapshot, InstallationKind.DIRECT)
    verify_hooks_run(snapshot.repository, snapshot.source_git, installation)
    verify_gate_blocks_fast_forward(snapshot.repository)
    migrate_stores(snapshot.common_directory)
    request_spares(snapshot)
    return InstallResult(installation, approved_layer, had_unapproved_keys, settings_paths)


def uninstall_all(snapshot: RepositorySnapshot) -> UninstallResult:
    """Remove the git and agent hooks, the check worktree and the spares."""
    snapshot = snapshot.reload(_read_config_leniently(snapshot))
    had_git_hooks = uninstall_hooks(snapshot)
    remove_check_worktree(snapshot)
    has_checkout = snapshot.source or snapshot.work_tree
    settings_paths = uninstall_agent_hooks(snapshot) if has_checkout else []
    remove_unused_link_excludes(snapshot)
    delete_discarded_installs(snapshot)
    remove_all_spares(snapshot)
    has_ids = bool(list_configured_ids(snapshot.source_directory))
    return UninstallResult(had_git_hooks, settings_paths, has_ids, measure_trash_size(snapshot) > 0)


def _read_config_leniently(snapshot: RepositorySnapshot) -> Config:
    """Return the config. If a file is invalid, use the approved `worktree.root` or the default."""
    try:
        return snapshot.config
    except WttError:
        try:
            return combine_layers({}, snapshot.paths)
        except WttError:
            return Config()
