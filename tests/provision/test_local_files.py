"""Ignored files other than dependencies: tool config, links, `.env` and `--refresh`."""

import os

import pytest

from tests.provision.results import get_finding_codes, list_provisioned_paths
from tests.support import Checkout


def test_ignored_tool_config_is_copied_and_tracked_config_is_not_reported(repo, tmp_path):
    names = [".npmrc", "web/.yarnrc.yml", "mise.local.toml", ".cargo/config.toml"]
    ignored = "/.npmrc\n.yarnrc.yml\nmise.local.toml\n.cargo/\n.pre-commit-config.yaml\n"
    repo.commit({".gitignore": ignored, "web/.npmrc": "tracked"})
    repo.write_files({**dict.fromkeys(names, "x"), "../generated.yaml": "repos: []"})
    (repo / ".pre-commit-config.yaml").symlink_to(tmp_path / "generated.yaml")
    result = repo.run_json("new", "fix")
    assert list_provisioned_paths(result) == sorted([*names, ".pre-commit-config.yaml"])
    assert result["findings"] == []


def test_untrusted_commit_receives_no_tool_config(repo):
    repo.commit({".gitignore": ".npmrc\n"})
    repo.write_files({".npmrc": "token"})
    commit = repo.run_git("commit-tree", "-p", "HEAD", "-m", "fork", "HEAD^{tree}")
    result = repo.run_json("new", "fix", "--from", commit)
    assert (result["placed"], get_finding_codes(result)) == ([], {None: "untrusted"})


def test_env_named_pipe_is_linked_and_dangling_link_is_reported(repo):
    os.mkfifo(repo / ".env")
    (repo / ".env.local").symlink_to("../nothing")
    repo.configure('[worktree]\nenv = { PORT = "{port}" }')
    result = repo.run_json("new", "fix", timeout=60)
    assert get_finding_codes(result) == {".env": "shared-link", ".env.local": "absent"}
    assert (Checkout(result["path"]) / ".env").is_fifo()


@pytest.mark.parametrize("is_absolute", [False, True])
def test_link_between_copied_files_stays_a_link_inside_the_worktree(app, is_absolute):
    app.commit({"apps/web/page": ""})
    (app / "apps/web/.env").symlink_to(app / ".env" if is_absolute else "../../.env")
    worktree = app.create_worktree("fix")
    assert os.readlink(worktree / "apps/web/.env") == "../../.env"
    assert worktree.run_json("setup", "--refresh")["findings"] == []


def test_env_templates_are_written_through_a_link_only_to_a_copied_file(repo):
    repo.write_files({".env.local": "A=1\n"})
    (repo / ".env").symlink_to(".env.local")
    repo.configure('[worktree]\nenv = { NAME = "{slug}" }')
    worktree = repo.create_worktree("one")
    assert (worktree / ".env").is_symlink()
    assert (worktree / ".env.local").read_text() == "A=1\nNAME=one\n"
    repo.run_shell("git add -f .env.local; git commit -m tracked")
    worktree = repo.create_worktree("two")
    assert (worktree / ".env").read_text() == "A=1\n"
    assert worktree.run_json("env")["NAME"] == "two"
    assert worktree.run_git("status", "--porcelain") == ""


def test_included_directory_is_copied_without_the_worktrees_in_it(repo):
    repo.commit({".gitignore": ".claude/\n", ".worktreeinclude": ".claude/\n"})
    repo.write_files({".claude/skills/x/SKILL.md": "", ".claude/settings.local.json": "{}"})
    repo.run_git("worktree", "add", ".claude/worktrees/earlier")
    result = repo.run_json("new", "fix")
    assert list_provisioned_paths(result) == [".claude/settings.local.json", ".claude/skills"]
    assert get_finding_codes(result) == {".claude/worktrees/earlier": "absent"}


@pytest.mark.parametrize("branch", ["fix", "fix#1;$(false)"])
def test_env_paths_into_the_source_are_relocated(app, branch):
    app.write_files({".env": f"DB=sqlite:///{app.path}/dev.db # db\nOTHER={app.path}-data\n"})
    result = app.run_json("new", branch)
    assert (result["ready"], result["findings"]) == (True, [])
    worktree = Checkout(result["path"])
    printed = worktree.run_shell('. ./.env; echo "$DB $OTHER"').stdout
    assert printed == f"sqlite:///{worktree.path}/dev.db {app.path}-data\n"


