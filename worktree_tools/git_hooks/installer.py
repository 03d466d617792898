"""Installing, refreshing, verifying and uninstalling the git hooks."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from worktree_tools.config.settings import Config
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import acquire_lock, read_ctime_ns, write_atomically
from worktree_tools.git.hooks import (
    can_hook_block_fast_forward,
    get_hook_path,
    get_user_hooks_path,
    run_hook,
)
from worktree_tools.git.runner import Git
from worktree_tools.git_hooks.backends import (
    UserHookSetup,
    install_hook_files,
    list_worktree_config_files,
    uninstall_hook_files,
    write_if_changed,
)
from worktree_tools.git_hooks.events import GitHook, HookFeature
from worktree_tools.git_hooks.hook_files import has_shim_line
from worktree_tools.git_hooks.pre_commit import (
    build_id_pattern,
    is_pre_commit_script,
    is_stage_installed,
    redirect_pre_commit_scripts,
)
from worktree_tools.git_hooks.repair import (
    PACKAGE_DIRECTORY,
    HookInstallation,
    InstallationKind,
    load_installation,
    save_installation,
)
from worktree_tools.merge.gate import has_merge_checks
from worktree_tools.process.spawning import format_wtt_command
from worktree_tools.provision.projects import list_install_input_pathspecs
from worktree_tools.repository import Repository, RepositorySnapshot
from worktree_tools.storage.paths import (
    PROJECT_CONFIG_NAME,
    Lock,
    RepositoryPaths,
    get_user_config_path,
)

# A wheel has the shims inside the package, and a source checkout has them beside it.
SHIPPED_SHIMS_DIRECTORY = PACKAGE_DIRECTORY / "hooks"
if not SHIPPED_SHIMS_DIRECTORY.is_dir():
    SHIPPED_SHIMS_DIRECTORY = PACKAGE_DIRECTORY.parent / "hooks"


def install_hooks(snapshot: RepositorySnapshot, kind: InstallationKind) -> HookInstallation:
    """Install hooks that run this copy of the program."""
    with acquire_lock(snapshot.paths.get_lock(Lock.HOOKS)):
        return _apply_installation(snapshot, HookInstallation(kind))


def refresh_hooks(snapshot: RepositorySnapshot) -> None:
    """Adapt the hooks, if they are installed, to the config and to other hook managers."""
    if not load_installation(snapshot.paths):
        return
    with acquire_lock(snapshot.paths.get_lock(Lock.HOOKS)):
        if previous := load_installation(snapshot.paths):
            # The program that wrote a format 1 record, if it still exists, cannot run our shims.
            if not (previous.watched_ctimes and previous.is_program_present):
                previous = HookInstallation(previous.kind, previous.gated_branch)
            _apply_installation(snapshot, previous)


def uninstall_hooks(snapshot: RepositorySnapshot) -> bool:
    """Restore the hook files and git's config. Return whether our hooks were installed."""
    with acquire_lock(snapshot.paths.get_lock(Lock.HOOKS)):
        was_installed = snapshot.paths.hooks_installation.exists()
        uninstall_hook_files(snapshot.repository)
        shutil.rmtree(snapshot.paths.hooks_directory)
        return was_installed


def _apply_installation(
    snapshot: RepositorySnapshot, installation: HookInstallation
) -> HookInstallation:
    try:
        config, target = snapshot.config, snapshot.target
    except WttError:
        config, target = Config(), installation.gated_branch or "main"
    installation = installation._replace(
        gated_branch=target if has_merge_checks(snapshot) else None
    )
    paths, source = snapshot.paths, snapshot.source_directory
    user_setup = UserHookSetup(snapshot.repository, snapshot.source_git)
    watched_paths = [source / PROJECT_CONFIG_NAME, paths.local_config, get_user_config_path()]
    watched_paths += [user_setup.default_directory, installation.package_directory]
    if not installation.watched_ctimes:  # The shims need current settings as soon as they exist.
        write_shim_settings(paths, installation, source)
    copy_shims(paths.hooks_directory)
    try:
        watched_paths += install_hook_files(user_setup, installation.hooks)
        redirect_pre_commit_scripts(snapshot)
    finally:  # Otherwise every later hook would repeat a failing refresh.
        watched_paths = list(dict.fromkeys(watched_paths))
        pathspecs = list_install_input_pathspecs(config)
        write_shim_settings(paths, installation, source, watched_paths, pathspecs)
        watched_paths += [paths.approval, *_list_git_config_files(snapshot)]
        watched_paths += [paths.hooks_directory / hook for hook in installation.hooks]
        if not snapshot.source_path:  # The target's worktree of a bare repository may be added.
            watched_paths.append(snapshot.common_directory / "worktrees")
        ctimes = {str(path): read_ctime_ns(path) for path in watched_paths}
        save_installation(paths, installation._replace(watched_ctimes=ctimes))
    return installation


def _list_git_config_files(snapshot: RepositorySnapshot) -> list[Path]:
    """Return the files that can set `core.hooksPath`, after which no shim runs to detect it."""
    return [
        snapshot.common_directory / "config",
        snapshot.common_directory / "config.worktree",
        *list_worktree_config_files(snapshot.repository),
        Path(os.environ.get("GIT_CONFIG_GLOBAL") or os.path.expanduser("~/.gitconfig")),
        get_user_config_path().parent.with_name("git") / "config",
    ]


