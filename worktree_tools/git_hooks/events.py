"""One event type for hooks that git runs and for hooks that pre-commit runs."""

import os
from collections.abc import Sequence
from enum import Enum, StrEnum, auto
from typing import NamedTuple


class GitHook(StrEnum):
    """The git hooks that have a shim."""

    POST_CHECKOUT = "post-checkout"
    PREPARE_COMMIT_MSG = "prepare-commit-msg"
    POST_MERGE = "post-merge"
    POST_REWRITE = "post-rewrite"
    REFERENCE_TRANSACTION = "reference-transaction"
    PRE_REBASE = "pre-rebase"
    UPDATE = "update"
    POST_COMMIT = "post-commit"
    POST_INDEX_CHANGE = "post-index-change"


class HookFeature(StrEnum):
    """What the hooks do. Each value is the pre-commit id that enables the feature."""

    SETUP = "worktree-setup"
    SWITCH_RECORDING = "record-branch-switch"
    MERGE_CHECKS = "merge-checks"
    CLEANUP = "cleanup-merged"


class HookEventType(Enum):
    MERGE_STARTING = auto()
    MERGE_COMMITTING = auto()
    REBASE_STARTING = auto()
    PUSH_RECEIVED = auto()
    REF_UPDATING = auto()
    CHECKED_OUT = auto()
    COMMITTED = auto()  # Only for a commit that concludes a merge or a squash.
    MERGED = auto()
    SQUASH_STAGED = auto()
    REBASED = auto()
    REFRESH_REQUESTED = auto()
    INSTALL_REQUESTED = auto()


_REFUSABLE_EVENT_TYPES = (
    *(HookEventType.MERGE_STARTING, HookEventType.MERGE_COMMITTING, HookEventType.REBASE_STARTING),
    *(HookEventType.PUSH_RECEIVED, HookEventType.REF_UPDATING),
)


class HookEvent(NamedTuple):
    type: HookEventType
    old_commit: str = ""
    new_commit: str = ""
    ref: str = ""
    upstream: str = ""  # The argument of `git rebase`.
    holds_ref_lock: bool = False

    @property
    def is_refusable(self) -> bool:
        return self.type in _REFUSABLE_EVENT_TYPES


# Not a git hook: the shims pass this name when a watched file has changed.
REFRESH_HOOK_NAME = "refresh"
# The pre-commit id that installs the shims, and has no other feature.
INSTALL_ID = "worktree-tools"


def parse_git_event(hook_name: str, args: Sequence[str]) -> HookEvent | None:
    """Return the event that a shim reports with `args`, or None if it needs no action."""
    match hook_name, *args:
        case GitHook.POST_CHECKOUT, old_commit, new_commit, "1":
            return HookEvent(HookEventType.CHECKED_OUT, old_commit, new_commit)
        case GitHook.REFERENCE_TRANSACTION, phase, orig_head:
            is_locked = phase == "prepared"
            return HookEvent(HookEventType.MERGE_STARTING, orig_head, holds_ref_lock=is_locked)
        case GitHook.REFERENCE_TRANSACTION, phase, commit, ref:
            is_locked = phase == "prepared"
            return HookEvent(HookEventType.REF_UPDATING, "", commit, ref, holds_ref_lock=is_locked)
        case GitHook.PRE_REBASE, upstream, ref:
            return HookEvent(HookEventType.REBASE_STARTING, ref=ref, upstream=upstream)
        case GitHook.UPDATE, ref, old_commit, new_commit:
            return HookEvent(HookEventType.PUSH_RECEIVED, old_commit, new_commit, ref)
        case GitHook.POST_COMMIT, *_:
            return HookEvent(HookEventType.COMMITTED)
        case GitHook.REFERENCE_TRANSACTION, *_:
            return HookEvent(HookEventType.MERGE_STARTING)
        case GitHook.PREPARE_COMMIT_MSG, *_:
            return HookEvent(HookEventType.MERGE_COMMITTING)
        case GitHook.POST_MERGE, "1":
            return HookEvent(HookEventType.SQUASH_STAGED)
        case GitHook.POST_MERGE, *_:
            return HookEvent(HookEventType.MERGED)
        case GitHook.POST_REWRITE, "rebase":
            return HookEvent(HookEventType.REBASED)
    if hook_name == INSTALL_ID:
        return HookEvent(HookEventType.INSTALL_REQUESTED)
    return HookEvent(HookEventType.REFRESH_REQUESTED) if hook_name == REFRESH_HOOK_NAME else None


def parse_pre_commit_event(feature: HookFeature) -> HookEvent | None:
    """Return the event of the running stage. pre-commit passes git's arguments as variables."""
    variable_names = {
        GitHook.POST_CHECKOUT: ("FROM_REF", "TO_REF", "CHECKOUT_TYPE"),
        GitHook.POST_MERGE: ("IS_SQUASH_MERGE",),
        GitHook.POST_REWRITE: ("REWRITE_COMMAND",),
    }
    for hook, names in variable_names.items():
        if all(args := [os.environ.get(f"PRE_COMMIT_{name}", "") for name in names]):
            return parse_git_event(hook, args)
    is_gate = feature is HookFeature.MERGE_CHECKS
    return HookEvent(HookEventType.MERGE_COMMITTING) if is_gate else None
