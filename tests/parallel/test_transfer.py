import os
import random

import pytest

from tests.support import Checkout


def read_files(checkout):
    """Return the mode and content of every file, and the target of every symlink."""
    files = {}
    for path in checkout.path.rglob("*"):
        name = str(path.relative_to(checkout))
        if name.split("/")[0] != ".git" and (path.is_symlink() or path.is_file()):
            files[name] = (
                os.readlink(path)
                if path.is_symlink()
                else (path.stat().st_mode & 0o100, path.read_bytes())
            )
    return files


def get_apply_error_code(checkout, name):
    before = read_files(checkout), checkout.run_git("status", "--porcelain")
    error = checkout.run_json("apply", name, status=1)["error"]
    assert (read_files(checkout), checkout.run_git("status", "--porcelain")) == before
    return error["code"]


@pytest.fixture
def worktree(repo):
    """A worktree with a change of every kind, committed and not."""
    repo.commit({"gone/old": "old\n", "run": "echo\n", "shape/inner": "x\n", "flat": "x\n"})
    worktree = repo.create_worktree("work")
    worktree.commit({"committed": "1\n"})
    worktree.run_shell(r"""
        rm -r gone shape flat; chmod +x run; ln -s README link; echo file > shape
        mkdir flat; echo directory > flat/inner; printf 'a\0\377' > binary
        printf 'a\r\n\351' > 'é "x"'
        echo staged > staged; git add staged; echo more >> staged
        echo edit >> README
    """)
    return worktree


def test_diff_prints_applicable_patch_of_all_changes(any_git, repo, worktree, tmp_path):
    before = worktree.run_git("status", "--porcelain")
    repo.run_git("clone", "-q", ".", tmp_path / "clone")
    repo.commit({"later": "the target moved on\n"})
    repo.run_shell("wtt diff work > ../patch; git -C ../clone apply ../patch")
    assert read_files(Checkout(tmp_path / "clone")) == read_files(worktree)
    assert {"path": "gone/old", "change": "deleted"} in worktree.run_json("diff")["files"]
    assert worktree.run_git("status", "--porcelain") == before


def test_apply_transfers_every_change_type_and_stages_nothing(any_git, repo, worktree):
    repo.run_wtt("apply", "work")
    assert read_files(repo) == read_files(worktree)
    assert repo.run_git("diff", "--cached") == ""
    assert not (repo / "gone").exists()
    assert repo.run_json("apply", "work")["files"] == []


def test_apply_merges_with_local_edits(repo):
    repo.commit({"text": "a\nb\nc\nd\ne\n"})
    repo.create_worktree("work").write_files({"text": "A\nb\nc\nd\ne\n"})
    repo.write_files({"text": "a\nb\nc\nd\nE\n", "mine": "kept\n"})
    repo.run_wtt("apply", "work")
    assert (repo / "text").read_text() == "A\nb\nc\nd\nE\n"
    assert (repo / "mine").exists()


@pytest.mark.parametrize("name", ["README", "binary", "gone/old"])
def test_apply_with_conflict_changes_nothing(repo, worktree, name):
    repo.write_files({name: "mine\n"})
    assert get_apply_error_code(repo, "work") == "conflict"


def test_apply_refuses_to_overwrite_ignored_or_hidden_edits(repo, worktree):
    repo.run_shell("echo binary >> .git/info/exclude; echo mine > binary")
    worktree.run_git("add", "-f", "binary")
    assert get_apply_error_code(repo, "work") == "target-dirty"
    repo.run_shell("rm binary; git update-index --assume-unchanged README; echo mine > README")
    assert get_apply_error_code(repo, "work") == "target-dirty"


def test_apply_rolls_back_after_partial_failure(repo, worktree):
    # The index accepts a name that is too long for any file system.
    blob = worktree.run_git("rev-parse", "HEAD:README")
    name = f"z/{'long' * 100}"
    worktree.run_git("update-index", "--add", "--cacheinfo", f"100644,{blob},{name}")
    worktree.run_git("update-index", "--skip-worktree", name)
    assert get_apply_error_code(repo, "work")
    assert not list(repo.path.glob(".wtt*"))


def test_diff_and_apply_omit_provisioned_files_that_are_no_longer_ignored(repo):
    repo.write_files({".env": "SECRET=1\n", "node_modules/left/index.js": ""})
    worktree = repo.create_worktree("work")
    worktree.write_files({".gitignore": "", ".env": "SECRET=2\n"})
    assert worktree.run_json("diff")["files"] == [{"path": ".gitignore", "change": "modified"}]
    repo.run_wtt("apply", "work")
    assert (repo / ".env").read_text() == "SECRET=1\n"


def test_diff_omits_commits_of_target_upstream(repo, origin):
    repo.commit({"upstream": "1\n"})
    repo.run_shell("git push -q; git reset -q --hard HEAD~")
    assert repo.create_worktree("work").run_wtt("diff").stdout == ""


def test_apply_refuses_same_worktree_and_paths_outside_sparse_checkout(repo, worktree):
    assert get_apply_error_code(worktree, "work") == "same-worktree"
    repo.run_git("sparse-checkout", "set", "shape")
    assert get_apply_error_code(repo, "work") == "not-applicable"


def test_carry_preserves_staged_and_unstaged_state(any_git, worktree):
    worktree.run_shell("git rm -q --cached committed; git mv run moved")
    before = (
        read_files(worktree),
        worktree.run_git("status", "--porcelain"),
        worktree.run_git("diff", "--cached"),
    )
    for checkout in (worktree.create_worktree("copy", "--carry"), worktree):
        assert (
            read_files(checkout),
            checkout.run_git("status", "--porcelain"),
            checkout.run_git("diff", "--cached"),
        ) == before


@pytest.mark.parametrize("seed", range(4))
def test_apply_and_carry_reproduce_random_trees(repo, seed):
    generator = random.Random(seed)

    def make_random_changes(checkout):
        for _ in range(12):
            name, inner = generator.choices("abcd", k=2)
            command = generator.choice(
                [
                    f"rm -rf {name}",
                    f"rm -rf {name}; echo {generator.random()} > {name}",
                    f"rm -rf {name}; ln -s {inner} {name}",
                    f"rm -f {name} || :; mkdir -p {name}; "
                    f"echo {generator.random()} > {name}/{inner}",
                    "git add -A",
                ]
            )
            checkout.run_shell(command)

    make_random_changes(repo)
    repo.commit()
    worktree = repo.create_worktree("work")
    make_random_changes(worktree)
    repo.run_wtt("apply", "work")
    assert (
        read_files(repo)
        == read_files(worktree)
        == read_files(worktree.create_worktree("copy", "--carry"))
    )


def test_diff_stat_summarizes_committed_and_untracked_changes(repo):
    worktree = repo.add_worktree("work")
    worktree.commit({"README": "changed\n"})
    worktree.write_files({"new": "1\n2\n"})
    lines = worktree.run_wtt("diff", "--stat").stdout.splitlines()
    assert [line.split()[:3] for line in lines[:2]] == [["README", "|", "2"], ["new", "|", "2"]]
    assert lines[2] == " 2 files changed, 3 insertions(+), 1 deletion(-)"


def test_undo_reverses_apply(repo, worktree):
    repo.write_files({"mine": "kept\n"})
    expected_files = read_files(repo)
    repo.run_wtt("apply", "work")
    repo.run_wtt("undo")
    assert read_files(repo) == expected_files
