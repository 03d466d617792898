"""Recognizes the databases that environment variables name. Nothing here contacts a server."""

import re
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple
lazy import ipaddress
lazy from urllib.parse import quote, unquote


class Engine(StrEnum):
    POSTGRES = "PostgreSQL"
    MYSQL = "MySQL"  # Also MariaDB.
    UNKNOWN = "SQL"  # The variables do not say which of the two it is.
    SQLITE = "SQLite"
    UNSUPPORTED = "unsupported"  # It has named databases, but we cannot copy them.
    SERVICE = "service"  # A cache or a broker. It has no name that we could change.


_ENGINE_PATTERNS = frozendict(
    {
        Engine.POSTGRES: r"postgres\w*|postgis|pg|pgsql|psql|pgx|ecto|timescale\w*",
        Engine.MYSQL: r"mysql\w*|mariadb|trilogy",
        Engine.SQLITE: r"sqlite3?|spatialite",
        Engine.UNSUPPORTED: r"mongo\w*|mssql|sql(srv|server)|clickhouse|cockroach\w*|libsql|prisma",
        Engine.SERVICE: r"redis\w*|valkeys?|(py)?amqps?|kafka|nats|mqtts?|memcached?",
    }
)
DEFAULT_PORTS = frozendict({Engine.POSTGRES: 5432, Engine.MYSQL: 3306})

# Users do not always escape a password, so it extends to the last `@` before the host.
_URL_PATTERN = r"""(?sx)
    (?P<scheme>[\w+.:-]+)://
    (?: (?P<user>[^:/?\#]*?) (?: : (?!\d+/[^@]*\?) (?P<password>[^?]*|.*?) )? @ )?
    (?P<host>[^/?\#@;]*) (?: / (?P<name>[^?\#@;]*) )? (?: [?;] (?P<query>.*) )?
"""
_GO_MYSQL_PATTERN = (
    r"(?:mysql://)?(?P<user>[^:@]*)(?::(?P<password>.*))?@(?:tcp|unix)\((?P<host>[^)]*)\)"
    r"/(?P<name>[^?]+)(?:\?.*)?"
)
_KEYWORD_PATTERN = r"(?i)\b(user id|\w+) *= *(?:'([^']*)'|([^;\s]*))"
_NAME_VARIABLE_PATTERN = r"(PG)DATABASE|(\w+?_)(?:DB_?NAME|DATABASE_NAME|DATABASE|DB|NAME)"
_SQLITE_PATH_PATTERN = r"(?i)[^:?\n]+\.(?:db|db3|sqlite|sqlite3)"
_CONNECTION_OPTIONS = ("sslmode", "sslrootcert", "sslcert", "sslkey", "passfile")


class Server(NamedTuple):
    """The address of a server, and one account on it."""

    engine: Engine
    host: str = ""  # A host name or a socket path. If empty, it is the default socket.
    port: int = 0  # 0 means the engine's default.
    user: str = ""
    password: str = ""
    options: tuple[tuple[str, str], ...] = ()  # Further libpq parameters.

    def __repr__(self) -> str:
        return f"Server({self.engine}, {self.address})"  # A traceback must not show the password.

    @property
    def address(self) -> str:
        host = self.host or "localhost"
        return f"{host}:{self.effective_port}" if self.effective_port else host

    @property
    def effective_port(self) -> int:
        return self.port or DEFAULT_PORTS.get(self.engine, 0)

    @property
    def is_local(self) -> bool:
        return all(map(_is_local_host, self.host.split(",")))


class DatabaseReference(NamedTuple):
    """One variable that names a database."""

    variable: str
    server: Server
    name: str  # For SQLite, the path of the file.
    prefix: str = ""  # The value is `prefix`, the name, and `suffix`.
    suffix: str = ""
    is_url_encoded: bool = False
    administrator: Server | None = None  # The root account, if the variables have its password.

    def __repr__(self) -> str:
        return f"DatabaseReference({self.variable}, {self.server!r}, {self.name})"

    @property
    def accounts(self) -> list[Server]:
        return [self.server, self.administrator] if self.administrator else [self.server]

    def format_value(self, name: str) -> str:
        """Return the variable's value with `name` in place of the database's name."""
        text = quote(name, errors="surrogateescape") if self.is_url_encoded else name
        return self.prefix + text + self.suffix


