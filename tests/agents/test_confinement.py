"""A session in a linked worktree writes only there, and in worktrees that it created."""

import pytest

from tests.agents.hook_client import AGENT_NAMES, HookClient
from tests.support import Checkout
from worktree_tools.agents.programs import list_targets
from worktree_tools.agents.shell import parse_command_line

# MAIN is the main checkout. These run in a linked worktree, beside the worktree `other`.
OUTSIDE_WRITES = r"""
cd MAIN && npm test
cd ../other; git reset --hard
(cd "MAIN/sub" && make) | tee log
pushd MAIN >/dev/null; touch a
git -C MAIN commit -am x
git -C .. -C other clean -fd
git --git-dir=MAIN/.git --work-tree MAIN reset --hard
git --git-dir MAIN/.git/worktrees/other reset
GIT_DIR=MAIN/.git git commit
echo x > MAIN/f
npm test 2>> ../other/log
cat <<EOF > MAIN/new/f\nx\nEOF
ls | tee -a MAIN/f
d=MAIN; rm -rf "$d/sub"
for f in a b; do cp $f MAIN/sub/$f; done
cp -t MAIN a b
mv MAIN/f .
rm ../other/{f,README}
sed -i 's/a/b/' MAIN/f
sed -e s/a/b/ -i.bak f MAIN/f
perl -pi -e 's/a/b/' MAIN/f
find MAIN -name '*.pyc' -delete
make -C MAIN
npm --prefix=MAIN install
env -C MAIN make
timeout 5 nice -n 1 git -C MAIN stash
bash -lc 'cd MAIN && rm f'
echo "$(cd MAIN; touch f)"
cd "$(wtt path other)" && make
touch link-to-main/f
git worktree remove --force other
wtt undo other
rm -f 2>/dev/null MAIN/f
chmod -x MAIN/f
wtt exec --all -- make
wtt run --in other -- make
"""
INSIDE_WRITES = r"""
cd MAIN && git log | head
cd MAIN; for f in *; do cat "$f"; done
git -C MAIN diff > changes.patch
git -C MAIN fetch
cp MAIN/f .
diff MAIN/f f || npm test
(cd MAIN && ls); make
cd MAIN; cd -; make
cd nowhere; make
sed s/a/b/ MAIN/f > f
sed -i 's|MAIN/f|x|' f
rm link-to-main *.log
echo "cd MAIN && rm f" > notes.txt
cat <<'EOF' > script.sh\nrm MAIN/f\nEOF
git commit -m "rm MAIN/f"
npm test > /dev/null 2>&1
cd MAIN && wtt merge own
wtt exec --all -- git status
"""


@pytest.fixture
def worktree(repo):
    repo.commit({"f": "", "sub/f": ""})
    return repo.add_worktree("own")


def test_write_targets_leave_worktree_only_for_commands_that_write_elsewhere(repo, worktree):
    repo.add_worktree("other")
    (worktree / "link-to-main").symlink_to(repo)

    def writes_outside(line):
        command = line.replace("MAIN", str(repo.path)).replace(r"\n", "\n")
        commands = parse_command_line(command, worktree.path)
        targets = [target for item in commands for target in list_targets(item)]
        return any(not target.path.is_relative_to(worktree.path) for target in targets)

    assert [line for line in OUTSIDE_WRITES.strip().split("\n") if not writes_outside(line)] == []
    assert list(filter(writes_outside, INSIDE_WRITES.strip().split("\n"))) == []


def test_long_command_list_is_analyzed_to_its_end(tmp_path):
    commands = parse_command_line("true && " * 3000 + "touch /x/y", tmp_path)
    assert str(list_targets(commands[-2])[0].path) == "/x/y"


@pytest.mark.parametrize("name", AGENT_NAMES)
def test_write_to_other_checkout_is_refused_with_own_path(repo, worktree, name, tmp_path):
    agent = HookClient(worktree, "s", name)
    agent.start_turn()
    assert f'"{worktree / "sub/f"}"' in agent.edit_file(repo / "sub/f")
    assert f'"{worktree / "f"}"' in agent.run_command(f"echo x > {repo / 'f'}")
    assert repo.run_git("status", "--porcelain") == ""
    assert agent.edit_file("f") == agent.edit_file(tmp_path / "notes.txt") == ""


