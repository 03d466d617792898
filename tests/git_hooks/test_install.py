import os
import random
import shutil
import sys

import pytest

from tests.git_hooks.helpers import (
    CHECKS,
    create_bad_branch,
    list_switch_destinations,
    read_hook_files,
)
from tests.support import BIN_DIRECTORY, PROJECT_ROOT, Checkout
from worktree_tools.git_hooks import hook_files
from worktree_tools.git_hooks.events import GitHook

OUTPUT_FILE = '"$HOME/output"'
USER_HOOKS = {
    "strict bash": f'#!/usr/bin/env bash\nset -eu\necho "$(basename "$0") $3" >{OUTPUT_FILE}',
    "sh with options": f'#!/bin/sh -eu\necho "${{0##*/}} $3" >{OUTPUT_FILE}\n',
    "no shebang": f'. "$(dirname "$0")/helper"; echo "${{0##*/}} $3" >{OUTPUT_FILE}\n',
    "python": f"#!{sys.executable}\nimport os, pathlib, sys\n"
    "assert pathlib.Path(__file__).with_name('helper').exists()\n"
    "(pathlib.Path.home() / 'output').write_text(f'{os.path.basename(__file__)} {sys.argv[3]}\\n')",
}


def write_hook(repo, name, text, mode=0o750):
    (repo / f".git/hooks/{name}").write_text(text)
    (repo / f".git/hooks/{name}").chmod(mode)


@pytest.mark.parametrize("is_symlink", [False, True])
@pytest.mark.parametrize("kind", USER_HOOKS)
def test_install_keeps_user_hook_running_and_uninstall_restores_it(kind, is_symlink, repo, home):
    write_hook(repo, "helper", ":\n")
    write_hook(repo, "post-checkout", USER_HOOKS[kind])
    if is_symlink:
        (repo / ".git/hooks/post-checkout").rename(repo / "script")
        (repo / ".git/hooks/post-checkout").symlink_to("../../script")
        repo.commit()
    before = read_hook_files(repo, home)
    repo.run_wtt("install")
    repo.run_wtt("install")
    assert not (home / "output").exists(), "The verification ran the user's hook."
    repo.run_git("switch", "-c", "other")
    assert (home / "output").read_text() == "post-checkout 1\n"
    assert list_switch_destinations(repo) == ["other"]
    assert repo.run_git("status", "--porcelain") == ""
    repo.run_wtt("uninstall")
    assert read_hook_files(repo, home) == before


def test_shim_line_removal_restores_random_hook_files_exactly(tmp_path):
    generator = random.Random(1)
    pieces = [b"#!/bin/sh", b"#!/bin/sh\n", b"\r\n", b"\n", b"\xef\xbb\xbf", b"\xff\0", b"'''exec'"]
    directory = tmp_path / "hooks"
    directory.mkdir()
    for _ in range(200):
        data = b"".join(generator.choices(pieces, k=generator.randrange(5)))
        mode = generator.choice([0o644, 0o700, 0o755])
        (directory / "post-merge").write_bytes(data)
        (directory / "post-merge").chmod(mode)
        for _ in range(generator.randint(1, 2)):
            hook_files.add_shim_line(directory / "post-merge", tmp_path / "shims")
        assert (directory / "post-merge").read_bytes().count(b"wtt_hooks=") == 1
        hook_files.remove_shim_line(directory / "post-merge")
        assert (directory / "post-merge").read_bytes() == data
        assert (directory / "post-merge").stat().st_mode & 0o777 == mode
        assert sorted(os.listdir(tmp_path)) == ["home", "hooks"]


def test_install_keeps_disabled_hook_disabled_and_failing_hook_failing(any_git, repo):
    write_hook(repo, "post-checkout", "#!/bin/sh\nexit 1\n", mode=0o644)
    write_hook(repo, "prepare-commit-msg", "exit 1\n")
    repo.run_wtt("install")
    repo.run_git("switch", "-c", "other")
    repo.run_git("commit", "--allow-empty", "-m", "x", status=1)


def test_uninstall_keeps_lines_appended_to_generated_hook(repo, home):
    repo.run_wtt("install")
    repo.run_shell(f"echo 'echo mine >{OUTPUT_FILE}' >>.git/hooks/post-checkout")
    repo.run_shell("chmod +x .git/hooks/post-checkout; git switch -c other")
    assert (home / "output").exists()
    repo.run_wtt("uninstall")
    assert "echo mine" in (repo / ".git/hooks/post-checkout").read_text()


