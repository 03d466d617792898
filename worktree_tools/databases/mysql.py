"""Copies of MySQL and MariaDB databases.

Rows are read from one consistent snapshot, which takes no row locks. No client program is needed,
because a host whose server runs in a container rarely has a matching mysqldump.

The marker is the comment of a stored procedure. MySQL has no comments on databases, and migration
tools drop or report a table that they do not know.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import pymysql
from pymysql.constants import CLIENT
from pymysql.cursors import SSCursor

from worktree_tools.databases.client import (
    CONNECT_TIMEOUT_SECONDS,
    LOCK_TIMEOUT_SECONDS,
    Client,
    DatabaseError,
)
from worktree_tools.databases.detection import Server

_MARKER_PROCEDURE = "wtt_marker"
_PARTIAL_SUFFIX = " (partial)"
_DEFAULT_SOCKETS = ("/run/mysqld/mysqld.sock", "/tmp/mysql.sock", "/var/lib/mysql/mysql.sock")
_MAX_STATEMENT_LENGTH = 500_000
_SESSION_EXIT_SECONDS = 2  # The server may not yet have noticed that a client has exited.
_SESSION_SETTINGS = (
    "SET time_zone = '+00:00', sql_mode = 'NO_AUTO_VALUE_ON_ZERO', foreign_key_checks = 0, "
    f"sql_quote_show_create = 1, lock_wait_timeout = {LOCK_TIMEOUT_SECONDS}"
)
_OBJECTS_QUERY = """
    SELECT IF(table_type = 'VIEW', 'VIEW', 'TABLE'), table_name, table_type != 'SEQUENCE'
        FROM information_schema.tables WHERE table_schema = %(name)s
    UNION ALL SELECT routine_type, routine_name, 0
        FROM information_schema.routines WHERE routine_schema = %(name)s
    UNION ALL SELECT 'TRIGGER', trigger_name, action_order
        FROM information_schema.triggers WHERE trigger_schema = %(name)s
    UNION ALL SELECT 'EVENT', event_name, 0
        FROM information_schema.events WHERE event_schema = %(name)s
    ORDER BY 3