def test_confinement_is_disabled_only_by_approved_policy(repo, worktree):
    agent = HookClient(worktree, "s")
    repo.write_files({".worktree-tools.toml": "[policy]\nconfine_agents = false\n"})
    assert "another checkout" in agent.edit_file(repo / "f")
    repo.run_wtt("trust")
    assert agent.edit_file(repo / "f") == ""


def test_session_may_write_only_to_worktrees_that_it_created(repo, worktree):
    agent, foreign_worktree = HookClient(worktree, "s"), repo.add_worktree("foreign")
    agent.start_turn()
    assert agent.run_command("git worktree add -q ../by-git") == ""
    assert agent.edit_file("../by-git/f") == ""
    assert "another checkout" in agent.edit_file(foreign_worktree / "f")
    assert "another checkout" in HookClient(foreign_worktree, "t").edit_file("../by-git/f")


def test_cd_to_main_checkout_does_not_end_confinement(repo, worktree):
    HookClient(worktree, "s").start_turn()
    assert HookClient(worktree, "s").run_command(f"cd {repo.path}") == ""
    agent = HookClient(repo, "s")
    assert not agent.is_command_allowed("make")
    agent.start_turn()
    assert "another checkout" in agent.edit_file("f")
    assert agent.is_command_allowed(f"cd {worktree.path} && make")


def test_exit_worktree_tool_moves_session_to_main_checkout(repo, worktree):
    HookClient(worktree, "s").start_turn()
    agent = HookClient(repo, "s")
    agent.send_event("PostToolUse", tool_name="ExitWorktree", tool_input={})
    assert agent.edit_file("f") == ""


def test_isolated_subagent_is_confined_but_its_parent_is_not(repo, worktree):
    parent, subagent = HookClient(repo, "s"), HookClient(worktree, "s", agent_id="child")
    parent.start_turn()
    assert "another checkout" in subagent.edit_file(repo / "f")
    assert subagent.edit_file("f") == parent.edit_file(worktree / "f") == ""


def test_linked_path_and_own_git_directory_are_writable(repo, worktree):
    repo.write_files({".env": ""})
    (worktree / ".env").symlink_to(repo / ".env")
    agent = HookClient(worktree, "s")
    assert agent.edit_file(".env") == ""
    assert agent.is_command_allowed(f"rm -f {repo.path}/.git/worktrees/own/index.lock")


def test_worktrees_of_bare_repository_are_confined(repo, tmp_path):
    repo.run_git("clone", "-q", "--bare", ".", tmp_path / "bare.git")
    Checkout(tmp_path / "bare.git").run_shell("git worktree add -q ../a; git worktree add -q ../b")
    agent = HookClient(tmp_path / "a", "s")
    assert "another checkout" in agent.edit_file("../b/README")
    assert agent.edit_file("README") == agent.edit_file(repo / "README") == ""


def test_session_may_write_to_worktree_from_its_wtt_new(repo, worktree):
    agent = HookClient(worktree, "s", "codex")
    agent.start_turn()
    worktree.run_wtt("new", "second", env={"CODEX_THREAD_ID": "s"})
    assert agent.edit_file("../second/f") == ""


@pytest.mark.parametrize("command", ["rm -rf ..", "rm -rf ../*", "sed -i s/a/b/ ../*/f"])
def test_glob_or_ancestor_that_includes_sibling_is_refused(repo, worktree, command):
    repo.add_worktree("other")
    assert not HookClient(worktree, "s").is_command_allowed(command)


@pytest.mark.parametrize("agent_id", [None, "child"])
def test_codex_workdir_in_sibling_does_not_end_confinement(repo, worktree, agent_id):
    HookClient(worktree, "s", "codex").start_turn()
    agent = HookClient(repo.add_worktree("other"), "s", "codex", agent_id=agent_id)
    assert "another checkout" in agent.run_command("make")
