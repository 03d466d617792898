"""The record of what setup did in one worktree."""

import os
import stat
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple
lazy import hashlib

from worktree_tools.fs import stat_if_exists
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.storage import records
from worktree_tools.storage.paths import WorktreePaths
from worktree_tools.storage.records import BOOLEAN, STRING

_MAX_DIGEST_BYTES = 16 << 20


class ProvisionMethod(StrEnum):
    REFLINK = "reflink"
    COPY = "copy"
    LINK = "link"


class ProvisionedPath(NamedTuple):
    path: str
    method: ProvisionMethod
    from_spare: bool = False

    @property
    def is_link(self) -> bool:
        return self.method is ProvisionMethod.LINK


class InstallRecord(NamedTuple):
    """The inputs that a project's installed files came from. Empty while an install runs."""

    input_digest: str = ""
    patch_digest: str = ""  # One word for each patch.
    # The mismatch that the parser reports for a successful locked install: a false positive.
    accepted_reason: str | None = None
    lifecycle_commit: str | None = None  # HEAD when the project's lifecycle scripts last ran.
    is_initial: bool = False  # True until an install from nothing has succeeded.
    has_lifecycle_scripts: bool = False
    reflog_length: int = 0  # Of HEAD's reflog, at `lifecycle_commit`.


class SetupRecord(NamedTuple):
    provisioned_paths: Sequence[ProvisionedPath] = ()
    # Why the last setup failed, apart from what the readiness check can observe.
    failures: Sequence[Finding] = ()
    project_keys: Sequence[str] = ()  # The identifiers of the active projects.
    passed_commands: Sequence[str] = ()
    env_values: Mapping[str, str] = frozendict()  # What setup wrote into `.env`.
    installs: Mapping[str, InstallRecord] = frozendict()  # By project identifier.
    # The content of each file that setup copied singly or rewrote, as setup left it.
    file_digests: Mapping[str, str] = frozendict()


FINDING_CODEC = records.define_record(
    Finding,
    code=("code", records.define_enum(FindingCode)),
    path=("path", records.define_optional(STRING)),
    key=("key", records.define_optional(STRING)),
    message=("message", STRING),
)
_PATH_CODEC = records.define_record(
    ProvisionedPath,
    path=("path", STRING),
    method=("method", records.define_enum(ProvisionMethod)),
    from_spare=("spare", BOOLEAN),
)
INSTALL_CODEC = records.define_record(
    InstallRecord,
    input_digest=("inputs", STRING),
    patch_digest=("patches", STRING),
    accepted_reason=("accepted", records.define_optional(STRING)),
    lifecycle_commit=("lifecycle", records.define_optional(STRING)),
    is_initial=("initial", BOOLEAN),
    has_lifecycle_scripts=("scripts", BOOLEAN),
    reflog_length=("reflog", records.INTEGER),
)
_RECORD_CODEC = records.define_record(
    SetupRecord,
    provisioned_paths=("placed", records.define_sequence(_PATH_CODEC)),
    failures=("failures", records.define_sequence(FINDING_CODEC)),
    project_keys=("projects", records.define_sequence(STRING)),
    passed_commands=("passed", records.define_sequence(STRING)),
    env_values=("env", records.define_mapping(STRING)),
    installs=("installs", records.define_mapping(INSTALL_CODEC)),
    file_digests=("digests", records.define_mapping(STRING)),
)
_RECORD_FORMAT = records.RecordFormat(_RECORD_CODEC, version=2)


def load_setup_record(paths: WorktreePaths) -> SetupRecord | None:
    """Return the record, or None if the worktree has never been set up."""
    return records.load_record(_RECORD_FORMAT, paths.setup_record)


def save_setup_record(paths: WorktreePaths, record: SetupRecord) -> None:
    records.save_record(_RECORD_FORMAT, paths.setup_record, record)
    if any(install.has_lifecycle_scripts for install in record.installs.values()):
        paths.lifecycle_marker.touch()
    else:
        paths.lifecycle_marker.unlink(missing_ok=True)


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of a file of at most 16 MB or of a symlink's target, and else None."""
    if (status := stat_if_exists(path)) is None:
        return None
    if stat.S_ISLNK(status.st_mode):
        return hashlib.sha256(b"symlink\0" + os.readlink(bytes(path))).hexdigest()
    if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_DIGEST_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None
