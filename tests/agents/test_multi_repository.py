import json
import sys

import pytest

from tests.support import Checkout, require_program

REPOSITORY_ARGS = ("--repo", "api", "--repo", "web")


def format_commit_script(*names, file="work"):
    commit = f"touch {file}; git add -A; git commit -qm work"
    return "; ".join(f"(cd {name}; {commit})" for name in names)


@pytest.fixture
def parent(tmp_path):
    """The directory of the repositories `api` and `web`, whose checks fail on a file `bad`."""
    for name in ("api", "web"):
        repository = Checkout.init(tmp_path / name)
        repository.write_files({".env": f"NAME={name}\n"})
        repository.configure('[merge]\nchecks = ["test ! -e bad"]')
    return Checkout(tmp_path)


def create_task(parent, name="fix"):
    return Checkout(parent.run_json("new", name, *REPOSITORY_ARGS)["path"])


def run_task(parent, *args, script, **options):
    args = ("run", "--json", *REPOSITORY_ARGS, *args, "--", "sh", "-ec", script)
    return json.loads(parent.run_wtt(*args, **options).stdout)


def list_branches(parent, name):
    return parent.run_git("-C", name, "branch", "--format=%(refname:short)").split()


def test_new_creates_ready_worktree_of_each_repository(parent):
    result = Checkout(parent / "web").run_json("new", "fix", *REPOSITORY_ARGS)
    task = parent / "api-worktrees/fix"
    assert (result["path"], result["branch"], result["ready"]) == (str(task), "fix", True)
    assert [item["path"] for item in result["worktrees"]] == [str(task / "api"), str(task / "web")]
    for name in ("api", "web"):
        assert (task / name / ".env").read_text() == f"NAME={name}\n"
        assert Checkout(parent / name).run_wtt("path", "fix").stdout.strip() == str(task / name)
    ports = {
        Checkout(task / name).run_shell("wtt exec . -- printenv WTT_PORT").stdout
        for name in ("api", "web")
    }
    assert len(ports) == 2


def test_setups_run_concurrently(parent):
    for name, other in (("api", "web"), ("web", "api")):
        command = f"touch $HOME/{name}; until test -e $HOME/{other}; do sleep 0.1; done"
        Checkout(parent / name).configure(f'[worktree]\nsetup = ["{command}"]')
    assert parent.run_json("new", "fix", *REPOSITORY_ARGS)["ready"]


@pytest.mark.parametrize(
    ("args", "code"),
    [
        (("used", *REPOSITORY_ARGS), "already-checked-out"),
        (("a..b", *REPOSITORY_ARGS), "bad-name"),
        (("fix", *REPOSITORY_ARGS, "--repo", "absent"), "no-repository"),
        (("fix", *REPOSITORY_ARGS, "--repo", "other/api"), "bad-name"),
    ],
)
def test_failed_creation_changes_no_repository(parent, args, code):
    Checkout(parent / "web").add_worktree("used")
    Checkout.init(parent / "other/api")
    assert parent.run_json("new", *args, status=1)["error"]["code"] == code
    assert not list(parent.path.glob("api-worktrees/*"))
    assert list_branches(parent, "api") == ["main"]
    assert len(parent.run_git("-C", "api", "worktree", "list").splitlines()) == 1


def test_path_dependency_resolves_inside_task(parent):
    require_program("npm")
    api, web = Checkout(parent / "api"), Checkout(parent / "web")
    api.commit(
        {"package.json": '{"name": "api", "version": "1.0.0"}', "index.js": "console.log(1)"}
    )
    web.write_files({"package.json": json.dumps({"dependencies": {"api": "file:../api"}})})
    web.run("npm", "install", "--offline", "--no-audit")
    web.commit()
    web.create_worktree("single")  # The manager's answer for a copy is remembered.
    result = parent.run_json("new", "fix", *REPOSITORY_ARGS)
    assert result["ready"]
    task = Checkout(result["path"])
    task.write_files({"api/index.js": "console.log(2)"})
    assert Checkout(task / "web").run("node", "-e", "require('api')").stdout == "2\n"


def test_editable_python_dependency_resolves_inside_task(parent):
    require_program("uv")
    api, web = Checkout(parent / "api"), Checkout(parent / "web")
    backend = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    api.commit(
        {
            "pyproject.toml": f'[project]\nname = "api"\nversion = "1"\n{backend}',
            "src/api/__init__.py": "print(1)",
        }
    )
    sources = '[tool.uv.sources]\napi = { path = "../api", editable = true }\n'
    web.write_files(
        {
            "pyproject.toml": '[project]\nname = "web"\nversion = "1"\n'
            f'dependencies = ["api"]\n{sources}'
        }
    )
    web.run("uv", "sync", "--offline", "--python", sys.executable)
    web.commit()
    web.create_worktree("single")  # The manager's answer for a copy is remembered.
    result = parent.run_json("new", "fix", *REPOSITORY_ARGS)
    assert result["ready"], result
    task = Checkout(result["path"])
    task.write_files({"api/src/api/__init__.py": "print(2)"})
    assert task.run(task / "web/.venv/bin/python", "-c", "import api").stdout == "2\n"


