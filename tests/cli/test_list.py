import json
import signal
import subprocess
import threading

import pytest

from tests.support import BIN_DIRECTORY, run_on_terminal


@pytest.fixture
def populated_repo(repo):
    repo.create_worktree("fresh")
    repo.create_worktree("conflicting").commit({"README": "theirs\n"})
    repo.create_worktree("a-very-long-branch-name/that-goes-on-and-on/日本語の名前").write_files(
        {"notes": "x"}
    )
    repo.create_worktree("done").commit({"done": ""})
    repo.run_git("merge", "done")
    repo.commit({"README": "ours\n"})
    return repo


def run_list_on_terminal(repo, **env):
    env = {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": "", **env}
    return run_on_terminal("wtt", "list", cwd=repo, env=env)


def test_list_json_reports_state_of_each_worktree(populated_repo):
    rows = {row["branch"][:6]: row for row in populated_repo.run_json("list")["worktrees"]}
    keys = ("ready", "dirty", "ahead", "behind", "landed", "conflicts", "kept")
    assert {name: tuple(row[key] for key in keys) for name, row in rows.items()} == {
        "main": (True, False, 0, 0, False, False, "protected"),
        "fresh": (True, False, 0, 2, False, False, "no-commits"),
        "confli": (True, False, 1, 2, False, True, "unmerged"),
        "a-very": (True, True, 0, 2, False, False, "no-commits"),
        "done": (True, False, 0, 1, True, False, None),
    }
    populated_repo.run_git("revert", "--no-edit", "HEAD")
    assert not any(row["conflicts"] for row in populated_repo.run_json("list")["worktrees"])


def test_list_on_terminal_fits_80_columns_and_honors_no_color(populated_repo):
    assert "\x1b[" in run_list_on_terminal(populated_repo)
    text = run_list_on_terminal(populated_repo, NO_COLOR="1")
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80
    assert "conflicts" in text


def test_list_in_pipe_prints_one_untruncated_line_per_worktree(populated_repo):
    lines = [line.split("\t") for line in populated_repo.run_wtt("list").stdout.splitlines()]
    assert [len(line) for line in lines] == [7] * 5
    assert sorted(line[0] for line in lines) == sorted(
        populated_repo.run_git("branch", "--format=%(refname:short)").split()
    )


def test_list_during_rebase_takes_no_git_lock(repo):
    worktree = repo.create_worktree("fix")
    for number in range(25):
        worktree.commit({f"file{number}": ""})
    stop_event = threading.Event()
    exit_statuses = []

    def list_repeatedly():
        while not stop_event.is_set():
            exit_statuses.append(repo.run_wtt("list", status=None).returncode)

    list_thread = threading.Thread(target=list_repeatedly)
    list_thread.start()
    try:
        while len(exit_statuses) < 8:
            worktree.run_git("rebase", "--force-rebase", "main")
    finally:
        stop_event.set()
        list_thread.join()
    assert set(exit_statuses) == {0}


def test_list_watch_prints_each_change_and_exits_on_interrupt(repo):
    command = [BIN_DIRECTORY / "wtt", "list", "--watch", "--json"]
    with subprocess.Popen(command, cwd=repo, stdout=subprocess.PIPE) as process:
        try:
            assert not json.loads(process.stdout.readline())["worktrees"][0]["dirty"]
            repo.write_files({"draft": ""})
            assert json.loads(process.stdout.readline())["worktrees"][0]["dirty"]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
