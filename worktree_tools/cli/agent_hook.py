"""`wtt agent NAME` without click, since it runs before and after each edit and command."""

import os
import sys
lazy from typing import NoReturn

from worktree_tools.agents.adapters.base import read_payload_data
from worktree_tools.agents.handler import handle_hook
lazy from worktree_tools.cli.console import print_message


def handle_standard_input(agent_name: str) -> tuple[str, int]:
    """Handle the payload on stdin and print any error. Return the output and the exit status."""
    if sys.stdin is None or sys.stdin.isatty():
        print_message("This command expects an agent hook's JSON payload on stdin.")
        return "", 0
    response = handle_hook(agent_name, read_payload_data(sys.stdin.buffer))
    if response.stderr:
        print_message(response.stderr)
    return response.stdout, response.exit_status


def run_agent_hook(agent_name: str) -> NoReturn:
    output, exit_status = handle_standard_input(agent_name)
    if output:
        print(output, flush=True)
    os._exit(exit_status)  # The interpreter's finalization would add a tenth to a hook's time.
