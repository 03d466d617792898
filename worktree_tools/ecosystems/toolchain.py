"""Identifying the version of a program without running it."""

import os
from collections.abc import Mapping
from pathlib import Path
lazy import glob
lazy import shutil

from worktree_tools.ecosystems.parsing import read_text

# The files in which a project selects versions for asdf and mise.
VERSION_MANAGER_FILES = (".tool-versions", "mise.toml", ".mise.toml", "mise.local.toml")

# A shim stays the same when the version that it selects changes. These files and variables do not.
_SHIM_FILES = {
    "PYENV_ROOT": (".pyenv", "version"),
    "RBENV_ROOT": (".rbenv", "version"),
    "NODENV_ROOT": (".nodenv", "version"),
    "VOLTA_HOME": (".volta", "tools/user/platform.json"),
    "MISE_CONFIG_DIR": (".config/mise", "config.toml"),
    "HOME": ("", ".tool-versions"),
    "RUSTUP_HOME": (".rustup", "settings.toml", "update-hashes/*"),
}
_SHIM_VARIABLES = ("PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION", "RUSTUP_TOOLCHAIN")


def identify_program(name: str, environment: Mapping[str, str], checkout: Path) -> str:
    """Return text that changes with the version of `name`, or "" if it is not on PATH.

    Directories inside `checkout` are skipped, since its own files determine their content.
    """
    directories = [d for d in os.get_exec_path(environment) if not Path(d).is_relative_to(checkout)]
    if not (path := shutil.which(name, path=os.pathsep.join(directories))):
        return ""
    real_path = Path(path).resolve()
    status = real_path.stat()
    parts = [f"{status.st_size}:{status.st_mtime_ns}"]
    if "node_modules" in real_path.parts:  # The entry point is often the same in every release.
        parts.append(read_text(real_path.parent.parent / "package.json"))
    if "/shims/" in path or real_path.name in ("rustup", "volta-shim") or "/.cargo/" in path:
        home = environment.get("HOME", "")
        for variable, (default, *patterns) in _SHIM_FILES.items():
            directory = glob.escape(environment.get(variable, f"{home}/{default}"))
            parts += (read_text(f) for p in patterns for f in sorted(glob.glob(f"{directory}/{p}")))
        parts += (environment.get(variable, "") for variable in _SHIM_VARIABLES)
    return "\n".join(parts)
