"""The copies of databases on local servers: their names, their records, creation and deletion.

A record is saved before its copy is created, so a killed process leaves no unknown database.
Records have no passwords. A database is dropped only if it has a record and carries its marker.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
lazy import shlex
lazy import socket

from worktree_tools.databases.client import Client, DatabaseError
from worktree_tools.databases.detection import DEFAULT_PORTS, Engine, Server
from worktree_tools.formatting import escape_control_characters, format_size
from worktree_tools.fs import is_same_path, path_exists
from worktree_tools.hashing import hash_values
from worktree_tools.storage import records
from worktree_tools.storage.paths import RepositoryPaths
lazy from worktree_tools.databases.mysql import MysqlClient
lazy from worktree_tools.databases.postgres import PostgresClient

MAX_COPY_BYTES = 2 * 10**9

# PostgreSQL truncates a name at 63 bytes, and test runners add affixes such as `test_` and `_gw1`.
_MAX_NAME_BYTES = 54
_COPY_SUFFIX_PATTERN = r"_wtt_(?:[a-z0-9_]*_)?[0-9a-f]{8}"
_GREETING_TIMEOUT_SECONDS = 0.5


class DatabaseCopy(NamedTuple):
    name: str
    source_name: str
    server: Server
    owner_id: str
    owner_name: str  # The branch or directory for which it was created.
    common_directory: Path
    env_files: Sequence[str] = ()  # Where the password may be found, relative to a checkout.
    is_for_check: bool = False
    expiry_time: float | None = None  # Set once neither a worktree nor a trash entry owns it.

    @property
    def marker(self) -> str:
        return f"worktree-tools copy {hash_values(self.owner_id, self.name)}"

    @property
    def record_path(self) -> Path:
        name = hash_values(self.name, self.server.address)
        return RepositoryPaths(self.common_directory).database_copies / f"{name}.json"


_COPY_FORMAT = records.RecordFormat(
    records.define_record(
        DatabaseCopy,
        name=("name", records.STRING),
        source_name=("source", records.STRING),
        server=(
            "server",
            records.define_record(
                Server,
                engine=("engine", records.define_enum(Engine)),
                host=("host", records.STRING),
                port=("port", records.INTEGER),
                user=("user", records.STRING),
            ),
        ),
        owner_id=("owner", records.STRING),
        owner_name=("owner_name", records.STRING),
        common_directory=("repository", records.PATH),
        env_files=("env_files", records.define_sequence(records.STRING)),
        is_for_check=("check", records.BOOLEAN),
        expiry_time=("expiry", records.define_optional(records.NUMBER)),
    ),
    version=1,
)


def build_copy_name(source_name: str, slug: str, owner_id: str) -> str:
    """Return `SOURCE_wtt_SLUG_HASH`. The slug is shortened first, then the source's name."""
    digest = hash_values(owner_id, source_name)[:8]
    available = _MAX_NAME_BYTES - len(f"_wtt_{digest}")
    prefix = source_name.encode(errors="replace")[:available].decode(errors="ignore")
    label = slug.replace("-", "_")[: max(0, available - len(prefix.encode()) - 1)].strip("_")
    return "_".join(filter(None, (prefix, "wtt", label, digest)))


def get_source_name(common_directory: Path, name: str) -> str:
    """Return the name of the database that `name` is a copy of, or else `name` itself."""
    if not (match := re.fullmatch(f"(?s)(.+?){_COPY_SUFFIX_PATTERN}", name)):
        return name
    # Only the record has all of a name that was shortened.
    recorded = (copy.source_name for copy in load_copies(common_directory) if copy.name == name)
    return next(recorded, match[1])


def load_copies(common_directory: Path) -> list[DatabaseCopy]:
    directory = RepositoryPaths(common_directory).database_copies
    copies = []
    for path in sorted(directory.glob("*.json")):
        copy = records.load_record(_COPY_FORMAT, path)
        # A moved repository keeps its databases. A copied one leaves them to the original.
        if copy and (
            is_same_path(copy.common_directory, common_directory)
            or not path_exists(copy.record_path)
        ):
            copies.append(copy._replace(common_directory=common_directory))
    return copies


def save_copy(copy: DatabaseCopy) -> None:
    records.save_record(_COPY_FORMAT, copy.record_path, copy)


def create_copy(copy: DatabaseCopy) -> bool:
    """Create the database unless it exists. Return False if it is empty for lack of a source.

    Raise `DatabaseError` if that is not possible now.
    """
    if copy.server.engine is Engine.UNSUPPORTED:
        raise DatabaseError("only PostgreSQL, MySQL, MariaDB and SQLite can be copied")
    with _connect(copy, copy.server) as client:
        if client.prepare_copy(copy.name, copy.marker):
            return True
        size_bytes = client.measure_size(copy.source_name)
        if (size_bytes or 0) > MAX_COPY_BYTES:
            size, limit = format_size(size_bytes or 0), format_size(MAX_COPY_BYTES)
            raise DatabaseError(f"it has {size}, and the limit is {limit}")
        save_copy(copy)
        client.create_copy(None if size_bytes is None else copy.source_name, copy.name, copy.marker)
    return size_bytes is not None


