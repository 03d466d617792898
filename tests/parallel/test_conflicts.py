import itertools
import random
import re
import shutil
import socket
import time

import pytest

from tests.parallel.scenarios import (
    NUMBERED_LINES,
    commit_line,
    get_row,
    list_conflicts,
    read_file_states,
    replace_line,
)
from tests.support import Checkout
from worktree_tools.parallel.conflicts import (
    find_all_conflicts,
    find_worktree_conflicts,
    summarize_conflicts,
)
from worktree_tools.repository import read_repository_snapshot


def find_own_conflicts(checkout):
    snapshot = read_repository_snapshot(checkout.path)
    conflicts = find_worktree_conflicts(snapshot, snapshot.current_worktree)
    return [(conflict.branches[1], conflict.location, conflict.kind) for conflict in conflicts]


@pytest.mark.parametrize("options", [(), ("--ref-format=reftable", "--object-format=sha256")])
def test_conflicts_reports_kinds_and_lines_and_writes_nothing(request, tmp_path, options):
    if options:
        request.getfixturevalue("new_git")
    repo = Checkout.init(tmp_path / "project" / "app", *options)
    repo.commit({"f": NUMBERED_LINES})
    committed, staged, unstaged = map(repo.add_worktree, "abc")
    commit_line(committed, 2, "a")
    replace_line(staged, 2, "b")
    replace_line(staged, 10, "b")
    staged.run_git("add", "f")
    replace_line(unstaged, 19, "c")
    file_states = read_file_states(tmp_path / "project")
    conflicts = repo.run_json("conflicts")["conflicts"]
    assert [(*item["branches"], item["kind"], item["lines"]) for item in conflicts] == [
        ("a", "b", "conflict", [[2, 2]]),
        ("a", "c", "overlap", [[2, 2], [19, 19]]),
        ("b", "c", "overlap", [[2, 2], [10, 10], [19, 19]]),
    ]
    assert read_file_states(tmp_path / "project").keys() == file_states.keys()
    assert all(
        state == file_states[path]
        for path, state in read_file_states(tmp_path / "project").items()
        if "objects" not in path.parts  # Git updates the time of an object that it reuses.
    )
    assert (
        repo.run_wtt("conflicts", "a").stdout == "conflict\ta\tb\tf\t2\noverlap\ta\tc\tf\t2, 19\n"
    )
    assert get_row(repo, "b")["conflicts_with"] == ["a"]


@pytest.mark.parametrize(
    ("first_script", "second_script", "expected_paths"),
    [
        ("rm f", "echo x >> f", {"f"}),
        ("mv f g", "mv f h", {"f", "g", "h"}),
        ("mkdir n; echo a > 'n/é \"x\ny'", "mkdir n; echo b > 'n/é \"x\ny'", {'n/é "x\ny'}),
        ("echo a > n", "mkdir n; echo b > n/x", {"n"}),
        ("mv d e", "echo new > d/new", {"e/new"}),
        (r"printf 'a\0' > f", r"printf 'b\0' > f", {"f"}),
        ("rm -r d; ln -s f d", "echo x >> d/x", {"d", "d/x"}),
    ],
)
def test_conflicts_finds_uncommitted_structural_conflict(
    repo, first_script, second_script, expected_paths
):
    repo.commit({"d/x": "content\n"})
    repo.add_worktree("a").run_shell(first_script)
    repo.add_worktree("b").run_shell(second_script)
    assert list_conflicts(repo) == {("a", "b", path, "conflict") for path in expected_paths}


def test_conflict_with_target_is_marked_inherited_for_updated_sibling(repo):
    replace_line(repo.add_worktree("old"), 2, "old")
    commit_line(repo, 2, "main")
    repo.add_worktree("new").commit({"other": ""})
    conflicts = repo.run_json("conflicts")["conflicts"]
    assert [(item["branches"], item["inherited"]) for item in conflicts] == [
        (["new", "old"], True),
        (["old", "main"], False),
    ]
    assert repo.run_wtt("conflicts").stdout == "conflict\told\tmain\tf\t2\n"
    assert get_row(repo, "new")["conflicts_with"] == []


