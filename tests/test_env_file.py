import re
from pathlib import Path

import pytest

from worktree_tools.config.env_file import SourceReferences, set_env_values


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ("export port=3000 # web\n", "export port=1 # web\n"),
        ("\n\n  port = 'a # b'  # web\r\nx=2\r\n", "\n\n  port=1  # web\r\nx=2\r\n"),
        ('port="a\\"\nb"\nx=2', "port=1\nx=2"),
        ("port=a#b", "port=1"),
        ("port= # web\n", "port=1 # web\n"),
        ("'port'=2\nport\n", "'port'=1\nport=1\n"),
        ("# port=2\nsupport=2", "# port=2\nsupport=2\nport=1\n"),
    ],
)
def test_set_env_values_replaces_only_the_value(original, expected):
    assert set_env_values(original.encode(), {"port": "1"}).decode() == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("file://HOME/code/app/a:HOME/code/app", "file:///new/a:/new"),
        ('"${DATA:-HOME/code/app/a}"', '"${DATA:-/new/a}"'),
        ("~/code/app/a", "/new/a"),
        ("$HOME/code/app ${HOME}/code/app", "/new /new"),
        ("sqlite:///HOME/link/app/a", "sqlite:////new/a"),
        ("HOME/code/app-data", None),
        ("/backupHOME/code/app", None),
        ("HOME/code/app/.trees/fix/a", None),
        ("https://example.invalid/app", None),
    ],
)
def test_relocate_replaces_every_spelling_of_the_source(home, value, expected):
    source = home / "code/app"
    source.mkdir(parents=True)
    (home / "link").symlink_to("code")
    value = re.sub(r"(?<![${])HOME", str(home), value)
    references = SourceReferences(f"A={value}".encode(), source, [source / ".trees/fix"])
    assert references.relocate(Path("/new")).decode() == f"A={expected or value}"
