"""Copies of build output."""

import json
import os

import pytest

from tests.ecosystems.helpers import create_ready_worktree, find_reference, read_tree
from tests.support import require_program
from worktree_tools.ecosystems.environment import isolate_environment
from worktree_tools.ecosystems.relocation.directories import build_disposable_filter

CRATE = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\n{}\n'
WORD = 'pub fn word() -> &\'static str {{ "{}" }}\n'


def test_cargo_target_copy_rebuilds_workspace_and_reuses_dependencies(repo, tmp_path):
    require_program("cargo")
    outside = type(repo).init(tmp_path / "outside")
    outside.commit({"Cargo.toml": CRATE.format("outside", ""), "src/lib.rs": ""})
    requirements = f'words = {{ path = "../words" }}\noutside = {{ git = "file://{outside.path}" }}'
    repo.write_files(
        {
            ".gitignore": "target/\n",
            "Cargo.toml": '[workspace]\nmembers = ["app", "words"]\nresolver = "2"\n',
            "app/Cargo.toml": CRATE.format("app", requirements),
            "app/src/main.rs": 'fn main() { print!("{}", words::word()) }\n',
            "words/Cargo.toml": CRATE.format("words", ""),
            "words/src/lib.rs": WORD.format("original"),
        }
    )
    repo.run_shell("cargo generate-lockfile")
    repo.commit()
    first = repo.add_worktree("one")
    first.commit({"words/src/lib.rs": WORD.format("changed")})
    # Built after the checkout, so cargo would take an unmodified copy as fresh.
    assert repo.run_shell("cargo run -q").stdout == "original"
    original_tree = read_tree(repo)

    assert first.run_json("setup")["ready"]
    assert not (first / "target/debug/app").exists()
    built = first.run_shell("cargo run -v")
    assert built.stdout == "changed"
    assert "Fresh outside" in built.stderr
    assert find_reference(first, "target") is None
    assert read_tree(repo) == original_tree

    second = repo.add_worktree("two")
    second.run("cp", "-R", repo / "target", "target")
    assert "refers to" in find_reference(second, "target")


def test_cmake_build_directory_copy_is_reported_not_ready(repo):
    require_program("cmake")
    repo.commit({"CMakeLists.txt": "project(app NONE)\n", ".gitignore": "out/\n"})
    repo.run_shell("cmake -B out/build/debug")
    repo.configure('[worktree]\ncopy = ["out"]')
    result = repo.run_json("new", "one")
    assert not result["ready"]
    assert [finding["code"] for finding in result["findings"]] == ["points-elsewhere"]
    assert find_reference(repo, "out") is None


def test_configured_copy_relocates_nested_virtualenv_and_symlink(repo):
    repo.commit({".gitignore": ".tox/\n"})
    repo.run_shell('uv venv -q .tox/py; ln -s "$PWD/README" .tox/readme')
    repo.configure('[worktree]\ncopy = [".tox"]')
    first = create_ready_worktree(repo, "one")
    assert first.run_shell('. .tox/py/bin/activate; printf %s "$VIRTUAL_ENV"').stdout == str(
        first / ".tox/py"
    )
    assert (first / ".tox/readme").resolve() == first / "README"


def test_only_files_that_cargo_writes_are_disposable(repo):
    require_program("cargo")
    repo.write_files({"Cargo.toml": CRATE.format("app", ""), "src/main.rs": "fn main() {}\n"})
    repo.run_shell("cargo build -q --offline")
    user_files = {
        "target/deploy/key.json": "",
        "target/debug/notes.txt": "",
        "target/debug/app.db": "",
    }
    repo.write_files(user_files)
    target = repo / "target"
    paths = (os.path.relpath(path, target) for path in read_tree(target))
    assert {
        f"target/{p}" for p in paths if not build_disposable_filter(target)(p)
    } == user_files.keys()


@pytest.mark.parametrize("config", [None, "my app/.cargo/config.toml", "home/.cargo/config.toml"])
def test_shared_cargo_target_directory_is_replaced(repo, tmp_path, home, config):
    environment = {"HOME": str(home)}
    assert isolate_environment(environment, repo.path, tmp_path / "cache") == environment
    if config:
        repo.write_files({f"../{config}": '[build]\ntarget-dir = "../shared"\n'})
    else:
        environment["CARGO_TARGET_DIR"] = str(tmp_path / "shared")
    isolated = isolate_environment(environment, repo.path, tmp_path / "cache")
    assert isolated["CARGO_TARGET_DIR"].startswith(f"{tmp_path}/cache/")


def test_turborepo_does_not_replay_output_of_another_checkout(repo, use_release):
    use_release("turbo@2")
    package = {"name": "app", "packageManager": "npm@12.0.0", "scripts": {"build": "pwd >.env.out"}}
    repo.write_files({"package.json": json.dumps(package), ".gitignore": ".env*\n.turbo/\n"})
    repo.run_shell("npm install --package-lock-only")
    repo.commit({"turbo.json": '{"tasks": {"build": {"outputs": [".env.out"]}}}'})
    build = "TURBO_TELEMETRY_DISABLED=1 turbo run build --no-update-notifier"
    worktree = repo.create_worktree("task")
    repo.run_shell(build)
    worktree.run_shell(f'eval "$(wtt env)"; {build}')
    assert (worktree / ".env.out").read_text() == f"{worktree.path}\n"
