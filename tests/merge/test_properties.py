"""With random branches, callers and kills, the target only ever has a tree that passes."""

import json
import random
import time

import pytest

from tests.merge.projects import Project
from tests.support import Checkout

KINDS = ("good", "good", "good", "bad", "left", "right", "conflicting", "conflicting")


@pytest.mark.parametrize("seed", range(4))
def test_target_contains_only_passing_trees_under_random_kills(seed, tmp_path, home):
    rng = random.Random(seed)
    strategy = ("merge", "squash")[seed % 2]
    project = Project(Checkout.init(tmp_path / "app"), home).configure_check(
        f'strategy = "{strategy}"'
    )
    kinds = {f"b{number}": rng.choice(KINDS) for number in range(14)}
    extras = {"good": lambda name: {}, "conflicting": lambda name: {"README": name}}
    tips = {
        name: project.create_branch(
            name, {name: name} | extras.get(kind, lambda _, k=kind: {k: ""})(name)
        )
        for name, kind in kinds.items()
    }

    names, callers, killed = list(kinds), [], set()
    while names:
        group = [names.pop() for _ in range(min(len(names), rng.choice((1, 1, 3))))]
        callers.append((project.start_caller(*group), group))
        time.sleep(rng.choice((0, 0, 0.1, 0.3)) * rng.random())
        running = [(c, group) for c, group in callers if c.poll() is None]
        if running and rng.random() < 0.35:
            # The oldest is likely to be the leader.
            killed_caller, group = rng.choice((running[0], rng.choice(running)))
            time.sleep(0.3 * rng.random())
            killed_caller.kill()
            killed.update(group)
    for caller, _ in callers:
        caller.wait(300)
    project.create_branch("last")
    assert project.merge_for_reasons("last") == [None]  # No remaining state blocks it.

    checked = project.list_check_runs()
    positions = project.run_git("reflog", "--format=%H", "refs/heads/main").split()
    for position in positions[:-2]:  # The first two are the fixture's.
        file_names = {name for name in project.list_files(position) if not name.startswith(".")}
        assert "bad" not in file_names
        assert not {"left", "right"} <= file_names
        assert file_names in checked
    landed = project.list_files()
    for caller, group in callers:
        if killed.intersection(group):
            continue
        results = json.loads(caller.stdout_path.read_text())["results"]
        assert [result["branch"] for result in results] == group
        for result in results:
            name, kind = result["branch"], kinds[result["branch"]]
            assert result["merged"] == (name in landed)
            if result["merged"]:
                project.run_git("merge-base", "--is-ancestor", result["commit"], "main")
                continue
            assert project.get_tip(name) == tips[name]
            assert result["reason"] == ("conflict" if kind == "conflicting" else "checks-failed"), (
                result
            )
            partner = {"left": "right", "right": "left"}.get(kind)
            assert kind in ("bad", "conflicting") or partner in landed
    assert not project.run_git("status", "--porcelain")