def test_conflicts_includes_uncommitted_changes_of_main_checkout(repo):
    commit_line(repo.add_worktree("a"), 2, "a")
    replace_line(repo, 2, "main")
    assert list_conflicts(repo) == {("a", "main", "f", "conflict")}


def test_conflicts_ignores_squashed_missing_unrelated_and_unfinished_work(repo):
    shutil.rmtree(repo.add_worktree("missing").path)
    commit_line(repo.add_worktree("squashed"), 2, "first")
    repo.run_shell("git merge -q --squash squashed; git commit -qm squash")
    commit_line(repo, 2, "second")
    repo.add_worktree("pages").run_shell(
        "git switch -q --orphan site; echo x > f; git add f; git commit -qm x"
    )
    assert list_conflicts(repo) == set()
    rebasing = repo.add_worktree("rebasing", "HEAD~")
    commit_line(rebasing, 2, "third")
    rebasing.run_git("rebase", "main", status=1)
    assert list_conflicts(repo) == {("rebasing", "main", "f", "conflict")}


def test_conflicts_omits_provisioned_files_and_honors_line_ending_conversion(repo):
    repo.commit({".gitattributes": "f text eol=crlf\n"})
    repo.write_files({".env": "KEY=1\n"})
    for name, line in (("a", b"\r\n2\r\n"), ("b", b"\r\n19\r\n")):
        worktree = repo.create_worktree(name)
        (worktree / "f").write_bytes((worktree / "f").read_bytes().replace(line, b"\r\nx\r\n"))
        worktree.write_files({".env": f"KEY={name}\n", ".gitignore": ""})
    conflicts = {item["path"]: item for item in repo.run_json("conflicts")["conflicts"]}
    assert conflicts.keys() == {"f", ".gitignore"}
    assert (conflicts["f"]["kind"], conflicts["f"]["lines"]) == ("overlap", [[2, 2], [19, 19]])


def test_cached_results_follow_each_edit(repo):
    own, sibling = repo.add_worktree("own"), repo.add_worktree("sibling")
    replace_line(own, 2, "a")
    assert find_own_conflicts(own) == []
    replace_line(sibling, 2, "b")
    assert find_own_conflicts(own) == [("sibling", "f:2", "conflict")]
    replace_line(sibling, 2, "a")
    assert find_own_conflicts(own) == [("sibling", "f:2", "overlap")]
    sibling.run_git("restore", "f")
    commit_line(repo, 9, "main")
    assert find_own_conflicts(own) == [("main", "f:2, 9", "overlap")]


def test_repeated_query_scans_no_unaffected_sibling_and_merges_nothing(repo, tmp_path, monkeypatch):
    own = repo.add_worktree("own")
    replace_line(own, 2, "own")
    replace_line(repo.add_worktree("rival"), 2, "rival")
    for name in "abc":
        repo.add_worktree(name).write_files({name: ""})
    time.sleep(0.05)  # A file's signature is not trusted within the clock's resolution.
    expected_conflicts = find_own_conflicts(own)
    monkeypatch.setenv("GIT_TRACE", str(tmp_path / "trace"))
    assert find_own_conflicts(own) == expected_conflicts != []
    trace = (tmp_path / "trace").read_text()
    assert (trace.count("git status"), trace.count("git merge-tree")) == (2, 0)


def make_random_changes(generator, checkout, count):
    for _ in range(count):
        paths = sorted(path for path in checkout.path.glob("[def]*/**") if path.is_file())
        path, token = generator.choice(paths), f"{generator.random()}\n"
        directory = checkout / generator.choice(["d", "e", "fresh"])
        new_path = directory / generator.choice("xy")
        match generator.choice(["edit", "edit", "edit", "add", "delete", "rename", "move"]):
            case "edit":
                lines = path.read_text().splitlines(keepends=True)
                lines[generator.randrange(len(lines))] = token
                path.write_text("".join(lines))
            case "add":
                directory.mkdir(exist_ok=True)
                new_path.write_text(token)
            case "delete" if len(paths) > 1:
                path.unlink()
            case "rename":
                directory.mkdir(exist_ok=True)
                path.rename(new_path)
            case "move" if not directory.exists():
                path.parent.rename(directory)
        if command := generator.choice(["", "", "git add -A", "git add -A; git commit -qm x || :"]):
            checkout.run_shell(command)


