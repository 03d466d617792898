import os
import threading

from tests.filetree.tree_generators import generate_packages
from worktree_tools.filetree.scan import measure_tree


def test_pool_does_not_fork_while_another_thread_runs(tmp_path, monkeypatch):
    generate_packages(tmp_path / "tree", 60, 30)
    monkeypatch.delattr(os, "fork")
    sizes = []
    thread = threading.Thread(target=lambda: sizes.append(measure_tree(tmp_path / "tree")))
    thread.start()
    thread.join()
    assert [size.entry_count for size in sizes] == [5 + 60 * 31]
