"""The README's commands, run as a new user would, from an installed package."""

import json
import os
import re
import shutil
import sys

import pytest

from tests.support import PROJECT_ROOT, require_program
from tests.support.source_repository import get_source_repository

README = (PROJECT_ROOT / "README.md").read_text()
PAGES = [*sorted(PROJECT_ROOT.glob("*.md")), *sorted(PROJECT_ROOT.glob("docs/*.md"))]


def get_code_block(language):
    return re.search(f"```{language}\n(.*?)```", README, re.DOTALL)[1]


def test_readme_commands_install_run_and_uninstall(repo, home, tmp_path_factory, monkeypatch):
    require_program("npm")
    (home / "worktree-tools").symlink_to(get_source_repository(tmp_path_factory.getbasetemp()).path)
    python = home / "python"
    python.mkdir()
    (python / "python3").symlink_to(os.path.realpath(sys.executable))
    search_path = [entry for entry in os.get_exec_path() if not shutil.which("wtt", path=entry)]
    monkeypatch.setenv("PATH", os.pathsep.join([f"{home}/.local/bin", str(python), *search_path]))
    repo.commit({"package.json": json.dumps({"scripts": {"test": "node ."}}), "index.js": ""})
    repo.write_files({"node_modules/.cache/x": "", ".env": "A=1\n"})
    hooks = sorted(os.listdir(repo / ".git/hooks"))

    repo.run_shell(get_code_block("sh"))
    lines = get_code_block("console").splitlines()
    commands = [line[2:] for line in lines if line.startswith(("$ git", "$ ("))]
    output = repo.run_shell("exec 2>&1\n" + "\n".join(commands)).stdout
    expected_lines = [line for line in lines if line[2:] not in commands]
    output = output.replace(str(repo.path.parent), "~")
    assert output.replace("(copy)", "(reflink)").splitlines() == expected_lines
    assert "csv" in (repo / "index.js").read_text()

    repo.run_shell("wtt restore fix-export; wtt doctor; wtt uninstall")
    assert sorted(os.listdir(repo / ".git/hooks")) == hooks


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
