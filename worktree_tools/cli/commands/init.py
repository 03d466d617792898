import sys
from collections.abc import Iterator

import click

from worktree_tools.cli.console import ConsoleReporter, print_message
from worktree_tools.cli.output import CommandOutput, define_command, is_json_requested
from worktree_tools.cli.views.approval import format_approval
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.scan import measure_tree
from worktree_tools.formatting import escape_control_characters, format_size
from worktree_tools.fs import path_exists, read_bytes_if_exists, write_atomically
from worktree_tools.git_hooks.installer import refresh_hooks
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.proposals import config_file
from worktree_tools.proposals.detection import ProposedConfig, propose_config
from worktree_tools.provision.files.copy_plan import describe_uncopied_paths, list_uncopied_paths
from worktree_tools.repository import RepositorySnapshot, read_repository_snapshot
from worktree_tools.storage.paths import PROJECT_CONFIG_NAME


@define_command("init", example="wtt init --verify && wtt install")
@click.option("--verify", is_flag=True, help="Try each command, and comment out those that fail.")
def initialize_config(verify: bool) -> CommandOutput:
    """Detect the project, and write and approve .worktree-tools.toml.

    It proposes merge checks, setup commands and ports. A terminal offers --verify, which runs the
    commands in the check worktree. A file that you have edited is kept, shown and approved.
    """
    snapshot = read_repository_snapshot()
    if not snapshot.source_path:
        message = (
            f"No worktree has {snapshot.target} checked out, so there is no directory "
            f"for {PROJECT_CONFIG_NAME}."
        )
        remedy = f"Run `{format_wtt_command('new', snapshot.target)}` first."
        raise WttError(ErrorCode.NO_WORKTREE, message, remedy)
    path, config = snapshot.source_path / PROJECT_CONFIG_NAME, propose_config(snapshot)
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty() and not is_json_requested()
    if path_exists(path):
        is_written = (
            verify and read_bytes_if_exists(path) == config_file.format_config(config).encode()
        )
    else:
        is_written = bool(config.projects or config.proposals or config.env_templates)
    if is_written:
        if config.proposals and (verify or (is_interactive and _confirm_verification(config))):
            config = config_file.verify_proposals(snapshot, config, ConsoleReporter())
        write_atomically(path, config_file.format_config(config).encode())
    elif verify and path.exists():
        print_message(f"Nothing was verified. `{format_wtt_command('check')}` runs your checks.")
    snapshot = snapshot.reload()
    if is_interactive:
        _offer_install_method(snapshot)
    lines = ["Found no project to configure, so nothing was written. wtt works without a config."]
    if path.exists():
        approved_layer = snapshot.approve_config()
        snapshot = snapshot.reload()
        refresh_hooks(snapshot)
        lines = [*_describe_detection(config), f"{'Wrote' if is_written else 'Kept'} {path}."]
        lines.append(format_approval(approved_layer) if approved_layer else "")
        if not snapshot.config.checks:
            lines.append(
                "There are no checks, so merges are not tested. Add some to `merge.checks`."
            )
    lines.append(describe_uncopied_paths(snapshot))
    if is_written:
        lines.append(f"Commit {path.name}. `{format_wtt_command('install')}` installs the hooks.")
    layer = snapshot.project_layer or {}
    data = {
        "path": path,
        "written": is_written,
        "projects": [{"manager": p.manager, "root": p.root} for p in config.projects],
        "setup": layer.get("worktree.setup", []),
        "checks": layer.get("merge.checks", []),
        "env": layer.get("worktree.env", {}),
        "rejected": [
            {"command": p.shell_line, "reason": p.rejection_reason}
            for p in config.proposals
            if p.failure
        ],
        "uncopied": list_uncopied_paths(snapshot),
    }
    return CommandOutput(data, "\n".join(filter(None, lines)))


def _confirm_verification(config: ProposedConfig) -> bool:
    click.echo("Proposed commands:")
    for proposal in config.proposals:
        click.echo(f"  {escape_control_characters(proposal.shell_line)}")
    return click.confirm("Try them now, in a separate checkout?", default=True)


def _describe_detection(config: ProposedConfig) -> Iterator[str]:
    labels = [p.manager + ("" if p.root == "." else f" in {p.root}") for p in config.projects]
    if labels:
        yield f"Found {', '.join(labels)}."
    for proposal in config.proposals:
        if failure := proposal.failure:
            yield f"Left out `{proposal.shell_line}`: {proposal.rejection_reason}"
            yield f"  Full output: {failure.log_path}" if failure.log_path else ""


def _offer_install_method(snapshot: RepositorySnapshot) -> None:
    projects = config_file.list_linkable_projects(snapshot)
    if (
        not projects
        or config_file.has_method_setting(snapshot)
        or config_file.can_clone_into_worktrees(snapshot)
    ):
        return
    paths = [
        snapshot.source_directory / path for p in projects for path in p.list_installed_paths()
    ]
    size = format_size(sum(measure_tree(path).size_bytes for path in paths))
    managers = " and ".join(sorted({project.manager for project in projects}))
    click.echo(
        f"This file system cannot clone files, so each worktree copies {size} of dependencies.\n"
        f'With `method = "install"`, {managers} would link them from a store and save that space.\n'
        "An edit to an installed file would then reach every project that uses the store."
    )
    if click.confirm("Use it in this clone?", default=False):
        config_file.set_install_method(snapshot)
        click.echo(f"Wrote {snapshot.paths.local_config}.")