def find_references(
    variables: Mapping[str, str], defaults: Mapping[str, str] = frozendict()
) -> list[DatabaseReference]:
    """Return the databases that `variables` name.

    `defaults` supplies related variables that `variables` lacks, such as `DB_HOST`.
    """
    scope = {**defaults, **variables}
    urls = [url for key, value in scope.items() if (url := _parse_url(key, value, scope))]
    references = [url for url in urls if url.variable in variables]
    scope = {_normalize_variable(key): value for key, value in scope.items()}
    for key in sorted(variables.keys() - {url.variable for url in urls}):
        if reference := _parse_name_variable(_normalize_variable(key), variables[key], scope, urls):
            references.append(reference._replace(variable=key))
    return [_add_administrator(reference, scope) for reference in references]


def may_name_database(text: str) -> bool:
    """Return False if an env file with `text` need not be parsed."""
    words = r"\$|db(\b|_|name)|\.db|database|sql|@tcp|@unix"
    return bool(re.search("|".join([words, *_ENGINE_PATTERNS.values()]), text.lower()))


def mask_password(value: str) -> str:
    """Return `value` with asterisks for the password, if it is a connection string."""
    value = re.sub(r"(?i)\b(password|pwd)=[^;&\s]+", r"\1=***", value)
    match = re.fullmatch(_GO_MYSQL_PATTERN, value) or re.fullmatch(_URL_PATTERN, value)
    if match and match["password"]:
        return f"{value[: match.start('password')]}***{value[match.end('password') :]}"
    return value


def _normalize_variable(variable: str) -> str:
    """Convert spellings such as `db__name`, `DBNAME` and `DB_NAME_TEST` to the usual one."""
    variable = re.sub(r"^DB(?=[A-Z])", "DB_", variable.upper().replace("__", "_"))
    return f"TEST_{variable.removesuffix('_TEST')}" if variable.endswith("_TEST") else variable


def _identify_engine(text: str) -> Engine | None:
    """Return the engine of the first known word in a scheme, a driver's name or a prefix."""
    for word in re.split(r"[^a-z0-9]+", text.lower()):
        for engine, pattern in _ENGINE_PATTERNS.items():
            if re.fullmatch(pattern, word):
                return engine
    return None


def _is_local_host(host: str) -> bool:
    host = host.lower().removesuffix(".")
    if host in ("", "localhost") or host.startswith("/") or host.endswith(".localhost"):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def _parse_port(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,5}", text) and int(text) < 65536 else 0


def _split_address(address: str) -> tuple[str, str]:
    """Return the host and the port. Several hosts stay separated by commas."""
    parts = [re.fullmatch(r"(?s)\[?(.*?)\]?(?::(\d*))?", part) for part in address.split(",")]
    matches = [match for match in parts if match]
    return ",".join(match[1] for match in matches), matches[0][2] or ""


def _build_server(engine: Engine, fields: Mapping[str, str], scope: Mapping[str, str]) -> Server:
    """Combine connection parameters. For PostgreSQL, libpq's variables are the defaults."""

    def get_field(*names: str, libpq_variable: str) -> str:
        default = scope.get(libpq_variable, "") if engine is Engine.POSTGRES else ""
        return next((fields[name] for name in names if fields.get(name)), default)

    socket_names = ("unix_socket", "socket", "socketpath")
    host = (
        get_field("hostaddr", libpq_variable="PGHOSTADDR")
        or get_field(*socket_names, "host", "server", libpq_variable="PGHOST")
        # A service file may name any host, so the server does not count as local.
        or get_field("service", libpq_variable="PGSERVICE")
    )
    return Server(
        engine,
        host,
        _parse_port(get_field("port", libpq_variable="PGPORT")),
        get_field("user", "username", "user id", "uid", libpq_variable="PGUSER"),
        get_field("password", "pass", "pwd", libpq_variable="PGPASSWORD"),
        tuple((name, fields[name]) for name in _CONNECTION_OPTIONS if name in fields),
    )


