"""The name of every stored file, directory, ref and lock.

These names are part of the storage format: changing one requires a migration.
"""

import os
from enum import StrEnum
from pathlib import Path
lazy import zlib

from worktree_tools.fs import StrPath, create_ignored_directory

PROJECT_CONFIG_NAME = ".worktree-tools.toml"
CHECK_WORKTREE_NAME = "_merge-check"
PRIVATE_DIRECTORY_NAME = ".wtt"
STAGING_DIRECTORY_NAME = ".wtt-staging"
TOOL_CACHE_DIRECTORY_NAME = ".wtt-cache"
SQLITE_DIRECTORY_NAME = ".wtt-databases"
APPLY_DIRECTORY_PREFIX = ".wtt-apply-"
HOOKS_BACKUP_SUFFIX = ".before-wtt"
TRASH_ENTRY_NAME = "entry.json"
TRASH_GIT_DIRECTORY_NAME = "admin"
TRASH_FILES_NAME = "files"
TRASH_DELETED_ENTRY_NAME = "deleted.json"
TRASH_PRUNED_FILES_NAME = "pruned-files.json"
RESTORE_DIRECTORY_NAME = ".wtt-restore"
BACKUP_DIRECTORY_NAME = ".wtt-backup"
RESTORE_RECORD_NAME = "restore.json"

# Relative to the common git directory. Git's config stores both values.
HOOKS_INCLUDE_PATH = "worktree-tools/hooks/git-config"
FORWARDING_HOOKS_PATH = "worktree-tools/forward"

FETCH_REF_PREFIX = "refs/worktree-tools/fetching/"

# Where each agent reads its hooks, relative to a checkout.
AGENT_SETTINGS_PATHS = frozendict(
    claude=".claude/settings.local.json",
    codex=".codex/hooks.json",
    gemini=".gemini/settings.json",
    cursor=".cursor/hooks.json",
    copilot=".github/hooks/worktree-tools.json",
    opencode=".opencode/plugins/worktree-tools.js",
)


class Lock(StrEnum):
    """Repository-wide locks. A process that waits for several acquires them in this order."""

    TASK = "task"  # One for each running `wtt run`.
    PLAIN_MERGE = "plain-merge"
    QUEUE = "queue"
    WORKER_STARTED = "worker-started"
    WORKER = "worker"
    PURGE = "purge"
    CHECK = "check"
    TARGET_UPDATE = "landing"
    REMOVAL = "removal"  # One for each worktree.
    REBASE = "rebase"  # One for each worktree.
    APPLY = "apply"
    FOREGROUND = "foreground"
    SPARE_COMPARISON = "spare-comparison"  # One for each spare pool.
    WORKTREES = "worktrees"  # Guards adding and removing worktrees.
    HOOKS = "hooks"
    ALLOCATION = "identity"
    EXCLUDE = "exclude"
    DATABASE = "state"


class StatePaths:
    """The files that both a repository's and the user's state directory contain."""

    def __init__(self, state_directory: Path) -> None:
        self.state_directory = state_directory
        self.database = state_directory / "state.db"
        self.failure_log = state_directory / "failures.log"
        self.switch_spool = state_directory / "switches.spool"
        self.log_directory = state_directory / "logs"

    def get_lock(self, lock: Lock, key: str | None = None) -> Path:
        return self.state_directory / "locks" / (lock if key is None else f"{lock}-{key}")


class RepositoryPaths(StatePaths):
    """The files in the common git directory."""

    def __init__(self, common_directory: Path) -> None:
        state = common_directory / "worktree-tools"
        super().__init__(state)
        self.local_config = state / "config.toml"
        self.approval = state / "approved.json"
        self.commit_trust = state / "commit-trust"
        self.main_checkout_record = state / "main-checkout.json"
        self.agent_settings_record = state / "agent-settings.json"
        self.hooks_directory = state / "hooks"
        self.hooks_installation = state / "hooks/installed.json"
        self.hooks_settings = state / "hooks/settings.sh"
        self.hooks_include = common_directory / HOOKS_INCLUDE_PATH
        self.forwarding_hooks_directory = common_directory / FORWARDING_HOOKS_PATH
        self.database_copies = state / "databases"
        self.queue_directory = state / "queue"
        self.check_in_progress_marker = state / "checking"
        self.pending_target_update = state / "landing.json"
        self.target_update_log = state / "landing.log"
        self.plain_merge_record = state / "plain-merge.json"
        self.held_git_locks = state / "held-git-locks.json"
        self.worker_request = state / "work-wanted"
        self.spare_demand = state / "spares-wanted"
        self.creation_log = state / "spare-demand"
        self.trash_index = common_directory / "worktree-tools-trash"
        self.snapshot_directory = common_directory / "worktree-tools-snapshots"


class WorktreePaths:
    """The files about one worktree. They are in its git directory, so they move with it."""

    def __init__(self, git_directory: Path) -> None:
        self.metadata_directory = metadata = git_directory / "wtt"
        self.setup_lock = metadata / "lock"
        self.setup_record = metadata / "setup.json"
        self.lifecycle_marker = metadata / "has-lifecycle-scripts"  # Tested by a hook shim.
        self.allocation = metadata / "identity.json"
        self.database_owner = metadata / "databases.json"
        self.readiness_cache = metadata / "inspected.json"
        self.local_commits_record = metadata / "own-work.json"
        self.restore_record = metadata / "restored.json"
        self.answers_directory = metadata / "answers"
        self.teardown_marker = metadata / "teardown-due"
        self.check_record = metadata / "check.json"
        self.pull_request_head_record = metadata / "pull-request-head.json"
        self.checkpoint_key = metadata / "snapshot-key"  # Names a directory of snapshots.

    @property
    def written_files_record(self) -> Path:
        return self.metadata_directory / "written-files.json"

    def get_manifest(self, relative_path: str) -> Path:
        return self.metadata_directory / "manifests" / hash_path(relative_path)


class RootPaths:
    """The directories under `worktree.root`, which share the worktrees' file system."""

    def __init__(self, root: Path) -> None:
        self.check_worktree = root / CHECK_WORKTREE_NAME
        self.private_directory = private = root / PRIVATE_DIRECTORY_NAME
        self.trash_directory = private / "trash"
        self.spares_directory = private / "spares"
        self.discarded_installs_directory = private / "installs"  # Only ever deleted.
        self.parked_caches_directory = private / "parked-caches"

    def create_private_subdirectory(self, directory: Path) -> Path:
        """Create `directory`, below a parent that only this user can read and git ignores."""
        create_ignored_directory(self.private_directory)
        directory.mkdir(parents=True, exist_ok=True)
        return directory


def get_user_config_path() -> Path:
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(base, "worktree-tools", "config.toml")


def get_user_state_paths() -> StatePaths:
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return StatePaths(Path(base, "worktree-tools"))


def get_port_registry_directory() -> Path:
    return get_user_state_paths().state_directory / "ports"


def hash_path(path: StrPath) -> str:
    """Return a short file name that represents `path`."""
    data = os.fsencode(path)
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"
