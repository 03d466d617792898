import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.agents.hooked import NAMES, Agent, sleeper
from tests.support import Checkout
from worktree_tools.git.repo import discover
from worktree_tools.sessions import lease, store


def grow_idle(repo):
    discover(repo.path).state.run("UPDATE sessions SET active = active - ?", [lease.IDLE_SECONDS])


@pytest.mark.parametrize(("one", "other"), [(NAMES[n - 1], NAMES[n]) for n in range(4)])
def test_one_writer_until_its_turn_ends(repo, one, other):
    first, second = Agent(repo, "first", one), Agent(repo, "second", other)
    first.turn("Fix the export")
    assert first.may("git log")
    assert second.may("rm x")
    second.stop()
    assert first.edit("a") == ""
    refusal = second.edit("b")
    assert f'{one} session "first" ("Fix the export")' in refusal
    assert "wtt new" in refusal
    assert not second.may("npm test")
    assert second.may("git diff | head")
    assert second.may("wtt new mine")
    first.stop()
    assert second.edit("b") == ""


def test_of_twenty_at_once_exactly_one_gets_it(repo):
    agents = [Agent(repo, f"s{number}", NAMES[number % 4]) for number in range(20)]
    with ThreadPoolExecutor(20) as pool:
        assert sum(pool.map(lambda agent: agent.may("touch x"), agents)) == 1


def test_it_ends_with_the_holders_process(repo):
    with sleeper() as process:
        Agent(repo, "first", env={"CLAUDE_PID": str(process.pid)}).edit("a")
        assert not Agent(repo, "second").may("touch b")
    assert Agent(repo, "second").may("touch b")


def test_the_shell_that_runs_the_hook_is_not_taken_for_the_agent(repo):
    agent = Agent(repo, "first", "codex")
    repo.run_shell("wtt agent codex || true", input=agent.payload(2, **agent.edit_call("a")))
    assert not Agent(repo, "second").may("touch b")


def test_it_ends_after_five_idle_minutes_even_if_a_command_never_reported_its_end(repo):
    with sleeper() as process:
        assert Agent(repo, "first", env={"CLAUDE_PID": str(process.pid)}).may("make")
        grow_idle(repo)
        assert Agent(repo, "second").may("touch b")


def test_the_asking_hook_is_not_taken_for_the_holders_command(repo):
    first, second = Agent(repo, "first", "cursor"), Agent(repo, "second", "cursor")
    payloads = [each.payload(2, **each.shell_call("make")) for each in (first, second)]
    editor = (
        "import subprocess, sys\n"
        "for line in sys.stdin:\n"
        "    subprocess.run('wtt agent cursor || :', shell=True, input=line.encode())"
    )
    with subprocess.Popen([sys.executable, "-c", editor], stdin=-1, stdout=-1, text=True) as both:
        for payload in payloads:
            print(payload, file=both.stdin, flush=True)
            assert both.stdout.readline() == "{}\n"
            grow_idle(repo)


def test_it_lasts_while_a_command_really_runs(repo):
    with subprocess.Popen(["sh", "-c", "read go; echo; cat; :"], stdin=-1, stdout=-1) as process:
        assert Agent(repo, "first", env={"CLAUDE_PID": str(process.pid)}).may("make")
        process.stdin.write(b"\nrunning\n")
        process.stdin.flush()
        assert process.stdout.read(9) == b"\nrunning\n"
        grow_idle(repo)
        assert not Agent(repo, "second").may("touch b")


@pytest.mark.parametrize("named", [[], ["first"]])
def test_release(repo, named):
    Agent(repo, "first").edit("a")
    assert repo.run_json("session", "release", *named) == {"released": [str(repo.path)]}
    assert Agent(repo, "second").may("touch b")


def test_the_folder_is_that_of_the_edited_path(repo, tmp_path):
    work, elsewhere = repo.add_worktree("work"), Checkout.init(tmp_path / "elsewhere")
    (tmp_path / "link").symlink_to(work)
    first = Agent(repo, "first")
    assert first.edit(tmp_path / "link/a") == first.edit(elsewhere / "a") == ""
    assert first.edit(tmp_path / "scratch") == ""
    assert Agent(repo, "second").may("touch b")
    assert not Agent(work, "third").may("touch b")
    assert not Agent(elsewhere, "fourth").may("touch b")
    assert work.path in [s.path for s in store.live(discover(repo.path).state) if s.id == "first"]
    first.stop()
    assert Agent(work, "third").may("touch b")
    assert Agent(elsewhere, "fourth").may("touch b")


def test_a_refused_session_can_work_in_the_worktree_that_it_makes(repo):
    Agent(repo, "first").edit("a")
    second, work = Agent(repo, "second", "gemini"), repo.create_worktree("mine")
    assert second.may(f"cd '{work.path}' && npm test")
    assert second.may("npm test", dir_path=str(work.path))
    assert not second.may(f"cd {work.path} && rm {repo.path}/README")
    assert not second.may("cd / && make")
    assert not second.may("cd nowhere; make")


def test_every_file_of_a_patch_counts(repo):
    work = repo.add_worktree("work")
    Agent(work, "first").edit("a")
    patch = f"*** Begin Patch\r\n*** Update File: README\r\n*** Move to: {work / 'b'}\r\n"
    call = {"tool_name": "apply_patch", "tool_input": {"command": patch}}
    assert '"first"' in Agent(repo, "second", "codex").send("PreToolUse", **call)
