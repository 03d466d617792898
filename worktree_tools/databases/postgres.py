"""Copies of PostgreSQL databases. The marker is the database's comment.

A copy is built under a temporary name and renamed in the transaction that marks it, so a program
never sees a partial copy.
"""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any, LiteralString

import psycopg
from psycopg import errors, sql

from worktree_tools.databases.client import (
    CONNECT_TIMEOUT_SECONDS,
    LOCK_TIMEOUT_SECONDS,
    Client,
    DatabaseError,
)
from worktree_tools.databases.detection import Server
from worktree_tools.filetree.removal import remove_tree
from worktree_tools.hashing import hash_values

# The default socket directory differs among builds of libpq, and other drivers default to TCP.
_DEFAULT_HOSTS = "/var/run/postgresql,/tmp,localhost"
# Below this size, the checkpoints of FILE_COPY and the connections of parallel jobs do not pay.
_LARGE_DATABASE_BYTES = 32 * 10**6
_JOB_COUNT = 4
# The jobs already use every core, so parallel workers for one index would only add overhead.
_PROGRAM_SETTINGS = (
    "-c synchronous_commit=off -c maintenance_work_mem=256MB -c max_parallel_maintenance_workers=0"
)


class PostgresClient(Client):
    driver_error = psycopg.Error

    def __init__(self, server: Server, source_name: str, dump_directory: Path) -> None:
        self._server, self._dump_directory = server, dump_directory
        parameters: dict[str, Any] = dict(server.options) | {
            "host": server.host or _DEFAULT_HOSTS,
            "port": server.port or 5432,
            "user": server.user or None,
            "password": server.password or None,
            "connect_timeout": CONNECT_TIMEOUT_SECONDS,
            "autocommit": True,
            "prepare_threshold": None,
        }
        # A session in the source database would prevent its use as a template.
        database = "template1" if source_name == "postgres" else "postgres"
        try:
            self._connection = psycopg.connect(dbname=database, **parameters)
        except psycopg.OperationalError as error:
            if f'database "{database}"' not in str(error):
                raise
            self._connection = psycopg.connect(dbname="template1", **parameters)
        self._execute("SET statement_timeout = 0")

    def close(self) -> None:
        self._connection.close()

    def measure_size(self, name: str) -> int | None:
        size: int | None = self._query_database("pg_database_size(oid)", name)
        return size

    def has_marker(self, name: str, marker: str) -> bool:
        return bool(self._query_database("shobj_description(oid, 'pg_database')", name) == marker)

    def prepare_copy(self, name: str, marker: str) -> bool:
        # The server completes the statement of a killed client, and holds its lock until then.
        self._connection.execute("SELECT pg_advisory_lock(hashtext(%s))", [name])
        self._drop_partial_copy(marker)
        return self._query_database("oid", name) is not None

    def create_copy(self, source_name: str | None, name: str, marker: str) -> None:
        temporary_name = _get_temporary_name(marker)
        try:
            if source_name is None:
                self._execute("CREATE DATABASE {} TEMPLATE template0", temporary_name)
            else:
                if not self._copy_as_template(source_name, temporary_name):
                    self._copy_with_dump(source_name, temporary_name)
                self._copy_settings(source_name, temporary_name)
            with self._connection.transaction():
                self._execute("COMMENT ON DATABASE {} IS {}", temporary_name, sql.Literal(marker))
                self._execute("ALTER DATABASE {} RENAME TO {}", temporary_name, name)
        except BaseException:
            with suppress(psycopg.Error):
                self._drop_partial_copy(marker)
            raise

    def drop_database(self, name: str) -> None:
        self._execute("DROP DATABASE IF EXISTS {}", name)

    def _execute(self, template: LiteralString, *arguments: str | sql.Composable) -> None:
        """Run a statement. Each string among `arguments` is quoted as an identifier."""
        parts = (sql.Identifier(item) if isinstance(item, str) else item for item in arguments)
        self._connection.execute(sql.SQL(template).format(*parts))

    def _query_database(self, expression: LiteralString, name: str) -> Any:
        query = f"SELECT {expression} FROM pg_database d WHERE datname = %s"
        row = self._connection.execute(query, [name]).fetchone()
        return row and row[0]

    def _drop_partial_copy(self, marker: str) -> None:
        # Its name derives from `marker`, and only the pg_restore of a killed copy can be connected.
        option = sql.SQL("WITH (FORCE)" if self._connection.info.server_version >= 130000 else "")
        self._execute("DROP DATABASE IF EXISTS {} {}", _get_temporary_name(marker), option)
        remove_tree(self._dump_directory / _get_temporary_name(marker))

    def _get_owner_clause(self, source_name: str) -> sql.Composable:
        expression = "CASE WHEN pg_has_role(datdba, 'MEMBER') THEN pg_get_userbyid(datdba) END"
        owner = self._query_database(expression, source_name)
        return sql.SQL("OWNER {}").format(sql.Identifier(owner)) if owner else sql.SQL("")

    def _copy_as_template(self, source_name: str, name: str) -> bool:
        """Copy on the server. Return False if the source has a session or another owner."""
        # With a session, the statement would block new connections for five seconds, then fail.
        if self._query_database(
            "EXISTS (SELECT FROM pg_stat_activity WHERE datid = d.oid AND usesysid IS NOT NULL)",
            source_name,
        ):
            return False
        is_large = self._is_large(source_name)
        has_strategies = self._connection.info.server_version >= 150000
        strategy = sql.SQL("STRATEGY FILE_COPY" if is_large and has_strategies else "")
        owner = self._get_owner_clause(source_name)
        try:
            self._execute(
                "CREATE DATABASE {} TEMPLATE {} {} {}", name, source_name, owner, strategy
            )
        except errors.ObjectInUse, errors.InsufficientPrivilege:
            return False
        return True

    def _copy_with_dump(self, source_name: str, name: str) -> None:
        self._create_empty_database(source_name, name)
        if not (shutil.which("pg_dump") and shutil.which("pg_restore")):
            raise DatabaseError(
                "it is in use or has another owner, and pg_dump and pg_restore are not on PATH"
            )
        # Unlike a pipe, a directory lets several tables be loaded and indexed at once.
        directory = str(self._dump_directory / name)
        job_count = _JOB_COUNT if self._is_large(source_name) else 1
        options = ["--no-password", "--format=directory", f"--jobs={job_count}"]
        dump_options = ["--compress=0", "--no-sync", "--no-subscriptions", f"--file={directory}"]
        dump_options.append(f"--lock-wait-timeout={LOCK_TIMEOUT_SECONDS}s")
        if self._connection.info.parameter_status("is_superuser") == "on":
            restore_options = []
        else:
            restore_options = ["--no-owner", "--no-privileges"]
        self._run_program(source_name, "pg_dump", *options, *dump_options)
        self._run_program(name, "pg_restore", *options, *restore_options, "--dbname=", directory)
        remove_tree(self._dump_directory / name)

    def _run_program(self, name: str, *command: str) -> None:
        """Run a client program on the database `name`. Only its environment has the password."""
        info = self._connection.info
        environment = {k: v for k, v in os.environ.items() if k not in ("PGSERVICE", "PGHOSTADDR")}
        environment |= {f"PG{key.upper()}": value for key, value in self._server.options}
        environment |= {"PGPASSWORD": self._server.password} if self._server.password else {}
        environment |= {"PGHOST": info.host, "PGPORT": str(info.port), "PGUSER": info.user}
        environment |= {"PGDATABASE": name, "PGOPTIONS": _PROGRAM_SETTINGS, "LC_ALL": "C"}
        result = subprocess.run(
            command, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        lines = result.stderr.decode(errors="replace").splitlines()
        failures = [line for line in lines if ": error: " in line]
        # Since version 17, pg_restore sets this parameter, which earlier servers do not have.
        causes = [line for line in failures if "transaction_timeout" not in line]
        if causes or (result.returncode and not (failures and result.returncode == 1)):
            default = f"{command[0]} exited with status {result.returncode}"
            raise DatabaseError(next(iter(causes + lines), default))

    def _is_large(self, name: str) -> bool:
        return (self.measure_size(name) or 0) >= _LARGE_DATABASE_BYTES

    def _create_empty_database(self, source_name: str, name: str) -> None:
        """Create `name` with the encoding, the locale and the owner of `source_name`."""
        source = self._query_database("to_jsonb(d)", source_name)
        options = {
            "ENCODING": source["encoding"],
            "LC_COLLATE": source["datcollate"],
            "LC_CTYPE": source["datctype"],
        }
        providers = {"c": "libc", "i": "icu", "b": "builtin"}
        if provider := providers.get(source.get("datlocprovider")):  # Since PostgreSQL 15.
            options["LOCALE_PROVIDER"] = provider
            if locale := source.get("datlocale") or source.get("daticulocale"):
                options[f"{provider.upper()}_LOCALE"] = locale
        clauses = sql.SQL(" ").join(
            sql.SQL("{} {}").format(sql.SQL(key), value) for key, value in options.items()
        )
        owner = self._get_owner_clause(source_name)
        self._execute("CREATE DATABASE {} TEMPLATE template0 {} {}", name, clauses, owner)

    def _copy_settings(self, source_name: str, name: str) -> None:
        """Repeat `ALTER DATABASE ... SET`, which neither a template nor a dump includes."""
        query = """
            SELECT rolname, unnest(setconfig) FROM pg_db_role_setting
            JOIN pg_database d ON d.oid = setdatabase LEFT JOIN pg_roles r ON r.oid = setrole
            WHERE datname = %s
        """
        for role, setting in self._connection.execute(query, [source_name]).fetchall():
            key, _, value = setting.partition("=")
            # A setting may need a privilege, or an object that exists only in the source.
            with suppress(psycopg.DatabaseError), self._connection.transaction():
                # FROM CURRENT keeps the quoting of a list such as `search_path`.
                self._connection.execute("SELECT set_config(%s, %s, true)", [key, value])
                if role:
                    template = "ALTER ROLE {} IN DATABASE {} SET {} FROM CURRENT"
                    self._execute(template, role, name, key)
                else:
                    self._execute("ALTER DATABASE {} SET {} FROM CURRENT", name, key)


def _get_temporary_name(marker: str) -> str:
    return f"wtt_partial_{hash_values(marker)}"