def _parse_url(variable: str, value: str, scope: Mapping[str, str]) -> DatabaseReference | None:
    """Parse a URL, a connection string or the path of a SQLite file."""
    if value.startswith(("sqlite", "jdbc:sqlite", "spatialite", "file:")):
        return _parse_sqlite_url(variable, value)
    if "@" in value and "(" in value and (match := re.fullmatch(_GO_MYSQL_PATTERN, value)):
        host, port = _split_address(match["host"])
        server = _build_server(Engine.MYSQL, match.groupdict("") | {"host": host, "port": port}, {})
        return _build_reference(variable, server, value, match.span("name"))
    if "://" in value:
        return _parse_server_url(variable, value, scope)
    if "dbname" in value or "database=" in value.lower():
        return _parse_keyword_string(variable, value, scope)
    if re.search("DB|DATA|SQL", variable.upper()) and re.fullmatch(_SQLITE_PATH_PATTERN, value):
        return DatabaseReference(variable, Server(Engine.SQLITE), value)
    return None


def _build_reference(
    variable: str, server: Server, value: str, span: tuple[int, int], *, is_url: bool = False
) -> DatabaseReference:
    name = value[span[0] : span[1]]
    name = unquote(name) if is_url else name
    return DatabaseReference(variable, server, name, value[: span[0]], value[span[1] :], is_url)


def _parse_server_url(
    variable: str, value: str, scope: Mapping[str, str]
) -> DatabaseReference | None:
    match = re.fullmatch(_URL_PATTERN, value)
    if not match or not (engine := _identify_engine(match["scheme"])):
        return None
    host, port = _split_address(match["host"])
    fields = {"host": host, "port": port, "user": match["user"], "password": match["password"]}
    span = match.span("name")
    for parameter in re.finditer(r"([^&;=]+)=([^&;#]*)", match["query"] or ""):
        fields[parameter[1].lower()] = parameter[2]
        if parameter[1].lower() in ("dbname", "database", "databasename"):
            offset = match.start("query")
            span = (offset + parameter.start(2), offset + parameter.end(2))
    server = _build_server(engine, {k: unquote(v) for k, v in fields.items() if v}, scope)
    if engine is Engine.SERVICE:
        return DatabaseReference(variable, server, "")
    if span[0] < span[1]:
        return _build_reference(variable, server, value, span, is_url=True)
    # Without a name, libpq connects to the database that has the user's name.
    if engine is Engine.POSTGRES and (name := scope.get("PGDATABASE") or server.user):
        prefix, suffix = value[: match.end("host")], value[max(match.end("host"), span[1]) :]
        return DatabaseReference(variable, server, name, f"{prefix}/", suffix, is_url_encoded=True)
    if server.is_local:
        return DatabaseReference(variable, server._replace(engine=Engine.SERVICE), "")
    # The host selects the database, so that is the name which a check must not get.
    start = match.start("host")
    end = start + len(re.sub(r":\d*$", "", match["host"]))
    return _build_reference(variable, server, value, (start, end))


def _parse_sqlite_url(variable: str, value: str) -> DatabaseReference | None:
    # In SQLAlchemy and Django three slashes precede a relative path. Elsewhere `file:` is a URI.
    pattern = r"(?:(?:jdbc:)?(?:sqlite|spatialite)[\w+]*:(?:///?)?(?:file:)?|file:(?://)?)([^?]+).*"
    match = re.fullmatch(pattern, value)
    if not match or ":memory:" in value:
        return None
    has_suffix = re.fullmatch(_SQLITE_PATH_PATTERN, match[1])
    if value.startswith("file:") and not has_suffix and not re.search("DB|DATABASE", variable):
        return None
    return _build_reference(variable, Server(Engine.SQLITE), value, match.span(1))