"""
_BINARY_TYPE_PATTERN = r".*(?:binary|blob|point|linestring|polygon|geom.*|vector)"


class MysqlClient(Client):
    driver_error = pymysql.Error

    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection = self._connect()

    def close(self) -> None:
        self._connection.close()

    def measure_size(self, name: str) -> int | None:
        rows = self._query(
            "SELECT (SELECT SUM(data_length + index_length) FROM information_schema.tables "
            "WHERE table_schema = %s) FROM information_schema.schemata WHERE schema_name = %s",
            (name, name),
        )
        if rows:
            return int(rows[0][0] or 0)
        # A database that the account may not use is not listed either, but gives another error.
        try:
            self._connection.select_db(name)
        except pymysql.Error as error:
            if error.args[0] != pymysql.constants.ER.BAD_DB_ERROR:
                raise
        return None

    def has_marker(self, name: str, marker: str) -> bool:
        query = (
            "SELECT routine_comment FROM information_schema.routines "
            "WHERE routine_schema = %s AND routine_name = %s"
        )
        return (marker,) in self._query(query, (name, _MARKER_PROCEDURE))

    def prepare_copy(self, name: str, marker: str) -> bool:
        if not self._query("SELECT GET_LOCK(%s, %s)", (name, LOCK_TIMEOUT_SECONDS))[0][0]:
            raise DatabaseError(f"another process is creating or dropping {name}")
        if self.has_marker(name, marker + _PARTIAL_SUFFIX):
            self.drop_database(name)
        return self.measure_size(name) is not None

    def create_copy(self, source_name: str | None, name: str, marker: str) -> None:
        query = (
            "SELECT default_collation_name FROM information_schema.schemata WHERE schema_name = %s"
        )
        options = "".join(f"COLLATE {row[0]}" for row in self._query(query, (source_name,)))
        procedure, escape = f"{_quote(name)}.{_MARKER_PROCEDURE}", self._connection.escape
        try:
            # Both statements are in one packet, so a killed client leaves no unmarked database.
            self._query(
                f"CREATE DATABASE {_quote(name)} {options}; "
                f"CREATE PROCEDURE {procedure}() COMMENT {escape(marker + _PARTIAL_SUFFIX)} DO 0"
            )
            if source_name is not None:
                self._copy_objects(source_name, name)
                self._copy_privileges(source_name, name)
            self._query(f"ALTER PROCEDURE {procedure} COMMENT {escape(marker)}")
        except BaseException:
            with suppress(pymysql.Error):
                if self.has_marker(name, marker + _PARTIAL_SUFFIX):
                    self._query(f"DROP DATABASE {_quote(name)}")
            raise

    def drop_database(self, name: str) -> None:
        query = (
            "SELECT 1 FROM information_schema.processlist WHERE db = %s AND id != CONNECTION_ID()"
        )
        deadline = time.monotonic() + _SESSION_EXIT_SECONDS
        while self._query(query, (name,)):
            if time.monotonic() > deadline:
                raise DatabaseError("it is being accessed by other users")
            time.sleep(0.05)
        self._query(f"DROP DATABASE IF EXISTS {_quote(name)}")
        for grantee in self._list_privileges(name):  # Privileges outlive their database.
            with suppress(pymysql.Error):
                self._query(f"REVOKE ALL ON {_quote(name)}.* FROM {grantee}")

    def _connect(self) -> pymysql.Connection[Any]:
        host, port = self._server.host, self._server.port
        socket = host if host.startswith("/") else None
        if host in ("", "localhost") and not port:  # As in MySQL's own client library.
            socket = next(filter(os.path.exists, _DEFAULT_SOCKETS), None)
        return pymysql.connect(
            host="localhost" if socket else host or "localhost",
            port=port or 3306,
            unix_socket=socket,
            user=self._server.user or None,
            password=self._server.password.encode(),
            connect_timeout=CONNECT_TIMEOUT_SECONDS,
            read_timeout=2 * LOCK_TIMEOUT_SECONDS,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
            init_command=_SESSION_SETTINGS,
        )

    def _query(self, statement: str, parameters: object = None) -> Sequence[tuple[Any, ...]]:
        with self._connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return tuple(cursor.fetchall())

    def _copy_objects(self, source_name: str, name: str) -> None:
        """Copy the tables with their rows, then the routines, views, triggers and events."""
        objects = [
            (kind, object_name)
            for kind, object_name, _ in self._query(_OBJECTS_QUERY, {"name": source_name})
            if object_name != _MARKER_PROCEDURE
        ]
        # A qualified name in a trigger or a view would still lead to the source.
        names = "|".join(re.escape(object_name) for _, object_name in objects)
        qualifier = rf"(?<![\w.`'@])`?{re.escape(source_name)}`?\.(?=`?(?:{names})(?![\w$]))"
        self._connection.select_db(source_name)
        definitions = {key: self._read_definition(*key) for key in objects}
        self._connection.select_db(name)

        def create_object(key: tuple[str, str]) -> None:
            statement, sql_mode = definitions[key]
            self._query("SET sql_mode = %s", (sql_mode,))
            self._query(re.sub(qualifier, lambda _: f"{_quote(name)}.", statement))

        tables = [key for key in objects if key[0] == "TABLE"]
        for key in tables:
            create_object(key)
        self._query(_SESSION_SETTINGS)
        with closing(self._connect()) as reader:
            reader.select_db(source_name)
            reader.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            reader.query("START TRANSACTION WITH CONSISTENT SNAPSHOT")
            for _, table in tables:
                self._copy_rows(reader, source_name, table)
        pending = [key for key in objects if key[0] != "TABLE"]
        while pending:  # A view fails until the views and functions that it uses exist.
            failures = {}
            for key in pending:
                try:
                    create_object(key)
                except pymysql.Error as error:
                    failures[key] = error
            if len(failures) == len(pending):
                raise failures[pending[0]]
            pending = list(failures)

    def _read_definition(self, kind: str, object_name: str) -> tuple[str, str]:
        """Return the statement that creates an object as this account, and its `sql_mode`."""
        row = self._query(f"SHOW CREATE {kind} {_quote(object_name)}")[0]
        if kind in ("TABLE", "VIEW"):
            statement, sql_mode = row[1], ""
        else:
            statement, sql_mode = row[3 if kind == "EVENT" else 2], row[1]
        if statement is None:
            raise DatabaseError(f"the account may not read the {kind.lower()} {object_name}")
        definer = r"^(CREATE (?:ALGORITHM=\w+ )?)DEFINER=([`\"]).*?\2(?:@\2.*?\2)? "
        return re.sub(definer, r"\1", statement), sql_mode

    def _copy_rows(self, reader: pymysql.Connection[Any], source_name: str, table: str) -> None:
        columns = self._query(
            "SELECT column_name, data_type FROM information_schema.columns WHERE table_schema = %s "
            "AND table_name = %s AND COALESCE(generation_expression, '') = ''",
            (source_name, table),
        )
        names = ", ".join(_quote(column) for column, _ in columns)
        # The server formats each row, which is several times faster than converting its fields.
        literals = ", ',', ".join(_build_literal_expression(*column) for column in columns)
        batch: list[str] = []
        batch_length = 0

        def insert_batch() -> None:
            self._query(f"INSERT INTO {_quote(table)} ({names}) VALUES {','.join(batch)}")
            batch.clear()

        with reader.cursor(SSCursor) as cursor:
            cursor.execute(f"SELECT CONCAT('(', {literals}, ')') FROM {_quote(table)}")
            for (row,) in cursor:
                if row is None:
                    raise DatabaseError(f"a row of {table} exceeds max_allowed_packet")
                batch.append(row)
                batch_length += len(row)
                if batch_length > _MAX_STATEMENT_LENGTH:
                    insert_batch()
                    batch_length = 0
        if batch:
            insert_batch()

    def _list_privileges(self, name: str) -> dict[str, str]:
        """Return the privileges that were granted on the database `name`, by account."""
        query = (
            "SELECT grantee, GROUP_CONCAT(privilege_type) FROM information_schema.schema_privileges"
            r" WHERE REPLACE(table_schema, '\\', '') = %s GROUP BY grantee"
        )
        return {row[0]: row[1] for row in self._query(query, (name,))}

    def _copy_privileges(self, source_name: str, name: str) -> None:
        self._query(_SESSION_SETTINGS)
        for grantee, privileges in self._list_privileges(source_name).items():
            with suppress(pymysql.Error):  # An account without GRANT OPTION copies for itself.
                self._query(f"GRANT {privileges} ON {_quote(name)}.* TO {grantee}")


def _quote(identifier: str) -> str:
    return "`" + identifier.replace("`", "``") + "`"


def _build_literal_expression(column: str, data_type: str) -> str:
    """Return an SQL expression for the literal of the value in `column`."""
    value = _quote(column)
    if re.fullmatch(_BINARY_TYPE_PATTERN, data_type):
        literal = f"CONCAT('x''', HEX({value}), '''')"
    elif data_type == "bit":
        literal = f"{value} + 0"
    elif data_type == "float":  # As text, a FLOAT is rounded to six digits.
        literal = f"{value} + 0e0"
    else:
        literal = f"QUOTE(CONVERT({value} USING utf8mb4))"
    return f"IF({value} IS NULL, 'NULL', {literal})"
