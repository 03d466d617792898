"""The agents' own clients, with our hooks as `wtt install` writes them.

WTT_TEST_AGENT_CLIENTS is an npm prefix with the packages that docs/agents.md lists.
"""

import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.agents.hook_client import HookClient
from tests.agents.scripted_model import PORT
from tests.support import BIN_DIRECTORY, Checkout, require_program, run_program, skip_or_fail

URL = f"http://127.0.0.1:{PORT}"
UNSHARE_COMMAND = ("unshare", "--net", *(["--map-root-user"] if os.geteuid() else []))


class Client:
    program_directory = "node_modules/.bin"

    def __init__(self, programs, home):
        tools = [
            BIN_DIRECTORY,
            programs,
            *(Path(require_program(name)).parent for name in ("node", "git", "sh")),
        ]
        self.env = {"HOME": str(home), "PATH": os.pathsep.join(map(str, tools))}
        self.home = home

    def run_turn(self, directory, *steps, resume=False, wrapper_args=(), trusted_directory=None):
        """Return the text of each request that the model received."""
        self.write_config(trusted_directory or directory)
        job = {"args": [*wrapper_args, *self.build_args(resume)], "env": self.env, "steps": steps}
        model = Path(__file__).with_name("scripted_model.py")
        result = json.loads(
            directory.run(*UNSHARE_COMMAND, sys.executable, model, input=json.dumps(job)).stdout
        )
        assert result["status"] == 0, result["output"]
        assert len(result["requests"]) == len(steps) + 1, result["output"]
        return [
            re.sub(r'\\+"', "'", json.dumps(item[self.history_key])) for item in result["requests"]
        ]


class Codex(Client):
    name, history_key, model = "codex", "input", "gpt-5.5"

    def write_config(self, directory):
        Checkout(self.home).write_files(
            {
                ".codex/config.toml": f"""
                model = "{self.model}"
                model_provider = "scripted"
                sandbox_mode = "danger-full-access"
                [model_providers.scripted]
                name = "scripted"
                base_url = "{URL}/v1"
                [projects."{directory.path}"]
                trust_level = "trusted"
                """
            }
        )

    def build_args(self, resume):
        # Approving hooks takes its interactive screen; this is its option for automation.
        resume_args = ["resume", "--last"] if resume else []
        return ["codex", "exec", "--dangerously-bypass-hook-trust", *resume_args, "Do the task"]

    def build_edit_step(self, name, **step):
        patch = f"*** Begin Patch\n*** Add File: {name}\n+written\n*** End Patch\n"
        return {"tool": "apply_patch", "input": patch, **step}

    def build_shell_step(self, command):
        return {"tool": "exec_command", "input": {"cmd": command, "login": False}}


class Gemini(Client):
    name, history_key = "gemini", "contents"

    def write_config(self, directory):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False},
        }
        Checkout(self.home).write_files(
            {
                ".gemini/settings.json": json.dumps(settings),
                ".gemini/trustedFolders.json": json.dumps({str(self.home.parent): "TRUST_FOLDER"}),
            }
        )
        self.env |= {"GEMINI_API_KEY": "not-a-key", "GOOGLE_GEMINI_BASE_URL": URL}

    def build_args(self, resume):
        resume_args = ["--resume", "latest"] if resume else []
        return [
            "gemini",
            "--yolo",
            # Without this, Gemini refuses paths outside its directory before any hook runs.
            f"--include-directories={self.home.parent}",
            "--model",
            "gemini-2.5-pro",
            *resume_args,
            "--prompt",
            "Do the task",
        ]

    def build_edit_step(self, name, **step):
        return {"tool": "write_file", "input": {"file_path": name, "content": "written\n"}, **step}

    def build_shell_step(self, command):
        return {"tool": "run_shell_command", "input": {"command": command}}


class Claude(Client):
    name, history_key = "claude", "messages"

    def write_config(self, directory):
        self.env |= {
            "ANTHROPIC_BASE_URL": URL,
            "ANTHROPIC_API_KEY": "not-a-key",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # Telemetry and updates.
        }

    def build_args(self, resume):
        resume_args = ["--continue"] if resume else []
        return ["claude", *resume_args, "-p", "Do the task", "--allowedTools", "Bash,Write"]

    def build_edit_step(self, name, **step):
        return {"tool": "Write", "input": {"file_path": name, "content": "written\n"}, **step}

    def build_shell_step(self, command):
        return {"tool": "Bash", "input": {"command": command}}