@pytest.mark.parametrize("seed", range(10))
def test_conflicts_agrees_with_committing_and_merging_each_pair(repo, seed):
    generator = random.Random(seed)
    names = ("d/1", "d/2", "e/3")
    repo.commit({name: "".join(f"{name} line {n}\n" for n in range(8)) for name in names})
    worktrees = {}
    for name in "abcg":
        start = generator.choice(["main", "main", *worktrees])
        worktrees[name] = repo.add_worktree(name, start)
        make_random_changes(generator, worktrees[name], generator.randint(1, 3))
        if generator.random() < 0.3:
            make_random_changes(generator, repo, 1)
            repo.commit()
    conflicts = find_all_conflicts(read_repository_snapshot(repo.path))
    actual = {(*item.branches, item.path) for item in conflicts if item.kind == "conflict"}
    for worktree in worktrees.values():
        worktree.commit()
    expected = set()
    for first, second in itertools.combinations([*worktrees, "main"], 2):
        worktree = worktrees[first]
        if worktree.run("git", "merge", "--no-commit", "--no-ff", second, status=None).returncode:
            unmerged = worktree.run_git("diff", "--name-only", "--diff-filter=U").split()
            expected |= {(first, second, re.sub("~.*", "", path)) for path in unmerged or ["."]}
        worktree.run_git("reset", "-q", "--hard")
    assert actual == expected


def test_branches_that_add_to_one_migrations_directory_overlap(repo):
    repo.commit({"shop/migrations/0001.py": "1\n", "blog/migrations/0001.py": "1\n"})
    repo.add_worktree("a").commit({"shop/migrations/0002_a.py": "a\n"})
    repo.add_worktree("b").write_files({"shop/migrations/0002_b/up.sql": "b\n"})
    repo.add_worktree("edit").commit({"shop/migrations/0001.py": "edited\n"})
    repo.add_worktree("blog").commit({"blog/migrations/0002_c.py": "c\n"})
    repo.create_worktree("stacked", "--base", "blog").commit({"blog/migrations/0003.py": "d\n"})
    assert list_conflicts(repo) == {("a", "b", "shop/migrations", "overlap")}
    repo.commit({"shop/migrations/0002_main.py": "main\n"})
    assert ("a", "main", "shop/migrations", "overlap") in list_conflicts(repo)


def test_conflicts_needs_no_ca_certificates(repo, tmp_path):
    commit_line(repo.add_worktree("a"), 2, "a")
    commit_line(repo, 2, "main")
    env = dict.fromkeys(("SSL_CERT_FILE", "SSL_CERT_DIR"), str(tmp_path / "absent"))
    assert repo.run_json("conflicts", env=env)["conflicts"][0]["lines"] == [[2, 2]]


def test_summary_merges_one_batch_and_the_next_call_continues(repo, monkeypatch):
    monkeypatch.setattr("worktree_tools.parallel.conflicts._BATCH_PAIR_COUNT", 2)
    for name in "abc":
        commit_line(repo.add_worktree(name), 2, name)
    first, second = (summarize_conflicts(read_repository_snapshot(repo.path), {}) for _ in "12")
    assert [summary.is_complete for summary in first.values()] == [True, False, False]
    assert [summary.siblings for summary in second.values()] == [["b", "c"], ["a", "c"], ["a", "b"]]


def test_list_marks_listening_port(repo):
    repo.create_worktree("task")
    row = get_row(repo, "task")
    assert not row["listening"]
    with socket.create_server(("127.0.0.1", row["port"])):
        assert get_row(repo, "task")["listening"]