def test_user_reference_transaction_hook_receives_complete_input(any_git, repo, home):
    repo.configure(CHECKS)
    repo.add_worktree("good").commit({"good": "1"})
    write_hook(
        repo,
        "reference-transaction",
        f'#!/bin/sh\n[ -n "$WTT_SKIP" ] || sed "s/^/$1 /" >>{OUTPUT_FILE}',
    )
    logs = []
    for _ in range(2):
        repo.run_shell("WTT_SKIP=1 git update-ref -d ORIG_HEAD")
        repo.run_git("merge", "good")
        logs.append((home / "output").read_text())
        repo.run_shell(f"WTT_SKIP=1 git reset --hard HEAD^; rm {OUTPUT_FILE}")
        repo.write_files({".git/worktree-tools/config.toml": "[cleanup]\nauto = false"})
        repo.run_wtt("install")
    assert "ORIG_HEAD" in logs[0]
    assert logs[1] == logs[0]


def test_older_git_runs_gate_after_install_with_new_git(repo, request):
    repo.configure(CHECKS)
    create_bad_branch(repo)
    old_git_env = {"PATH": os.environ["PATH"]}
    request.getfixturevalue("new_git")
    repo.run_wtt("install")
    assert "Not merged" in repo.run("git", "merge", "bad", env=old_git_env, status=128).stderr


@pytest.mark.parametrize("scope", ["--local", "--global"])
def test_new_git_restores_gate_after_hooks_path_is_set(new_git, repo, scope):
    repo.configure(CHECKS)
    repo.run_wtt("install")
    repo.run_git("config", scope, "core.hooksPath", ".githooks")
    create_bad_branch(repo)
    assert "Not merged" in repo.run("git", "merge", "bad", status=128).stderr


def test_forwarding_uses_no_conditional_include(repo):
    repo.run_git("config", "core.hooksPath", ".githooks")
    repo.run_wtt("install")
    assert "worktree-tools/forward" in repo.run_git("config", "core.hooksPath")
    assert "includeif" not in repo.run_git("config", "--list").lower().replace(str(repo.path), "")


def test_install_with_both_git_versions_runs_each_hook_once(repo, request):
    repo.configure('[merge]\nchecks = ["echo run >>$HOME/runs"]')
    old_git_env = {"PATH": os.environ["PATH"]}
    request.getfixturevalue("new_git")
    for env in ({}, old_git_env, {}):
        repo.run_wtt("install", env=env)
    repo.run_git("switch", "-c", "one")
    repo.run_git("switch", "-c", "two", env=old_git_env)
    assert list_switch_destinations(repo) == ["one", "two"]


@pytest.mark.parametrize("option", ["--ref-format=reftable", "--object-format=sha256"])
def test_hooks_work_with_reftable_and_sha256(option, new_git, tmp_path):
    repo = Checkout.init(tmp_path / "app", option)
    repo.configure(CHECKS)
    repo.run_wtt("install")
    create_bad_branch(repo)
    assert list_switch_destinations(repo) == ["bad", "main"]
    assert "Not merged" in repo.run("git", "merge", "bad", status=128).stderr


def test_hooks_work_in_bare_repository(any_git, repo, tmp_path):
    repo.configure(CHECKS)
    repo.run_git("clone", "--bare", ".", tmp_path / "bare.git")
    bare = Checkout(tmp_path / "bare.git")
    bare.run_wtt("install")
    bare.run_git("worktree", "add", "../main", "main")
    main = Checkout(tmp_path / "main")
    main.write_files({".env": "KEY=1\n"})
    feature = bare.add_worktree("feature")
    assert (feature / ".env").exists()
    feature.commit({"bad": "1"})
    assert "Not merged" in main.run("git", "merge", "feature", status=128).stderr
    bare.run_wtt("doctor")


def test_submodule_and_superproject_have_separate_hooks(any_git, repo, tmp_path):
    library = Checkout.init(tmp_path / "library")
    repo.run_git("-c", "protocol.file.allow=always", "submodule", "add", library, "library")
    submodule = Checkout(repo / "library")
    repo.run_wtt("install")
    submodule.run_git("switch", "-c", "unseen")
    submodule.configure(CHECKS)
    submodule.run_wtt("install")
    submodule.run_git("switch", "main")
    assert (list_switch_destinations(repo), list_switch_destinations(submodule)) == ([], ["main"])


