"""Creating and dropping copies on real servers."""

import os
import sqlite3
import threading
from contextlib import closing, nullcontext

import pytest

from tests.databases.servers import PASSWORD
from worktree_tools.databases import copies
from worktree_tools.databases.client import DatabaseError
from worktree_tools.databases.detection import Engine, find_references
from worktree_tools.databases.sqlite import copy_sqlite_file


@pytest.fixture
def describe_copy(tmp_path):
    def build_record(url, name="copy"):
        (reference,) = find_references({"URL": url})
        return copies.DatabaseCopy(name, reference.name, reference.server, "id", "task", tmp_path)

    return build_record


@pytest.mark.parametrize("is_in_use", [False, True])
def test_postgres_copy_has_every_kind_of_object(postgres, describe_copy, is_in_use):
    postgres.query(
        "shop",
        """CREATE EXTENSION citext; CREATE SCHEMA "My Schema";
        CREATE TABLE "My Schema".tags (name citext UNIQUE, item int REFERENCES items);
        INSERT INTO "My Schema".tags VALUES ('É', 1);
        ALTER DATABASE shop SET search_path = "My Schema", public""",
    )
    with closing(postgres.connect("shop")) if is_in_use else nullcontext() as session:
        copies.create_copy(describe_copy(postgres.format_url()))
        assert not is_in_use or session.execute("SELECT 1").fetchone() == (1,)
    assert postgres.query("copy", "SELECT name, item FROM tags") == [("É", 1)]
    assert postgres.query("copy", "INSERT INTO items DEFAULT VALUES RETURNING id") == [(4,)]
    with pytest.raises(Exception, match="foreign key"):
        postgres.query("copy", "INSERT INTO tags VALUES ('a', 9)")
    assert (postgres.count_items(), postgres.list_databases()) == (3, {"shop", "copy"})


def test_postgres_account_needs_createdb_but_not_ownership(postgres, describe_copy):
    postgres.query(
        "shop", f"CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data"
    )
    copy = describe_copy(postgres.format_url(user="reader"))
    with pytest.raises(DatabaseError, match="permission denied to create database"):
        copies.create_copy(copy)
    postgres.query(None, "ALTER ROLE reader CREATEDB")
    copies.create_copy(copy)
    assert postgres.count_items("copy") == 3


def test_postgres_copy_without_pg_dump_works_only_while_idle(postgres, describe_copy, monkeypatch):
    monkeypatch.setenv("PATH", "/nonexistent")
    copy = describe_copy(postgres.format_url())
    with closing(postgres.connect("shop")), pytest.raises(DatabaseError, match="not on PATH"):
        copies.create_copy(copy)
    assert postgres.list_databases() == {"shop"}
    copies.create_copy(copy)
    assert postgres.count_items("copy") == 3


def test_mysql_copy_has_every_kind_of_object_and_value(mysql, describe_copy):
    mysql.query(
        "shop",
        r"""CREATE TABLE `a``%b` (id int AUTO_INCREMENT PRIMARY KEY, item int, t text, b blob,
            l varchar(9) CHARSET latin1, f float, d decimal(30, 9), bits bit(9), j json, g point,
            e enum('x', 'y'), at timestamp(6) NULL, twice int AS (item * 2) STORED,
            FOREIGN KEY (item) REFERENCES items (id));
        SET sql_mode = 'NO_AUTO_VALUE_ON_ZERO';
        INSERT INTO `a``%b` (id, item, t, b, l, f, d, bits, j, g, e, at) VALUES (0, 1,
            '😀\'\\\0\n%s', x'00ff27', 'é', 1.2345678, 123456789012345.123456789, 257, '{"a": [1]}',
            POINT(1, 2), 'y', '2020-01-02 03:04:05.678');
        INSERT INTO `a``%b` (t) VALUES ('NULL');
        CREATE TABLE log (id int);
        CREATE FUNCTION add_one(n int) RETURNS int DETERMINISTIC RETURN n + 1;
        CREATE VIEW z AS SELECT add_one(id) AS id FROM items; CREATE VIEW a AS SELECT id FROM z;
        CREATE TRIGGER logs AFTER INSERT ON items FOR EACH ROW
            BEGIN INSERT INTO shop.log VALUES (NEW.id); END""",
    )
    with closing(mysql.connect("shop")) as session:
        session.query("BEGIN")
        session.query("DELETE FROM items WHERE id = 3")
        copies.create_copy(describe_copy(mysql.format_url()))
        session.rollback()
    query = "SELECT *, f + 0e0 FROM `a``%b`"
    assert mysql.query("copy", query) == mysql.query("shop", query)
    mysql.query("copy", "INSERT INTO items VALUES ()")
    assert mysql.query("copy", "SELECT max(id) FROM a") == [(5,)]
    assert [mysql.query(name, "SELECT * FROM log") for name in ("copy", "shop")] == [[(4,)], []]
    with pytest.raises(Exception, match="foreign key"):
        mysql.query("copy", "DELETE FROM items")


