"""The setup step that gives a worktree its own variables and databases."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from worktree_tools.config import env_file
from worktree_tools.config.env_file import ENV_FILE_NAME
from worktree_tools.databases.detection import (
    DatabaseReference,
    Engine,
    find_references,
)
from worktree_tools.databases.isolation import (
    SQLITE_SUFFIXES,
    Assignment,
    DatabaseOwner,
    EnvFiles,
    Isolation,
    is_active_env_file,
    load_owner,
    save_owner,
)
from worktree_tools.databases.sqlite import copy_sqlite_file
from worktree_tools.ecosystems.relocation.directories import is_dependency_name, is_dependency_path
from worktree_tools.errors import convert_exception
from worktree_tools.filetree.caches import is_cache_path
from worktree_tools.filetree.sqlite_files import SIDECAR_SUFFIXES, find_sqlite_file
from worktree_tools.formatting import format_size, format_truncated_list
from worktree_tools.fs import create_ignored_directory, is_file, write_atomically
from worktree_tools.git.index import select_ignored_paths
from worktree_tools.provision.allocation import BASE_PORTS, get_allocation
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.environment import expand_env_templates
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import ProvisionedPath, ProvisionMethod
from worktree_tools.relative_paths import is_env_file, list_parent_paths
from worktree_tools.storage.paths import SQLITE_DIRECTORY_NAME
lazy from worktree_tools.databases import copies
lazy from worktree_tools.databases.client import DatabaseError

_SHARED_KEY = "worktree.shared_databases"
_RAILS_CONFIG_PATH = "config/database.yml"
_URL_PATTERN = r"""\b[\w+]{1,40}://[^\s"'`]+"""
# A check gets the values of these tracked files only as exports: tests may compare a file of
# theirs, and nothing loads `.envrc` in a check.
_EXPORTED_PATH_PATTERN = r"(^|/)(_*(tests?|specs?)_*/|\.envrc)"
_EXPORT_HINT = 'Commands that wtt starts have the values; in a shell, run `eval "$(wtt env)"`.'


def configure_environment(context: SetupContext) -> list[Finding]:
    """Relocate the paths in copied env files, write `worktree.env`, and copy each new database.

    No finding blocks readiness.
    """
    values = expand_env_templates(context.snapshot, context.worktree)
    owner = _find_env_files(context, needs_root_file=bool(values))
    if context.is_check:  # A copy that a killed run left must not be reused.
        owner = owner._replace(id=os.urandom(16).hex())
    source = context.snapshot.source_directory
    for path in owner.written_files:
        if context.is_unedited_file(path) or context.fresh_copies & {*list_parent_paths(path)}:
            content = env_file.read_env_file(context.checkout / path)
            references = env_file.SourceReferences(content, source, context.checkouts)
            if references.values:
                _write_file(context, path, references.relocate(context.checkout))
    _write_configured_values(context, owner.written_files, values)
    return [*_repair_sqlite_files(context), *_isolate_databases(context, owner, values)]


def isolate_recreated_env_files(context: SetupContext) -> list[Finding]:
    """Isolate again if a command such as `cp .env.example .env` has restored an original's name.

    A name that no file of the source has is the command's own choice, and is kept.
    """
    snapshot, owner = context.snapshot, _find_env_files(context, needs_root_file=False)
    values = expand_env_templates(snapshot, context.worktree)
    isolation = Isolation(snapshot, context.worktree, owner, os.environ, values)
    names = {
        item.reference.name
        for item in isolation.outdated_assignments
        if item.reference and item.path in owner.written_files
    }
    if not names:
        return []
    paths = filter(is_env_file, [*context.tracked_paths.paths, *context.source_ignored_paths])
    originals = EnvFiles(snapshot.source_directory, paths, os.environ).references
    if names.isdisjoint(reference.name for reference in originals):
        return []
    return _isolate_databases(context, owner, values)


def _isolate_databases(
    context: SetupContext, owner: DatabaseOwner, values: Mapping[str, str]
) -> list[Finding]:
    snapshot, worktree = context.snapshot, context.worktree
    isolation = Isolation(snapshot, worktree, owner, os.environ, values)
    exports = isolation.list_exports()
    unwritten_names = _list_unwritten_names(isolation, owner, values)
    owner = owner._replace(exported_names=sorted({*unwritten_names, *(e.key for e in exports)}))
    # The names change before any copy is made, so that a kill leaves no path to an original.
    save_owner(worktree, owner)
    for path in owner.written_files:
        _write_database_names(context, isolation, path)
    _write_database_urls(context, isolation)
    # Of a tracked file, only an exported value is isolated, and so needs a copy.
    assignments = [
        item
        for item in isolation.files.assignments
        if item.reference
        and not isolation.is_configured(item.reference)
        and (item in exports or item not in isolation.unwritten_assignments)
    ]
    return [
        *_report_unwritten_values(context, unwritten_names, owner.unwritten_files),
        *_report_exports(isolation, exports),
        *_report_shared_databases(context, assignments),
        *_copy_server_databases(context, isolation, owner, assignments),
        *_copy_sqlite_files(context, isolation, assignments),
    ]


