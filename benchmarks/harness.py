"""Scratch repositories and side-by-side timing.

A benchmark is a module `bench_NAME.py` whose `run_benchmark(context)` yields a `Comparison` for
each table row. It runs on each given file system that its `FILE_SYSTEMS` names, or on the first.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from worktree_tools.filetree.removal import remove_tree
from worktree_tools.filetree.subvolume import destroy_subvolume, is_subvolume

BIN_DIRECTORY = Path(sys.executable).parent
IMPORT_CLICK_COMMAND = [sys.executable, "-c", "import click"]
GIT_WITHOUT_HOOKS = "WTT_SKIP=1 git -c core.hooksPath=/dev/null"
MEMORY_LIMIT_MB = 150

# PYTHONDONTWRITEBYTECODE would time the compiler, which an installed wheel never runs.
_EXCLUDED_VARIABLE_PREFIXES = ("XDG_", "WTT_", "PYTHON")
_GIT_CONFIG = """
[user]
name = Benchmark
email = benchmark@example.invalid
[init]
defaultBranch = main
[gc]
auto = 0
[maintenance]
auto = false
"""
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""

type Command = str | list[str | Path]


class Comparison(NamedTuple):
    """One table row. Both values are in `unit`, and lower is better."""

    name: str
    baseline_name: str
    value: float
    baseline_value: float
    min_speedup: float | None = None  # Target for baseline_value / value.
    max_ratio: float | None = None  # Target for value / baseline_value.
    unit: str = "s"


class BenchmarkContext:
    """A scratch directory with its own HOME. `cache_directory` outlives the run."""

    def __init__(
        self, directory: Path, cache_directory: Path, repeat_count: int, is_smoke_test: bool
    ) -> None:
        self.directory = directory
        self.cache_directory = cache_directory
        self.repeat_count = 1 if is_smoke_test else repeat_count
        self.quick_repeat_count = 1 if is_smoke_test else 5 * repeat_count
        self.is_smoke_test = is_smoke_test
        self.file_system = get_file_system_type(directory)
        home = directory / "home"
        home.mkdir()
        (home / ".gitconfig").write_text(_GIT_CONFIG)
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_EXCLUDED_VARIABLE_PREFIXES)
        } | {"HOME": str(home), "PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"}

    def select_size[T](self, full_size: T, smoke_test_size: T) -> T:
        return smoke_test_size if self.is_smoke_test else full_size

    def run_command(self, cwd: Path, command: Command, stdin: str = "") -> str:
        """Run a shell script or an argument list, and return its stdout. It must succeed."""
        arguments = ["sh", "-ec", command] if isinstance(command, str) else command
        result = subprocess.run(
            arguments, cwd=cwd, env=self.environment, input=stdin, capture_output=True, text=True
        )
        if result.returncode:
            raise RuntimeError(f"{command}\n{result.stdout[-2000:]}{result.stderr[-2000:]}")
        return result.stdout

    def time_command(self, cwd: Path, command: Command, stdin: str = "") -> float:
        start_time = time.perf_counter()
        self.run_command(cwd, command, stdin)
        return time.perf_counter() - start_time

    def measure_peak_memory_mb(self, cwd: Path, arguments: list, stdin: str = "") -> float:
        """Return the largest resident set size of any one process of the command."""
        probe = [sys.executable, "-S", "-c", _PEAK_MEMORY_SCRIPT, *arguments]
        peak = int(self.run_command(cwd, probe, stdin))
        return peak / (1 << (20 if sys.platform == "darwin" else 10))

    def measure_medians(
        self, *measurements: Callable[[], float], repeat_count: int | None = None
    ) -> list[float]:
        """Return the median of each measurement. They alternate, so drift affects all equally."""
        rounds = [
            [measure() for measure in measurements]
            for _ in range(repeat_count or self.repeat_count)
        ]
        return [statistics.median(values) for values in zip(*rounds, strict=True)]

    def create_repository(self, name: str, tracked_file_count: int = 200) -> Path:
        """Create a repository on `main` with one commit of small source files."""
        path = self.directory / name
        for index in range(tracked_file_count):
            file = path / "src" / f"part{index // 50}" / f"file{index}.js"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"export const value = {index};\n" * 20)
        (path / ".gitignore").write_text("node_modules/\n.venv/\n.env\n")
        self.run_command(path, "git init -q; git add -A; git commit -qm start")
        return path

    def get_cached_directory(self, name: str, build: Callable[[Path], object]) -> Path:
        """Return a directory in the cache, calling `build` on it the first time."""
        path, marker = self.cache_directory / name, self.cache_directory / f"{name}.done"
        if not marker.exists():
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            build(path)
            marker.touch()
        return path


def get_file_system_type(directory: Path) -> str:
    mounts = psutil.disk_partitions(all=True)
    containing_mounts = (mount for mount in mounts if directory.is_relative_to(mount.mountpoint))
    return max(containing_mounts, key=lambda mount: len(mount.mountpoint)).fstype


@contextmanager
def create_context(
    parent_directory: Path, cache_directory: Path, repeat_count: int, is_smoke_test: bool
) -> Iterator[BenchmarkContext]:
    directory = Path(tempfile.mkdtemp(prefix="wtt-benchmark-", dir=parent_directory))
    try:
        yield BenchmarkContext(directory, cache_directory, repeat_count, is_smoke_test)
    finally:
        _terminate_processes_in(directory)
        _destroy_subvolumes(directory)
        remove_tree(directory)


def _destroy_subvolumes(directory: Path) -> None:
    """Deleting a whole Btrfs subvolume takes no time, whereas unlinking its files takes seconds."""
    for parent, subdirectories, _ in directory.walk():
        for name in list(subdirectories):
            if (
                is_subvolume(parent / name) and destroy_subvolume(parent / name)
            ) or name == "node_modules":
                subdirectories.remove(name)


def _terminate_processes_in(directory: Path) -> None:
    """Stop the background workers of the scratch repositories, which would skew later timings."""
    processes = [
        process
        for process in psutil.process_iter(["cwd", "cmdline"])
        if Path(process.info["cwd"] or "/").is_relative_to(directory)
        and "worker" in (process.info["cmdline"] or ())
    ]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
