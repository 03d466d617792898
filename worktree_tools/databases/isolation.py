"""Which databases a worktree uses, and the values of the variables that name them.

The name of a copy is a function of the original's name and of the worktree's `DatabaseOwner`. A
variable can therefore be changed without asking a server, and never falls back to the original.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from worktree_tools.config import env_file
from worktree_tools.databases.detection import (
    DatabaseReference,
    Engine,
    find_references,
    may_name_database,
)
from worktree_tools.fs import list_directory
from worktree_tools.git.index import start_ignored_listing, start_tracked_listing
from worktree_tools.git.worktrees import Worktree
from worktree_tools.relative_paths import is_env_file, list_enclosing_directories
from worktree_tools.repository import RepositorySnapshot
from worktree_tools.storage import records
from worktree_tools.storage.paths import SQLITE_DIRECTORY_NAME, WorktreePaths
lazy from worktree_tools.databases import copies

SQLITE_SUFFIXES = (".sqlite3", ".sqlite")

# No program loads a tracked env file with one of these words in its path during development.
_INACTIVE_WORD_PATTERN = (
    r"(?i)(?<![a-z])(?:examples?|samples?|templates?|fixtures?|testdata|prod|production|staging"
    r"|(?:tpl|dist|schema)(?!.*/))(?![a-z])"
)
# The files that override `.env`, as in Vite, Next.js, Rails and Symfony. The last one wins.
_OVERRIDE_ORDER = (".env", ".env.development", ".env.local", ".env.development.local")


class DatabaseOwner(NamedTuple):
    """A worktree's identity. It is in the git directory, so it moves to the trash too."""

    id: str = ""
    slug: str = ""
    ports: Sequence[int] = ()
    written_files: Sequence[str] = ()  # The env files in which setup changes values.
    unwritten_files: Sequence[str] = ()  # Tracked or shared. Their values are exported instead.
    exported_names: Sequence[str] = ()


_STRINGS = records.define_sequence(records.STRING)
_OWNER_FORMAT = records.RecordFormat(
    records.define_record(
        DatabaseOwner,
        id=("id", records.STRING),
        slug=("slug", records.STRING),
        ports=("ports", records.define_sequence(records.INTEGER)),
        written_files=("written", _STRINGS),
        unwritten_files=("unwritten", _STRINGS),
        exported_names=("exported", _STRINGS),
    ),
    version=1,
)


class Assignment(NamedTuple):
    path: str | None  # The env file, or None for the caller's environment.
    key: str
    value: str
    reference: DatabaseReference | None


class EnvFiles:
    """The assignments in a checkout's env files and in the caller's environment."""

    def __init__(
        self, checkout: Path, paths: Iterable[str], environment: Mapping[str, str]
    ) -> None:
        self._environment = {**environment, "PWD": str(checkout)}
        self.contents = {  # In the order of increasing precedence.
            path: env_file.read_env_file(checkout / path) for path in sorted(paths, key=_rank_file)
        }
        self.assignments: list[Assignment] = []
        for path, content in self.contents.items():
            if may_name_database(os.fsdecode(content)):
                self.assignments += self._parse_file(path)
        if find_references(environment):  # The files may supply their host or password.
            for reference in find_references(environment, self.get_defaults(".env")):
                key = reference.variable
                self.assignments.append(Assignment(None, key, environment[key], reference))

    @property
    def references(self) -> list[DatabaseReference]:
        return [item.reference for item in self.assignments if item.reference]

    def get_defaults(self, path: str) -> dict[str, str]:
        """Return the variables that a program sees together with those of the file `path`."""
        defaults = dict(self._environment)
        for other_path, content in self.contents.items():
            directory, name = os.path.split(other_path)
            if name in _OVERRIDE_ORDER and directory in ("", os.path.dirname(path)):
                defaults.update(env_file.expand_assignments(content, defaults))
        return defaults

    def _parse_file(self, path: str) -> Iterator[Assignment]:
        defaults = self.get_defaults(path)
        pairs = env_file.expand_assignments(self.contents[path], defaults)
        values = dict(pairs)
        # `.env.local` may set only the host or the password of the database that `.env` names.
        is_layered = os.path.basename(path) in _OVERRIDE_ORDER
        scope = defaults if is_layered else defaults | values
        references = {reference.variable: reference for reference in find_references(scope)}
        for key, value in pairs:
            if value == scope[key]:
                yield Assignment(path, key, value, references.get(key))
            else:  # It is overridden, but some loaders use the first assignment.
                reference = next(iter(find_references({key: value}, scope)), None)
                yield Assignment(path, key, value, reference)