def explain_check_databases(findings: Iterable[Finding]) -> str:
    """Return why a check lacked a database, for the message about its failure."""
    codes = (FindingCode.SHARED_DATABASE, FindingCode.DATABASE_NOT_COPIED)
    return "\n".join(finding.message for finding in findings if finding.code in codes)


def report_absent_env_paths(context: SetupContext) -> None:
    """Add a finding for each relocated path that exists in the source but not in the worktree."""
    source = context.snapshot.source_directory
    for name in filter(is_env_file, context.record.file_digests):
        content = env_file.read_env_file(source / name)
        references = env_file.SourceReferences(content, source, context.checkouts)
        for key in references.values:
            for path in references.list_relative_paths(key):
                if (source / path).exists() and not (context.checkout / path).exists():
                    message = (
                        f"{key} in {name} names {path}, which only the main checkout has. "
                        "To copy it, add it to .worktreeinclude or `worktree.copy`."
                    )
                    context.findings.append(Finding(FindingCode.ABSENT, path, None, message))


def _is_data_directory(checkout: Path, path: str) -> bool:
    return not (
        is_dependency_name(os.path.basename(path))
        or is_cache_path(path)
        or is_dependency_path(checkout / path)
    )


def _iterate_nested_files(context: SetupContext, copied_paths: Iterable[str]) -> Iterator[str]:
    """Yield the files in those of `copied_paths` that are directories, apart from dependencies."""
    checkout = context.checkout
    for path in copied_paths:
        if (checkout / path).is_dir() and _is_data_directory(checkout, path):
            for directory, subdirectories, names in (checkout / path).walk():
                subdirectories[:] = [n for n in subdirectories if not is_dependency_name(n)]
                prefix = str(directory.relative_to(checkout))
                yield from (f"{prefix}/{name}" for name in names)


def _find_env_files(context: SetupContext, *, needs_root_file: bool) -> DatabaseOwner:
    """Return the worktree's owner record with the env files that it has now."""
    checkout, provisioned_paths = context.checkout, context.record.provisioned_paths
    copied_paths = {entry.path for entry in provisioned_paths if not entry.is_link}
    candidates = itertools.chain(
        os.listdir(checkout),
        context.source_ignored_paths,
        (entry.path for entry in provisioned_paths),
        _iterate_nested_files(context, copied_paths),
    )
    paths = set(filter(is_active_env_file, context.tracked_paths.paths))
    paths.update(p for p in candidates if is_env_file(p) and p not in context.tracked_paths)
    paths = {path for path in paths if os.path.lexists(checkout / path)}
    paths.update([ENV_FILE_NAME] if needs_root_file else [])
    # A link to another file of the worktree stays a link, and that file is changed.
    targets = {path: _resolve_links(context, path) for path in paths}
    private_paths = {
        target
        for target in targets.values()
        if not target.startswith("../")
        and target not in context.tracked_paths
        and ((checkout / target).is_file() or not (checkout / target).exists())
    }
    copied = {p for p in private_paths if copied_paths & {p, *list_parent_paths(p)}}
    ignored = copied | select_ignored_paths(context.worktree.git, private_paths - copied)
    if context.is_check:  # `source .env` and Make's `include` would override an exported value.
        tracked = (path for path in paths if path in context.tracked_paths)
        ignored.update(path for path in tracked if not re.search(_EXPORTED_PATH_PATTERN, path))
    written = {path for path in paths if targets[path] in ignored}
    port, slug = get_allocation(context.snapshot, context.worktree)
    owner = load_owner(context.worktree.git_directory) or DatabaseOwner(os.urandom(16).hex(), slug)
    return owner._replace(
        ports=range(port, port + BASE_PORTS.step),
        written_files=sorted(written),
        unwritten_files=sorted(paths - written),
    )


def _resolve_links(context: SetupContext, path: str) -> str:
    return os.path.relpath(os.path.realpath(context.checkout / path), context.checkout)


