"""Run git processes, all under one environment policy."""

import os
import subprocess
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple, Self
lazy import shutil
lazy import tempfile

from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.git.gitfile import get_common_directory, read_gitfile
from worktree_tools.process.spawning import get_child_environment

type Argument = str | Path

# A partial clone must not download objects in order to answer a query.
NO_LAZY_FETCH = frozendict(GIT_NO_LAZY_FETCH="1")
# The value of WTT_SKIP that keeps our hooks out of our own git commands.
INTERNAL_SKIP_VALUE = "internal"
# A query must not take a lock that another process may need.
_FIXED_VARIABLES = frozendict(GIT_OPTIONAL_LOCKS="0", WTT_SKIP=INTERNAL_SKIP_VALUE)
# These change git's output. `get_child_environment` removes those that change its arguments.
_REMOVED_VARIABLES = ("GIT_ATTR_SOURCE", "GIT_DIFF_OPTS", "GIT_QUARANTINE_PATH")
_RETRY_DELAYS_SECONDS = (0.02, 0.1, 0.3)


class GitError(WttError):
    def __init__(self, args: Iterable[Argument], stderr: str) -> None:
        words = (str(arg) for arg in args)
        subcommand = next((word for word in words if word[:1] != "-" and "=" not in word), "")
        super().__init__(
            ErrorCode.GIT_FAILED,
            f"`git {subcommand}` failed: {stderr}",
            "Fix the problem that git reports, then run the command again.",
        )
        self.stderr = stderr


class GitTimeoutError(GitError):
    """Git did not exit within the timeout, and was terminated."""


class GitResult(NamedTuple):
    status: int
    stdout: bytes
    stderr: str

    @property
    def text(self) -> str:
        return os.fsdecode(self.stdout).removesuffix("\n")

    @property
    def lines(self) -> list[str]:
        return os.fsdecode(self.stdout).split("\n")[:-1]

    @property
    def fields(self) -> list[str]:
        """The NUL-terminated fields that a command prints with `-z`."""
        return os.fsdecode(self.stdout).split("\0")[:-1]


class GitProcess:
    def __init__(self, args: tuple[Argument, ...], process: subprocess.Popen[bytes]) -> None:
        self.args = args
        self.process = process

    def wait(
        self,
        stdin: bytes | None = None,
        allowed_statuses: Container[int] | None = (0,),
        timeout: float | None = None,
    ) -> GitResult:
        """Return the result. A status outside `allowed_statuses` raises; None allows any."""
        try:
            stdout, stderr = self.process.communicate(stdin, timeout)
        except subprocess.TimeoutExpired as error:
            with self.process:  # Closes the pipes, which a child such as ssh may still hold.
                self.process.terminate()
            raise GitTimeoutError(self.args, f"It timed out after {timeout:g} s.") from error
        result = GitResult(self.process.returncode, stdout, stderr.decode(errors="replace").strip())
        if allowed_statuses is not None and result.status not in allowed_statuses:
            raise GitError(self.args, result.stderr or f"exit status {result.status}")
        return result


class PendingResult[T]:
    """The parsed output of a git process that runs concurrently with the caller."""

    def __init__(self, git_process: GitProcess, parse: Callable[[GitResult], T]) -> None:
        self.git_process = git_process
        self._parse = parse

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        """Terminate the process, unless it has been waited for."""
        with self.git_process.process as process:
            process.terminate()

    def wait(self) -> T:
        return self._parse(self.git_process.wait())


