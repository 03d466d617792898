import sys

import click

from worktree_tools.cli.console import ConsoleReporter
from worktree_tools.cli.output import CommandOutput, define_command, is_json_requested
from worktree_tools.cli.views.approval import format_approval
from worktree_tools.git_hooks.installer import refresh_hooks
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.config_template import write_proposed_config
from worktree_tools.repository import read_repository_snapshot
lazy from worktree_tools.merge.check import check_working_files


@define_command("init", example="wtt init && wtt install")
def initialize_config() -> CommandOutput:
    """Detect the project, and write and approve .worktree-tools.toml.

    It proposes merge checks and a build step, and on a terminal offers to run the checks once. An
    existing file is left unchanged, shown and approved.
    """
    snapshot = read_repository_snapshot()
    proposal = write_proposed_config(snapshot)
    data = {
        "path": proposal.path,
        "written": proposal.is_written,
        "projects": [{"manager": p.manager, "root": p.root} for p in proposal.projects],
        "setup": proposal.setup_commands,
        "checks": proposal.checks,
    }
    if not proposal.path.exists():
        text = "Found no project to configure, so nothing was written. wtt works without a config."
        return CommandOutput(data, text)
    approved_layer = snapshot.reload().approve_config()
    snapshot = snapshot.reload()
    refresh_hooks(snapshot)
    labels = [p.manager + ("" if p.root == "." else f" in {p.root}") for p in proposal.projects]
    lines = [f"Found {', '.join(labels)}."] if labels else []
    lines.append(f"Wrote {proposal.path}." if proposal.is_written else f"Kept {proposal.path}.")
    if approved_layer:
        lines.append(format_approval(approved_layer))
    if not snapshot.config.checks:
        lines.append("There are no checks, so merges are not tested. Add some to `merge.checks`.")
    if proposal.is_written:
        lines.append(f"Commit it. `{format_wtt_command('install')}` installs the hooks.")
    text = "\n".join(lines)
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty() and not is_json_requested()
    if not (is_interactive and proposal.is_written and proposal.checks):
        return CommandOutput(data, text)
    click.echo(text)
    if not click.confirm("Run the checks once now?", default=True):
        return CommandOutput(data)
    failure = check_working_files(snapshot, ConsoleReporter(always_show_output=True))
    if not failure:
        return CommandOutput(data, "The checks passed.")
    message = failure._replace(detail="").format_message(snapshot.current_worktree.name)
    remedy = f"Correct the code or {proposal.path}, then run `{format_wtt_command('trust')}`."
    return CommandOutput(data, f"{message}\n{remedy}", exit_status=1)