def _write_file(context: SetupContext, path: str, content: bytes) -> None:
    target = _resolve_links(context, path)
    exists = (context.checkout / target).exists()
    is_unedited = not exists or context.is_unedited_file(target)
    write_atomically(context.checkout / target, content, None if exists else 0o600)
    context.save_file_digests([target] if is_unedited else [])


def _write_configured_values(
    context: SetupContext, paths: Sequence[str], values: Mapping[str, str]
) -> None:
    """Write `worktree.env` to `.env`, and to each other file that defines one of its keys."""
    if not values:
        return
    for path in paths:
        location = context.checkout / path
        is_edited = location.exists() and not context.is_unedited_file(
            _resolve_links(context, path)
        )
        if is_edited and values == context.record.env_values:
            continue  # The user's later edits are kept.
        content = location.read_bytes() if location.exists() else b""
        keys = values if path == ENV_FILE_NAME else env_file.parse_env_values(content)
        new_content = env_file.set_env_values(content, {k: values[k] for k in values if k in keys})
        if new_content != content:
            _write_file(context, path, new_content)
    context.save_record(context.record._replace(env_values=values))


def _write_database_names(context: SetupContext, isolation: Isolation, path: str) -> None:
    files = isolation.files
    assignments = [item for item in files.assignments if item.path == path]
    if all(item.path != path for item in isolation.outdated_assignments):
        return
    edits = {}
    for index, item in enumerate(assignments):
        if reference := item.reference:
            values = (item.value, isolation.get_value(item))
            old_name, new_name = (
                value[len(reference.prefix) : len(value) - len(reference.suffix)]
                for value in values
            )
            edits[index] = env_file.ValueEdit(values[1], old_name, new_name)
    # A name must not depend on a variable from elsewhere, which may or may not be exported.
    unknown_values = {reference.variable: "\0" for reference in files.references}
    defaults = files.get_defaults(path) | unknown_values
    _write_file(context, path, env_file.edit_assignments(files.contents[path], edits, defaults))


def _write_database_urls(context: SetupContext, isolation: Isolation) -> None:
    """Change the URLs of isolated databases in the other copied files, such as `.mcp.json`."""
    common_directory, own_names = context.snapshot.common_directory, {}
    for item in isolation.files.assignments:
        reference = item.reference
        if reference and reference.server.is_local and not isolation.is_configured(reference):
            source_name = copies.get_source_name(common_directory, reference.name)
            port = reference.server.effective_port
            own_names[source_name, port] = isolation.get_name(item, reference)

    def replace_url(match: re.Match[str]) -> str:
        for url in find_references({"URL": match[0]}):
            name = own_names.get((url.name, url.server.effective_port))
            if name and url.server.is_local and url.server.engine is not Engine.SQLITE:
                return url.format_value(name)
        return match[0]

    for entry in context.record.provisioned_paths if own_names else ():
        location = context.checkout / entry.path
        if not (is_env_file(entry.path) or location.is_symlink()):
            text = os.fsdecode(env_file.read_env_file(location))
            if "\0" not in text and (new_text := re.sub(_URL_PATTERN, replace_url, text)) != text:
                _write_file(context, entry.path, os.fsencode(new_text))


def _list_unwritten_names(
    isolation: Isolation, owner: DatabaseOwner, values: Mapping[str, str]
) -> list[str]:
    """Return the keys of `worktree.env` that no changed file has, or that another file has too."""

    def is_defined(key: str, paths: Sequence[str]) -> bool:
        contents = isolation.files.contents
        return any(key in env_file.parse_env_values(contents[path]) for path in paths)

    return [
        key
        for key in values
        if is_defined(key, owner.unwritten_files) or not is_defined(key, owner.written_files)
    ]


def _describe_obstacle(context: SetupContext, path: str) -> tuple[FindingCode, str]:
    location = context.checkout / path
    target = _resolve_links(context, path)
    if path in context.tracked_paths or target in context.tracked_paths:
        return FindingCode.TRACKED, "is tracked"
    if target.startswith("../"):
        return FindingCode.SHARED_LINK, "is shared with the main checkout"
    if location.exists() and not location.is_file():
        return FindingCode.SHARED_LINK, "is not a regular file"
    return FindingCode.NOT_IGNORED, "is not in .gitignore"


