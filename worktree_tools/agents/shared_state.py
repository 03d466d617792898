"""The guards for what all checkouts share: the merge gate, the target, the trash and the stash."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from worktree_tools.agents.programs import (
    UNKNOWN,
    Access,
    GitInvocation,
    SimpleCommand,
    Target,
    list_forced_branches,
    list_operands,
    parse_git_invocation,
    parse_wtt_args,
)
from worktree_tools.agents.sessions import SessionScope, find_scope
from worktree_tools.storage.paths import (
    PRIVATE_DIRECTORY_NAME,
    RepositoryPaths,
    RootPaths,
    get_user_config_path,
)
from worktree_tools.storage.sessions import quote_text
lazy from worktree_tools.git.config import read_config_value
lazy from worktree_tools.git.reflog import (
    StashEntry,
    list_stash_entries,
    parse_rename,
    parse_switch_source,
    read_head_reflog,
)
lazy from worktree_tools.git.refs import is_ancestor, read_head_branch, resolve_commit
lazy from worktree_tools.git.status import read_status
lazy from worktree_tools.git.worktrees import Worktree, get_effective_branch
lazy from worktree_tools.repository import RepositorySnapshot

_DISABLES_CHECKS = "would turn off the project's merge checks"
_EMPTIES_TRASH = "would permanently delete removed worktrees from the trash"
_GATE_FILES = (
    "config",
    "config.worktree",
    "hooks/reference-transaction",
    "hooks/prepare-commit-msg",
    "hooks/pre-rebase",
    "hooks/update",
    "packed-refs",
)
_GATE_TEXT = r"(?i)WTT_SKIP|merge-checks|core\.hookspath|\bwtt (trust|init|(un)?install|trash --)"
_REF_COMMANDS = "branch checkout fetch push reset switch symbolic-ref update-ref"


def find_protected_effect(commands: Sequence[SimpleCommand]) -> str | None:
    """Return a clause that says why `commands` need the user's approval, or None."""
    switched_branches: dict[Path, str] = {}
    for command in commands:
        if effect := _find_gate_effect(command):
            return effect
        git = parse_git_invocation(command)
        snapshot = git and git.subcommand in _REF_COMMANDS.split() and _read_snapshot(git)
        if not (git and snapshot):
            continue
        checkout = snapshot.git_directory
        branch = switched_branches.get(checkout) or read_head_branch(snapshot.current_git)
        if _moves_target(git, snapshot, branch):
            return f"would move {quote_text(snapshot.target)} by hand, bypassing its checks"
        names = list_operands(git.args)
        if git.subcommand in ("checkout", "switch") and names and "--" not in git.args:
            is_new = not {"-b", "-B", "-c", "-C"}.isdisjoint(git.args)
            if is_new or (len(names) == 1 and names[0] in snapshot.branches):
                switched_branches[checkout] = names[0]
    return None


def _read_snapshot(git: GitInvocation) -> RepositorySnapshot | None:
    scope = find_scope(git.directory) if git.directory.is_dir() else None
    return scope.repository.read_snapshot() if scope and scope.git_directory else None


def _find_gate_effect(command: SimpleCommand) -> str | None:
    if command.program == UNKNOWN and re.search(_GATE_TEXT, " ".join(command.words)):
        return _DISABLES_CHECKS
    variables = command.variables  # Those of the final state count, since some agents keep them.
    skipped_ids = variables.get("SKIP", "").replace(" ", "").split(",")
    is_git_skipped = command.program == "git" and UNKNOWN in variables.get("SKIP", "")
    if variables.get("WTT_SKIP") or "merge-checks" in skipped_ids or is_git_skipped:
        return _DISABLES_CHECKS
    config_texts = [value for name, value in variables.items() if name.startswith("GIT_CONFIG_")]
    if git := parse_git_invocation(command):
        config_texts += [assignment.partition("=")[0] for assignment in git.config_assignments]
        config_texts += git.args if git.subcommand == "config" else ()
    if any(re.search(r"(?i)\b(core\.hookspath|hook\.|include\.path)", t) for t in config_texts):
        return _DISABLES_CHECKS
    if command.program in ("pre-commit", "prek") and "uninstall" in command.words[1:2]:
        return _DISABLES_CHECKS
    match parse_wtt_args(command):
        case [*_, "-h" | "--help"]:
            return None
        case ["trust" | "init" | "install", *_]:
            return "would approve the project's configuration"
        case ["uninstall", *_]:
            return _DISABLES_CHECKS
        case ["trash", *args] if any(arg.startswith(("--empty", "--delete")) for arg in args):
            return _EMPTIES_TRASH
    return None


