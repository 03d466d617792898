"""Over random histories, a merge check sees the files that it would see in a fresh clone.

WTT_TEST_SEED_COUNT raises the number of histories.
"""

import os
import random
import shutil

import pytest

from tests.merge.oracle_projects import Composer, Npm, Pip, Pnpm, Uv, YarnBerry, YarnClassic
from tests.support import Checkout

SEEDS = range(int(os.environ.get("WTT_TEST_SEED_COUNT", "1")))
VERSION_SETS = ({"left": 1}, {"left": 2}, {"left": 1, "extra": 1})
# Reports what is installed, then leaves the changes that the next run must not see.
CHECK_SCRIPT = """\
(cd {package_directory} && grep -H '' {installed_files} generated; cd - && grep -rH '' dist) \\
    2>/dev/null | grep -v "^$PWD" >"$HOME/report"
sh -e test.sh
"""


class History:
    """Makes random changes in a clone, in which it can run the manager to update the lockfile."""

    def __init__(self, clone, manager, rng):
        self.clone, self.manager, self.rng = clone, manager, rng

    def write_manifests(self, *, has_local_package, has_script, update_lockfile=True):
        versions = self.rng.choice(VERSION_SETS)
        self.clone.write_files(
            self.manager.build_files(
                versions, has_local_package=has_local_package, has_script=has_script
            )
        )
        if update_lockfile:
            self.clone.run_shell(self.manager.lock_command, status=None)

    def change_dependencies(self):
        self.write_manifests(has_local_package=True, has_script=True)

    def remove_local_package_and_script(self):
        self.write_manifests(has_local_package=False, has_script=False)

    def change_manifest_without_lockfile(self):
        self.write_manifests(has_local_package=True, has_script=True, update_lockfile=False)

    def edit_local_package(self):
        path = self.rng.choice(sorted((self.clone / "local/src").iterdir()))
        path.write_text(f"{self.rng.random()}\n")
        self.update_lockfile_for_local_package()

    def rename_local_file(self):
        path = self.rng.choice(sorted((self.clone / "local/src").iterdir()))
        path.rename(path.with_stem(f"{path.stem}2"))
        self.update_lockfile_for_local_package()

    def delete_file_that_install_reads(self):
        for path in ("input.js", "local/README.md"):
            (self.clone / path).unlink(missing_ok=True)

    def edit_script_input(self):
        self.clone.write_files({"input.js": f"{self.rng.random()}\n", "local/README.md": "text"})

    def make_check_modify_install(self):
        directory = self.manager.package_directory
        first_file = f"{directory}/{self.manager.installed_files.split()[0]}"
        script = self.rng.choice(
            [
                f"rm {first_file}",
                f"echo edited >>{first_file}",
                f"echo output >{directory}/generated",
                "mkdir -p dist; echo output >dist/output",
            ]
        )
        self.clone.write_files({"test.sh": f"{script}; {self.rng.choice(['true', 'false'])}\n"})

    def make_check_modify_tracked_file(self):
        self.clone.write_files({"test.sh": "echo formatted >>README\n"})

    def edit_source_only(self):
        self.clone.write_files({"source/main.js": f"{self.rng.random()}\n"})

    def update_lockfile_for_local_package(self):
        if isinstance(self.manager, YarnBerry):  # Its lockfile has a digest of the directory.
            self.clone.run_shell(self.manager.lock_command)

    def list_steps(self):
        """Return each change with the caller's variables. A run may reuse the one before it."""
        variables = self.rng.choice(self.manager.variables)
        sequences = [
            [(self.edit_local_package, {}), (self.rename_local_file, {})],
            [(self.edit_script_input, {}), (self.delete_file_that_install_reads, {})],
            [(self.edit_source_only, variables), (self.edit_source_only, {})],
            [(self.make_check_modify_install, {}), (self.edit_source_only, {})],
        ]
        self.rng.shuffle(sequences)
        sequences.insert(
            self.rng.choice([2, 3, 4]),
            [(self.remove_local_package_and_script, {}), (self.edit_source_only, {})],
        )
        change = self.rng.choice([self.change_dependencies, self.change_manifest_without_lockfile])
        sequences.insert(self.rng.randrange(6), [(change, {})])
        sequences.append([(self.make_check_modify_tracked_file, {})])
        return [step for sequence in sequences for step in sequence]


def run_in_fresh_clone(project, manager, branch, env):
    """Return the check's report, or None if the install or the check fails."""
    clone = Checkout(project.path.with_name(f"oracle-{branch}"))
    project.run_git("clone", "-q", "-b", branch, ".", clone)
    script = f"{manager.install_command}; sh check.sh; git diff --quiet"
    has_passed = clone.run_shell(script, env=env, status=None).returncode == 0
    shutil.rmtree(clone)
    return pop_report(project) if has_passed else None


def pop_report(project):
    report = (project.home / "report").read_text()
    (project.home / "report").unlink()
    return report


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("manager_type", [Npm, Pnpm, YarnClassic, YarnBerry, Uv, Pip, Composer])
def test_merge_agrees_with_fresh_clone(
    unconfigured_project, registry, monkeypatch, home, manager_type, seed
):
    project, manager = unconfigured_project, manager_type(registry, monkeypatch, home)
    rng = random.Random(f"{manager_type.__name__} {seed}")
    check_script = CHECK_SCRIPT.format(
        package_directory=manager.package_directory, installed_files=manager.installed_files
    )
    project.write_files(
        {
            ".gitignore": "node_modules/\n.venv/\nvendor/\ndist/\n.yarn/\n__pycache__/\n",
            "check.sh": check_script,
            "test.sh": "true\n",
            **dict.fromkeys(("input.js", "local/README.md", "local/src/data.json"), "0\n"),
            **dict.fromkeys(("local/src/module.py", "local/src/module.js"), "0\n"),
        }
    )
    History(project, manager, rng).change_dependencies()
    project.run_shell(manager.install_command)
    project.configure_commands("sh check.sh")
    # The main checkout's own packages must never reach a check.
    project.run_shell(f"echo manual >{manager.package_directory}/generated")
    project.run_git("clone", "-q", ".", "../author")
    history = History(Checkout(project.path.with_name("author")), manager, rng)
    outcomes = set()
    for index, (make_change, env) in enumerate(history.list_steps()):
        branch = f"branch{index}"
        history.clone.run_shell("git fetch -q; git reset -q --hard origin/main")
        history.clone.write_files({"test.sh": "true\n", "source/step.js": f"{index}\n"})
        make_change()
        history.clone.commit()
        changed_paths = history.clone.run_git("diff", "--name-only", "--no-renames", "@~").split()
        paths = {path: history.clone / path for path in changed_paths}
        files = {name: path.read_text() if path.exists() else None for name, path in paths.items()}
        project.create_branch(branch, files)
        expected_report = run_in_fresh_clone(project, manager, branch, env)
        (result,) = project.merge_branches(branch, env=env, status=None)
        description = (index, make_change.__name__, env, result)
        assert result["merged"] == (expected_report is not None), description
        if result["merged"]:
            assert pop_report(project) == expected_report, description
            assert "left" in expected_report
        assert (project.get_tip("main") != history.clone.run_git("rev-parse", "@~")) == result[
            "merged"
        ]
        outcomes.add(result["merged"])
    assert outcomes == {True, False}
