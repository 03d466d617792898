"""Over random histories, a branch lands if and only if it passes in a fresh clone.

WTT_TEST_SEED_COUNT raises the number of histories.
"""

import os
import random
import shutil

import pytest

from tests.merge.managers import write_dependencies
from tests.support import Checkout

SEEDS = range(int(os.environ.get("WTT_TEST_SEED_COUNT", "1")))
DEPENDENCY_SETS = ({"left": 1}, {"left": 2}, {"left": 1, "extra": 1})


def build_scenarios(manager, rng):
    """Return sequences of test scripts. A later script needs what only an earlier one provides."""
    generated = f"{manager.package_directory}/generated"
    side_effect, dependent = rng.choice(
        [
            (f"touch {generated}", f"test -e {generated}"),
            ("mkdir dist; touch dist/output", "test -e dist/output"),
        ]
    )
    damage = rng.choice([f"rm {manager.package_file}", f"echo ')' | tee {manager.package_file}"])
    return [
        [f"{side_effect}; {rng.choice(['true', 'false'])}", dependent],
        [damage, manager.format_import("left", 1)],
        [manager.format_import("extra")],
        [manager.format_import("left", rng.choice([1, 2]))],
        [f"grep -q MANUAL {manager.package_file}"],
        ['test -n "$SKIP_SLOW"'],
        [rng.choice(["echo formatted >> README", "touch README"])],
    ]


def passes_in_fresh_clone(project, manager, branch, env):
    clone = Checkout(project.path.with_name("oracle"))
    shutil.rmtree(clone, ignore_errors=True)
    project.run_git("clone", "-q", "-b", branch, ".", clone)
    script = f"{manager.locked_install_command}; sh -e test.sh; git diff --quiet"
    return clone.run_shell(script, env=env, status=None).returncode == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_merge_agrees_with_fresh_clone(installed_project, manager, seed):
    project, rng = installed_project, random.Random(f"{manager.lockfile} {seed}")
    project.run_git("clone", "-q", ".", "../locks")
    scratch_clone, dependency_files = Checkout(project.path.with_name("locks")), []
    for dependencies in DEPENDENCY_SETS:
        write_dependencies(scratch_clone, manager, dependencies)
        names = (manager.manifest, manager.lockfile)
        dependency_files.append({name: (scratch_clone / name).read_text() for name in names})
    scenarios = build_scenarios(manager, rng)
    rng.shuffle(scenarios)
    outcomes = set()
    for index, script in enumerate(script for scenario in scenarios for script in scenario):
        if "MANUAL" in script or rng.random() < 0.2:
            project.run_shell(f"echo '\"MANUAL\"' | tee -a {manager.package_file}")
        elif "extra" in script or rng.random() < 0.2:
            project.run_shell(manager.manual_install_command)
        files = {"test.sh": f"{script}\n", "README": f"{index}\n"}
        if rng.random() < 0.4:
            files |= rng.choice(dependency_files)
            if rng.random() < 0.2:
                del files[manager.lockfile]
        branch = f"branch{index}"
        project.create_branch(branch, files)
        if "SKIP_SLOW" in script:
            project.merge_branches("--dry-run", branch, env={"SKIP_SLOW": "1"}, status=None)
        env = {"SKIP_SLOW": "1"} if rng.random() < 0.2 else {}
        expected = passes_in_fresh_clone(project, manager, branch, env)
        (result,) = project.merge_branches(branch, env=env, status=None)
        assert result["merged"] == expected, (script, result)
        assert (project.run_git("show", "main:README") == str(index)) == expected
        outcomes.add(expected)
    assert outcomes == {True, False}