def drop_copy(copy: DatabaseCopy, accounts: Sequence[Server]) -> None:
    """Drop the database if it carries the marker, and delete the record.

    `accounts` supplies the password. Raise `DatabaseError`, keeping the record, on a failure.
    """
    with _connect_as_creator(copy, accounts) as client:
        if client.prepare_copy(copy.name, copy.marker) and client.has_marker(
            copy.name, copy.marker
        ):
            client.drop_database(copy.name)
    copy.record_path.unlink(missing_ok=True)


def measure_copy(copy: DatabaseCopy, accounts: Sequence[Server]) -> int:
    """Return the size in bytes. Raise `DatabaseError` if it is unreachable, absent or not ours."""
    with _connect_as_creator(copy, accounts) as client:
        if (size_bytes := client.measure_size(copy.name)) is None:
            raise DatabaseError("it does not exist")
        if not client.has_marker(copy.name, copy.marker):
            raise DatabaseError("another program has recreated it, so wtt will not drop it")
    return size_bytes


def format_copy_command(copy: DatabaseCopy) -> str | None:
    """Return a shell command with which a user can create the copy."""
    server = copy.server
    source_name, name = shlex.quote(copy.source_name), shlex.quote(copy.name)

    def format_options(*flags: str) -> str:
        pairs = zip(flags, (server.host, server.port, server.user), strict=True)
        return "".join(f"{flag} {shlex.quote(str(value))} " for flag, value in pairs if value)

    if server.engine is Engine.POSTGRES:
        options = format_options("-h", "-p", "-U")
        return f"createdb {options}{name} && pg_dump {options}{source_name} | psql {options}{name}"
    if server.engine is Engine.MYSQL:
        options = format_options("-S" if server.host.startswith("/") else "-h", "-P", "-u")
        options += "-p " if server.password else ""
        dump = f"mysqldump {options}--single-transaction --routines {source_name}"
        return f"mysqladmin {options}create {name} && {dump} | mysql {options}{name}"
    return None


def resolve_engine(server: Server) -> Server:
    """Ask a local server of an unknown engine which it is: only MySQL sends a greeting."""
    if server.engine is not Engine.UNKNOWN or not server.is_local:
        return server
    if server.host.startswith("/"):  # MySQL names the socket, and PostgreSQL its directory.
        is_postgres = Path(server.host).is_dir()
        return server._replace(engine=Engine.POSTGRES if is_postgres else Engine.MYSQL)
    for port in [server.port] if server.port else DEFAULT_PORTS.values():
        address = (server.host or "localhost", port)
        with suppress(OSError), socket.create_connection(address, 5) as connection:
            connection.settimeout(_GREETING_TIMEOUT_SECONDS)
            with suppress(TimeoutError):
                connection.recv(1)
                return server._replace(engine=Engine.MYSQL, port=port)
            return server._replace(engine=Engine.POSTGRES, port=port)
    return server


@contextmanager
def _connect(copy: DatabaseCopy, server: Server) -> Iterator[Client]:
    """Yield a client. The driver's errors, also from the block, become `DatabaseError`."""
    if not server.is_local:
        raise DatabaseError("its server is on another host")
    if server.engine is Engine.UNKNOWN:
        raise DatabaseError(f"no PostgreSQL or MySQL server is listening on {server.address}")
    is_postgres = server.engine is Engine.POSTGRES
    driver_error = (PostgresClient if is_postgres else MysqlClient).driver_error
    try:
        if is_postgres:
            client: Client = PostgresClient(server, copy.source_name, copy.record_path.parent)
        else:
            client = MysqlClient(server)
        with closing(client):
            yield client
    # PyMySQL raises RuntimeError for an authentication method that it cannot use.
    except (driver_error, OSError, RuntimeError, UnicodeError) as error:
        # Its other errors have a number before the message.
        cause = str(error.args[-1] if error.args else error).strip().partition("\n")[0]
        raise DatabaseError(escape_control_characters(cause).rstrip(".")) from None


@contextmanager
def _connect_as_creator(copy: DatabaseCopy, accounts: Sequence[Server]) -> Iterator[Client]:
    """Connect to the recorded server, with the password that `accounts` now has for it."""
    recorded = copy.server
    candidates = [
        recorded._replace(user=account.user, password=account.password, options=account.options)
        for account in sorted(accounts, key=lambda account: account.user != recorded.user)
        if account.is_local and account.port in (0, recorded.port or account.port)
    ]
    # The last attempt relies on a password file, or on a server that needs no password.
    servers = list(dict.fromkeys([*candidates, recorded]))
    with ExitStack() as stack:
        for server in servers[:-1]:
            with suppress(DatabaseError):
                client = stack.enter_context(_connect(copy, server))
                break
        else:
            client = stack.enter_context(_connect(copy, servers[-1]))
        yield client
