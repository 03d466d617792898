import click

from worktree_tools.agents.session_management import open_current_store, read_session_notes
from worktree_tools.cli.console import print_message
from worktree_tools.cli.output import CommandOutput, define_command


@define_command("notes", example="wtt notes --session my-agent-7")
@click.option(
    "--session",
    "session_id",
    metavar="ID",
    required=True,
    envvar="WTT_SESSION",
    help="Any id that you choose. `wtt run` sets it as WTT_SESSION.",
)
@click.option("--peek", is_flag=True, help="Do not mark the notes as delivered.")
def show_notes(session_id: str, peek: bool) -> CommandOutput:
    """Show what changed since this session last asked.

    Branch switches, changed files, a missing directory and the results of detached merges are each
    shown once. The first call registers the session in the current directory.
    """
    notes = read_session_notes(session_id, peek=peek)
    if (database := open_current_store().database).is_in_memory:
        print_message(
            f"{database.paths.state_directory} is read-only, so these notes will be repeated, "
            "and a new session is not registered."
        )
    data = [{"kind": note.kind, "message": note.message, **note.details} for note in notes]
    return CommandOutput({"notes": data}, "\n".join(note.message for note in notes))
