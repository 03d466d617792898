"""The gate for plain git, which applies to commands that take another branch into the target."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.graph import are_commits_contained
from worktree_tools.git.merge import (
    create_commit,
    get_environment_merge_heads,
    merge_commits,
    read_pending_merge_heads,
)
from worktree_tools.git.refs import (
    is_ancestor,
    is_null_id,
    parse_branch_ref,
    resolve_commit,
    resolve_tree,
)
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.progress import ProgressReporter
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.journal import EventKind, record_event
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME, get_user_config_path
lazy from worktree_tools.git.diff import diff_trees
lazy from worktree_tools.git.index import write_pending_commit_tree
lazy from worktree_tools.git.reflog import ReflogAction, classify_entry, read_head_reflog
lazy from worktree_tools.git.remotes import list_fetched_branches
lazy from worktree_tools.merge import pass_cache, refusals
lazy from worktree_tools.merge.check import Merge, check_merge, require_approved_checks
lazy from worktree_tools.merge.plain_git import GitCommand, register_plain_merge
lazy from worktree_tools.provision.commit_trust import is_trusted_commit, list_trusted_remotes

_CANDIDATE_MESSAGE = "Merge to check\n"


class BranchUpdate(NamedTuple):
    branch: str
    base_commit: str  # The tip of `branch` before the update.
    heads: Sequence[str]  # The commits that it takes in. Empty for a squash of unknown origin.


class Gate(NamedTuple):
    """The checks for one gated `update`, which the git process `command` is about to make.

    Each `check_` method refuses its command by raising `WttError`.
    """

    snapshot: RepositorySnapshot
    update: BranchUpdate
    command: GitCommand | None
    holds_ref_lock: bool  # Before git 2.54, reference-transaction runs with the ref locked.
    progress: ProgressReporter

    def check_pending_merge(self) -> None:
        """Check the predicted result of a merge or rebase, before git changes any file."""
        args = self.command.args if self.command else []
        if _parse_strategies(args) == ["ours"]:  # It adds no file, and its commit is checked.
            return
        snapshot, (branch, base_commit, heads) = self.snapshot, self.update
        git = snapshot.current_git
        with self._convert_to_refusal(f"{branch} is unchanged."), self._register("ORIG_HEAD"):
            self._verify_target_unchanged()
            candidate, is_clean = base_commit, True
            for head in heads:
                merge = merge_commits(git, candidate, head)
                is_clean &= merge.is_clean
                candidate = create_commit(git, merge.tree, [candidate, head], _CANDIDATE_MESSAGE)
            changes = diff_trees(git, base_commit, candidate)
            refusals.require_no_overwrite(snapshot, format_heads(snapshot, heads), changes)
            if "--ff-only" in args and not any(is_ancestor(git, base_commit, h) for h in heads):
                return  # Git refuses this merge itself.
            if is_clean:
                self._require_pass(candidate, merge.tree)
            elif snapshot.config.checks:  # The resolution is checked later, if it is trusted.
                self._require_trusted_heads()

    def check_merge_commit(self) -> None:
        """Check the tree of the commit that concludes a merge or a squash."""
        git, (branch, base_commit, heads) = self.snapshot.current_git, self.update
        is_squash = not (git.git_directory / "MERGE_HEAD").exists()
        undo = "git reset --merge" if is_squash else "git merge --abort"
        state = f"{branch} has not moved. The merge is staged: fix it and commit, or `{undo}`."
        with self._convert_to_refusal(state):
            tree, parents = write_pending_commit_tree(git), [base_commit, *heads]
            self._require_pass(create_commit(git, tree, parents, _CANDIDATE_MESSAGE), tree)

    def check_ref_update(self, new_commit: str) -> None:
        """Check the commit to which a rebase, a fetch or a push is about to move the target."""
        branch = self.update.branch
        state = f"{branch} is unchanged."
        if self.command and self.command.subcommand == "rebase":
            state += f" {_format_rebase_state(self.snapshot, branch)}"
        with self._convert_to_refusal(state), self._register(f"refs/heads/{branch}"):
            if tree := resolve_tree(self.snapshot.git, new_commit):
                self._require_pass(new_commit, tree)

    def _register(self, ref: str) -> AbstractContextManager[None]:
        locked_ref = ref if self.holds_ref_lock else None
        return register_plain_merge(
            self.snapshot, self.command, self.update.base_commit, locked_ref
        )

    def _require_pass(self, commit: str, tree: str) -> None:
        snapshot, (branch, base_commit, heads) = self.snapshot, self.update
        require_approved_checks(snapshot)
        commands = pass_cache.select_check_commands(snapshot, base_commit, tree)
        record = pass_cache.PassRecord(base_commit, commands, heads)
        if not commands or pass_cache.has_pass(snapshot, tree, record):
            return  # No code runs, so the heads need not be trusted.
        self._require_trusted_heads()
        name = format_heads(snapshot, heads)
        subject = f"{branch} + {name}"
        merge = Merge(subject, base_commit, commit, tree, heads)
        failure = check_merge(snapshot, merge, self.progress).failure
        if failure and len(heads) == 1:
            raise refusals.build_check_failure_error(snapshot, name, failure)
        if failure:
            remedy = (
                f"`{format_wtt_command('merge', *name.split(' + '))}` finds the failing branch."
            )
            raise WttError(failure.reason, failure.format_message(subject), remedy)
        self._verify_target_unchanged()

    def _require_trusted_heads(self) -> None:
        for head in self.update.heads:
            if not is_trusted_commit(self.snapshot, head):
                name = format_heads(self.snapshot, [head])
                message = (
                    f"{name} was not committed here and is not on a trusted remote, "
                    "so a hook does not run its code with access to your secrets."
                )
                remedy = f"Review it, then merge it with `{format_wtt_command('merge', name)}`."
                raise WttError(ErrorCode.UNTRUSTED, message, remedy)

    def _verify_target_unchanged(self) -> None:
        """Raise if the target has moved. Git detects that only after it has written the index."""
        branch, expected_commit, _ = self.update
        actual_commit = resolve_commit(self.snapshot.git, f"refs/heads/{branch}")
        if actual_commit != expected_commit:
            message = (
                f"{branch} moved during the checks: "
                f"expected {expected_commit:.12}, found {actual_commit!s:.12}."
            )
            raise WttError(ErrorCode.TARGET_MOVED, message, "Run the command again.")

    @contextmanager
    def _convert_to_refusal(self, state_description: str) -> Iterator[None]:
        """Record a `WttError` of the block as a refusal, and raise it with `state_description`."""
        snapshot = self.snapshot
        try:
            require_valid_target(snapshot)
            yield
        except WttError as error:
            message = f"Not merged: {error.message}"
            name = format_heads(snapshot, self.update.heads)
            details = {"branch": name, "reason": error.code, "message": message}
            path = snapshot.work_tree or snapshot.source_directory
            record_event(snapshot.database, EventKind.REFUSAL, path, details)
            raise WttError(error.code, f"{message}\n{state_description}", error.remedy) from error


def _parse_strategies(args: Sequence[str]) -> list[str]:
    return re.findall(r"\0(?:-s\0?|--strategy[=\0])([^\0]+)", "\0".join(["", *args]))


def _format_rebase_state(snapshot: RepositorySnapshot, branch: str) -> str:
    if any(snapshot.git_directory.glob("rebase-*/head-name")):
        return "Commit a fix and run `git rebase --continue`, or run `git rebase --abort`."
    # `git rebase --apply` has not saved the state that `--abort` needs.
    prefix = "git rebase --quit && " if (snapshot.git_directory / "rebase-apply").exists() else ""
    return f"HEAD is detached. To undo that, run `{prefix}git switch {quote_shell_word(branch)}`."


def describe_merge(snapshot: RepositorySnapshot, base_commit: str | None) -> BranchUpdate | None:
    """Return the update that the calling `git merge` makes. `base_commit` defaults to HEAD."""
    heads = list(get_environment_merge_heads())
    return _describe_head_update(snapshot, heads, base_commit) if heads else None


def describe_merge_commit(snapshot: RepositorySnapshot) -> BranchUpdate | None:
    """Return the update that the next commit makes, if it concludes a merge or a squash."""
    heads = read_pending_merge_heads(snapshot.current_git) if snapshot.work_tree else None
    return None if heads is None else _describe_head_update(snapshot, heads, None)


def describe_ref_update(snapshot: RepositorySnapshot, ref: str, head: str) -> BranchUpdate | None:
    """Return the update in which `ref` takes in `head`, unless `ref` is created or deleted."""
    branch = snapshot.branches.get(parse_branch_ref(snapshot.git, ref) or "")
    return (
        BranchUpdate(branch.name, branch.tip, [head]) if branch and not is_null_id(head) else None
    )


def describe_push(snapshot: RepositorySnapshot, ref: str, commit: str) -> BranchUpdate | None:
    """Return the update for a push of a local commit. Other clones' pushes are direct commits."""
    update = describe_ref_update(snapshot, ref, commit)
    return update if update and are_commits_contained(snapshot.git, [commit], ["--all"]) else None


