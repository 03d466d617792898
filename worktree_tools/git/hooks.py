"""Where git looks for hooks, and running one on request."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
lazy import shlex

from worktree_tools.fs import is_file, list_directory, read_bytes_if_exists
from worktree_tools.git.config import read_config_subsections
from worktree_tools.git.runner import Git, GitResult

# The end of our own `core.hooksPath`, which is `storage.paths.FORWARDING_HOOKS_PATH`.
_FORWARDER_PATH_SUFFIX = "worktree-tools/forward"
# pre-commit and prek write the path of the program that installed them into each hook script.
HOOK_PROGRAM_PATTERN = rb"(?m)^(INSTALL_PYTHON=|PREK=)(.+)$"
DISABLED_HOOKS_ENV = frozendict(WTT_FALSE="false")


def build_disabled_hook_options(git: Git) -> list[str]:
    """Return the global options under which git runs no hook. They need `DISABLED_HOOKS_ENV`."""
    # Hooks in the config ignore `core.hooksPath`, and git 2.54 disables them only by name.
    names = read_config_subsections(git, "hook", "event")
    options = (f"--config-env=hook.{name}.enabled=WTT_FALSE" for name in names)
    return ["-c", f"core.hooksPath={os.devnull}", *options]


def get_user_hooks_path(git: Git, config_file: Path | None = None) -> str | None:
    """Return the `core.hooksPath` that the user or a hook manager set, ignoring our own."""
    source = ("--file", config_file) if config_file else ()
    query = ("-z", "--show-scope", "--type=path", "--get-all", "core.hooksPath")
    fields = git.run("config", *source, *query, allowed_statuses=(0, 1)).fields
    for scope, value in reversed(list(zip(fields[::2], fields[1::2], strict=True))):
        # A value from `git -c` applies to one command only.
        if (config_file or scope != "command") and not value.endswith(_FORWARDER_PATH_SUFFIX):
            return value
    return None


def find_generated_hooks_directory(git: Git) -> str | None:
    """Return the untracked hooks directory inside the work tree, such as `.husky/_`, if any.

    None of that hook manager's hooks runs in a worktree that lacks a copy of it.
    """
    directory = os.path.normpath(get_user_hooks_path(git) or os.devnull)
    is_inside = directory.split("/")[0] not in ("", ".", "..", ".git")
    if not (is_inside and git.work_tree and (git.work_tree / directory).is_dir()):
        return None
    return None if git.run("ls-files", "--", f":(literal){directory}").stdout else directory


def find_hook_manager_roots(git: Git, package_json_pattern: str) -> list[Path]:
    """Return the relative directories that have a tracked `.husky` or a matching package.json."""
    if not git.work_tree:
        return []
    search = git.start("grep", "-lzE", package_json_pattern, "--", "*package.json")
    husky_files = git.run("ls-files", "-z", "--", ":(glob)**/.husky/*").fields
    roots = {Path(path).parent for path in search.wait(allowed_statuses=None).fields}
    return sorted(roots | {Path(path).parent.parent for path in husky_files})


def list_hook_programs(common_directory: Path) -> dict[Path, Path]:
    """Return the absolute program path that each script of pre-commit or prek runs."""
    programs = {}
    directory = common_directory / "hooks"
    for path in (directory / name for name in list_directory(directory) if "." not in name):
        script = read_bytes_if_exists(path, 4096) if is_file(path, follow_symlinks=False) else b""
        if match := re.search(HOOK_PROGRAM_PATTERN, script or b""):
            with suppress(ValueError):  # The value is not one shell word.
                (program,) = shlex.split(os.fsdecode(match[2]))
                if os.path.isabs(program):
                    programs[path] = Path(program)
    return programs


def list_config_hooks(git: Git, hook_name: str) -> list[str]:
    """Return the names of the enabled config hooks for `hook_name`; none before git 2.54."""
    return git.run("hook", "list", "-z", hook_name, allowed_statuses=None).fields


def get_hook_path(git: Git, hook_name: str) -> Path:
    """Return the path of the file that git would run for `hook_name`."""
    return git.directory / git.run("rev-parse", "--git-path", f"hooks/{hook_name}").text


def run_hook(git: Git, hook_name: str, env: Mapping[str, str]) -> GitResult:
    return git.run("hook", "run", hook_name, allowed_statuses=None, env=env)


def can_hook_block_fast_forward(scratch_directory: Path, script: str, *, reftable: bool) -> bool:
    """Return whether the reference-transaction hook `script` blocks a fast-forward in time.

    The test runs in a new repository in `scratch_directory`.
    """
    env = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    options = ("--template=", "--initial-branch=main", *["--ref-format=reftable"] * reftable)
    git = Git.initialize(scratch_directory, *options, env=env)
    commit = "commit refs/heads/{}\ncommitter wtt <> 0 +0000\ndata 0\n"
    history = commit.format("main") + commit.format("next")
    history += "from refs/heads/main\nM 644 inline new\ndata 0\n"
    git.run("fast-import", stdin=history.encode(), env=env)
    hook_path = git.git_directory / "hooks" / "reference-transaction"
    hook_path.parent.mkdir()
    hook_path.write_bytes(os.fsencode(script))
    hook_path.chmod(0o755)
    merge = git.run("merge", "--ff-only", "next", allowed_statuses=None, env=env | {"WTT_SKIP": ""})
    return merge.status != 0 and not (scratch_directory / "new").exists()
