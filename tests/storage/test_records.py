import json
from typing import NamedTuple

import pytest

from worktree_tools.errors import WttError
from worktree_tools.storage.records import (
    INTEGER,
    STRING,
    RecordFormat,
    define_record,
    load_record,
    save_record,
)


class Counter(NamedTuple):
    failure_count: int
    target_commit: str = "none"


COUNTER_FORMAT = RecordFormat(
    define_record(Counter, target_commit=("commit", STRING), failure_count=("count", INTEGER)), 2
)


def test_saved_keys_are_independent_of_field_names(tmp_path):
    save_record(COUNTER_FORMAT, tmp_path / "record", Counter(3, "abc"))
    document = json.loads((tmp_path / "record").read_text())
    assert document == {"format": 2, "commit": "abc", "count": 3}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('["abc", 3]', Counter(3, "abc")),
        ('{"format": 2, "count": 3, "unknown": 1}', Counter(3)),
        ('{"format": 2, "commit": "abc"}', None),
        ('{"format": "2", "count": 3}', None),
        ('{"count": "3"}', None),
        ('{"count": 3', None),
        ("null", None),
    ],
)
def test_load_decodes_format_1_arrays_and_rejects_damaged_files(tmp_path, text, expected):
    (tmp_path / "record").write_text(text)
    assert load_record(COUNTER_FORMAT, tmp_path / "record") == expected


def test_load_raises_for_later_format_version(tmp_path):
    (tmp_path / "record").write_text('{"format": 3, "count": 1}')
    with pytest.raises(WttError, match="newer worktree-tools"):
        load_record(COUNTER_FORMAT, tmp_path / "record")
