import random

import pytest

from worktree_tools.databases.copies import build_copy_name, get_source_name
from worktree_tools.databases.detection import Engine, find_references, mask_password

POSTGRES, MYSQL = Engine.POSTGRES, Engine.MYSQL


@pytest.mark.parametrize(
    ("template", "expected_server"),
    [
        ("postgres://localhost/{}", (POSTGRES, "localhost", 0, "", "")),
        ("postgresql+psycopg://u:p%40%2F@[::1]:6/{}?schema=shop", (POSTGRES, "::1", 6, "u", "p@/")),
        ("postgresql://shop:a@b/c#d@localhost/{}", (POSTGRES, "localhost", 0, "shop", "a@b/c#d")),
        ("postgresql://u:a?b@localhost/{}", (POSTGRES, "localhost", 0, "u", "a?b")),
        ("postgresql://localhost:6/{}?user=a@b", (POSTGRES, "localhost", 6, "a@b", "")),
        ("postgresql:///{}?host=/run/pg&port=6", (POSTGRES, "/run/pg", 6, "", "")),
        ("postgresql://%2Frun%2Fpg/{}", (POSTGRES, "/run/pg", 0, "", "")),
        ("postgresql://localhost/?dbname={}", (POSTGRES, "localhost", 0, "", "")),
        ("jdbc:postgresql://localhost/{}?user=u&password=p", (POSTGRES, "localhost", 0, "u", "p")),
        ("host=localhost dbname={} password='a b'", (POSTGRES, "localhost", 0, "", "a b")),
        ("mysql2://root:@127.0.0.1:6/{}?charset=utf8", (MYSQL, "127.0.0.1", 6, "root", "")),
        ("mysql+pymysql://u@localhost/{}?unix_socket=/s", (MYSQL, "/s", 0, "u", "")),
        ("u:p@tcp(localhost:6)/{}?parseTime=true", (MYSQL, "localhost", 6, "u", "p")),
        ("mysql:host=localhost;dbname={}", (MYSQL, "localhost", 0, "", "")),
        ("Host=h;Database={};Username=u", (Engine.UNKNOWN, "h", 0, "u", "")),
        ("mongodb://localhost/{}", (Engine.UNSUPPORTED, "localhost", 0, "", "")),
    ],
)
def test_connection_string_is_parsed_and_only_its_name_changes(template, expected_server):
    (reference,) = find_references({"URL": template.format("shop")})
    assert (reference.name, reference.server[:5]) == ("shop", expected_server)
    assert reference.format_value("copy") == template.format("copy")
    if password := reference.server.password:
        assert f":{password}@" not in mask_password(template.format("shop"))


@pytest.mark.parametrize(
    ("assignments", "expected_server"),
    [
        ("PGDATABASE=shop PGHOST=/s PGUSER=u PGPASSWORD=p", (POSTGRES, "/s", 0, "u", "p")),
        ("POSTGRES_DB=shop POSTGRES_SERVER=h POSTGRES_PORT=6", (POSTGRES, "h", 6, "postgres", "")),
        ("POSTGRES_DB=shop URL=postgres://u@h:6/shop", (POSTGRES, "h", 6, "u", "")),
        ("MYSQL_DATABASE=shop MYSQL_USER=u MYSQL_PASSWORD=p", (MYSQL, "", 0, "u", "p")),
        ("DB_DATABASE=shop DB_CONNECTION=pgsql DB_USERNAME=u", (POSTGRES, "", 0, "u", "")),
        ("DB_DATABASE=shop DB_CONNECTION=mariadb DB_HOST=h DB_SOCKET=/s", (MYSQL, "/s", 0, "", "")),
        ("APP_DB_NAME=shop APP_DB_HOST=h", (Engine.UNKNOWN, "h", 0, "", "")),
        ("SQL_DATABASE=shop SQL_ENGINE=django.db.backends.mysql", (MYSQL, "", 0, "", "")),
        ("database_name=shop database_hostname=h", (Engine.UNKNOWN, "h", 0, "", "")),
        ("APP__DB__NAME=shop APP__DB__PORT=6", (Engine.UNKNOWN, "", 6, "", "")),
        ("DBNAME=shop DBHOST=h", (Engine.UNKNOWN, "h", 0, "", "")),
        ("DB_NAME=shop", (Engine.UNKNOWN, "", 0, "", "")),
        ("DB_NAME=shop URI=mongodb+srv://h/", (Engine.UNSUPPORTED, "h", 0, "", "")),
        ("POSTGRES_DB_TEST=shop POSTGRES_PORT=6", (POSTGRES, "", 6, "", "")),
        ("TYPEORM_DATABASE=shop TYPEORM_CONNECTION=mysql", (MYSQL, "", 0, "", "")),
        ("TEST_DB_NAME=shop DB_PORT=6", (Engine.UNKNOWN, "", 6, "", "")),
    ],
)
def test_separate_variables_are_combined(assignments, expected_server):
    variables = dict(word.split("=") for word in assignments.split())
    references = {reference.variable: reference for reference in find_references(variables)}
    reference = references[next(iter(variables))]
    assert (reference.name, reference.server[:5]) == ("shop", expected_server)