def test_relocated_env_path_that_was_not_copied_is_reported(app):
    app.write_files({".env": f"KEY_FILE={app.path}/keys/dev.pem\n", "keys/dev.pem": ""})
    result = app.run_json("new", "fix")
    assert (result["ready"], get_finding_codes(result)) == (True, {"keys/dev.pem": "absent"})


def test_refresh_replaces_unedited_files_and_extends_edited_env(repo):
    repo.commit({".gitignore": ".env*\ncerts/\n*.key\n"})
    repo.configure('[worktree]\ncopy = [".env*", "certs", "*.key"]\nenv = { NAME = "{slug}" }')
    names = ["certs/unedited", "certs/edited", "unedited.key", "edited.key"]
    repo.write_files({".env": "A=1\n", ".env.local": "A=1\n", **dict.fromkeys(names, "old")})
    worktree = repo.create_worktree("fix")
    worktree.write_files(
        {".env.local": "A=edited", "certs/edited": "edited", "edited.key": "edited"}
    )
    for version in ("new", "newer"):
        env_text = f"A=2\nexport B={repo.path}/x # b\n"
        repo.write_files({".env": f"A={version}\n", ".env.local": env_text})
        repo.write_files(dict.fromkeys([*names, "certs/added"], version))
        result = worktree.run_json("setup", "--refresh")
        contents = [(worktree / name).read_text() for name in [*names, "certs/added"]]
        assert contents == [version, "edited", version, "edited", version]
        assert (worktree / ".env").read_text() == f"A={version}\nNAME=fix\n"
        assert (
            worktree / ".env.local"
        ).read_text() == f"A=edited\nexport B={worktree.path}/x # b\n"
        assert set(get_finding_codes(result)) == {"certs/edited", "edited.key"}


def test_refresh_keeps_an_edit_made_before_env_templates_were_written(app):
    worktree = app.create_worktree("fix")
    worktree.write_files({".env": "SECRET=edited\n"})
    app.configure('[worktree]\nenv = { NAME = "{slug}" }')
    worktree.run_wtt("setup")
    worktree.run_wtt("setup", "--refresh")
    assert (worktree / ".env").read_text() == "SECRET=edited\nNAME=fix\n"


def test_killed_checkout_is_completed_by_setup(app):
    app.commit({".gitattributes": "slow filter=kill\n", "slow": "1", "zz": "2"})
    path = app / "../app-worktrees/fix"
    kill_group = ("-c", "filter.kill.smudge=kill -9 0")
    app.run("git", *kill_group, "worktree", "add", path, status=-9, start_new_session=True)
    assert app.run_json("setup", "fix")["ready"]
    assert (path / "zz").read_text() == "2"


def test_default_copy_has_development_settings_and_names_every_other_path(repo):
    copied = [".env.local", ".env.test", "web/.dev.vars", ".mcp.json", "config/master.key"]
    copied += ["config/database.yml", "config/credentials/test.key", "dev.env"]
    copied += ["compose.override.yaml", "web/settings.local.json", ".claude/settings.local.json"]
    env_files = [".env.staging", ".env.live", ".env.eu-west", ".env.production.local", "app.env"]
    env_files += ["web/.dev.vars.staging", "production/.env"]
    others = ["config/credentials/production.key", "compose.prod.override.yaml", "licence.bin"]
    caches = ["web/__pycache__/a.pyc", "debug.log"]
    tracked = dict.fromkeys(["web/a", "config/a", "production/a"], "")
    ignored = [*copied, *env_files, *others, *caches, "data/"]
    repo.commit({".gitignore": "\n".join(ignored), **tracked})
    repo.write_files(dict.fromkeys([*ignored[:-1], "data/rows.csv"], "A=1\n"))
    result = repo.run_json("new", "fix")
    assert {entry["path"] for entry in result["placed"]} == set(copied)
    assert {f["path"] for f in result["findings"] if f["code"] == "skipped"} == set(env_files)
    checks = repo.run_json("doctor", status=None)["checks"]
    (message,) = (check["message"] for check in checks if check["topic"] == "ignored")
    named_paths = message.split(": ")[1].partition(". If")[0].split(", ")
    assert set(named_paths) == {*env_files, *others, "data/"}
    assert ".worktreeinclude" in message


def test_included_file_is_copied_although_the_branch_lacks_its_directory(repo):
    repo.commit({".gitignore": "*.local.json\n", ".worktreeinclude": "a.local.json\n"})
    repo.write_files({"settings/a.local.json": "{}"})
    assert (repo.create_worktree("fix") / "settings/a.local.json").exists()
