"""The command lines that start an agent."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from worktree_tools.agents.adapters.base import Adapter
from worktree_tools.agents.adapters.registry import AGENT_NAMES, get_adapter, has_own_hooks
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.storage.sessions import Session
lazy from worktree_tools.agents.settings import find_inactive_hooks_error


def build_task_args(args: Sequence[str], *, is_read_only: bool) -> list[str]:
    """Return `args`, with the options that an agent needs to run as a task."""
    adapter = _find_adapter(args[0])
    options = _list_options(adapter, args[0], is_read_only) if adapter else ()
    return [args[0], *(option for option in options if option not in args), *args[1:]]


def require_enforced_read_only(args: Sequence[str], directory: Path) -> None:
    """Raise unless `args` start an agent that runs our hooks in `directory`."""
    if not (adapter := _find_adapter(args[0])):
        programs = ", ".join(get_adapter(name).program for name in AGENT_NAMES)
        cause, remedy = "It does not run our hooks.", f"Run one of {programs}."
    elif error := find_inactive_hooks_error(adapter.name, directory, args[1:]):
        cause, remedy = error.message, error.remedy
    elif options := {arg.partition("=")[0] for arg in args} & {*adapter.sandbox_options}:
        cause, remedy = f"It is given {options.pop()}.", "Remove that option."
    elif not shutil.which("wtt"):
        cause, remedy = "Our hooks cannot find `wtt`.", f"Put `{format_wtt_command()}` on PATH."
    else:
        return
    message = f"Read-only mode cannot be enforced for {args[0]}. {cause}"
    remedy += " Without `--read-only`, it runs in its own worktree."
    raise WttError(ErrorCode.CANNOT_BIND, message, remedy)


def find_launch_warning(args: Sequence[str], directory: Path) -> str | None:
    """Return a warning if `args` start an agent whose hooks are installed but would not run."""
    adapter = _find_adapter(args[0])
    if not (adapter and has_own_hooks(directory / adapter.settings_path)):
        return None
    error = find_inactive_hooks_error(adapter.name, directory, args[1:])
    return f"{error.message} It has no guards or checkpoints. {error.remedy}" if error else None


def format_fork_command(parent: Session, fork: Session) -> str:
    """Return a shell line that starts the fork's agent, on a copy of the conversation if it can."""
    args = ["AGENT"]
    if parent.agent:
        adapter = get_adapter(parent.agent)
        args = [adapter.program, *_list_options(adapter, adapter.program, fork.is_read_only)]
        args += adapter.build_fork_args(parent.conversation_id) if parent.conversation_id else ()
    return f"cd {quote_shell_word(fork.path)} && WTT_SESSION={fork.id} {shlex.join(args)}"


def _find_adapter(program: str) -> Adapter | None:
    adapters = map(get_adapter, AGENT_NAMES)
    return next((item for item in adapters if item.program == os.path.basename(program)), None)


def _list_options(adapter: Adapter, program: str, is_read_only: bool) -> tuple[str, ...]:
    return adapter.list_task_args(program) + (adapter.read_only_args if is_read_only else ())