class Git(NamedTuple):
    """A git directory, and optionally a work tree, a private index and a private object store."""

    git_directory: Path
    work_tree: Path | None = None
    index_file: Path | None = None
    object_directory: Path | None = None

    @classmethod
    def for_work_tree(cls, work_tree: Path) -> Self:
        return cls(read_gitfile(work_tree) or work_tree / ".git", work_tree)

    @classmethod
    def initialize(
        cls, work_tree: Path, *options: str, env: Mapping[str, str] | None = None
    ) -> Self:
        """Run `git init` in the existing directory `work_tree`."""
        start_git(("-C", work_tree), ("init", *options), env).wait()
        return cls(work_tree / ".git", work_tree)

    @property
    def directory(self) -> Path:
        """The working directory of each command."""
        return self.work_tree or self.git_directory

    def run(
        self,
        *args: Argument,
        stdin: bytes | None = None,
        allowed_statuses: Container[int] | None = (0,),
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        detached: bool = False,
    ) -> GitResult:
        process = self.start(*args, env=env, detached=detached)
        return process.wait(stdin, allowed_statuses, timeout)

    def run_with_retries(self, *args: Argument, detached: bool = False) -> GitResult:
        """Run a command that another git process can cause to fail for a moment."""
        for delay in _RETRY_DELAYS_SECONDS:
            if (result := self.run(*args, allowed_statuses=None, detached=detached)).status == 0:
                return result
            time.sleep(delay)
        return self.run(*args, detached=detached)

    def start(
        self,
        *args: Argument,
        env: Mapping[str, str] | None = None,
        detached: bool = False,
        stdin: int | IO[bytes] = subprocess.PIPE,
        output: int | IO[bytes] = subprocess.PIPE,
    ) -> GitProcess:
        """Start git. A `detached` process completes even if we are interrupted or killed."""
        options: list[Argument] = ["-C", self.directory]
        # The user's hooks inherit `--git-dir` as GIT_DIR, so discovery is preferred. It is not
        # possible without `.git`, nor inside a git directory with safe.bareRepository=explicit.
        if self.work_tree is None:
            options.append("--git-dir=.")
        elif not os.path.lexists(self.work_tree / ".git"):
            options += [f"--git-dir={self.git_directory}", "--work-tree=."]
        if self.index_file:
            options += ["-c", "core.splitIndex=false"]
            env = {"GIT_INDEX_FILE": str(self.index_file), **(env or {})}
        if self.object_directory:
            options += ["-c", "core.looseCompression=0", "-c", "core.fsync=none"]
            env = {"GIT_OBJECT_DIRECTORY": str(self.object_directory), **(env or {})}
        return start_git(options, args, env, detached=detached, stdin=stdin, output=output)

    @contextmanager
    def temporary_index(self, copy_from: Path | None = None) -> Iterator[Self]:
        """Yield a `Git` with a private index: a copy of `copy_from` if that exists, else empty."""
        with tempfile.TemporaryDirectory() as directory:
            index_file = Path(directory, "index")
            if copy_from and copy_from.exists():
                shutil.copy2(copy_from, index_file)  # Git needs its mtime to detect racy entries.
            yield self._replace(index_file=index_file)

    @contextmanager
    def temporary_objects(self) -> Iterator[Self]:
        """Yield a `Git` whose new objects are discarded, so the repository may be read-only."""
        with tempfile.TemporaryDirectory() as directory:
            os.mkdir(f"{directory}/info")
            objects = get_common_directory(self.git_directory) / "objects"
            Path(directory, "info", "alternates").write_bytes(encode_lines([str(objects)]))
            yield self._replace(object_directory=Path(directory))


def start_git(
    global_options: Iterable[Argument],
    args: tuple[Argument, ...],
    env: Mapping[str, str] | None = None,
    *,
    detached: bool = False,
    stdin: int | IO[bytes] = subprocess.PIPE,
    output: int | IO[bytes] = subprocess.PIPE,
) -> GitProcess:
    environment = get_child_environment()
    for name in _REMOVED_VARIABLES:
        environment.pop(name, None)
    try:
        process = subprocess.Popen(
            ["git", *global_options, *args],
            executable=_find_git_executable(os.environ.get("PATH", os.defpath)),
            env={**environment, **_FIXED_VARIABLES, **(env or {})},
            stdin=stdin,
            stdout=output,
            stderr=output,
            start_new_session=detached,
        )
    except FileNotFoundError as error:
        remedy = "Install git 2.38 or newer."
        raise WttError(ErrorCode.NO_GIT, "git is not on PATH.", remedy) from error
    return GitProcess(args, process)


def encode_fields(fields: Iterable[str]) -> bytes:
    """Encode the standard input of a command that is run with `-z`."""
    return os.fsencode("".join(f"{field}\0" for field in fields))


def encode_lines(lines: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{line}\n" for line in lines))


def build_config_options(*assignments: str) -> list[str]:
    """Return a `-c` option for each `key=value`."""
    return [word for assignment in assignments for word in ("-c", assignment)]


@cache
def _find_git_executable(search_path: str) -> str | None:
    """Search PATH once, because one command may start git a hundred times."""
    candidates = (os.path.join(directory, "git") for directory in search_path.split(os.pathsep))
    return next(
        (path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None
    )
