"""A sparse worktree of a large repository, a submodule of long history, and three repositories."""

import itertools
import socket
import subprocess
import time
from contextlib import contextmanager

from benchmarks.harness import GIT_WITHOUT_HOOKS, Comparison


def run_benchmark(context):
    yield _compare_sparse_worktree(context)
    yield _compare_submodule(context)
    yield _compare_repositories(context)


def _measure_creations(context, repository, *commands, preparation="sync"):
    """Return the median time of each command. `{name}` in it is a new name for every run."""
    names = (f"task{number}" for number in itertools.count())

    def time_creation(command):
        context.run_command(repository, preparation)
        return context.time_command(repository, command.format(name=next(names)))

    return context.measure_medians(*(lambda c=command: time_creation(c) for command in commands))


def _compare_sparse_worktree(context):
    file_count, sparse_count = context.select_size((60_000, 2000), (3000, 100))
    repository = context.create_repository("monorepo", file_count - sparse_count)
    for index in range(sparse_count):
        path = repository / f"api/part{index // 50}/file{index}.js"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"export const route = {index};\n" * 20)
    (repository / ".worktree-tools.toml").write_text("[worktree]\nspares = 0\n")
    context.run_command(repository, "git add -A; git commit -qm api; git gc -q; wtt install")
    sparse, plain = _measure_creations(
        context,
        repository,
        "wtt new {name} --sparse api",
        f"{GIT_WITHOUT_HOOKS} worktree add -q ../{{name}}",
    )
    name = f"`wtt new --sparse`, {sparse_count:,} of {file_count:,} files"
    return Comparison(name, "`git worktree add`", sparse, plain, min_speedup=6)


def _compare_submodule(context):
    commit_count = context.select_size(10_000, 100)
    commits = []
    for number in range(commit_count):
        content = "".join(f"int value{number * line % 9973} = {line};\n" for line in range(100))
        commits.append(
            f"commit refs/heads/main\ncommitter B <b@example.invalid> {number} +0000\ndata 0\n"
            f"M 644 inline part{number % 10}/file{number % 200}.c\ndata {len(content)}\n{content}\n"
        )
    script = "git init -q --bare library.git; cd library.git; git fast-import --quiet; git gc -q"
    context.run_command(context.directory, script, "".join(commits))
    repository = context.create_repository("superproject")
    with _serve_repositories(context) as url:
        script = f"git submodule add -q {url}/library.git; git commit -qm library; wtt install"
        context.run_command(repository, script)
        own, plain = _measure_creations(
            context,
            repository,
            'test -e "$(wtt new {name})/library/part0"',
            f"{GIT_WITHOUT_HOOKS} worktree add -q ../plain-{{name}};"
            f"cd ../plain-{{name}}; {GIT_WITHOUT_HOOKS} submodule -q update --init",
        )
    name = f"`wtt new`, a submodule with {commit_count:,} commits"
    return Comparison(name, "add + `git submodule update --init`", own, plain, min_speedup=2)


def _compare_repositories(context):
    """Each repository has 200 tracked files and 2,000 files in `node_modules`, and a spare."""
    names = ("api", "web", "docs")
    for name in names:
        repository = context.create_repository(name)
        for index in range(context.select_size(2000, 20)):
            path = repository / f"node_modules/package{index // 20}/file{index}.js"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"module.exports = {index};\n" * 20)
        context.run_command(repository, "wtt install")
    options = " ".join(f"--repo {name}" for name in names)
    three, one = _measure_creations(
        context,
        context.directory / "api",
        f"wtt new {{name}} {options}",
        "wtt new {name}",
        preparation=f"for name in {' '.join(names)}; do cd ../$name; wtt setup --wait; done; sync",
    )
    return Comparison("`wtt new`, three repositories", "one repository", three, one, max_ratio=2)


@contextmanager
def _serve_repositories(context):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    exec_path = context.run_command(context.directory, "git --exec-path").strip()
    options = ("--export-all", "--listen=127.0.0.1", f"--port={port}", "--base-path=.")
    with subprocess.Popen([f"{exec_path}/git-daemon", *options], cwd=context.directory) as server:
        try:
            time.sleep(0.5)
            yield f"git://127.0.0.1:{port}"
        finally:
            server.terminate()
