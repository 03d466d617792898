"""Other worktree tools on the same repository, with 94,000 dependency files."""

import platform
import sys
from pathlib import Path

from benchmarks.fixtures import create_large_npm_repository
from benchmarks.harness import Comparison
from benchmarks.operations import WTT_NEW_COMMAND, WorktreeOperations

FILE_SYSTEMS = ("btrfs",)  # rift snapshots only there.
NODE_PLATFORM = "$(node -p 'process.platform + \"-\" + process.arch')"
RIFT_GLIBC_VERSION = "2.39"


def run_benchmark(context):
    tools = context.get_cached_directory("peers", lambda path: _install_peers(context, path))
    repository = create_large_npm_repository(context, "app")
    copy_command = f"cp -a --reflink=auto {repository}/node_modules ."
    (repository / ".agent-worktree.toml").write_text(f'[hooks]\npost_create = ["{copy_command}"]\n')
    (repository / "autowt.toml").write_text(f'[scripts]\npost_create = "{copy_command}"\n')
    (repository / ".warmtree.toml").write_text(
        f'[pool]\nsize = 1\nrefresh_every = "off"\n[warm]\nrun = ["{copy_command}"]\n'
    )
    context.run_command(repository, "git add -A; git commit -qm peers")
    operations = WorktreeOperations(context, repository, "node_modules")
    operations.set_spares_enabled(True)
    (warm,) = context.measure_medians(lambda: operations.time_warm_create(WTT_NEW_COMMAND))
    context.run_command(repository, "wtt uninstall")

    def time_peer(create_command, remove_command):
        name = operations.generate_name()
        seconds = operations.time_synced_command(f"{create_command} {name}")
        query = ["git", "branch", "--format=%(worktreepath)", "--list", name]
        operations.assert_complete(Path(context.run_command(repository, query).strip()))
        context.run_command(repository, f"{remove_command} {name}")
        return seconds

    agent_worktree = next(tools.glob("node_modules/@nekocode/agent-worktree-*/bin/wt"))
    autowt, warmtree = tools / "venv/bin/autowt", tools / "venv/bin/warmtree"
    for peer, command in {
        "agent-worktree 0.13.6": f"{agent_worktree} new",
        "autowt 0.5.11": f"{autowt} switch --terminal echo -y",
    }.items():
        yield Comparison("`wtt new`", peer, warm, time_peer(command, ":"))
    context.run_command(repository, f"{warmtree} fill")
    (seconds,) = context.measure_medians(
        lambda: time_peer(f"{warmtree} take --no-refill", f"{warmtree} release --force")
    )
    yield Comparison("`wtt new`", "warmtree 0.9.0", warm, seconds)
    if context.file_system == "btrfs":
        yield Comparison("`wtt new`", "rift 0.0.10", warm, _time_rift(context, operations, tools))


def _install_peers(context, directory):
    script = f"""
        npm install --prefix . @nekocode/agent-worktree-{NODE_PLATFORM}@0.13.6 rift-snapshot@0.0.10
        cp node_modules/rift-snapshot/prebuilds/{NODE_PLATFORM}/rift .
        chmod +x rift node_modules/@nekocode/*/bin/wt
        uv venv --python {sys.executable} venv
        uv pip install --python venv autowt==0.5.11 warmtree==0.9.0
    """
    context.run_command(directory, script)
    library, version = platform.libc_ver()
    if library == "glibc" and version < RIFT_GLIBC_VERSION:
        package = f"sysroot_linux-64={RIFT_GLIBC_VERSION}"
        context.run_command(directory, f"micromamba create -y -p ./glibc -c conda-forge {package}")


def _time_rift(context, operations, tools):
    rift = tools / "rift"
    for libraries in tools.glob("glibc/*/sysroot/lib64"):
        rift = f"{libraries}/ld-linux-x86-64.so.2 --library-path {libraries} {rift}"
    context.run_command(operations.repository, f"{rift} init")

    def time_create():
        seconds = operations.time_synced_command(f"{rift} create --copy-all > ../rift-path")
        operations.assert_complete(Path((context.directory / "rift-path").read_text().strip()))
        return seconds

    return context.measure_medians(time_create)[0]
