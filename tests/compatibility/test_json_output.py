"""Version 1 of the JSON output, against objects recorded from release 0.1.0."""

import json
from pathlib import Path

from tests.compatibility.json_scenario import collect_json_outputs
from tests.support import BIN_DIRECTORY

GOLDEN_OUTPUTS = json.loads(Path(__file__).with_name("json_v1.json").read_text())

# Wording, times and generated values. Only the type is part of the format.
VARIABLE_KEYS = {
    *("message", "remedy", "detail", "script", "command", "time", "expires", "active", "size"),
    *("id", "session", "port", "WTT_PORT"),
}
VARIABLE_LOCATIONS = {
    "doctor.checks[].status",
    "trash.entries[].files",
    "trash emptied.emptied[].files",
}
# Lists that later releases extend, and the key by which an item is matched.
EXTENSIBLE_LISTS = {"install.hooks": None, "doctor.checks": "topic", "restore.placed": "path"}


def find_differences(expected, actual, location):
    """Yield each place where `actual` lacks or changes something in `expected`."""
    key = location.rpartition(".")[2]
    if type(expected) is not type(actual):
        yield f"{location}: expected {expected!r}, found {actual!r}"
    elif isinstance(expected, dict):
        for name, value in expected.items():
            yield from find_differences(value, actual.get(name, ...), f"{location}.{name}")
    elif location in EXTENSIBLE_LISTS:
        id_key = EXTENSIBLE_LISTS[location]
        for item in expected:
            matches = [x for x in actual if (x[id_key] == item[id_key] if id_key else x == item)]
            yield from find_differences(item, next(iter(matches), ...), f"{location}[]")
    elif isinstance(expected, list) and len(expected) == len(actual):
        for expected_item, actual_item in zip(expected, actual, strict=True):
            yield from find_differences(expected_item, actual_item, f"{location}[]")
    elif expected != actual and key not in VARIABLE_KEYS and location not in VARIABLE_LOCATIONS:
        yield f"{location}: expected {expected!r}, found {actual!r}"


def test_every_json_object_keeps_released_keys_and_values(repo):
    outputs = collect_json_outputs(repo, BIN_DIRECTORY / "wtt")
    assert outputs.keys() == GOLDEN_OUTPUTS.keys()
    differences = [
        difference
        for label, expected in GOLDEN_OUTPUTS.items()
        for difference in find_differences(expected, outputs[label], label)
    ]
    assert differences == []
