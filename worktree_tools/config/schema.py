"""The valid TOML keys, and parsing of one configuration file."""

import re
from collections.abc import Callable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple
lazy import difflib
lazy import tomllib

from worktree_tools.config.settings import (
    Check,
    CustomDependency,
    DependencyMethod,
    MergeStrategy,
    Workflow,
)
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.fs import convert_to_filesystem_text, read_user_text

# The validated TOML values of one file, by keys such as "merge.checks".
type ConfigLayer = dict[str, Any]

_MAX_TIMEOUT_SECONDS = 2_000_000  # poll() takes a 32-bit count of milliseconds.
_SIZE_PATTERN = r"(?i) *(\d{1,15}(?:\.\d+)?) *([kmgt]?)(i?)b? *"
_INVALID_PREFIX_PATTERN = r"[\0- ~^:?*\[\\\x7f]|^[-/.]|\.\.|//|/\.|@\{|\.lock/"


class ValueType(NamedTuple):
    description: str
    is_valid: Callable[[Any], bool]
    convert: Callable[[Any], object] = lambda value: value


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and "\0" not in value


def _is_repository_path(value: Any) -> bool:
    if not _is_text(value):
        return False
    path = Path(value)
    return bool(path.parts) and not path.is_absolute() and not {"..", ".git"} & set(path.parts)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_environment(value: object) -> bool:
    return isinstance(value, dict) and all(
        name.isascii() and name.isidentifier() and isinstance(text, str) and "\0" not in text
        for name, text in value.items()
    )


def _is_check(value: object) -> bool:
    if not isinstance(value, dict):
        return _is_text(value)
    patterns = value.get("paths", ["**"])
    has_patterns = bool(patterns) and _PATHS.is_valid(patterns)
    return value.keys() <= {"run", "paths"} and _is_text(value.get("run")) and has_patterns


def _convert_check(value: str | dict[str, Any]) -> Check:
    if isinstance(value, str):
        return Check(value)
    return Check(value["run"], tuple(value.get("paths", ())))


def _is_custom_dependency(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.keys() == {"path", "inputs", "install"}
        and _is_repository_path(value["path"])
        and _PATHS.is_valid(value["inputs"])
        and _is_text(value["install"])
    )


def _parse_size(value: object) -> int | None:
    if not (match := re.fullmatch(_SIZE_PATTERN, str(value))):
        return None
    number, prefix, binary_marker = match.groups()
    exponent = " kmgt".index(prefix.lower() or " ")
    return int(float(number) * (1024 if binary_marker else 1000) ** exponent)


def _define_list(
    description: str,
    is_valid: Callable[[Any], bool],
    convert: Callable[[Any], object] = lambda item: item,
) -> ValueType:
    return ValueType(
        f"a list of {description}",
        lambda value: isinstance(value, list) and all(map(is_valid, value)),
        lambda value: tuple(map(convert, value)),
    )


def _define_choice(enum_type: type[StrEnum]) -> ValueType:
    description = " or ".join(f'"{choice}"' for choice in enum_type)
    return ValueType(description, lambda value: value in list(enum_type), enum_type)


_TEXT = ValueType("a string that is not empty", _is_text)
_BRANCH_PREFIX = ValueType(
    'the start of a branch name, such as "me/"',
    lambda value: isinstance(value, str) and not re.search(_INVALID_PREFIX_PATTERN, value),
)
_BOOLEAN = ValueType("true or false", lambda value: isinstance(value, bool))
_COMMANDS = _define_list('commands, such as ["npm test"]', _is_text)
_PATHS = _define_list('paths inside the repository, such as [".env"]', _is_repository_path)
_SIZE = ValueType('a size, such as "2 GB"', lambda v: _parse_size(v) is not None, _parse_size)
_ENVIRONMENT = ValueType('a table of strings, such as { PORT = "{port}" }', _is_environment)
_VARIABLE_NAMES = _define_list(
    'variable names, such as ["DATABASE_URL"]', lambda name: _is_text(name) and name.isidentifier()
)
_TIMEOUT = ValueType(
    "a number of seconds above 0",
    lambda value: type(value) in (int, float) and value > 0,
    lambda value: min(value, _MAX_TIMEOUT_SECONDS),
)
_CHECKS = _define_list(
    'commands or tables, such as ["npm test", { run = "make docs", paths = ["docs/**"] }]',
    _is_check,
    _convert_check,
)
_CUSTOM_DEPENDENCIES = _define_list(
    'tables, such as [{ path = "deps", inputs = ["mix.lock"], install = "mix deps.get" }]',
    _is_custom_dependency,
    lambda table: CustomDependency(
        str(Path(table["path"])), tuple(table["inputs"]), table["install"]
    ),
)

