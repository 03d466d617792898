import pytest

from tests.databases.servers import MysqlServer, PostgresServer


@pytest.fixture(scope="session")
def running_postgres():
    with PostgresServer().keep_running() as server:
        yield server


@pytest.fixture(scope="session")
def running_mysql():
    with MysqlServer().keep_running() as server:
        yield server


@pytest.fixture
def postgres(running_postgres):
    """A server whose only database, `shop`, has three rows in the table `items`."""
    running_postgres.reset()
    return running_postgres


@pytest.fixture
def mysql(running_mysql):
    """As `postgres`."""
    running_mysql.reset()
    return running_mysql


@pytest.fixture(params=["postgres", "mysql"])
def server(request):
    return request.getfixturevalue(request.param)
