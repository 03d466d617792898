"""The entry point. Hooks bypass click, whose import alone would double their run time.

Installed git hooks import `main` from this module by name.
"""

import gc
import io
import signal
import sys
lazy from typing import NoReturn

lazy from worktree_tools.cli.agent_hook import run_agent_hook
lazy from worktree_tools.cli.app import run_command_line
lazy from worktree_tools.cli.git_hook import HOOK_NAMES, run_git_hook


def main() -> NoReturn:
    gc.disable()  # Commands create few reference cycles, and collection would slow every hook.
    # Unwind as for Ctrl-C, which terminates child commands and removes temporary files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # Paths need not be valid UTF-8.
    try:
        exit_status = _dispatch_arguments(sys.argv[1:])
    except KeyboardInterrupt:
        exit_status = 130
    gc.freeze()  # Avoids a full collection at interpreter shutdown.
    sys.exit(exit_status)


def _dispatch_arguments(args: list[str]) -> int:
    if not any(arg.startswith("-") for arg in args):
        match args:
            case ["agent", agent_name]:
                return run_agent_hook(agent_name)
            case ["hook", hook_name, *hook_args] if hook_name in HOOK_NAMES:
                return run_git_hook(hook_name, hook_args)
    return run_command_line(args)