def _parse_keyword_string(
    variable: str, value: str, scope: Mapping[str, str]
) -> DatabaseReference | None:
    """Parse the `key=value` strings of libpq, PDO and ADO.NET."""
    matches = {match[1].lower(): match for match in re.finditer(_KEYWORD_PATTERN, value)}
    fields = {key: match[2] or match[3] or "" for key, match in matches.items()}
    name_match = matches.get("dbname") or matches.get("database")
    if not name_match or not (name_match[2] or name_match[3]):
        return None
    if ";" not in value and "dbname" not in fields:  # Such as the option `--database=x`.
        return None
    driver = re.match(r"\w*(?=:)|", value)
    engine = _identify_engine(driver[0] if driver else "")
    engine = engine or (Engine.UNKNOWN if ";" in value else Engine.POSTGRES)
    span = name_match.span(2 if name_match[2] else 3)
    return _build_reference(variable, _build_server(engine, fields, scope), value, span)


def _parse_name_variable(
    variable: str, name: str, scope: Mapping[str, str], urls: list[DatabaseReference]
) -> DatabaseReference | None:
    """Parse a variable such as `DB_DATABASE`, together with those that have the same prefix."""
    match = re.fullmatch(_NAME_VARIABLE_PATTERN, variable)
    if not match or re.fullmatch(r"(?i)\d*|true|false|yes|no|on|off|null|:memory:", name):
        return None
    prefix = match[1] or match[2]
    if variable.endswith(("DB_NAME", "DATABASE_NAME")) and not _identify_engine(prefix):
        prefix = variable.removesuffix("NAME")
    fields = dict(_iterate_fields(prefix, scope))
    if "TEST_" in prefix:  # `TEST_DB_NAME` is on the server of `DB_NAME`.
        fields = dict(_iterate_fields(prefix.replace("TEST_", ""), scope)) | fields
    drivers = (fields.get(key, "") for key in ("connection", "engine", "driver", "dialect", "type"))
    engine = _identify_engine(" ".join([*drivers, prefix]))
    is_database_prefix = re.search(r"(?:^|_)(?:DB|DATABASES?|SQL)_(?:TEST_)?$", prefix)
    # `POSTGRES_CONTAINER_NAME` and `APP_NAME` are no databases.
    is_engine_prefix = _identify_engine(prefix.removesuffix("TEST_").rstrip("_").split("_")[-1])
    is_name_suffix = variable == f"{prefix}NAME"
    is_database = is_database_prefix or is_engine_prefix or (engine and not is_name_suffix)
    if not is_database or engine is Engine.SERVICE:
        return None
    if engine is Engine.SQLITE:
        return DatabaseReference(variable, Server(engine), name)
    # The address is often only in a URL, which has the same name or none.
    if not fields.keys() & {"host", "server", "port", "socket"}:
        for url in sorted(urls, key=lambda url: url.name != name):
            if url.name in (name, url.server.host) and engine in (None, url.server.engine):
                return DatabaseReference(variable, url.server, name)
    # Without an account, a variable such as `NOTION_DATABASE_NAME` belongs to another service.
    has_account = fields.keys() & {"host", "port", "user", "username", "password"}
    if not (engine or has_account or re.fullmatch("(TEST_)?(DB|DATABASE)_", prefix)):
        return None
    server = _build_server(engine or Engine.UNKNOWN, fields, scope)
    if not server.user and variable == "POSTGRES_DB":  # The default of the Docker image.
        server = server._replace(user="postgres")
    return DatabaseReference(variable, server, name)


def _iterate_fields(prefix: str, scope: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key, value in scope.items():
        if key.startswith(prefix) and value:
            field = key.removeprefix(prefix).removeprefix("DB_").lower()
            yield ("host" if field == "hostname" else field), value


def _add_administrator(reference: DatabaseReference, scope: Mapping[str, str]) -> DatabaseReference:
    """The account that the MySQL and MariaDB images create can use only its own database."""
    names = ("MYSQL_ROOT_PASSWORD", "MARIADB_ROOT_PASSWORD", "DB_ROOT_PASSWORD")
    password = next((scope[name] for name in names if scope.get(name)), None)
    if password is None or reference.server.engine not in (Engine.MYSQL, Engine.UNKNOWN):
        return reference
    root = reference.server._replace(user="root", password=password)
    return reference._replace(administrator=root)
