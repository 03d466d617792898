"""Turning the arguments of `wtt merge` into requests for the queue."""

from collections.abc import Iterator, Mapping, Sequence
lazy import difflib

from worktree_tools.config.settings import MergeStrategy
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.merge import read_identity
from worktree_tools.git.refs import resolve_commit
from worktree_tools.merge.batching.delivery import build_refusal, log_result
from worktree_tools.merge.batching.queue_store import MergeRequest
from worktree_tools.merge.checking.checks import require_outside_check
from worktree_tools.merge.checking.environment_key import compute_environment_key
from worktree_tools.merge.preconditions import require_committed_branch
from worktree_tools.merge.refusals import build_unmerged_base_error, get_target_commit
from worktree_tools.merge.results import MergeOptions, MergeResult
from worktree_tools.merge.stack_bases import StackBase, get_stack_base
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage.sessions import get_current_session_id


def build_requests(
    snapshot: RepositorySnapshot, names: Sequence[str], options: MergeOptions, *, is_detached: bool
) -> tuple[list[MergeRequest], dict[int, MergeResult]]:
    """Return the requests to enqueue, and the immediate refusals by the index of their name."""
    require_outside_check(snapshot)
    get_target_commit(snapshot)
    tips = dict(_resolve_name(snapshot, name) for name in names or [snapshot.current_worktree.name])
    strategy = options.strategy or snapshot.config.merge_strategy
    _validate_message(options.message, strategy, len(tips))
    template = MergeRequest(
        number=0,
        branch="",
        tip="",
        caller_path=snapshot.work_tree or snapshot.common_directory,
        identity=read_identity(snapshot.current_git),
        is_dry_run=options.dry_run,
        is_detached=is_detached,
        session_id=get_current_session_id(),
        environment_key=compute_environment_key(snapshot),
        strategy=strategy,
        message=options.message,
    )
    bases = {branch: get_stack_base(snapshot, branch) for branch in tips}
    requests: dict[str, MergeRequest] = {}
    refusals = {}
    for branch in dict.fromkeys(b for name in tips for b in _iterate_stack(name, bases)):
        request = template._replace(
            number=list(tips).index(branch), branch=branch, tip=tips[branch]
        )
        try:
            require_committed_branch(snapshot, branch)
            requests[branch] = _add_stack_base(request, bases[branch], requests)
        except WttError as error:
            refusals[request.number] = build_refusal(branch, error)
            log_result(snapshot, request, refusals[request.number])
    return list(requests.values()), refusals


def _validate_message(message: str | None, strategy: MergeStrategy, branch_count: int) -> None:
    if message is None:
        return
    if not message.strip():
        raise WttError(ErrorCode.USAGE, "The --message is empty.", "Give a text, or omit it.")
    if strategy == MergeStrategy.REBASE:
        cause = "The rebase strategy keeps each commit's message, so --message does not apply."
        raise WttError(ErrorCode.USAGE, cause, "Add `--strategy squash`, or omit --message.")
    if branch_count > 1:
        cause = f"--message applies to one branch, but {branch_count} were named."
        raise WttError(ErrorCode.USAGE, cause, "Merge them one at a time.")


def _iterate_stack(branch: str, bases: Mapping[str, StackBase | None]) -> Iterator[str]:
    """Yield the branches of `bases` that `branch` is stacked on, lowest first, and then itself."""
    stack = [branch]
    while (base := bases[stack[-1]]) and base.branch in bases and base.branch not in stack:
        stack.append(base.branch)
    return reversed(stack)


def _add_stack_base(
    request: MergeRequest,
    base: StackBase | None,
    earlier_requests: Mapping[str, MergeRequest],
) -> MergeRequest:
    if not base:
        return request
    if base.is_merged:
        return request._replace(fork_point=base.fork_point)
    if not (base_request := earlier_requests.get(base.branch)):
        raise build_unmerged_base_error(request.branch, base.branch)
    return request._replace(base_number=base_request.number, fork_point=base.fork_point)


def _resolve_name(snapshot: RepositorySnapshot, name: str) -> tuple[str, str]:
    """Return the display name and the commit of a branch, a worktree or any other revision."""
    if branch := snapshot.find_branch(name):
        return branch.name, branch.tip
    if name and (worktree := snapshot.find_worktree(name)) and worktree.head:
        return worktree.branch or worktree.head[:12], worktree.head
    if commit := resolve_commit(snapshot.current_git, name):
        return name, commit
    similar = difflib.get_close_matches(name, snapshot.branches, n=1)
    remedy = f"Did you mean {similar[0]}?" if similar else "`git branch --all` lists the branches."
    raise WttError(ErrorCode.UNKNOWN_BRANCH, f"No branch or commit has the name {name!r}.", remedy)