def test_copy_is_created_once_and_never_dropped_while_in_use(server, describe_copy, tmp_path):
    copy = describe_copy(server.format_url(), "it's a copy; 100%")
    copies.create_copy(copy)
    server.query(copy.name, "DELETE FROM items")
    copies.create_copy(copy)
    assert server.count_items(copy.name) == 0
    (record,) = copies.load_copies(tmp_path)
    assert PASSWORD not in record.record_path.read_text()
    with closing(server.connect(copy.name)), pytest.raises(DatabaseError, match="other users"):
        copies.drop_copy(record, [copy.server])
    copies.drop_copy(record, [copy.server])
    assert (server.list_databases(), copies.load_copies(tmp_path)) == ({"shop"}, [])


def test_database_without_marker_is_never_dropped(server, describe_copy):
    copy = describe_copy(server.format_url(), "replaced")
    copies.create_copy(copy)
    server.query(None, "DROP DATABASE replaced")
    server.query(None, "CREATE DATABASE replaced")
    copies.drop_copy(copy, [copy.server])
    assert server.list_databases() == {"shop", "replaced"}


def test_database_above_size_limit_is_not_copied(server, describe_copy, monkeypatch):
    monkeypatch.setattr(copies, "MAX_COPY_BYTES", 1000)
    with pytest.raises(DatabaseError, match=r"the limit is 1\.0 kB"):
        copies.create_copy(describe_copy(server.format_url()))
    assert server.list_databases() == {"shop"}


def test_unknown_engine_is_identified_by_its_greeting(server, describe_copy):
    account = describe_copy(server.format_url()).server
    assert copies.resolve_engine(account._replace(engine=Engine.UNKNOWN)) == account


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
def test_sqlite_copy_is_consistent_during_writes(tmp_path, journal_mode):
    source, destination = tmp_path / "a b?.db", tmp_path / "copy/app.db"
    is_finished = threading.Event()
    writer = sqlite3.connect(source, autocommit=True, check_same_thread=False, timeout=60)
    writer.executescript(
        f"PRAGMA journal_mode = {journal_mode}; PRAGMA synchronous = OFF;"
        "CREATE TABLE debits (n); CREATE TABLE credits (n); INSERT INTO debits VALUES (0)"
    )

    def write_transactions():
        while not is_finished.wait(0.002):
            writer.executescript(
                "BEGIN; INSERT INTO debits VALUES (randomblob(9000));"
                "INSERT INTO credits VALUES (1); COMMIT"
            )

    thread = threading.Thread(target=write_transactions)
    thread.start()
    try:
        for _ in range(10):
            copy_sqlite_file(source, destination)
            assert os.listdir(destination.parent) == ["app.db"]
            with closing(sqlite3.connect(destination)) as copy:
                query = "SELECT (SELECT count(*) FROM debits) - (SELECT count(*) FROM credits)"
                assert copy.execute(query).fetchone() == (1,)
                assert copy.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    finally:
        is_finished.set()
        thread.join()
        writer.close()