@pytest.mark.parametrize(
    ("path", "expected_text"),
    [
        (".worktree-tools.toml", "not approved"),
        (".git/worktree-tools/config.toml", "test ! -e bad"),
    ],
)
def test_checks_added_after_install_gate_the_next_command(path, expected_text, any_git, repo):
    repo.run_wtt("install")
    create_bad_branch(repo)
    for script in ("git merge bad", "git rebase bad"):
        repo.write_files({path: CHECKS})
        assert expected_text in repo.run_shell(f"! {script}").stderr
        (repo / path).unlink()
        repo.run_wtt("log")
    repo.run_git("merge", "bad")


def test_pulled_checks_refuse_merges_until_approved(any_git, repo, origin):
    repo.commit({".worktree-tools.toml": CHECKS})
    repo.run_shell("git push -q; git reset -q --hard HEAD^")
    repo.run_wtt("install")
    assert "unchecked" not in repo.run("git", "pull").stderr
    create_bad_branch(repo)
    assert "wtt trust" in repo.run("git", "merge", "bad", status=128).stderr


def test_trust_does_not_install_hooks(repo, home):
    before = read_hook_files(repo, home)
    repo.configure(CHECKS)
    assert repo.run_json("uninstall")["uninstalled"] is False
    assert read_hook_files(repo, home) == before


def test_install_with_invalid_input_changes_nothing(repo, home):
    before = read_hook_files(repo, home)
    repo.write_files({".claude/settings.local.json": "{"})
    repo.run_wtt("install", "--agent", "claude", status=1)
    repo.write_files({".worktree-tools.toml": "[merge]\nchekcs = []"})
    assert repo.run_json("install", status=1)["error"]["code"] == "bad-config"
    assert read_hook_files(repo, home) == before


def test_shims_refuse_only_gated_merges_when_program_is_missing(
    any_git, repo, origin, tmp_path, monkeypatch
):
    repo.configure(CHECKS)
    repo.run_shell(
        "git commit -q --allow-empty -m upstream; git push -q; git reset -q --hard HEAD^"
    )
    venv = tmp_path / "venv"
    venv.symlink_to(BIN_DIRECTORY.parent)
    repo.run(venv / "bin/python", "-m", "worktree_tools", "install")
    venv.unlink()
    create_bad_branch(repo)
    assert "Not merged" in repo.run("git", "merge", "bad", status=128).stderr  # Found on PATH.

    venv.symlink_to(BIN_DIRECTORY.parent)
    repo.run(venv / "bin/python", "-m", "worktree_tools", "install")
    venv.unlink()
    directories = [path for path in os.get_exec_path() if not shutil.which("wtt", path=path)]
    monkeypatch.setenv("PATH", os.pathsep.join(directories))
    assert "wtt is gone" in repo.run("git", "switch", "-c", "other").stderr
    repo.run_shell("git merge --no-ff bad; git switch main; git pull --no-ff --no-rebase")
    repo.commit()
    assert "its checks cannot run" in repo.run("git", "merge", "bad", status=128).stderr
    repo.run_git("switch", "-q", "--detach")
    repo.run_git("pack-refs", "--all")
    assert "its checks cannot run" in repo.run("git", "fetch", ".", "+bad:main", status=128).stderr
    repo.run_git("switch", "-q", "main")
    repo.run_git("merge", "bad", env={"WTT_SKIP": "1"})


def test_shims_use_path_when_interpreter_lacks_package(repo):
    repo.configure(CHECKS)
    repo.run_wtt("install")
    repo.run(sys.executable, "-m", "venv", "--without-pip", "../empty")
    with (repo / ".git/worktree-tools/hooks/settings.sh").open("a") as settings:
        settings.write(f"wtt_python={repo.path.parent}/empty/bin/python\n")
    create_bad_branch(repo)
    assert "Not merged" in repo.run("git", "merge", "bad", status=128).stderr  # Found on PATH.


def test_git_works_after_state_directory_is_deleted(any_git, repo):
    repo.configure(CHECKS)
    repo.run_wtt("install")
    repo.wait_for_background_processes()
    shutil.rmtree(repo / ".git/worktree-tools")
    create_bad_branch(repo)
    repo.run_git("merge", "bad")


