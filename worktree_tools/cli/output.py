"""The output conventions of every command: `--json`, an example in the help, and errors."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import click

from worktree_tools.cli.console import print_message
from worktree_tools.errors import WttError

# Built with literal keys, never from the field names of a record. Values may include paths.
type JsonObject = Mapping[str, object]


class CommandOutput(NamedTuple):
    data: JsonObject | None  # Printed with `--json`. None if the command has streamed its output.
    text: str = ""  # Printed otherwise.
    exit_status: int = 0


def define_command(
    name: str, *, example: str, **settings: Any
) -> Callable[[Callable[..., CommandOutput]], click.Command]:
    """Return a decorator that makes a click command, with `--json`, from a function."""

    def decorate(function: Callable[..., CommandOutput]) -> click.Command:
        @functools.wraps(function)
        def run_and_print(as_json: bool, **arguments: object) -> None:
            output = function(**arguments)
            if as_json and output.data is not None:
                click.echo(format_json(output.data))
            elif output.text:
                click.echo(output.text, color=True)
            raise click.exceptions.Exit(output.exit_status)

        epilog = "\b\nExample:\n  " + example.replace("\n", "\n  ")
        command: click.Command = click.command(name, epilog=epilog, **settings)(run_and_print)
        json_help = "Print one JSON object."
        command.params.append(click.Option(["--json", "as_json"], is_flag=True, help=json_help))
        return command

    return decorate


def is_json_requested() -> bool:
    return bool(click.get_current_context().params["as_json"])


def format_json(data: JsonObject) -> str:
    return json.dumps(data, default=os.fspath)


def serialize_error(error: WttError) -> JsonObject:
    return {"code": error.code, "message": error.message, "remedy": error.remedy}


def print_error(error: WttError, as_json: bool) -> None:
    if as_json:
        click.echo(format_json({"error": serialize_error(error)}))
    else:
        print_message(str(error))