class Isolation:
    """Maps the databases that variables name to those that one worktree uses."""

    def __init__(
        self,
        snapshot: RepositorySnapshot,
        worktree: Worktree,
        owner: DatabaseOwner,
        environment: Mapping[str, str],
        configured_values: Mapping[str, str],
    ) -> None:
        self._snapshot, self._worktree, self._owner = snapshot, worktree, owner
        self._configured_values = configured_values
        paths = [*owner.written_files, *owner.unwritten_files]
        self.files = EnvFiles(worktree.path, paths, environment)
        assignments = self.files.assignments
        self.outdated_assignments = [a for a in assignments if self.get_value(a) != a.value]
        self.unwritten_assignments = [
            item for item in self.outdated_assignments if item.path not in owner.written_files
        ]

    def list_exports(self) -> list[Assignment]:
        """Return the assignment in effect for each variable that no file can pass to a program."""
        keys = {item.key for item in self.unwritten_assignments}
        return list({a.key: a for a in self.files.assignments if a.key in keys}.values())

    def get_value(self, assignment: Assignment) -> str:
        """Return the value that `assignment` must have in this worktree."""
        reference = assignment.reference
        if reference and (name := self.get_name(assignment, reference)) != reference.name:
            return reference.format_value(name)
        return assignment.value

    def is_configured(self, reference: DatabaseReference) -> bool:
        """Return whether the config, rather than detection, decides what `reference` names."""
        values = self._configured_values
        if reference.variable in (*values, *self._snapshot.config.shared_databases):
            return True
        if values and reference.server.port in self._owner.ports:  # Its own server, on `{port+1}`.
            return True
        return any(  # As with `POSTGRES_DB = "app_{slug}"`, which a URL includes.
            other.name == reference.name and (not other.prefix or other.server == reference.server)
            for other in self.files.references
            if other.variable in values
        )

    def get_name(self, assignment: Assignment, reference: DatabaseReference) -> str:
        """Return the name, or for SQLite the path, of this worktree's database."""
        snapshot, engine = self._snapshot, reference.server.engine
        if engine is Engine.SERVICE or self.is_configured(reference):
            return reference.name
        if engine is Engine.SQLITE:
            return self._get_sqlite_path(assignment, reference)
        source_name = copies.get_source_name(snapshot.common_directory, reference.name)
        is_shared = not reference.server.is_local and not snapshot.is_check_worktree(self._worktree)
        if is_shared or self._worktree == snapshot.source:
            return source_name
        # Nothing drops what a program creates under this name, so it must not change in each run.
        owner_id = self._owner.id if engine is not Engine.UNSUPPORTED else str(self._worktree.path)
        return copies.build_copy_name(source_name, self._owner.slug, owner_id)

    def locate_sqlite_files(self, assignment: Assignment, name: str) -> dict[str, Path]:
        """Return the originals that the path `name` may mean, by their path in the worktree."""
        source, path = self._snapshot.source_directory, os.path.expanduser(name)
        if not os.path.isabs(path):
            directory = source / os.path.dirname(assignment.path or "")
            # Prisma resolves it against its schema's directory, and Flask against `instance`.
            bases = (directory, directory / "prisma", directory / "instance", source)
            candidates = [Path(os.path.normpath(base / path)) for base in bases]
            originals = [item for item in candidates if item.is_file()] or candidates[:1]
        elif f"/{SQLITE_DIRECTORY_NAME}/" in path:
            originals = [Path(path.partition(f"/{SQLITE_DIRECTORY_NAME}")[2])]
        else:
            original = self._snapshot.resolve_path(os.path.dirname(path)) / os.path.basename(path)
            checkouts = [self._worktree, *self._snapshot.worktrees]
            roots = [item.path for item in checkouts if original.is_relative_to(item.path)]
            originals = [source / original.relative_to(max(roots)) if roots else original]
        return {
            str(original.relative_to(source))
            if original.is_relative_to(source)
            else f"{SQLITE_DIRECTORY_NAME}{original}": original
            for original in originals
        }

    def _get_sqlite_path(self, assignment: Assignment, reference: DatabaseReference) -> str:
        path, original = next(iter(self.locate_sqlite_files(assignment, reference.name).items()))
        is_external = path.startswith(f"{SQLITE_DIRECTORY_NAME}/")
        if not is_external and not reference.name.startswith(("/", "~")):
            return reference.name
        return str(
            original if self._worktree == self._snapshot.source else self._worktree.path / path
        )


