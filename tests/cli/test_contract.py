"""The contract of every command: help with an example, one JSON object, and its exit codes."""

import importlib
import json
import pkgutil
import re
import sys
import types
from pathlib import Path

import click
import pytest

import worktree_tools
from tests.support import Checkout
from worktree_tools.cli.app import wtt

REPOSITORY_COMMANDS = [
    ["apply", "x"],
    ["check"],
    ["clean"],
    ["diff"],
    ["doctor"],
    ["env"],
    ["init"],
    ["install"],
    ["list"],
    ["log"],
    ["merge", "x"],
    ["new", "x"],
    ["path", "x"],
    ["remove", "x"],
    ["restore", "x"],
    ["setup"],
    ["trash"],
    ["trust"],
    ["uninstall"],
]


def iterate_commands(group=wtt, path=()):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from iterate_commands(command, (*path, name))
        else:
            yield (*path, name), command


@pytest.mark.parametrize(("path", "command"), list(iterate_commands()), ids=str)
def test_help_of_every_command_has_example_and_json_option(path, command):
    text = command.get_help(click.Context(command))
    assert "Example:" in text
    assert f"wtt {path[0]}" in text.partition("Example:")[2]
    # Git and the agents decide what their hooks print.
    assert "--json" in text or path[0] in ("agent", "hook")


@pytest.mark.parametrize("call", REPOSITORY_COMMANDS, ids=" ".join)
def test_command_outside_repository_reports_cause_and_remedy(tmp_path, call):
    error = Checkout(tmp_path).run_json(*call, status=1)["error"]
    assert error["code"] == "no-repository"
    assert "git init" in error["remedy"]


@pytest.mark.parametrize("name", ["apply", "diff", "env", "merge", "path", "remove", "restore"])
def test_unknown_name_is_refused_without_shell_expansion(repo, name):
    error = repo.run_json(name, "$(touch run)", status=1)["error"]
    assert "$(touch run)" in error["message"]
    assert error["remedy"]
    assert not (repo / "run").exists()


@pytest.mark.parametrize("args", [["nonsense"], ["list", "--nonsense"], ["new"]])
def test_usage_error_exits_2_with_one_json_object(repo, args):
    assert json.loads(repo.run_wtt(*args, "--json", status=2).stdout)["error"]["code"] == "usage"


def test_deleted_working_directory_is_reported(repo):
    result = repo.run_shell("mkdir x; cd x; rmdir ../x; wtt list --json", status=1)
    assert json.loads(result.stdout)["error"]["code"] == "folder-missing"


def test_top_level_help_imports_no_command(repo):
    result = repo.run_wtt("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "restore" in result.stdout
    assert "worktree_tools.cli.app" in result.stderr
    assert "worktree_tools.cli.commands" not in result.stderr


def test_every_lazy_import_resolves():
    """A misspelt name in a `lazy import` would otherwise fail only on first use."""
    names = [
        info.name for info in pkgutil.walk_packages(worktree_tools.__path__, "worktree_tools.")
    ]
    names.remove("worktree_tools.__main__")
    assert len(names) > 100
    for module in map(importlib.import_module, names):
        for name in list(vars(module)):
            assert not isinstance(getattr(module, name), types.LazyImportType), (module, name)


@pytest.mark.parametrize("args", [["list"], ["hook", "post-merge", "0"]], ids=" ".join)
@pytest.mark.parametrize("debug", ["", "1"])
def test_unexpected_error_writes_traceback_to_log_and_prints_its_path(repo, args, debug):
    script = (
        "import subprocess; subprocess.Popen = None\n"
        "from worktree_tools.cli.main import main; main()"
    )
    result = repo.run(sys.executable, "-c", script, *args, env={"WTT_DEBUG": debug}, status=None)
    assert ("Traceback" in result.stderr) == bool(debug)
    log = Path(re.search(r"traceback in (.*)", result.stderr)[1]).read_text()
    assert "Traceback" in log
    assert "TypeError" in log
