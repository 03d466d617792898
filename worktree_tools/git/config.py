"""Read and write git's configuration."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from worktree_tools.fs import read_bytes_if_exists
from worktree_tools.git.runner import Git


def get_git_version(git: Git) -> tuple[int, ...]:
    """Return the major and the minor version."""
    return tuple(map(int, git.run("version").text.split()[2].split(".")[:2]))


def read_config_values(git: Git, key: str) -> list[str]:
    return git.run("config", "-z", "--get-all", key, allowed_statuses=(0, 1)).fields


def read_config_value(git: Git, key: str) -> str | None:
    return next(reversed(read_config_values(git, key)), None)


def read_config_boolean(git: Git, key: str) -> bool | None:
    """Return the value of `key`, or None if it is unset or is not a boolean."""
    value = git.run("config", "--type=bool", key, allowed_statuses=None).text
    return value == "true" if value else None


def set_config_include(git: Git, config_file: Path, include_path: str, *, enabled: bool) -> None:
    """Add `include_path` to the includes of `config_file`, or remove it."""
    is_included = f"= {include_path}\n".encode() in (read_bytes_if_exists(config_file) or b"")
    if is_included != enabled:
        action = ("--add",) if enabled else ("--fixed-value", "--unset-all")
        git.run("config", "--file", config_file, *action, "include.path", include_path)


def read_branch_config(git: Git, branch: str) -> dict[str, list[str]]:
    """Return the values in the branch's section of the repository's configuration, by key."""
    variables = read_branch_variables(git, prefix="").get(branch, {})
    return {f"branch.{branch}.{name}": values for name, values in variables.items()}


def read_branch_variables(git: Git, prefix: str) -> dict[str, dict[str, list[str]]]:
    """Return each branch's values of the variables whose lower-case names start with `prefix`."""
    content = read_bytes_if_exists(git.git_directory / "config") or b""
    if (
        prefix or "[branch"
    ).encode() not in content.lower():  # Saves a process in most repositories.
        return {}
    variables: dict[str, dict[str, list[str]]] = {}
    # `--get-regexp` would not match a branch name that is invalid in the locale's encoding.
    for field in git.run("config", "--local", "--list", "-z").fields:
        key, _, value = field.partition("\n")
        branch, _, name = key.removeprefix("branch.").rpartition(".")
        if key.startswith("branch.") and name.startswith(prefix):
            variables.setdefault(branch, {}).setdefault(name, []).append(value)
    return variables


def set_config_value(git: Git, key: str, value: str, *, append: bool = False) -> None:
    args = ("config", "--local", "--add" if append else "--replace-all", "--", key, value)
    git.run_with_retries(*args, detached=True)  # Git does not wait for `config.lock`.


def remove_branch_config(git: Git, branch: str) -> None:
    args = ("config", "--local", "--remove-section", f"branch.{branch}")
    git.run(*args, allowed_statuses=None, detached=True)


def add_config_values(git: Git, values: Mapping[str, Sequence[str]]) -> None:
    """Add each value to the repository's configuration, unless its key already has it."""
    options = ("--local", "--fixed-value", "--replace-all")
    for key, key_values in values.items():
        for value in key_values:
            git.run("config", *options, "--", key, value, value, detached=True)


def read_config_subsections(git: Git, section: str, variable: str, *options: str) -> dict[str, str]:
    """Return the value of each key `section.NAME.variable`, by NAME."""
    query = ("config", *options, "-z", "--get-regexp", rf"^{section}\..*\.{variable}$")
    pairs = (field.partition("\n") for field in git.run(*query, allowed_statuses=(0, 1)).fields)
    return {key[len(section) + 1 : -len(variable) - 1]: value for key, _, value in pairs}