def _report_unwritten_values(
    context: SetupContext, names: Sequence[str], paths: Sequence[str]
) -> Iterator[Finding]:
    for path in paths if names else []:
        keys = env_file.parse_env_values(env_file.read_env_file(context.checkout / path))
        if path == ENV_FILE_NAME or not keys.keys().isdisjoint(names):
            code, predicate = _describe_obstacle(context, path)
            message = f"{path} {predicate}, so `worktree.env` was not written to it. {_EXPORT_HINT}"
            yield Finding(code, path, "worktree.env", message)


def _report_exports(isolation: Isolation, exports: Sequence[Assignment]) -> Iterator[Finding]:
    """Say which variables still name an original for a program that lacks the exports."""
    exported_values = {item.key: isolation.get_value(item) for item in exports}
    origins: dict[str | None, list[Assignment]] = {}
    for item in isolation.unwritten_assignments:
        origins.setdefault(item.path, []).append(item)
    for path, items in origins.items():
        names = format_truncated_list(sorted({item.key for item in items}))
        origin = f"{path}, which setup may not change" if path else "your environment"
        message = f"This worktree has its own database, but {names} is set in {origin}. "
        message += _EXPORT_HINT
        if any(exported_values[item.key] != isolation.get_value(item) for item in items):
            message += " Several places set different values, and only one can be exported."
        yield Finding(FindingCode.EXPORTED, path, None, message)


def _report_shared_databases(
    context: SetupContext, assignments: Sequence[Assignment]
) -> Iterator[Finding]:
    shared = {
        item.key: (item.path, item.reference.server)
        for item in assignments
        if item.reference
        and (item.reference.server.engine is Engine.SERVICE or not item.reference.server.is_local)
    }
    for key, (path, server) in shared.items():
        choice = f"add {key} to `{_SHARED_KEY}`"
        if server.engine is Engine.SERVICE:
            if context.is_check:
                continue
            message = (
                f"{key} names a server that every worktree shares. Give each its own with "
                f"`worktree.env` (see the guide), or {choice}."
            )
        elif context.is_check:
            message = (
                f"{key} names a database on another host ({server.host}), so the checks got a name "
                f"that does not exist. Use a local server, set {key} in `worktree.env`, or "
                f"{choice} to let the checks change that database."
            )
        else:
            message = (
                f"{key} names a database on another host ({server.host}), which every worktree "
                f"shares and merge checks do not get. Use a local server, or {choice}."
            )
        yield Finding(FindingCode.SHARED_DATABASE, path, _SHARED_KEY, message)
    rails_config = env_file.read_env_file(context.checkout / _RAILS_CONFIG_PATH)
    has_server = any(b"adapter: " + name in rails_config for name in (b"postg", b"mysql", b"trilo"))
    has_variable = "DATABASE_URL" in (
        *(item.key for item in assignments),
        *context.snapshot.config.env_templates,
        *context.snapshot.config.shared_databases,
    )
    if has_server and not has_variable:
        message = (
            f"Every worktree shares the databases that only {_RAILS_CONFIG_PATH} names. "
            "For a copy in each, set DATABASE_URL in .env."
        )
        yield Finding(FindingCode.SHARED_DATABASE, _RAILS_CONFIG_PATH, None, message)


def _copy_server_databases(
    context: SetupContext,
    isolation: Isolation,
    owner: DatabaseOwner,
    assignments: Sequence[Assignment],
) -> Iterator[Finding]:
    # Several variables may name one database, with accounts that have different privileges.
    groups: dict[tuple[str, int], list[tuple[Assignment, DatabaseReference]]] = {}
    for item in reversed(assignments):
        reference = item.reference
        if not reference or reference.server.engine in (Engine.SQLITE, Engine.SERVICE):
            continue
        if reference.server.is_local:
            key = (isolation.get_name(item, reference), reference.server.effective_port)
            groups.setdefault(key, []).append((item, reference))
    for (name, _), group in groups.items():
        item, reference = group[0]
        common_directory = context.snapshot.common_directory
        copy = copies.DatabaseCopy(
            name,
            copies.get_source_name(common_directory, reference.name),
            reference.server,
            owner.id,
            context.worktree.name,
            common_directory,
            list(isolation.files.contents),
            context.is_check,
        )
        accounts = dict.fromkeys(account for _, other in group for account in other.accounts)
        errors = []
        for account in accounts:
            server = copies.resolve_engine(account)
            try:
                has_source = copies.create_copy(copy._replace(server=server))
            except DatabaseError as error:
                errors.append(str(error))
                continue
            if not has_source:
                message = f"{item.key} names {copy.source_name}, which does not exist, so "
                yield Finding(FindingCode.ABSENT, item.path, None, f"{message}{name} is empty.")
            break
        else:
            yield _build_copy_failure(context, item, copy, errors[0])