def test_remove_takes_all_members_or_none(parent):
    task = create_task(parent)
    task.write_files({"web/draft": "mine", "plan.md": "mine"})
    error = parent.run_json("remove", "fix", *REPOSITORY_ARGS, status=1)["error"]
    assert "remove --force --repo api --repo web fix" in error["remedy"]
    assert (task / "api/README").exists()
    assert len(parent.run_json("remove", "--force", "fix", *REPOSITORY_ARGS)["removed"]) == 2
    assert sorted(path.name for path in task.path.iterdir()) == [".wtt-task", "plan.md"]
    Checkout(parent / "web").run_wtt("restore", "fix")
    assert (task / "web/draft").read_text() == "mine"


def test_task_directory_has_hooks_and_goes_with_last_member(parent):
    Checkout(parent / "web").run_wtt("install", "--agent", "claude")
    task = create_task(parent)
    hooks = json.loads((task / ".claude/settings.local.json").read_text())["hooks"]
    assert "PreToolUse" in hooks
    assert "WorktreeCreate" not in hooks
    Checkout(parent / "api").run_wtt("install", "--agent", "gemini")
    assert (task / ".gemini/settings.json").exists()
    Checkout(parent / "api").run_wtt("uninstall")
    assert not (task / ".gemini").exists()
    Checkout(parent / "api").run_wtt("remove", "fix")
    assert task.path.exists()
    parent.run_wtt("remove", "fix", *REPOSITORY_ARGS)
    assert not task.path.exists()
    Checkout(parent / "web").run_wtt("restore", "fix")
    assert (task / ".claude/settings.local.json").exists()


@pytest.mark.parametrize("changed_names", [("api", "web"), ("web",)])
def test_run_merges_changed_members_and_removes_directory(parent, changed_names):
    parent.run_git("-C", "web", "branch", "fix")
    script = format_commit_script(*changed_names)
    result = run_task(parent, "--name", "fix", "--merge", script=script)
    assert [(r["branch"], r["merged"]) for r in result["results"]] == [("fix-2", True)] * len(
        changed_names
    )
    assert all((parent / name / "work").exists() for name in changed_names)
    assert not Checkout(result["path"]).path.exists()
    assert list_branches(parent, "api") == ["main"]


def test_run_stops_at_first_refusal_and_continues_in_same_directory(parent):
    script = f"{format_commit_script('api', file='bad')}; {format_commit_script('web')}"
    result = run_task(parent, "--name", "fix", "--merge", script=script, status=1)
    assert [item["reason"] for item in result["results"]] == ["checks-failed"]
    assert not (parent / "web/work").exists()
    assert len(result["kept"]) == 2
    script = f"rm api/bad; {format_commit_script('api')}"
    result = run_task(parent, "--in", "fix", "--merge", script=script)
    assert (parent / "web/work").exists()
    assert not Checkout(result["path"]).path.exists()


def test_retry_keeps_merged_member_for_refused_one(parent):
    first_attempt = f"{format_commit_script('api')}; {format_commit_script('web', file='bad')}"
    second_attempt = f"test -e api/work; rm web/bad; {format_commit_script('web')}"
    script = f'if test -z "${{WTT_FEEDBACK-}}"; then {first_attempt}; else {second_attempt}; fi'
    result = run_task(parent, "--merge", "--retries", "1", script=script)
    assert (parent / "api/work").exists()
    assert (parent / "web/work").exists()
    assert not Checkout(result["path"]).path.exists()


def test_run_redirects_variables_into_members(parent):
    env = {"API_FILE": str(parent / "api/README"), "WEB_FILE": str(parent / "web/README")}
    script = 'test "$API_FILE $WEB_FILE" = "$PWD/api/README $PWD/web/README"'
    assert len(run_task(parent, script=script, env=env)["removed"]) == 2


def test_run_skips_member_that_earlier_run_squashed(parent):
    Checkout(parent / "api").configure('[merge]\nstrategy = "squash"')
    commits = [format_commit_script("api", file=name) for name in ("one", "two")]
    script = "; ".join([*commits, format_commit_script("web", file="bad")])
    run_task(parent, "--name", "fix", "--merge", script=script, status=1)
    script = f"rm web/bad; {format_commit_script('web')}"
    result = run_task(parent, "--in", "fix", "--merge", script=script)
    assert (parent / "web/work").exists()
    assert not Checkout(result["path"]).path.exists()
