"""Operations on normalized, slash-separated paths that are relative to a checkout."""


def list_parent_paths(relative_path: str) -> list[str]:
    """Return the ancestors of `relative_path`, the outermost first, without the root."""
    return [relative_path[:index] for index, char in enumerate(relative_path) if char == "/"]


def list_enclosing_directories(directory: str) -> list[str]:
    """Return the ancestors of `directory`, the nearest first, ending with the root `.`."""
    return [] if directory == "." else [*reversed(list_parent_paths(directory)), "."]


def is_env_file(relative_path: str) -> bool:
    """Return whether the name is that of an env file: `.env.local`, `app.env` or `.dev.vars`."""
    name = relative_path.rpartition("/")[2]
    return name.startswith((".env", ".dev.vars")) or name.endswith((".env", ".flaskenv"))
