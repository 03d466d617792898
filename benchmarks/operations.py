"""Timed ways to create and remove worktrees. Each result is checked to be complete."""

import itertools
import os
import time
from pathlib import Path

from benchmarks.harness import GIT_WITHOUT_HOOKS, BenchmarkContext
from worktree_tools.filetree.scan import measure_tree
from worktree_tools.storage.paths import RepositoryPaths

PLAIN_CREATE_NAME = "`git worktree add` + `cp -a`"
WTT_NEW_COMMAND = "wtt new {name}"
HOOK_CREATE_COMMAND = "git worktree add -q {path}"


class WorktreeOperations:
    """Commands are templates, in which `{name}` and `{path}` are those of the new worktree."""

    def __init__(self, context: BenchmarkContext, repository: Path, checked_directory: str) -> None:
        self.context = context
        self.repository = repository
        self.root = repository.with_name(f"{repository.name}-worktrees")
        self.plain_create_command = (
            f"{GIT_WITHOUT_HOOKS} worktree add -q {{path}} && "
            f"cp -a --reflink=auto {checked_directory} {{path}}/"
        )
        self.last_paths: list[Path] = []
        self._checked_directory = checked_directory
        self._expected_entry_count = measure_tree(repository / checked_directory).entry_count
        self._numbers = itertools.count()
        self._paths = RepositoryPaths(repository / ".git")
        self.set_spares_enabled(False)
        context.run_command(repository, "wtt install")

    def set_spares_enabled(self, is_enabled: bool) -> None:
        """Switch between the default settings and `spares = 0`."""
        self._paths.state_directory.mkdir(exist_ok=True)
        self._paths.local_config.write_text("" if is_enabled else "[worktree]\nspares = 0\n")

    def finish_background_work(self) -> None:
        self.context.run_command(self.repository, "wtt setup --wait")

    def prepare_one_spare(self) -> None:
        """Refill the pools as if the previous worktree had been created long ago."""
        self._paths.creation_log.unlink(missing_ok=True)
        self.finish_background_work()

    def generate_name(self) -> str:
        return f"task{next(self._numbers)}"

    def time_synced_command(self, command: str) -> float:
        """Time `command` with no writeback pending from the previous step."""
        os.sync()
        time.sleep(0.2)
        return self.context.time_command(self.repository, command)

    def assert_complete(self, worktree: Path) -> None:
        entry_count = measure_tree(worktree / self._checked_directory).entry_count
        # Relocation drops a few compiled files, and a test run adds some.
        assert abs(entry_count / self._expected_entry_count - 1) < 0.02, worktree

    def time_create(self, command: str, concurrent_count: int = 1) -> float:
        self.last_paths = [self.root / self.generate_name() for _ in range(concurrent_count)]
        scripts = [command.format(name=path.name, path=path) for path in self.last_paths]
        if concurrent_count > 1:
            scripts = [f"({script}) &" for script in scripts] + ["wait"]
        seconds = self.time_synced_command("\n".join(scripts))
        for path in self.last_paths:
            self.assert_complete(path)
        return seconds

    def time_warm_create(self, command: str) -> float:
        self.prepare_one_spare()
        seconds = self.time_create(command)
        self.remove_last_worktrees()
        return seconds

    def remove_last_worktrees(self) -> float:
        """Time `wtt remove`. Recycling then refills the pool faster than new copies would."""
        command = "; ".join(f"wtt remove {path}" for path in self.last_paths)
        return self.context.time_command(self.repository, command)