class Copilot(Client):
    name, history_key, model = "copilot", "messages", "gpt-4.1"

    def write_config(self, directory):
        config = {"trustedFolders": [str(directory.path)]}
        Checkout(self.home).write_files({".copilot/config.json": json.dumps(config)})
        self.env |= {
            "COPILOT_OFFLINE": "true",  # No telemetry, updates or login.
            "COPILOT_PROVIDER_BASE_URL": f"{URL}/v1",
            "COPILOT_MODEL": self.model,
            "COPILOT_PROVIDER_WIRE_API": "responses"
            if self.history_key == "input"
            else "completions",
        }

    def build_args(self, resume):
        return ["copilot", "--allow-all", *(["--continue"] if resume else []), "-p", "Do the task"]

    def build_edit_step(self, name, **step):
        return {"tool": "create", "input": {"path": name, "file_text": "written\n"}, **step}

    def build_shell_step(self, command):
        return {"tool": "bash", "input": {"command": command, "description": "Run it"}}


class OpenCode(Client):
    name, history_key, path_key, shell_tool = "opencode", "messages", "path", "shell"
    server_args = ("--standalone",)

    def write_config(self, directory):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{URL}/v1", "apiKey": "not-a-key"},
            "models": {"model": {}},
        }
        config = {
            "model": "scripted/model",
            "provider": {"scripted": provider},
            "share": "disabled",
        }
        Checkout(self.home).write_files({".config/opencode/opencode.json": json.dumps(config)})
        self.env |= {"OPENCODE_DISABLE_AUTOUPDATE": "1", "OPENCODE_DISABLE_MODELS_FETCH": "1"}

    def build_args(self, resume):
        resume_args = ["--continue"] if resume else []
        return ["opencode", "run", *self.server_args, "--auto", *resume_args, "Do", "the", "task"]

    def build_edit_step(self, name, **step):
        return {"tool": "write", "input": {self.path_key: name, "content": "written\n"}, **step}

    def build_shell_step(self, command):
        return {"tool": self.shell_tool, "input": {"command": command, "description": "Run it"}}


class OpenCode1(OpenCode):
    path_key, shell_tool, server_args = "filePath", "bash", ()
    program_directory = "opencode-1/node_modules/.bin"  # Both versions have the same program name.

    def write_config(self, directory):
        super().write_config(directory)
        self.env["npm_config_offline"] = "true"  # It installs its plugin SDK at the start.


@pytest.fixture(
    params=[Codex, Gemini, Claude, Copilot, OpenCode, OpenCode1],
    ids=lambda client_type: client_type.__name__,
)
def client(request, repo, home):
    directory = os.environ.get("WTT_TEST_AGENT_CLIENTS")
    programs = Path(directory or "/absent", request.param.program_directory)
    if not (programs / request.param.name).exists():
        skip_or_fail(f"needs {request.param.__name__} in the npm prefix WTT_TEST_AGENT_CLIENTS")
    if run_program(
        require_program("unshare"),
        *UNSHARE_COMMAND[1:],
        require_program("ip"),
        "link",
        cwd="/",
        status=None,
    ).returncode:
        skip_or_fail("needs a network namespace")
    repo.run_wtt("install", "--agent", request.param.name)
    yield request.param(programs, home)
    assert not (repo / ".git/worktree-tools/failures.log").exists()


def test_model_receives_notes_except_own_edits(repo, client):
    worktree = repo.create_worktree("feature")
    first = client.run_turn(
        worktree,
        client.build_edit_step("own.txt"),
        client.build_shell_step("touch also-own"),
        trusted_directory=repo,
    )
    assert "is a git worktree on branch 'feature'" in first[0]
    assert (worktree / "own.txt").exists()
    assert (worktree / "also-own").exists()
    assert [item["title"] for item in repo.run_json("session", "list")["sessions"]] == [
        "Do the task"
    ]
    worktree.run_shell("git switch -qc other; echo more >> README")
    [second] = client.run_turn(worktree, resume=True, trusted_directory=repo)
    assert "switched from branch 'feature' to branch 'other'" in second
    assert "1 file changed since this session last looked: 'README'." in second


def test_refused_edit_is_not_applied(repo, client):
    assert HookClient(repo, "holder").edit_file("theirs.txt") == ""
    steps = (
        client.build_edit_step("no.txt"),
        client.build_shell_step("touch nor-this"),
        client.build_shell_step("cat README"),
    )
    requests = client.run_turn(repo, *steps)
    assert not (repo / "no.txt").exists()
    assert not (repo / "nor-this").exists()
    assert [text.count("session 'holder' is writing") for text in requests] == [0, 1, 2, 2]
    assert "hello" in requests[3]


@pytest.mark.parametrize("client", [Codex], indirect=True)
def test_edit_from_codex_script_is_refused(repo, client):
    HookClient(repo, "holder").edit_file("theirs.txt")
    client.model = "gpt-6-sol"  # Calls its tools only from JavaScript.
    script = (
        f"text(await tools.apply_patch({json.dumps(client.build_edit_step('no.txt')['input'])}))"
    )
    assert (
        "session 'holder' is writing" in client.run_turn(repo, {"tool": "exec", "input": script})[1]
    )
    assert not (repo / "no.txt").exists()


