import time

import pytest

from tests.filetree.tree_generators import generate_packages
from worktree_tools.filetree import platform


@pytest.fixture
def source(tmp_path):
    generate_packages(tmp_path / "source", 12, 8)
    time.sleep(0.02)
    return tmp_path / "source"


@pytest.fixture
def destination(tmp_path):
    return tmp_path / "destination"


@pytest.fixture(params=["native", "macos"])
def any_platform(request, monkeypatch):
    monkeypatch.setattr(platform, "IS_LINUX", platform.IS_LINUX and request.param == "native")
