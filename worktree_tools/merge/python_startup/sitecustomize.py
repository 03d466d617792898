"""Makes each Python that a check starts import from the checked worktree, never from another.

An interpreter outside the worktree, such as one behind a pyenv shim, may have an editable install
of another checkout. This file runs in that interpreter, so it supports Python 3.7 and imports
only what is needed.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# The checked worktree is first.
_CHECKOUTS = os.environ.get("WTT_CHECKOUTS", "").split("\n")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def find_checkout(path: str) -> str:
    """Return the innermost checkout that contains `path`, or an empty string."""
    roots = [root for root in _CHECKOUTS if f"{path}/".startswith(f"{root}/")]
    return max(roots, key=len, default="")


def redirect_path(path: str) -> str:
    """Return the equivalent of `path` in the checked worktree, if it is another checkout's code."""
    is_installed = path.startswith(_STANDARD_LIBRARY) or "/site-packages" in path
    # A symlink in the checked worktree may lead to the main checkout on purpose.
    if is_installed or find_checkout(os.path.abspath(path)) == _CHECKOUTS[0]:
        return path
    real_path = os.path.realpath(path)
    checkout = find_checkout(real_path)
    return path if checkout in ("", _CHECKOUTS[0]) else _CHECKOUTS[0] + real_path[len(checkout) :]


def create_directory_finder(directory: str) -> Any:
    """The path hook for directories that are not on `sys.path`, as those of namespace packages."""
    redirected = redirect_path(directory)
    if redirected == directory:
        raise ImportError(f"{directory} is not in another checkout.")
    import pkgutil

    return pkgutil.get_importer(redirected)


def redirect_finder(finder: Any) -> None:
    """Redirect the results of `finder`, by which an editable install may map names to files."""
    find_original_spec = finder.find_spec

    def find_spec(name: str, *args: Any, **kwargs: Any) -> ModuleSpec | None:
        spec: ModuleSpec | None = find_original_spec(name, *args, **kwargs)
        if (
            not (spec and spec.has_location and spec.origin)
            or redirect_path(spec.origin) == spec.origin
        ):
            return spec
        from importlib.util import spec_from_file_location

        origin = redirect_path(spec.origin)
        return spec_from_file_location(name, origin) if os.path.exists(origin) else None

    finder.find_spec = find_spec


def redirect_imports() -> None:
    sys.path[:] = map(redirect_path, sys.path)
    sys.path_hooks.insert(0, create_directory_finder)
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec") and "_frozen_importlib" not in finder.__module__:
            redirect_finder(finder)


def restore_bytecode_settings() -> None:
    """Stop the recording of imports, which only a Python that runs without this module needs."""
    if os.path.basename(getattr(sys, "pycache_prefix", None) or "").startswith("wtt-bytecode-"):
        sys.pycache_prefix = None
        sys.dont_write_bytecode |= bool(os.environ.get("WTT_DONT_WRITE_BYTECODE"))


def import_shadowed_module() -> None:
    """Import the `sitecustomize` that the interpreter would have found without this one."""
    own_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own_module)


sys.path.remove(os.path.dirname(__file__))
if _CHECKOUTS[0]:
    redirect_imports()
    restore_bytecode_settings()
import_shadowed_module()