@pytest.mark.parametrize("client", [Codex, Gemini], indirect=True)
def test_switch_during_turn_is_reported_before_edit(repo, client):
    early = client.build_edit_step("early.txt", before="git switch -c other")
    requests = client.run_turn(repo, early, client.build_edit_step("later.txt"))
    assert "switched from branch 'main' to branch 'other'" in requests[1]
    assert not (repo / "early.txt").exists()
    assert (repo / "later.txt").exists()
    assert HookClient(repo, "next").edit_file("free.txt") == ""


def test_read_only_task_shares_session_and_cannot_edit(repo, client):
    wrapper_args = ("wtt", "run", "--read-only", "--name", "review", "--")
    client.server_args = ()  # `wtt run` adds them.
    requests = client.run_turn(repo, client.build_edit_step("no.txt"), wrapper_args=wrapper_args)
    assert "this session is read-only" in requests[1]
    assert not (repo / "no.txt").exists()
    [session] = repo.run_json("session", "list")["sessions"]
    assert (session["title"], session["agent"]) == ("review", client.name)


@pytest.mark.parametrize("client", [Codex, Gemini, OpenCode1], indirect=True)
def test_confined_edit_is_refused_and_reset_is_undone(repo, client):
    worktree = repo.create_worktree("feature")
    worktree.run_shell("echo staged >> README; git add README; echo draft > untracked")
    status = worktree.run_git("status", "--porcelain")
    steps = (
        client.build_edit_step(str(repo / "no.txt")),
        client.build_shell_step(f"git -C {repo.path} commit --allow-empty -m no"),
        client.build_shell_step("git reset --hard && git clean -fd"),
    )
    requests = client.run_turn(worktree, *steps, trusted_directory=repo)
    assert f"the same path is '{worktree / 'no.txt'}'" in requests[1]
    assert requests[2].count("in another checkout") == 2
    assert not (repo / "no.txt").exists()
    assert worktree.run_git("status", "--porcelain") == ""
    worktree.run_wtt("undo")
    assert worktree.run_git("status", "--porcelain") == status
    assert (worktree / "untracked").read_text() == "draft\n"


@pytest.mark.parametrize("client", [Copilot], indirect=True)
def test_copilot_patch_is_refused_once_beside_claude_hooks(repo, client):
    repo.run_wtt("install", "--agent", "claude")  # Copilot CLI runs these too.
    HookClient(repo, "holder").edit_file("theirs.txt")
    client.model, client.history_key = "gpt-5.5", "input"
    requests = client.run_turn(repo, Codex.build_edit_step(client, "no.txt"))
    assert requests[1].count("session 'holder' is writing") == 1
    assert not (repo / "no.txt").exists()
    assert {item["agent"] for item in repo.run_json("session", "list")["sessions"]} == {
        "claude",
        "copilot",
    }


@pytest.mark.parametrize("client", [Copilot, OpenCode], indirect=True)
def test_subagent_writes_under_lease_of_its_parent(repo, client):
    task = {"description": "Write", "prompt": "Write it"}
    step = {"tool": "subagent", "input": {**task, "agent": "general"}}
    if client.name == "copilot":
        options = {"agent_type": "general-purpose", "name": "child", "mode": "sync"}
        step = {"tool": "task", "input": {**task, **options}}
    client.run_turn(
        repo, client.build_edit_step("parent"), step, client.build_edit_step("child"), None
    )
    assert (repo / "child").exists()
    assert len(repo.run_json("session", "list")["sessions"]) == 1


@pytest.mark.parametrize("client", [Claude, Copilot, OpenCode], indirect=True)
def test_agent_in_task_directory_writes_only_to_members(repo, client, tmp_path):
    other = Checkout.init(tmp_path / "web")
    task = Checkout(repo.run_json("new", "fix", "--repo", "app", "--repo", "web")["path"])
    task.write_files({"web/draft": "mine"})
    steps = (
        client.build_edit_step("app/new.txt"),
        client.build_edit_step(str(other / "no.txt")),
        client.build_shell_step("rm web/draft"),
    )
    assert "in another checkout" in client.run_turn(task, *steps)[2]
    assert (task / "app/new.txt").exists()
    assert not (other / "no.txt").exists()
    assert not (task / "web/draft").exists()
    Checkout(task / "web").run_wtt("undo")
    assert (task / "web/draft").read_text() == "mine"


@pytest.mark.parametrize("client", [Claude], indirect=True)
def test_claude_enters_ready_worktree_from_our_hook(repo, client):
    repo.write_files({".env": "KEY=1\n"})
    repo.run_git("config", "core.hooksPath", ".githooks")
    client.build_args = lambda resume: [*Claude.build_args(client, resume), "--worktree", "fix"]
    client.run_turn(repo, client.build_shell_step("cp .env copied"))
    assert Path(repo.run_wtt("path", "fix").stdout.strip(), "copied").read_text() == "KEY=1\n"
