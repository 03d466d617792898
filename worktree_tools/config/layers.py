"""Combining the user's, the project's and the local layer, subject to approval."""

from contextlib import suppress
from typing import Any, NamedTuple

from worktree_tools.config.schema import SETTINGS, ConfigLayer, read_layer
from worktree_tools.config.settings import Config
from worktree_tools.storage.paths import RepositoryPaths, get_user_config_path
from worktree_tools.storage.records import (
    ANY_JSON,
    BOOLEAN,
    RecordFormat,
    define_mapping,
    define_record,
    load_record,
    require_type,
    save_record,
)

# Keys that determine what the merge checks test. An unapproved change to one refuses merges.
GATE_KEYS = (
    *("merge.checks", "merge.target", "merge.dependencies", "merge.cache"),
    *("merge.allow_dirty_target", "worktree.setup", "worktree.dependencies"),
    *("worktree.copy", "worktree.link", "worktree.env", "worktree.shared_databases"),
)
_APPROVAL_KEYS = (
    *GATE_KEYS,
    *("worktree.root", "worktree.teardown", "merge.push"),
    *("policy.confine_agents", "policy.read_only_commands"),
)
# These apply to task worktrees without approval, because they run no command.
_IMMEDIATE_KEYS = ("worktree.copy", "worktree.env")
# These keep their approved value until a change is approved. A default would lose track of the
# trash, or move the gate to another branch.
_STICKY_KEYS = ("worktree.root", "merge.target")
_FORMAT_1_KEYS = (
    *("worktree.root", "worktree.link", "worktree.setup", "worktree.teardown"),
    *("merge.checks", "merge.push"),
)


class _Approval(NamedTuple):
    values: ConfigLayer
    is_format_1: bool = False


def _migrate_approval(document: object, version: int) -> object:
    values = require_type(document, dict)
    names = {key: key.partition(".")[2] for key in _FORMAT_1_KEYS}
    return {"values": {k: values[name] for k, name in names.items() if name in values}, "v1": True}


_APPROVAL_FORMAT = RecordFormat(
    define_record(
        _Approval, values=("values", define_mapping(ANY_JSON)), is_format_1=("v1", BOOLEAN)
    ),
    version=2,
    migrate=_migrate_approval,
)


def combine_layers(project_layer: ConfigLayer | None, paths: RepositoryPaths) -> Config:
    """Return the settings in effect. `project_layer` is None if it has not been located yet."""
    user_layer, local_layer = read_layer(get_user_config_path()), read_layer(paths.local_config)
    if project_layer is None:
        return _build_config(user_layer | local_layer)
    approval = _load_approval(project_layer, paths)
    approved_layer = approval or {}
    current, approved = (_build_config(user_layer | x) for x in (project_layer, approved_layer))
    unapproved_keys = {
        key
        for key in _APPROVAL_KEYS
        if key not in local_layer
        and getattr(current, SETTINGS[key][0]) != getattr(approved, SETTINGS[key][0])
    }
    if approval is None and not approved.checks and not local_layer.get("merge.checks"):
        unapproved_keys.discard("merge.target")  # There is no gate yet that it could move.
    trusted_layer = {
        key: value
        for key, value in project_layer.items()
        if key not in unapproved_keys or key in _IMMEDIATE_KEYS
    }
    for key in unapproved_keys.intersection(_STICKY_KEYS, approved_layer):
        trusted_layer[key] = approved_layer[key]
    config = _build_config(user_layer | trusted_layer | local_layer)
    if not config.checks and "merge.checks" not in unapproved_keys:
        unapproved_keys.difference_update(_IMMEDIATE_KEYS)
    return config._replace(
        unapproved_keys=frozenset(unapproved_keys), has_approval=approval is not None
    )


def approve_layer(project_layer: ConfigLayer, paths: RepositoryPaths) -> ConfigLayer:
    """Approve `project_layer` as it is now, and return the values that needed approval."""
    values = {key: value for key, value in project_layer.items() if key in _APPROVAL_KEYS}
    save_record(_APPROVAL_FORMAT, paths.approval, _Approval(values))
    return values


def _load_approval(project_layer: ConfigLayer, paths: RepositoryPaths) -> ConfigLayer | None:
    approval = load_record(_APPROVAL_FORMAT, paths.approval)
    if approval is None or not approval.is_format_1:
        return approval and approval.values
    # Format 1 applied these keys without approval, so their present values count as approved.
    adopted_keys = project_layer.keys() & {"merge.target", *_IMMEDIATE_KEYS}
    values = approval.values | {key: project_layer[key] for key in adopted_keys}
    with suppress(OSError):
        approve_layer(values, paths)
    return values


def _build_config(layer: ConfigLayer) -> Config:
    attributes: dict[str, Any] = {
        attribute: value_type.convert(layer[key])
        for key, (attribute, value_type) in SETTINGS.items()
        if key in layer
    }
    return Config(**attributes)
