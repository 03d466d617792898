"""The gate for plain git. Each `check_` method refuses its command by raising `WttError`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.checkout import find_untracked_conflicts
from worktree_tools.git.diff import diff_trees
from worktree_tools.git.index import write_pending_commit_tree
from worktree_tools.git.merge import create_commit, merge_commits
from worktree_tools.git.refs import is_ancestor, resolve_commit, resolve_tree
from worktree_tools.merge.checking.checks import (
    check_commit,
    has_passed_checks,
    require_approved_checks,
)
from worktree_tools.merge.gate_scope import BranchUpdate, format_heads, require_valid_target
from worktree_tools.merge.plain_git import GitCommand, register_plain_merge
from worktree_tools.merge.refusals import build_check_failure_error, build_overwrite_error
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.progress import ProgressReporter
from worktree_tools.provision.commit_trust import is_trusted_commit
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.journal import EventKind, record_event

_CANDIDATE_MESSAGE = "Merge to check\n"


class Gate(NamedTuple):
    """The checks for one gated `update`, which the git process `command` is about to make."""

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
            if paths := find_untracked_conflicts(snapshot.current_worktree, changes):
                raise build_overwrite_error(snapshot, format_heads(snapshot, heads), paths)
            if "--ff-only" in args and not any(is_ancestor(git, base_commit, h) for h in heads):
                return  # Git refuses this merge itself.
            if is_clean:
                self._require_pass(merge.tree, lambda: candidate)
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
            self._require_pass(tree, lambda: create_commit(git, tree, parents, _CANDIDATE_MESSAGE))

    def check_ref_update(self, new_commit: str) -> None:
        """Check the commit to which a rebase, a fetch or a push is about to move the target."""
        branch = self.update.branch
        state = f"{branch} is unchanged."
        if self.command and self.command.subcommand == "rebase":
            state += f" {_format_rebase_state(self.snapshot, branch)}"
        with self._convert_to_refusal(state), self._register(f"refs/heads/{branch}"):
            if tree := resolve_tree(self.snapshot.git, new_commit):
                self._require_pass(tree, lambda: new_commit)

    def _register(self, ref: str) -> AbstractContextManager[None]:
        locked_ref = ref if self.holds_ref_lock else None
        return register_plain_merge(
            self.snapshot, self.command, self.update.base_commit, locked_ref
        )

    def _require_pass(self, tree: str, create_candidate: Callable[[], str]) -> None:
        snapshot, (branch, base_commit, heads) = self.snapshot, self.update
        require_approved_checks(snapshot)
        if not snapshot.config.checks or has_passed_checks(snapshot, tree, base_commit):
            return
        self._require_trusted_heads()
        name = format_heads(snapshot, heads)
        subject = f"{branch} + {name}"
        failure = check_commit(
            snapshot, create_candidate(), tree, base_commit, subject, progress=self.progress
        )
        if failure and len(heads) == 1:
            raise build_check_failure_error(snapshot, name, failure)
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
            message, name = (
                f"Not merged: {error.message}",
                format_heads(snapshot, self.update.heads),
            )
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