# For each TOML key, the attribute of `Config` and the type of its value.
SETTINGS = {
    "worktree.root": ("root_template", _TEXT),
    "worktree.branch_prefix": ("branch_prefix", _BRANCH_PREFIX),
    "worktree.copy": ("copy_patterns", _PATHS),
    "worktree.link": ("link_patterns", _PATHS),
    "worktree.env": ("env_templates", _ENVIRONMENT),
    "worktree.shared_databases": ("shared_databases", _VARIABLE_NAMES),
    "worktree.setup": ("setup_commands", _CHECKS),
    "worktree.teardown": ("teardown_commands", _COMMANDS),
    "worktree.spares": ("spare_count", ValueType("a whole number, 0 or more", _is_count)),
    "worktree.spare_budget": ("spare_budget_bytes", _SIZE),
    "worktree.method": ("worktree_method", _define_choice(DependencyMethod)),
    "worktree.dependencies": ("custom_dependencies", _CUSTOM_DEPENDENCIES),
    "merge.target": ("target_branch", _TEXT),
    "merge.checks": ("checks", _CHECKS),
    "merge.strategy": ("merge_strategy", _define_choice(MergeStrategy)),
    "merge.push": ("push_after_merge", _BOOLEAN),
    "merge.timeout": ("timeout_seconds", _TIMEOUT),
    "merge.dependencies": ("check_method", _define_choice(DependencyMethod)),
    "merge.cache": ("check_cache_paths", _PATHS),
    "merge.allow_dirty_target": ("allow_dirty_target", _BOOLEAN),
    "cleanup.auto": ("auto_cleanup", _BOOLEAN),
    "cleanup.keep": ("keep_patterns", _define_list("branch names or patterns", _is_text)),
    "policy.workflow": ("workflow", _define_choice(Workflow)),
    "policy.allow_inplace_write": ("allow_inplace_write", _BOOLEAN),
    "policy.confine_agents": ("confine_agents", _BOOLEAN),
    "policy.read_only_commands": ("read_only_commands", _COMMANDS),
}


def read_layer(path: Path) -> ConfigLayer:
    return parse_layer(read_user_text(path), path)


def parse_layer(text: str | None, path: Path) -> ConfigLayer:
    """Parse and validate the `text` of a configuration file. Errors name `path`."""
    if not text:
        return {}
    try:
        document = tomllib.loads(convert_to_filesystem_text(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        message = f"{path} is not valid TOML: {error}."
        raise WttError(ErrorCode.BAD_CONFIG, message, "Correct that line.") from error
    layer = dict(_flatten_document(document))
    for key, value in layer.items():
        if key not in SETTINGS:
            remedy = f"The nearest valid key is `{_find_nearest_key(key)}`."
            raise WttError(ErrorCode.BAD_CONFIG, f"{path} has an unknown key, `{key}`.", remedy)
        if not (value_type := SETTINGS[key][1]).is_valid(value):
            message = f"{path} has an invalid value for `{key}`: {value!r:.80}."
            raise WttError(ErrorCode.BAD_CONFIG, message, f"Set it to {value_type.description}.")
    return layer


def _flatten_document(document: dict[str, object]) -> Iterator[tuple[str, object]]:
    for section, table in document.items():
        is_section = any(key.startswith(f"{section}.") for key in SETTINGS)
        if isinstance(table, dict) and (table or is_section):
            yield from ((f"{section}.{name}", value) for name, value in table.items())
        else:
            yield section, table


def _find_nearest_key(unknown_key: str) -> str:
    same_name_keys = [key for key in SETTINGS if key.endswith("." + unknown_key.split(".")[-1])]
    return (same_name_keys or difflib.get_close_matches(unknown_key, SETTINGS, n=1, cutoff=0))[0]
