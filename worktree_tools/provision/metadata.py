"""The record of what setup did in one worktree."""

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple
lazy import hashlib

from worktree_tools.fs import stat_if_exists
from worktree_tools.hashing import hash_values
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.storage import records
from worktree_tools.storage.paths import WorktreePaths, hash_path
from worktree_tools.storage.records import BOOLEAN, STRING

PASSED_KEY = "passed"  # The key of a setup command that depends on no path.
# Recorded while a manager runs. It equals no patch, so a killed install starts from nothing.
UNKNOWN_PATCH_DIGEST = "unknown"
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
    """What an install left behind, which the key of its step cannot express."""

    state_digest: str = ""  # `Project.compute_state_digest`, or empty if it is unknown.
    patch_digests: Sequence[str] = ()  # The changes to packages that only a new install reverts.
    output_paths: Sequence[str] = ()  # What it wrote in the check worktree, if that is reusable.
    reuse_key: str = ""  # Everything that determined `output_paths`.


class SetupRecord(NamedTuple):
    provisioned_paths: Sequence[ProvisionedPath] = ()
    failures: Sequence[Finding] = ()  # Why the last setup stopped.
    project_keys: Sequence[str] = ()  # The identifiers of the active projects.
    step_keys: Mapping[str, str] = frozendict()  # The key with which each step last succeeded.
    commit: str | None = None  # HEAD when every step last succeeded.
    env_values: Mapping[str, str] = frozendict()  # What setup wrote into `.env`.
    installs: Mapping[str, InstallRecord] = frozendict()  # By project identifier.
    # The content of each file that setup copied singly or rewrote, as setup left it.
    file_digests: Mapping[str, str] = frozendict()


class _Answer(NamedTuple):
    key: str
    words: Sequence[str]


_ANSWER_FORMAT = records.RecordFormat(
    records.define_record(
        _Answer, key=("key", STRING), words=("words", records.define_sequence(STRING))
    ),
    version=1,
)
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
_INSTALL_CODEC = records.define_record(
    InstallRecord,
    state_digest=("state", STRING),
    patch_digests=("patches", records.define_sequence(STRING)),
    output_paths=("outputs", records.define_sequence(STRING)),
    reuse_key=("reuse", STRING),
)
_RECORD_CODEC = records.define_record(
    SetupRecord,
    provisioned_paths=("placed", records.define_sequence(_PATH_CODEC)),
    failures=("failures", records.define_sequence(FINDING_CODEC)),
    project_keys=("projects", records.define_sequence(STRING)),
    step_keys=("steps", records.define_mapping(STRING)),
    commit=("commit", records.define_optional(STRING)),
    env_values=("env", records.define_mapping(STRING)),
    installs=("installs", records.define_mapping(_INSTALL_CODEC)),
    file_digests=("digests", records.define_mapping(STRING)),
)


def format_command_step_name(command: str, earlier_commands: Sequence[str]) -> str:
    """Return a name that distinguishes the repetitions of `command`."""
    return f"command:{earlier_commands.count(command)}:{command}"


def compute_env_key(values: Mapping[str, str]) -> str:
    return hash_values(sorted(values.items())) if values else ""


def _migrate_record(data: object, version: int) -> dict[str, Any]:
    """Convert the passed commands and the installs of formats 1 and 2 to step keys."""
    document: dict[str, Any] = records.require_type(data, dict)
    commands = records.define_sequence(STRING).decode(document.get("passed", []))
    keys = {format_command_step_name(c, commands[:i]): PASSED_KEY for i, c in enumerate(commands)}
    keys["env"] = compute_env_key(records.define_mapping(STRING).decode(document.get("env", {})))
    installs, commit = {}, None
    for identifier, install in records.require_type(document.get("installs", {}), dict).items():
        keys[f"install:{identifier}"] = records.require_type(install, dict).get("inputs", "")
        installs[identifier] = {"patches": STRING.decode(install.get("patches", "")).split()}
        if install.get("initial"):
            installs[identifier] = {"patches": [UNKNOWN_PATCH_DIGEST]}
        if install.get("scripts") and (commit := install.get("lifecycle")):
            keys[f"scripts:{identifier}"] = commit
    return document | {"steps": keys, "installs": installs, "commit": commit}


_RECORD_FORMAT = records.RecordFormat(_RECORD_CODEC, version=3, migrate=_migrate_record)


def load_setup_record(paths: WorktreePaths) -> SetupRecord | None:
    """Return the record, or None if the worktree has never been set up."""
    return records.load_record(_RECORD_FORMAT, paths.setup_record)


def save_setup_record(paths: WorktreePaths, record: SetupRecord) -> None:
    records.save_record(_RECORD_FORMAT, paths.setup_record, record)


class AnswerCache:
    """What package managers have said about one checkout. Each question keeps its last answer."""

    def __init__(self, git_directory: Path) -> None:
        self._directory = WorktreePaths(git_directory).answers_directory

    def load_answer(self, question: str, key: str) -> Sequence[str] | None:
        """Return the answer to `question`, if it was saved under `key`."""
        answer = records.load_record(_ANSWER_FORMAT, self._directory / hash_path(question))
        return answer.words if answer and answer.key == key else None

    def save_answer(self, question: str, key: str, words: Sequence[str] = ()) -> None:
        with suppress(OSError):  # The manager is then asked again.
            path = self._directory / hash_path(question)
            records.save_record(_ANSWER_FORMAT, path, _Answer(key, words))


def compute_file_digest(path: Path) -> str | None:
    """Return the SHA-256 of a file of at most 16 MB or of a symlink's target, and else None."""
    if (status := stat_if_exists(path)) is None:
        return None
    if stat.S_ISLNK(status.st_mode):
        return hashlib.sha256(b"symlink\0" + os.readlink(bytes(path))).hexdigest()
    if stat.S_ISREG(status.st_mode) and status.st_size <= _MAX_DIGEST_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return None
