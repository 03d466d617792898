"""Refusing commands that would take another worktree's entry from the shared stash."""

import re
from collections.abc import Sequence

from worktree_tools.agents.sessions import SessionScope, list_containing_scopes
from worktree_tools.agents.shell.git_commands import GitInvocation
from worktree_tools.git.reflog import parse_rename, parse_switch_source, read_head_reflog
from worktree_tools.git.stash import StashEntry, list_stash_entries
from worktree_tools.git.status import read_status
from worktree_tools.git.worktrees import Worktree, get_effective_branch
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.sessions import quote_text


def check_stash_commands(
    invocations: Sequence[GitInvocation], hint: SessionScope | None
) -> str | None:
    """Simulate the `git stash` invocations of one command line. Return a reason to refuse it."""
    scopes = list_containing_scopes(invocations[0].directory, hint)
    if not (scopes and scopes[0].git_directory):
        return None
    snapshot = scopes[0].repository.read_snapshot()
    worktree = snapshot.current_worktree
    stash = list_stash_entries(snapshot.git)
    own_entries = _select_own_entries(snapshot, stash)
    # None stands for an entry that the command line itself pushes.
    entries: list[StashEntry | None] = [*stash]
    for invocation in invocations:
        action, *operands = [arg for arg in invocation.args if arg[:1] != "-"] or [""]
        if action == "clear":
            selected_entries = entries
        elif action in ("pop", "apply", "drop", "branch"):
            selected_entries = _select_entry(entries, "".join(operands[action == "branch" :][:1]))
        else:
            if action not in ("list", "show", "create") and _has_changes(worktree, invocation.args):
                entries.insert(0, None)
            continue
        for entry in selected_entries:
            if entry and entry not in own_entries:
                return _format_refusal(stash, entry, own_entries)
        if selected_entries and action != "apply":
            entries.remove(selected_entries[0])
    return None


def _select_entry(entries: list[StashEntry | None], name: str) -> list[StashEntry | None]:
    if match := re.fullmatch(r"(?:(?:refs/)?stash)?(?:@\{(\d{1,6})\})?|(\d{1,6})", name):
        return entries[int(match[1] or match[2] or 0) :][:1]
    return [entry for entry in entries if entry and entry.commit.startswith(name)]


def _has_changes(worktree: Worktree, args: Sequence[str]) -> bool:
    """Return whether `git stash push ARGS` would create an entry. On a clean tree it does not."""
    includes_untracked = not {"-u", "--include-untracked", "-a", "--all"}.isdisjoint(args)
    return bool(read_status(worktree.git, untracked="normal" if includes_untracked else "no"))


def _select_own_entries(snapshot: RepositorySnapshot, stash: list[StashEntry]) -> list[StashEntry]:
    """Return the entries that the current worktree created. Git records only their branch."""
    own_worktree = snapshot.current_worktree
    worktrees = [worktree for worktree in snapshot.user_worktrees if not worktree.is_missing]
    worktrees.sort(key=lambda worktree: worktree != own_worktree)
    return [entry for entry in stash if _find_origin(entry, worktrees) == own_worktree]


def _find_origin(entry: StashEntry, worktrees: list[Worktree]) -> Worktree | None:
    """Return the first worktree that is on the entry's branch, or else the first that was."""
    for worktree in worktrees:
        is_same_head = entry.branch or worktree.head == entry.base_commit
        if get_effective_branch(worktree) == entry.branch and is_same_head:
            return worktree
    for worktree in worktrees:
        for record in read_head_reflog(worktree.git):
            old_branch, _ = parse_rename(record.message) or (
                parse_switch_source(record.message),
                "",
            )
            # Creating an entry resets the work tree, which git logs.
            is_reset = record.message.startswith("reset:") and record.new_id == entry.base_commit
            if old_branch == entry.branch if entry.branch else is_reset:
                return worktree
    return next((worktree for worktree in worktrees if worktree.is_main), None)


def _format_refusal(stash: list[StashEntry], entry: StashEntry, own: list[StashEntry]) -> str:
    origin = f"branch {quote_text(entry.branch)}" if entry.branch else "a detached HEAD"
    own_names = ", ".join(f"stash@{{{stash.index(own_entry)}}}" for own_entry in own[:10])
    return (
        f"Not run: all worktrees share one stash, and stash@{{{stash.index(entry)}}} was created "
        f"in another worktree, on {origin}. "
        + (
            f"This worktree's entries, newest first: {own_names}."
            if own
            else "This worktree has no entry."
        )
    )
