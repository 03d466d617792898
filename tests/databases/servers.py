"""Database servers that the tests start on free ports. As root, they run as `nobody`."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import psycopg
import pymysql
from pymysql.constants import CLIENT

from tests.support import require_program, skip_or_fail, wait_until

PASSWORD = "s3cr@t/:#pw"
_SERVER_USER = {"user": "nobody", "extra_groups": []} if os.getuid() == 0 else {}


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class DatabaseServer:
    def __init__(self):
        self.port = find_free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="wtt-db-"))
        self.directory.chmod(0o777)
        self._process = None

    def format_url(self, name="shop", user=None):
        account = f"{user or self.user}:{quote(PASSWORD, safe='')}"
        return f"{self.scheme}://{account}@127.0.0.1:{self.port}/{name}"

    def query(self, name, statement):
        with closing(self.connect(name)) as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else None

    def count_items(self, name="shop"):
        return self.query(name, "SELECT count(*) FROM items")[0][0]

    def start(self):
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self.build_command(), cwd=self.directory, stdout=log, stderr=log, **_SERVER_USER
            )
        wait_until(self._accepts_connections)

    def stop(self):
        self._process.send_signal(self.stop_signal)
        self._process.wait()

    @contextmanager
    def keep_stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def keep_running(self):
        try:
            self.initialize()
            self.start()
            try:
                yield self
            finally:
                self.stop()
        finally:
            shutil.rmtree(self.directory)

    def _run(self, *command):
        result = subprocess.run(command, cwd=self.directory, capture_output=True, **_SERVER_USER)
        assert result.returncode == 0, result

    def _accepts_connections(self):
        assert self._process.poll() is None, (self.directory / "log").read_text()
        with suppress(psycopg.OperationalError, pymysql.OperationalError):
            return self.query(None, "SELECT 1")


class PostgresServer(DatabaseServer):
    scheme, user, stop_signal = "postgresql", "app", signal.SIGINT
    settings = ("-c", "fsync=off")

    def initialize(self):
        (self.directory / "password").write_text(PASSWORD)
        options = ("-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--locale=C", "-N")
        self._run(require_program("initdb"), "-U", self.user, "-D", "data", *options)

    def build_command(self):
        address = ("-h", "127.0.0.1", "-p", str(self.port), "-k", self.directory)
        return [require_program("postgres"), "-D", "data", *address, *self.settings]

    def connect(self, name):
        return psycopg.connect(self.format_url(), dbname=name or "postgres", autocommit=True)

    def list_databases(self):
        query = "SELECT datname FROM pg_database WHERE datname !~ '^(postgres|template.)$'"
        return {row[0] for row in self.query(None, query)}

    def reset(self):
        for name in self.list_databases():
            self.query(None, f'DROP DATABASE "{name}" WITH (FORCE)')
        self.query(None, "CREATE DATABASE shop")
        self.query("shop", "CREATE TABLE items (id serial PRIMARY KEY)")
        self.query("shop", "INSERT INTO items SELECT FROM generate_series(1, 3)")


class MysqlServer(DatabaseServer):
    scheme, user, stop_signal = "mysql", "root", signal.SIGTERM

    def initialize(self):
        self._program = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._program:
            skip_or_fail("needs mariadbd on PATH")
        (self.directory / "init.sql").write_text(
            f"ALTER USER root@localhost IDENTIFIED BY '{PASSWORD}';\n"
        )
        options = ("--skip-test-db", "--auth-root-authentication-method=normal")
        self._run(require_program("mariadb-install-db"), *self._list_options(), *options)

    def build_command(self):
        address = (f"--port={self.port}", "--bind-address=127.0.0.1")
        files = (f"--socket={self.directory}/socket", f"--init-file={self.directory}/init.sql")
        return [self._program, *self._list_options(), *address, *files]

    def connect(self, name, user="root"):
        return pymysql.connect(
            host="127.0.0.1",
            port=self.port,
            user=user,
            password=PASSWORD,
            database=name,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
        )

    def list_databases(self):
        names = {row[0] for row in self.query(None, "SHOW DATABASES")}
        return names - {"mysql", "sys", "information_schema", "performance_schema"}

    def reset(self):
        for name in self.list_databases():
            self.query(None, f"DROP DATABASE `{name}`")
        self.query(None, "CREATE DATABASE shop")
        self.query("shop", "CREATE TABLE items (id int AUTO_INCREMENT PRIMARY KEY)")
        self.query("shop", "INSERT INTO items VALUES (), (), ()")

    def _list_options(self):
        return ["--no-defaults", f"--datadir={self.directory}/data", "--innodb-log-file-size=8M"]