def _moves_target(git: GitInvocation, snapshot: RepositorySnapshot, branch: str | None) -> bool:
    """Return whether `git`, run on `branch`, sets or deletes the target here or on a remote."""
    target, operands = snapshot.target, list_operands(git.args)
    options = " ".join(arg for arg in git.args if arg.startswith("-"))

    def is_target(name: str) -> bool:
        return (branch if name in ("HEAD", "@") else name.removeprefix("refs/heads/")) == target

    def is_other_work(revision: str) -> bool:
        name = re.split(r"[~^]", revision)[0]
        name = branch if branch and name in ("", "HEAD", "@") else name
        refs = {name, f"refs/heads/{name}", f"refs/remotes/{name}"} & snapshot.branch_tips.keys()
        if refs or not re.fullmatch(r"[0-9a-f]{6,}|FETCH_HEAD", name):
            return bool(refs - {snapshot.target_ref, snapshot.target_upstream})
        commit = resolve_commit(snapshot.current_git, revision)
        return bool(
            commit and not any(is_ancestor(snapshot.git, commit, t) for t in snapshot.target_tips)
        )

    match git.subcommand, *operands:
        case ("update-ref", *_):
            return "--stdin" in options or any(map(is_target, list_forced_branches(git)))
        case ("symbolic-ref", name, _):
            return name == snapshot.target_ref
        case ("reset", revision):
            return branch == target and "--" not in git.args[:-1] and is_other_work(revision)
        case ("branch", *names) if re.search(r"(?<!\S)(-\w*[dDM]|--delete)", options):
            return target in names and not ("-M" in options and names == [branch])
        case ("branch" | "checkout" | "switch", name, *start):
            force_pattern = "-f" if git.subcommand == "branch" else "-[BC]|--force-c"
            has_force = re.search(force_pattern, options)
            return bool(has_force) and name == target and is_other_work("".join(start[:1]))
        case ("fetch" | "push", *names):
            is_push = git.subcommand == "push"
            is_forced = is_push and re.search(r"(?<!\S)(-\w*[fd]|--force|--delete)", options)
            if is_push and "--mirror" in options:
                return True
            for refspec in names[1:] or (["HEAD"] if is_push else []):
                source, _, destination = refspec.removeprefix("+").partition(":")
                if is_target(destination or source) and (is_push or destination):
                    is_same_branch = (
                        is_target(source) or f"refs/remotes/{source}" == snapshot.target_upstream
                    )
                    if is_forced or not is_same_branch or (is_push and refspec.startswith("+")):
                        return True
    return False


def find_protected_path_effect(
    checkouts: Sequence[SessionScope], targets: Sequence[Target]
) -> str | None:
    """Like `find_protected_effect`, for the files of the gate and the trash."""
    removed_paths = [target.path for target in targets if target.access is Access.REMOVES]
    removed_directories = list(filter(os.path.isdir, removed_paths))
    if any(map(_is_trash_removed_with, removed_paths)):
        return _EMPTIES_TRASH
    gate_paths, hook_directories = [get_user_config_path().parent], []
    for scope in checkouts:
        gate_paths += [
            scope.store.state_directory,
            *map(scope.common_directory.joinpath, _GATE_FILES),
        ]
        hook_directories.append(scope.common_directory / "hooks")
        may_remove_hooks = removed_paths and scope.directory not in removed_paths
        if may_remove_hooks and (value := read_config_value(scope.git, "core.hooksPath")):
            hook_directories.append(scope.directory / Path(value).expanduser())
        snapshot_directory = RepositoryPaths(scope.common_directory).snapshot_directory
        if any(path.is_relative_to(snapshot_directory) for path in removed_directories):
            return "would permanently delete the checkpoints of `wtt undo`"
    gate_prefixes = tuple(f"{path}/" for path in gate_paths)
    hook_prefixes = tuple(f"{path}/" for path in hook_directories)
    ref_prefixes = tuple(f"{scope.common_directory}/refs/heads/" for scope in checkouts)
    log_prefixes = tuple(f"{scope.store.database.paths.log_directory}/" for scope in checkouts)
    for path, access in targets:
        prefix = f"{path}/"
        if prefix.startswith(gate_prefixes) and not prefix.startswith(log_prefixes):
            return "would change the files that control the project's merge checks"
        if prefix.startswith(ref_prefixes) and path.suffix != ".lock":
            return "would move a branch by hand, bypassing its checks"
        if access is Access.REMOVES:
            if any(prefix.startswith(hook) or hook.startswith(prefix) for hook in hook_prefixes):
                return _DISABLES_CHECKS
        elif access is not Access.WRITES and prefix in hook_prefixes:
            return _DISABLES_CHECKS
    return None


