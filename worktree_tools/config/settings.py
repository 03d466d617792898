"""The settings in effect, with their defaults."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple


class MergeStrategy(StrEnum):
    MERGE = "merge"
    SQUASH = "squash"
    REBASE = "rebase"


class DependencyMethod(StrEnum):
    COPY = "copy"
    INSTALL = "install"


class Workflow(StrEnum):
    FEATURE_BRANCHES = "feature-branches"
    CURRENT_BRANCH = "current-branch"
    PULL_REQUEST = "pull-request"


class Check(NamedTuple):
    """An entry of `merge.checks` or of `worktree.setup`."""

    command: str
    # If empty, a check runs for every merge, and a setup command once in each worktree.
    path_patterns: tuple[str, ...] = ()


class CustomDependency(NamedTuple):
    """A dependency directory of a tool that has no built-in support."""

    path: str
    input_patterns: tuple[str, ...]
    install_command: str


class Config(NamedTuple):
    """`schema.SETTINGS` maps each TOML key to its attribute here."""

    root_template: str = "../{project}-worktrees"
    branch_prefix: str = ""
    copy_patterns: tuple[str, ...] | None = None  # None means detection.
    link_patterns: tuple[str, ...] = ()
    env_templates: Mapping[str, str] = frozendict()
    shared_databases: tuple[str, ...] = ()  # The names of variables.
    setup_commands: tuple[Check, ...] = ()
    teardown_commands: tuple[str, ...] = ()
    spare_count: int | None = None  # None means that recent demand decides.
    spare_budget_bytes: int = 2 * 10**9
    worktree_method: DependencyMethod = DependencyMethod.COPY
    custom_dependencies: tuple[CustomDependency, ...] = ()
    target_branch: str | None = None
    checks: tuple[Check, ...] = ()
    merge_strategy: MergeStrategy = MergeStrategy.MERGE
    push_after_merge: bool = False
    timeout_seconds: float = 3600
    check_method: DependencyMethod = DependencyMethod.INSTALL
    check_cache_paths: tuple[str, ...] = ()
    allow_dirty_target: bool = False
    auto_cleanup: bool = True
    keep_patterns: tuple[str, ...] = (
        *("main", "master", "develop", "staging", "production"),
        "release/*",
    )
    workflow: Workflow = Workflow.FEATURE_BRANCHES
    allow_inplace_write: bool = False
    confine_agents: bool = True
    read_only_commands: tuple[str, ...] = ()
    # Keys, such as "merge.checks", whose value in the project's file is not the approved one.
    unapproved_keys: frozenset[str] = frozenset()
    has_approval: bool = False  # Whether any version of the project's file has been approved.