def test_documented_removal_leaves_no_files(any_git, repo):
    repo.configure(CHECKS)
    repo.run_wtt("install")
    repo.add_worktree("kept")
    repo.add_worktree("merged").commit({"good": "1"})
    repo.run_git("merge", "merged")
    repo.wait_for_background_processes()
    section = (PROJECT_ROOT / "docs/hooks.md").read_text().partition("## Removing every trace")[2]
    repo.run_shell(section.partition("```sh")[2].partition("```")[0])
    remaining = [
        str(path.relative_to(repo)) for path in (repo / ".git").rglob("*") if path.is_file()
    ]
    assert [name for name in remaining if "wtt" in name or "worktree-tools" in name] == []
    assert "worktree-tools" not in repo.run_git("config", "--list") + repo.run_git("for-each-ref")


def test_uninstall_removes_spares_and_agent_hooks_but_keeps_trash(repo, tmp_path):
    repo.write_files({f"node_modules/a/{number}.js": "1" for number in range(1100)})
    repo.configure('[worktree]\ncopy = ["node_modules"]')
    repo.run_wtt("install", "--agent", "claude", "--agent", "gemini")
    private_directory = tmp_path / "app-worktrees" / ".wtt"
    repo.wait_for_background_processes()
    assert list(private_directory.glob("spares/*/*/ready-*"))
    assert "wtt agent claude" in (repo / ".claude/settings.local.json").read_text()
    repo.add_worktree("feature").write_files({"notes": "mine"})
    repo.configure(f'[worktree]\ncopy = ["node_modules"]\n{CHECKS}')
    repo.add_worktree("good").commit({"good": "1"})
    assert "Checking" in repo.run("git", "merge", "good").stderr
    repo.run_wtt("remove", "--force", "feature")
    repo.run_wtt("uninstall")
    assert not list(private_directory.glob("spares/*"))
    assert not (repo / ".claude").exists()
    assert len(repo.run_git("worktree", "list").splitlines()) == 1
    assert os.listdir(private_directory.parent) == [".wtt"]
    assert (Checkout(repo.run_json("restore", "feature")["path"]) / "notes").read_text() == "mine"


@pytest.mark.parametrize("path", [".worktree-tools.toml", ".git/worktree-tools/config.toml"])
def test_uninstall_completes_with_invalid_config(path, repo, home):
    repo.configure(CHECKS)
    before = read_hook_files(repo, home)
    repo.run_wtt("install", "--agent", "claude")
    repo.add_worktree("good").commit({"good": "1"})
    repo.run_git("merge", "good")
    repo.write_files({path: "[merge"})
    assert repo.run_json("uninstall")["uninstalled"]
    assert read_hook_files(repo, home) == before
    assert not (repo / ".claude").exists()
    assert len(repo.run_git("worktree", "list").splitlines()) == 1


def test_hook_replaced_with_same_timestamp_as_settings_is_repaired(repo):
    """The sh of macOS compares whole seconds, so a change within one second looks like this."""
    repo.run_wtt("install")
    write_hook(repo, "post-merge", "#!/bin/sh\n")
    mtime_ns = (repo / ".git/worktree-tools/hooks/settings.sh").stat().st_mtime_ns
    for name in (".git/hooks", ".git/hooks/post-merge"):
        os.utime(repo / name, ns=(mtime_ns, mtime_ns))
    repo.run_git("hook", "run", "post-index-change")
    assert hook_files.has_shim_line(repo / ".git/hooks/post-merge")


@pytest.mark.parametrize("shell", ["/bin/sh", "/usr/bin/env bash"])
def test_user_hooks_in_strict_mode_run_after_every_shim(shell, repo, home):
    repo.configure(CHECKS)
    for name in GitHook:
        write_hook(repo, name, f'#!{shell}\necho "${{0##*/}}" >>{OUTPUT_FILE}\n')
    repo.run_wtt("install")
    for name in GitHook:  # As with `#!/bin/sh -eu`, which `env` does not allow.
        path = repo / ".git/hooks" / name
        path.write_text(path.read_text().replace("\nwtt_hooks=", "\nset -eu\nwtt_hooks=", 1))
    os.utime(repo / ".git/worktree-tools/hooks/settings.sh", (2**32, 2**32))
    result = repo.run_shell("""
        git switch -qc one; touch one; git add one; git commit -qm one; git switch -qc two main
        git push -q . one:main; touch two; git add two; git commit -qm two; git switch -q main
        git rebase -q two; git branch three; git pack-refs --all; git merge -q --no-ff one
    """)
    assert "parameter not set" not in result.stderr
    assert "unbound variable" not in result.stderr
    assert set((home / "output").read_text().split()) == set(GitHook)
