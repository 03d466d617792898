import pytest

from tests.parallel.scenarios import NUMBERED_LINES


@pytest.fixture
def repo(repo):
    """A repository whose file `f` has the lines 1 to 20."""
    repo.commit({"f": NUMBERED_LINES})
    return repo
