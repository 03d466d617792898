"""The command lines that start an agent."""

import os
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from worktree_tools.agents.adapters.base import Adapter
from worktree_tools.agents.adapters.registry import AGENT_NAMES, get_adapter
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.process.spawning import format_wtt_command, quote_shell_word
from worktree_tools.storage.sessions import Session
lazy from worktree_tools.agents.settings import are_hooks_active


def build_task_args(args: Sequence[str], directory: Path, *, is_read_only: bool) -> list[str]:
    """Add an agent's options to `args`. Raise if hooks cannot enforce `is_read_only`."""
    adapters = {adapter.program: adapter for adapter in map(get_adapter, AGENT_NAMES)}
    adapter = adapters.get(os.path.basename(args[0]))

    def build_error(reason: str, remedy: str) -> WttError:
        message = f"Read-only mode cannot be enforced for {args[0]}: {reason}."
        remedy += ", or omit `--read-only` to run it in its own worktree."
        return WttError(ErrorCode.CANNOT_BIND, message, remedy)

    if adapter is None:
        if is_read_only:
            raise build_error("it does not run our hooks", f"Run one of {', '.join(adapters)}")
        return list(args)
    if is_read_only:
        for option in {arg.partition("=")[0] for arg in args} & {*adapter.hook_disabling_options}:
            raise build_error(f"it is given {option}", "Remove that option")
        if not (are_hooks_active(adapter.name, directory) and shutil.which("wtt")):
            command = format_wtt_command("install", "--agent", adapter.name)
            reason = f"our hooks would not run in {directory}"
            raise build_error(reason, f"Run `{command}` with `wtt` on PATH")
    options = (option for option in _list_options(adapter, is_read_only) if option not in args)
    return [args[0], *options, *args[1:]]


def format_fork_command(parent: Session, fork: Session) -> str:
    """Return a shell line that starts the fork's agent, on a copy of the conversation if it can."""
    args = ["AGENT"]
    if parent.agent:
        adapter = get_adapter(parent.agent)
        args = [adapter.program, *_list_options(adapter, fork.is_read_only)]
        args += adapter.build_fork_args(parent.conversation_id) if parent.conversation_id else ()
    return f"cd {quote_shell_word(fork.path)} && WTT_SESSION={fork.id} {shlex.join(args)}"


def _list_options(adapter: Adapter, is_read_only: bool) -> tuple[str, ...]:
    return adapter.task_args + (adapter.read_only_args if is_read_only else ())