def describe_transaction(
    snapshot: RepositorySnapshot, command: GitCommand | None, ref: str, commit: str
) -> BranchUpdate | None:
    """Return the update if a rebase or a fetch moves `ref`. A hidden `command` may be either."""
    if command and command.subcommand not in ("rebase", "fetch"):
        return None
    if command and command.subcommand == "fetch":
        update = describe_ref_update(snapshot, ref, commit)
        return None if update and _is_upstream_fetch(snapshot, command, update.branch) else update
    for directory in ("rebase-merge", "rebase-apply"):
        if onto := read_bytes_if_exists(snapshot.git_directory / directory / "onto"):
            return describe_ref_update(snapshot, ref, onto.decode().strip())
    if command:  # `git rebase --apply` writes that file only when it stops at a conflict.
        entries = read_head_reflog(snapshot.current_git)
        bases = (e.new_id for e in entries if classify_entry(e.message) != ReflogAction.REBASE_PICK)
        commit = next(bases, commit)
    return describe_ref_update(snapshot, ref, commit)


def is_update_gated(
    snapshot: RepositorySnapshot, update: BranchUpdate, progress: ProgressReporter
) -> bool:
    """Return whether the target receives commits from outside its history and its upstream."""
    try:
        require_valid_target(snapshot)
        if update.branch != snapshot.target:
            return False
    except WttError as error:
        if not _could_be_target(snapshot, update.branch):
            progress.report_message(str(error))
            return False
    return not (update.heads and _are_heads_upstream(snapshot, update))