def _build_copy_failure(
    context: SetupContext, assignment: Assignment, copy: copies.DatabaseCopy, cause: str
) -> Finding:
    message = (
        f"The database {copy.source_name} was not copied: {cause}. It is unchanged, and "
        f"{assignment.key} names {copy.name}, which does not exist. Fix the cause and run "
        f"{context.retry_command}, or add {assignment.key} to `{_SHARED_KEY}` to use the original."
    )
    if not copy.is_for_check and (command := copies.format_copy_command(copy)):
        message += f"\nTo copy it yourself: {command}"
    return Finding(FindingCode.DATABASE_NOT_COPIED, assignment.path, None, message)


def _list_ignored_sqlite_files(source: Path, ignored_paths: Sequence[str]) -> Iterator[str]:
    for path in ignored_paths:
        if path.endswith(SQLITE_SUFFIXES) and not is_cache_path(path):
            yield path
        elif path.endswith("/") and _is_data_directory(source, path.removesuffix("/")):
            for file in (source / path).glob("*.sqlite*"):
                if file.name.endswith(SQLITE_SUFFIXES):
                    yield path + file.name


def _copy_sqlite_files(
    context: SetupContext, isolation: Isolation, assignments: Sequence[Assignment]
) -> Iterator[Finding]:
    source, checkout = context.snapshot.source_directory, context.checkout
    ignored_paths = context.source_ignored_paths
    originals = {path: source / path for path in _list_ignored_sqlite_files(source, ignored_paths)}
    for item in assignments:
        if item.reference and item.reference.server.engine is Engine.SQLITE:
            originals |= isolation.locate_sqlite_files(item, item.reference.name)
            # A program may resolve a relative path against any directory.
            suffix = f"/{os.path.normpath(item.reference.name)}"
            originals |= {path: source / path for path in ignored_paths if path.endswith(suffix)}
    for path in originals:
        if path.startswith(f"{SQLITE_DIRECTORY_NAME}/"):
            create_ignored_directory(checkout / SQLITE_DIRECTORY_NAME)
            (checkout / path).parent.mkdir(parents=True, exist_ok=True)
    pending_paths = [
        path
        for path, original in originals.items()
        if original.is_file()
        and path not in context.tracked_paths
        and os.path.realpath(checkout / path) == str(checkout / path)  # Not in `worktree.link`.
        and not (checkout / path).exists()
    ]
    ignored_here = select_ignored_paths(context.worktree.git, pending_paths)
    for path in pending_paths:
        cause: str | None = "it is not in .gitignore, so it could be committed"
        if path in ignored_here:
            cause = _copy_sqlite_file(originals[path], checkout / path)
        if cause:
            yield _build_sqlite_failure(context, originals[path], path, cause)
        else:
            context.save_provisioned_path(ProvisionedPath(path, ProvisionMethod.COPY), [path])


def _repair_sqlite_files(context: SetupContext) -> Iterator[Finding]:
    """Copy again each SQLite file that was in use while its directory was copied."""
    nested_paths = _iterate_nested_files(context, context.fresh_copies)
    source = context.snapshot.source_directory
    for path in filter(None, {find_sqlite_file(source, path) for path in nested_paths}):
        original, copy = source / path, context.checkout / path
        if not is_file(copy, follow_symlinks=False):
            continue
        logs = (f"{file}{suffix}" for file in (original, copy) for suffix in SIDECAR_SUFFIXES)
        if any(map(os.path.lexists, logs)) or original.stat().st_mtime != copy.stat().st_mtime:
            if cause := _copy_sqlite_file(original, copy):
                copy.unlink()
                yield _build_sqlite_failure(context, original, path, cause)
            context.save_file_digests([path])


def _copy_sqlite_file(original: Path, destination: Path) -> str | None:
    """Return why the copy failed, or None."""
    try:
        if (size_bytes := original.stat().st_size) > copies.MAX_COPY_BYTES:
            limit = format_size(copies.MAX_COPY_BYTES)
            return f"it has {format_size(size_bytes)}, and the limit is {limit}"
        copy_sqlite_file(original, destination)
    except OSError as error:
        return convert_exception(error).message
    return None


def _build_sqlite_failure(context: SetupContext, original: Path, path: str, cause: str) -> Finding:
    message = (
        f"The database {original} was not copied: {cause}. Fix the cause and run "
        f"{context.retry_command}, or copy it to {context.checkout / path} with SQLite's `.backup`."
    )
    return Finding(FindingCode.DATABASE_NOT_COPIED, path, None, message)
