"""Adding our line to a hook file while keeping what the file already does.

A shell script gets the line below its shebang. It keeps its name and directory, so its hook
manager still recognizes it. Any other file moves to a backup directory, and a wrapper runs it.
"""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from worktree_tools.fs import is_file, path_exists, write_atomically
from worktree_tools.git_hooks.events import GitHook
from worktree_tools.storage.paths import HOOKS_BACKUP_SUFFIX

# Installed hook files contain this line and this header, so both are a stored format.
_SHIM_LINE = re.compile(rb"^wtt_hooks=.* # worktree-tools\n", re.MULTILINE)
_HEADER = "#!/bin/sh\n# Made by worktree-tools, and removed by `wtt uninstall` if left as it is.\n"
# A second line that starts with a quote marks a script in another language that starts as sh.
_SHELL_SHEBANG = re.compile(rb"#! ?\S*/(env +)?(sh|bash|dash)( +-[a-z]+)? *\n(?!['\"])")
# pre-commit, prek and lefthook add one of these to the name of a file that they replace.
_DISPLACED_SUFFIXES = (".legacy", ".old")


def build_hook_script(body: str = "") -> bytes:
    return os.fsencode(_HEADER + body)


def format_source_command(shim_name: str) -> str:
    """Return shell code that sources a shim, and succeeds if our directory has been deleted."""
    return f'[ ! -f "$wtt_hooks/{shim_name}" ] || . "$wtt_hooks/{shim_name}"'


def format_shim_call(hooks_directory: Path, shims_directory: Path, shim_name: str) -> str:
    """Return shell code that sources a shim by its path relative to `hooks_directory`."""
    relative_path = os.path.relpath(shims_directory, hooks_directory)
    return f'wtt_hooks="${{0%/*}}/{relative_path}"; {format_source_command(shim_name)}'


def add_shim_line(hook_path: Path, shims_directory: Path) -> None:
    """Make the hook at `hook_path` source its shim from `shims_directory` exactly once."""
    for suffix in _DISPLACED_SUFFIXES:
        _restore_user_hook(hook_path, suffix)
    current_content = _read_hook(hook_path)
    script, mode = _SHIM_LINE.sub(b"", current_content), None
    if not path_exists(hook_path):
        script, mode = build_hook_script(), 0o755
    elif not (_SHELL_SHEBANG.match(script) and os.access(hook_path, os.X_OK)):
        _move_to_backup(hook_path)
        script, mode = _build_wrapper(hook_path), 0o755
    shebang, _, body = script.partition(b"\n")
    call = format_shim_call(hook_path.parent, shims_directory, hook_path.name)
    content = shebang + f"\n{call} # worktree-tools\n".encode() + body
    if content != current_content or mode:
        write_atomically(hook_path, content, mode)


def remove_shim_line(hook_path: Path) -> None:
    for suffix in ("", *_DISPLACED_SUFFIXES):
        _restore_user_hook(hook_path, suffix)


def has_shim_line(hook_path: Path) -> bool:
    return bool(_SHIM_LINE.search(_read_hook(hook_path)))


def read_generated_body(hook_path: Path) -> bytes | None:
    """Return the code of a hook file that we created, less our line, or None for another file."""
    script = _SHIM_LINE.sub(b"", _read_hook(hook_path))
    return script[len(_HEADER) :] if script.startswith(build_hook_script()) else None


def _restore_user_hook(hook_path: Path, suffix: str) -> None:
    path = hook_path.with_name(hook_path.name + suffix)
    script, removed_count = _SHIM_LINE.subn(b"", _read_hook(path))
    if not removed_count:
        return
    backup_path = _get_backup_path(hook_path)
    if script == _build_wrapper(hook_path) and path_exists(backup_path):
        backup_path.replace(path)
        _remove_unused_backup_directory(backup_path.parent)
    elif script in (build_hook_script(), _build_wrapper(hook_path)):
        path.unlink()
    else:
        write_atomically(path, script)


def _read_hook(hook_path: Path) -> bytes:
    """Return nothing for a symlink, whose target may be tracked or shared between repositories."""
    return hook_path.read_bytes() if is_file(hook_path, follow_symlinks=False) else b""


def _get_backup_path(hook_path: Path) -> Path:
    # The backup is at the same depth, so relative symlinks and paths still resolve.
    directory = hook_path.parent
    return directory.with_name(directory.name + HOOKS_BACKUP_SUFFIX) / hook_path.name


def _build_wrapper(hook_path: Path) -> bytes:
    backup = f'"${{0%/*}}/../{_get_backup_path(hook_path).parent.name}/{hook_path.name}"'
    return build_hook_script(f'[ ! -x {backup} ] || {backup} "$@" || exit\n')


def _move_to_backup(hook_path: Path) -> None:
    backup_path = _get_backup_path(hook_path)
    backup_path.parent.mkdir(exist_ok=True)
    for name in set(os.listdir(hook_path.parent)) - set(GitHook):
        with suppress(FileExistsError):  # A hook may look for helper files in its own directory.
            backup_path.with_name(name).symlink_to(f"../{hook_path.parent.name}/{name}")
    if path_exists(backup_path):
        backup_path.rename(f"{backup_path}.{time.time_ns()}")
    hook_path.rename(backup_path)


def _remove_unused_backup_directory(directory: Path) -> None:
    paths = list(directory.iterdir())
    if all(path.is_symlink() and path.name not in GitHook for path in paths):
        for path in paths:
            path.unlink()
        directory.rmdir()