def is_active_env_file(path: str) -> bool:
    """Return whether a tracked `path` is an env file that development commands may load."""
    return "env" in path and is_env_file(path) and not re.search(_INACTIVE_WORD_PATTERN, path)


def load_owner(git_directory: Path) -> DatabaseOwner | None:
    return records.load_record(_OWNER_FORMAT, WorktreePaths(git_directory).database_owner)


def save_owner(worktree: Worktree, owner: DatabaseOwner) -> None:
    records.save_record(_OWNER_FORMAT, WorktreePaths(worktree.git_directory).database_owner, owner)


def get_database_variables(
    snapshot: RepositorySnapshot,
    worktree: Worktree,
    environment: Mapping[str, str],
    configured_values: Mapping[str, str],
) -> dict[str, str]:
    """Return what a command in `worktree` needs exported. The values may contain passwords."""
    owner = DatabaseOwner() if worktree == snapshot.source else load_owner(worktree.git_directory)
    if owner is None:  # Without a setup, as for an untrusted commit, the names are of no database.
        paths = list(filter(is_active_env_file, list_directory(worktree.path)))
        owner = DatabaseOwner(unwritten_files=paths)
    if not owner.unwritten_files and not find_references(environment):
        return {}
    isolation = Isolation(snapshot, worktree, owner, environment, configured_values)
    return {item.key: isolation.get_value(item) for item in isolation.list_exports()}


def restore_source_names(
    snapshot: RepositorySnapshot, environment: Mapping[str, str]
) -> dict[str, str]:
    """Return `environment` with the original of each database in place of a worktree's copy."""
    if not snapshot.source:
        return dict(environment)
    return {**environment, **get_database_variables(snapshot, snapshot.source, environment, {})}


def list_exported_names(worktree: Worktree) -> list[str]:
    """Return the variables that setup could not pass to programs through an env file."""
    owner = load_owner(worktree.git_directory)
    return list(owner.exported_names) if owner else []


def has_development_database(snapshot: RepositorySnapshot) -> bool:
    """Return whether a check in the source would use a database that is not declared shared."""
    tracked_listing = start_tracked_listing(snapshot.source_git)
    ignored_paths = start_ignored_listing(snapshot.source_git).wait()
    paths = filter(is_active_env_file, [*tracked_listing.wait().paths, *ignored_paths])
    return any(path.endswith(SQLITE_SUFFIXES) for path in ignored_paths) or any(
        reference.server.engine is not Engine.SERVICE
        and reference.variable not in snapshot.config.shared_databases
        for reference in EnvFiles(snapshot.source_directory, paths, os.environ).references
    )


def has_isolated_database(
    snapshot: RepositorySnapshot,
    directory: str,
    tracked_paths: Iterable[str],
    ignored_paths: Sequence[str],
) -> bool:
    """Return whether a program in the source's `directory` uses only databases that are copied."""
    directories = {directory, *list_enclosing_directories(directory)}
    env_paths = filter(is_active_env_file, [*tracked_paths, *ignored_paths])
    paths = [path for path in env_paths if (os.path.dirname(path) or ".") in directories]
    references = EnvFiles(snapshot.source_directory, paths, {}).references
    references = [item for item in references if item.server.engine is not Engine.SERVICE]
    if not references:
        prefix = "" if directory == "." else f"{directory}/"
        return any(p.startswith(prefix) and p.endswith(SQLITE_SUFFIXES) for p in ignored_paths)
    excluded_names = {*snapshot.config.shared_databases, *snapshot.config.env_templates}
    return all(
        item.server.is_local
        and item.server.engine is not Engine.UNSUPPORTED
        and item.variable not in excluded_names
        for item in references
    )


def _rank_file(path: str) -> tuple[int, int, str]:
    """Sort by increasing precedence: the root's files last, and `.env.test` before `.env`."""
    name = os.path.basename(path)
    return -path.count("/"), _OVERRIDE_ORDER.index(name) if name in _OVERRIDE_ORDER else -1, path