def has_merge_checks(snapshot: RepositorySnapshot) -> bool:
    """Return whether checks are configured, approved or not. An invalid config may have some."""
    try:
        return bool(snapshot.config.checks) or "merge.checks" in snapshot.config.unapproved_keys
    except WttError:
        return True


def require_valid_target(snapshot: RepositorySnapshot) -> None:
    """Raise for an invalid config or a misspelled target, which must not disable the gate."""
    config = snapshot.config
    is_absent = config.checks and config.target_branch and snapshot.target not in snapshot.branches
    if is_absent and not resolve_commit(snapshot.git, snapshot.target_upstream):
        refusals.get_target_commit(snapshot)


def format_heads(snapshot: RepositorySnapshot, heads: Sequence[str]) -> str:
    """Return the branch names of `heads`, preferring the names that the user typed."""

    def get_head_name(head: str) -> str:
        names = [branch.name for branch in snapshot.branches.values() if branch.tip == head]
        typed_name = get_environment_merge_heads().get(head, "")
        return typed_name if typed_name in names else next(iter(names), head[:12])

    return " + ".join(map(get_head_name, heads)) or "the squash"


def _describe_head_update(
    snapshot: RepositorySnapshot, heads: Sequence[str], base_commit: str | None
) -> BranchUpdate | None:
    worktree = snapshot.current_worktree if snapshot.work_tree else None
    if worktree and worktree.branch and worktree.head:
        return BranchUpdate(worktree.branch, base_commit or worktree.head, heads)
    return None


def _are_heads_upstream(snapshot: RepositorySnapshot, update: BranchUpdate) -> bool:
    """Return whether the branch, its upstream or its namesake on a trusted remote has the heads."""
    remotes = _list_remotes_leniently(snapshot)
    revisions = [update.base_commit, snapshot.get_upstream_ref(update.branch)]
    revisions += [f"refs/remotes/{remote}/{update.branch}" for remote in remotes]
    if are_commits_contained(snapshot.git, update.heads, revisions):
        return True
    if commit := list_fetched_branches(snapshot.current_git, remotes).get(update.branch):
        return are_commits_contained(snapshot.git, update.heads, [*revisions, commit])
    return False


def _is_upstream_fetch(snapshot: RepositorySnapshot, command: GitCommand, branch: str) -> bool:
    """Decide from the arguments, because git updates remote-tracking branches only afterwards."""
    refspecs = [
        arg.lstrip("+").replace("refs/heads/", "").split(":")
        for arg in command.args
        if arg.count(":") == 1
    ]
    if not refspecs:  # The remote's configured refspecs apply.
        return "." not in command.args
    sources = {source for source, destination in refspecs if destination in (branch, "*")}
    is_trusted_remote = not set(command.args).isdisjoint(_list_remotes_leniently(snapshot))
    return is_trusted_remote and sources <= {branch, "*"}


def _list_remotes_leniently(snapshot: RepositorySnapshot) -> list[str]:
    try:
        return list_trusted_remotes(snapshot)
    except WttError:  # A pull may bring the fix for an invalid config.
        return ["origin"]


def _could_be_target(snapshot: RepositorySnapshot, branch: str) -> bool:
    """Guess the target of an invalid config, which must not block merges into other branches."""
    main_worktree = snapshot.main_worktree
    paths = [get_user_config_path(), snapshot.paths.local_config]
    paths += [main_worktree.path / PROJECT_CONFIG_NAME] if main_worktree else []
    for path in paths:
        with suppress(OSError):
            if os.fsencode(branch) in path.read_bytes():
                return True
    default_names = ("main", "master", snapshot.branch_listing.remote_default_branch)
    return not main_worktree or branch in default_names