def _is_trash_removed_with(path: Path) -> bool:
    """Return whether `path` is in the trash, or is a directory that holds trash entries."""
    trash = RootPaths(Path()).trash_directory
    root = path.parent if path.name == PRIVATE_DIRECTORY_NAME else path
    return f"/{trash}/" in f"{path}/" or (os.path.isdir(path) and any((root / trash).glob("*")))


def check_stash(commands: Sequence[SimpleCommand]) -> str | None:
    """Return a reason to refuse `commands` if they may take another worktree's stash entry."""
    push_count = drop_count = 0
    for index, git in enumerate(map(parse_git_invocation, commands)):
        if not (git and git.subcommand == "stash" and (snapshot := _read_snapshot(git))):
            continue
        action, *operands = list_operands(git.args) or ["push"]
        if action not in ("pop", "apply", "drop", "branch", "clear"):
            # On a clean tree, which no earlier command changes, a push creates no entry.
            has_untracked = any(re.match(r"-\w*[ua]|--(include-u|all)", arg) for arg in git.args)
            is_changed = any(not parse_git_invocation(command) for command in commands[:index])
            untracked = "normal" if has_untracked else "no"
            push_count += bool(is_changed or read_status(snapshot.current_git, untracked=untracked))
            continue
        entries = list_stash_entries(snapshot.git)
        name = "".join(operands[action == "branch" :][:1])
        if action == "clear":
            candidates = entries
        elif match := re.fullmatch(r"(?:(?:refs/)?stash)?(?:@\{(\d{1,6})\})?|(\d{1,6})", name):
            start = int(match[1] or match[2] or 0) - push_count
            if start < 0:  # This line has pushed the entry.
                push_count -= action != "apply"
                continue
            candidates = entries[start:][: 1 + drop_count]
        else:
            candidates = [entry for entry in entries if entry.commit.startswith(name)]
        drop_count += action != "apply"
        own_entries = [e for e in entries if _find_origin(e, snapshot) == snapshot.current_worktree]
        if entry := next((entry for entry in candidates if entry not in own_entries), None):
            return _format_stash_refusal(entries, entry, own_entries)
    return None


def _find_origin(entry: StashEntry, snapshot: RepositorySnapshot) -> Worktree | None:
    """Return the worktree that is on the entry's branch, or else one that was, preferably ours."""
    worktrees = [worktree for worktree in snapshot.user_worktrees if not worktree.is_missing]
    worktrees.sort(key=lambda worktree: worktree != snapshot.current_worktree)
    for worktree in worktrees:
        is_same_head = entry.branch or worktree.head == entry.base_commit
        if get_effective_branch(worktree) == entry.branch and is_same_head:
            return worktree
    for worktree in worktrees:
        for record in read_head_reflog(worktree.git):
            rename = parse_rename(record.message)
            old_branch = rename[0] if rename else parse_switch_source(record.message)
            # Creating an entry resets the work tree, which git logs.
            is_reset = record.message.startswith("reset:") and record.new_id == entry.base_commit
            if old_branch == entry.branch if entry.branch else is_reset:
                return worktree
    return snapshot.main_worktree


def _format_stash_refusal(stash: list[StashEntry], entry: StashEntry, own: list[StashEntry]) -> str:
    origin = f"branch {quote_text(entry.branch)}" if entry.branch else "a detached HEAD"
    names = ", ".join(f"stash@{{{stash.index(own_entry)}}}" for own_entry in own[:10])
    listing = (
        f"This worktree's entries, newest first: {names}." if own else "This worktree has no entry."
    )
    return (
        f"Not run: all worktrees share one stash, and stash@{{{stash.index(entry)}}} was created "
        f"in another worktree, on {origin}. {listing}"
    )