@pytest.mark.parametrize(
    ("value", "expected_path"),
    [
        ("file:./dev.db?connection_limit=1", "./dev.db"),
        ("sqlite:///data/app", "data/app"),
        ("sqlite+aiosqlite:////srv/app.db", "/srv/app.db"),
        ("sqlite3:db/development.sqlite3", "db/development.sqlite3"),
        ("data/app.sqlite", "data/app.sqlite"),
    ],
)
def test_sqlite_path_is_extracted(value, expected_path):
    (reference,) = find_references({"DATABASE_URL": value})
    assert (reference.server.engine, reference.name) == (Engine.SQLITE, expected_path)


@pytest.mark.parametrize(
    "template", ["libsql://{}", "mongodb+srv://u:p@{}/?w=1", "prisma://{}/?key=k", "mysql://{}:6"]
)
def test_host_is_the_name_of_a_remote_database_that_has_no_other(template):
    (reference,) = find_references({"URL": template.format("db.example.invalid")})
    assert reference.server.engine is not Engine.SERVICE
    assert reference.format_value("copy") == template.format("copy")


def test_unrelated_variables_name_no_database():
    variables = {
        "APP_NAME": "shop",
        "APP_HOST": "localhost",
        "POSTGRES_CONTAINER_NAME": "shop",
        "USE_POSTGRES_DB": "true",
        "REDIS_DB": "0",
        "NOTION_DATABASE_NAME": "shop",
        "API_URL": "https://localhost/postgres",
        "KEY_FILE": "file:///etc/key.pem",
        "CACHE": "sqlite:///:memory:",
        "OPTIONS": "--database=shop",
    }
    assert find_references(variables) == []


@pytest.mark.parametrize(
    ("variables", "is_local"),
    [
        ({"URL": "postgres://127.0.0.2/shop"}, True),
        ({"URL": "postgres:///shop"}, True),
        ({"URL": "postgres:///shop", "PGHOST": "db.example.invalid"}, False),
        ({"URL": "postgres:///shop?service=production"}, False),
        ({"URL": "postgres://localhost/shop?host=db.example.invalid"}, False),
        ({"URL": "postgres://localhost/shop", "PGHOSTADDR": "192.0.2.1"}, False),
        ({"URL": "postgres://localhost:1,db.example.invalid:2/shop"}, False),
        ({"URL": "postgres://localhost.example.invalid/shop"}, False),
    ],
)
def test_server_is_local_only_if_every_address_is(variables, is_local):
    (reference,) = find_references(variables)
    assert reference.server.is_local is is_local


def test_copy_names_are_distinct_within_63_bytes_after_a_test_runner_adds_affixes(tmp_path):
    generator, names = random.Random(0), set()
    for index in range(500):
        source_name = "".join(generator.choices("a_é-", k=generator.randint(1, 31)))
        name = build_copy_name(source_name, "long-slug-" * generator.randint(1, 4), str(index))
        assert len(f"test_{name}_gw1".encode()) <= 63
        if len(source_name.encode()) <= 40:
            assert get_source_name(tmp_path, name) == source_name
        names.add(name)
    assert len(names) == 500