def copy_shims(shims_directory: Path) -> None:
    # The shared functions are written before the shims that call them.
    for shim in sorted(SHIPPED_SHIMS_DIRECTORY.iterdir(), key=lambda path: path.suffix != ".sh"):
        write_if_changed(shims_directory / shim.name, shim.read_bytes())


def write_shim_settings(
    paths: RepositoryPaths,
    installation: HookInstallation,
    source_directory: Path,
    watched_paths: Sequence[Path] = (),
    install_input_pathspecs: Sequence[str] = (),
) -> None:
    """Write the shims' variables. A later change to a watched path makes them request a refresh."""
    settings_path, branch = paths.hooks_settings, installation.gated_branch or ""
    is_gate_only = installation.kind is InstallationKind.GATE_ONLY
    variables = {
        "home": settings_path.parent,
        "source": source_directory,
        "python": installation.python_path,
        "gated": branch,
        "gated_pattern": "".join(map(_build_case_insensitive_pattern, branch)),
        "spool": paths.switch_spool,
        "pre_commit": build_id_pattern(HookFeature.MERGE_CHECKS) * is_gate_only,
    }
    lines = [f"wtt_{name}={shlex.quote(str(value))}" for name, value in variables.items()]
    diff_command = f'git diff-tree --quiet -r "$1" "$2" -- {shlex.join(install_input_pathspecs)}'
    lines.append(f"wtt_has_same_install_inputs() {{ {diff_command}; }}")
    # An equal time counts as a change, because the sh of macOS compares whole seconds.
    quoted_paths = (shlex.quote(str(path)) for path in watched_paths)
    tests = (f'{{ [ -e {path} ] && ! [ "$1" -nt {path} ]; }} ||' for path in quoted_paths)
    text = "\n".join([*lines, "wtt_changed() {", *tests, "false", "}\n"])
    write_atomically(settings_path, os.fsencode(text))
    # A hook file that we wrote in the same clock tick has not changed since.
    mtime_ns = settings_path.stat().st_mtime_ns + 1000
    os.utime(settings_path, ns=(mtime_ns, mtime_ns))


def _build_case_insensitive_pattern(character: str) -> str:
    if not character.isascii():
        return "*"  # It may have several Unicode forms.
    # A ref name cannot contain a character that is special in a pattern.
    return f"[{character.lower()}{character.upper()}]" if character.isalpha() else character


def verify_hooks_run(repository: Repository, git: Git, installation: HookInstallation) -> None:
    """Raise unless `git` reaches every shim and the shims can start the program."""

    def probe_hook(hook: GitHook, depth: str) -> bool:
        if not (repository.paths.hooks_directory / hook).exists():
            return False
        hook_path = get_hook_path(git, hook)
        if has_shim_line(hook_path):  # The shim exits before the user's code in that file.
            return "wtt-reached" in run_hook(git, hook, {"WTT_SKIP": "", "WTT_PROBE": depth}).stderr
        legacy_path = Path(f"{hook_path}.legacy")  # pre-commit and prek run the file they replaced.
        return is_pre_commit_script(hook_path) and has_shim_line(legacy_path)

    remedy = f"Run `{format_wtt_command('install')}`."
    if missing_hooks := [hook for hook in installation.hooks if not probe_hook(hook, "shim")]:
        names = ", ".join(missing_hooks)
        message = f"Git does not run our {names} hook in {git.directory}."
        if get_user_hooks_path(git) == os.devnull:
            remedy = f"Git's config disables it: run `git config --unset core.hooksPath`. {remedy}"
        raise WttError(ErrorCode.HOOKS_SILENT, message, remedy)
    if not probe_hook(installation.hooks[-1], "program"):
        message = f"Our hooks cannot start worktree-tools with {installation.python_path}."
        raise WttError(ErrorCode.PROGRAM_MISSING, message, remedy)


def verify_pre_commit_stages(git: Git, stages: list[str]) -> None:
    """Raise unless pre-commit or prek is installed for each of `stages`."""
    if missing_stages := [stage for stage in stages if not is_stage_installed(git, stage)]:
        message = (
            f"pre-commit is not installed for {', '.join(missing_stages)}, which our ids need."
        )
        options = " ".join(f"-t {stage}" for stage in missing_stages)
        remedy = f"Run `pre-commit install --allow-missing-config {options}`."
        raise WttError(ErrorCode.HOOKS_SILENT, message, remedy)


def verify_gate_blocks_fast_forward(repository: Repository) -> None:
    """Raise unless the gate's shim runs before a merge changes files. Git does not document it."""
    with tempfile.TemporaryDirectory(dir=repository.paths.state_directory) as name:
        scratch = Path(name)
        refusing_program = scratch / "refuse"
        write_atomically(refusing_program, b"#!/bin/sh\n: >refused; exit 1\n", 0o755)
        installation = HookInstallation(InstallationKind.DIRECT, None, str(refusing_program))
        paths = RepositoryPaths(scratch)
        write_shim_settings(paths, installation, scratch)
        copy_shims(paths.hooks_directory)
        directory = shlex.quote(str(paths.hooks_directory))
        script = (
            f"#!/bin/sh\nwtt_hooks={directory}; . {directory}/{GitHook.REFERENCE_TRANSACTION}\n"
        )
        reftable = (repository.common_directory / "reftable").is_dir()
        is_blocked = can_hook_block_fast_forward(scratch, script, reftable=reftable)
        if not (is_blocked and (scratch / "refused").exists()):
            message = "This git runs no hook before a fast-forward changes files."
            remedy = f"Merge with `{format_wtt_command('merge')}`."
            raise WttError(ErrorCode.GATE_LATE, message, remedy)
