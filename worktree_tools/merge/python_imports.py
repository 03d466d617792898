"""Keeps each Python that a check starts from testing the code of another checkout.

`python_startup/sitecustomize.py` redirects the imports. A check that sets `PYTHONPATH` itself does
not load that module, so its Pythons write their bytecode to a directory of ours, whose layout
shows the path of every module that they imported.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from worktree_tools.git.worktrees import Worktree
from worktree_tools.repository import RepositorySnapshot

_STARTUP_DIRECTORY = os.path.join(os.path.dirname(__file__), "python_startup")
# An interpreter or a tool may be installed inside another checkout.
_INSTALLED_PATH = r"/(site-packages|lib(64)?/(python|pypy)[\d.]+t?)/"


class ImportMonitor(NamedTuple):
    snapshot: RepositorySnapshot
    worktree: Worktree
    bytecode_directory: Path

    def extend_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        checkouts = dict.fromkeys(str(w.path) for w in (self.worktree, *self.snapshot.worktrees))
        python_path = filter(None, (_STARTUP_DIRECTORY, environment.get("PYTHONPATH")))
        result = dict(environment)
        if value := result.pop("PYTHONDONTWRITEBYTECODE", None):
            result["WTT_DONT_WRITE_BYTECODE"] = value
        return result | {
            "WTT_CHECKOUTS": "\n".join(checkouts),
            "PYTHONPATH": os.pathsep.join(python_path),
            "PYTHONPYCACHEPREFIX": str(self.bytecode_directory),
        }

    def find_foreign_import(self) -> Path | None:
        """Return a source file of another checkout that a Python has imported, if there is one."""
        for directory, _, names in self.bytecode_directory.walk():
            source_directory = Path("/", directory.relative_to(self.bytecode_directory))
            if not names or re.search(_INSTALLED_PATH, f"{source_directory}/"):
                continue
            # A symlink in the checked worktree may lead to the main checkout on purpose.
            find_owner = self.snapshot.find_containing_worktree
            owner = find_owner(source_directory) or find_owner(source_directory.resolve())
            if owner and owner.path != self.worktree.path:
                return source_directory / f"{min(names).partition('.')[0]}.py"
        return None


@contextmanager
def monitor_python_imports(
    snapshot: RepositorySnapshot, worktree: Worktree
) -> Iterator[ImportMonitor]:
    with tempfile.TemporaryDirectory(prefix="wtt-bytecode-", ignore_cleanup_errors=True) as path:
        yield ImportMonitor(snapshot, worktree, Path(path))
