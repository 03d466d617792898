"""The notes about conflicts with other worktrees, and about new commits on the target."""

import pytest

from tests.agents.hook_client import HookClient

LINES = "".join(f"{number}\n" for number in range(1, 21))


@pytest.fixture
def worktree(repo):
    repo.commit({"f": LINES})
    checkout = repo.create_worktree("own")
    checkout.write_files({"f": LINES.replace("\n2\n", "\nown\n")})
    return checkout


def test_conflict_with_sibling_is_reported_once_and_again_if_it_recurs(repo, worktree):
    sibling, agent = repo.add_worktree("sibling"), HookClient(worktree, "s")
    sibling.write_files({"f": LINES.replace("\n19\n", "\nsibling\n")})
    assert agent.start_turn() == ""
    for _ in range(2):
        sibling.write_files({"f": LINES.replace("\n2\n", "\nsibling\n")})
        [note] = worktree.run_json("notes", "--session", "s", "--peek")["notes"]
        assert (note["kind"], note["branch"], note["paths"]) == ("conflict", "sibling", ["f"])
        assert '"f:2"' in agent.start_turn()
        assert agent.start_turn() == agent.edit_file("other") == ""
        sibling.run_git("checkout", "f")
        assert agent.start_turn() == ""


def test_target_commit_is_reported_once_if_it_changes_same_file(repo, worktree):
    def read_notes():
        notes = worktree.run_json("notes", "--session", "s")["notes"]
        return [(note["kind"], note["branch"], note["paths"]) for note in notes]

    read_notes()
    repo.commit({"unrelated": ""})
    assert read_notes() == []
    repo.commit({"f": LINES.replace("\n19\n", "\nmain\n")})
    assert read_notes() == [("target", "main", ["f"])]
    repo.commit({"unrelated": "again"})
    assert read_notes() == []
    repo.commit({"f": LINES.replace("\n2\n", "\nmain\n")})
    assert read_notes() == [("conflict", "main", ["f"]), ("target", "main", ["f"])]
