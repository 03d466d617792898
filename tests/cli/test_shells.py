"""`wtt path`, `wtt cd` and completion, typed into real shells on a terminal."""

import os
import re
import select
import subprocess
from contextlib import contextmanager

import pytest

from tests.support import require_program, wait_until

SHELLS = {
    "bash": (["--norc", "-i"], 'eval "$(wtt shell-init bash)"'),
    "zsh": (["-f", "-i"], 'eval "$(wtt shell-init zsh)"'),
    "fish": (["--no-config", "-i"], "wtt shell-init fish | source"),
}


class Terminal:
    def __init__(self, descriptor, report_path):
        self.descriptor = descriptor
        self.report_path = report_path
        self.screen = ""

    def type_text(self, text):
        os.write(self.descriptor, text.encode())

    def read_until(self, condition):
        """Return once `condition` holds and `screen` has all the output that preceded that."""

        def poll():
            value = condition()
            while select.select([self.descriptor], [], [], 0)[0]:
                chunk = os.read(self.descriptor, 65536).decode(errors="replace")
                self.screen += chunk
                if re.search(r"\x1b\[0?c", chunk):  # fish 4 waits for the device attributes.
                    self.type_text("\x1b[?1;0c")
            return value

        return wait_until(poll)

    def start_line(self, line):
        self.screen = ""
        self.type_text(f"{line}; pwd >{self.report_path}\n")

    def wait_for_directory(self):
        """Return the shell's working directory after the line has run."""
        text = self.read_until(lambda: self.report_path.exists() and self.report_path.read_text())
        self.report_path.unlink()
        return text.rstrip("\n")

    def run_line(self, line):
        self.start_line(line)
        return self.wait_for_directory()


@contextmanager
def open_terminal(shell, cwd, tmp_path):
    options, init = SHELLS[shell]
    controller, device = os.openpty()
    process = subprocess.Popen(
        [require_program(shell), *options],
        cwd=cwd,
        env={**os.environ, "TERM": "xterm"},
        preexec_fn=lambda: os.login_tty(device),
    )
    try:
        session = Terminal(controller, tmp_path / "pwd")
        session.run_line(init)
        yield session
    finally:
        process.kill()
        os.close(controller)
        os.close(device)
        process.wait()


@pytest.mark.parametrize("shell", SHELLS)
def test_cd_supports_names_completion_and_prompt(shell, repo, tmp_path):
    spaced = tmp_path / "café au lait"
    repo.run_git("worktree", "add", "-b", "fix/export", spaced)
    tricky = repo.add_worktree("odd-$(pwd)'x")
    other = repo.add_worktree("fix/import")
    with open_terminal(shell, repo, tmp_path) as session:
        assert session.run_line("wtt cd fix/export") == str(spaced)
        assert session.run_line("wtt cd nowhere") == str(spaced)
        assert "No worktree has the name" in session.screen
        assert session.run_line("wtt cd --help") == str(spaced)
        assert "Example" in session.screen
        assert session.run_line("wtt cd fix/im\t") == str(other.path)
        assert session.run_line("wtt cd odd\t") == str(tricky.path)
        assert session.run_line("wtt cd -") == str(other.path)
        assert session.run_line("wtt cd od") == str(tricky.path)
        session.run_line("wtt pa\tmain")
        assert f"{repo.path}\r\n" in session.screen

        session.start_line("wtt cd")
        session.read_until(lambda: "Number" in session.screen)
        session.type_text("FIX\nexp\n")
        assert session.wait_for_directory() == str(spaced)
        session.start_line("wtt cd")
        session.read_until(lambda: "Number" in session.screen)
        session.type_text("1\n")
        assert session.wait_for_directory() == str(repo.path)


@pytest.mark.parametrize("shell", SHELLS)
def test_merge_from_inside_worktree_changes_to_main_checkout_and_removes_it(shell, repo, tmp_path):
    worktree = repo.create_worktree("fix")
    worktree.commit({"source/work": ""})
    worktree.write_files({"uncommitted": ""})
    with open_terminal(shell, worktree / "source", tmp_path) as session:
        assert session.run_line("wtt merge") == str(worktree / "source")
        (worktree / "uncommitted").unlink()
        assert session.run_line("wtt merge") == str(repo.path)
    assert (repo / "source/work").exists()
    assert not worktree.path.exists()


def test_path_prints_worktree_directory_or_error_code(repo):
    worktree = repo.add_worktree("a/b")
    assert repo.run_wtt("path", "a/b").stdout == f"{worktree.path}\n"
    assert worktree.run_json("path", "main") == {"path": str(repo.path), "branch": "main"}
    assert repo.run_json("path", "c", status=1)["error"]["code"] == "unknown-worktree"
    worktree.path.rename(worktree.path.with_name("moved"))
    assert repo.run_json("path", "a/b", status=1)["error"]["code"] == "folder-missing"


def test_cd_never_prompts_without_a_terminal(repo):
    assert "Give a NAME" in repo.run_wtt("cd", status=2).stderr


def test_completion_is_silent_outside_a_repository(repo):
    repo.path = repo.path.parent
    words = {"_WTT_COMPLETE": "bash_complete", "COMP_WORDS": "wtt cd ", "COMP_CWORD": "2"}
    result = repo.run_wtt(env=words)
    assert (result.stdout.strip(), result.stderr) == ("", "")
