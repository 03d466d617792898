"""Random stacks, merges, reverts and force-pushes, compared with a model of their own commits.

A state maps each key to a value. A key is a file of its own or one line of a shared file, and a
commit sets one key.
"""

import random

import pytest

from tests.cleanup.scenarios import list_branches

LINE_COUNT = 150


def set_value(checkout, key, value):
    if key % 2:
        lines = (checkout / "shared").read_text().splitlines()
        lines[key * 2] = f"{key * 2} {value or ''}"
        checkout.write_files({"shared": "\n".join(lines) + "\n"})
    elif value:
        checkout.write_files({f"key-{key}": f"{value}\n"})
    else:
        (checkout / f"key-{key}").unlink()
    checkout.commit(message=f"Set {key} to {value}")


def read_state(checkout):
    rows = map(str.split, (checkout / "shared").read_text().splitlines())
    files = {int(path.name[4:]): path.read_text().strip() for path in checkout.path.glob("key-*")}
    return files | {int(row[0]) // 2: row[1] for row in rows if row[1:]}


def apply_commits(state, commits):
    return {key: value for key, value in (state | dict(commits)).items() if value}


class Model:
    def __init__(self, repo, generator):
        self.repo, self.generator = repo, generator
        self.numbers = iter(range(1, LINE_COUNT // 2))
        self.worktrees, self.bases, self.commits, self.merged_counts = {}, {}, {}, {}
        self.undone = set()  # The branches whose merge was reverted or dropped, and their stacks.
        self.last_change = None  # The target's previous tip, and the branch that moved it.

    def select_branch(self):
        names = [name for name in self.worktrees if name not in self.undone]
        return self.generator.choice(names) if names else self.create_branch()

    def create_branch(self):
        name = f"b{next(self.numbers)}"
        bases = [base for base in self.worktrees if self.list_unmerged(base)]
        base = self.generator.choice([None, *(b for b in bases if b not in self.undone)])
        self.worktrees[name] = self.repo.create_worktree(name, *(["--base", base] if base else []))
        self.bases[name], self.commits[name], self.merged_counts[name] = base, [], 0
        for _ in range(self.generator.randint(1, 2) if base else 2):
            self.add_commit(name)
        return name

    def list_unmerged(self, name):
        return self.commits[name][self.merged_counts[name] :]

    def add_commit(self, name=None):
        """Set a new key, or take back one that the branch or its base has set."""
        name = name or self.select_branch()
        state = read_state(self.worktrees[name])
        keys = [key for key, _ in self.commits[name] + self.commits.get(self.bases[name], [])]
        removed = {key for commits in self.commits.values() for key, value in commits if not value}
        keys = [key for key in keys if key in state and key not in removed]
        number = next(self.numbers)
        probability = 0.7 if self.bases[name] or self.merged_counts[name] else 0.2
        is_removal = keys and self.generator.random() < probability
        commit = (self.generator.choice(keys), None) if is_removal else (number, f"v{number}")
        set_value(self.worktrees[name], *commit)
        self.commits[name].append(commit)

    def commit_to_target(self):
        self.last_change = (self.repo.run_git("rev-parse", "HEAD"), None)
        set_value(self.repo, next(self.numbers), "target")

    def sync_branches(self):
        if names := [name for name in self.worktrees if name not in self.undone]:
            self.repo.run_wtt("sync", *self.generator.sample(names, 1), status=None)

    def merge_stack(self):
        stack = [self.select_branch()]
        while (base := self.bases[stack[0]]) and self.list_unmerged(base):
            stack.insert(0, base)
        for name in stack:
            old_tip, old_state = self.repo.run_git("rev-parse", "HEAD"), read_state(self.repo)
            if (expected := apply_commits(old_state, self.list_unmerged(name))) == old_state:
                return
            strategy = self.generator.choice(["merge", "squash", "squash", "rebase"])
            args = ["merge", name, "--strategy", strategy, *self.generator.choice([[], ["--keep"]])]
            if "wtt sync" in self.repo.run_wtt(*args, "--json", status=None).stdout:
                self.repo.run_wtt("sync", name)
                self.repo.run_wtt(*args)
            assert read_state(self.repo) == expected, args
            self.merged_counts[name], self.last_change = len(self.commits[name]), (old_tip, name)
            self.check_removals()

    def undo_last_change(self):
        if not self.last_change:
            return
        (old_tip, name), self.last_change = self.last_change, None
        if self.generator.random() < 0.5:
            self.repo.run_git("reset", "-q", "--hard", old_tip)
        else:
            self.repo.run_shell(f"git read-tree -mu {old_tip}; git commit -qm undo")
        for other, base in self.bases.items():
            if other == name or base in self.undone or (name and base == name):
                self.undone.add(other)

    def check_removals(self):
        """A later merge of a stacked branch may have taken back what its base had set."""
        state, branches = read_state(self.repo), list_branches(self.repo)
        merged = [commit for n, c in self.merged_counts.items() for commit in self.commits[n][:c]]
        for name in [name for name in self.worktrees if name not in branches]:
            del self.worktrees[name]
            for key, value in dict(self.commits[name]).items():
                assert state.get(key) == value or (value and (key, None) in merged), name


@pytest.mark.parametrize("seed", range(3))
def test_merges_apply_own_commits_and_cleanup_removes_only_merged_branches(repo, origin, seed):
    repo.commit({"shared": "".join(f"{number} \n" for number in range(LINE_COUNT))})
    repo.run_git("push", "-q")
    generator = random.Random(seed)
    model = Model(repo, generator)
    weights = {
        model.create_branch: 3,
        model.add_commit: 3,
        model.commit_to_target: 1,
        model.sync_branches: 1,
        model.merge_stack: 3,
        model.undo_last_change: 2,
    }
    for run_step in generator.choices(list(weights), weights.values(), k=14):
        run_step()
        repo.run_git("push", "-qf")
        if run_step in (model.merge_stack, model.undo_last_change) and generator.random() < 0.6:
            repo.run_wtt("clean")
        model.check_removals()
