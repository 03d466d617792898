"""Formats for values that appear in messages."""

from collections.abc import Sequence

_MAX_LISTED_NAMES = 4


def format_truncated_list(names: Sequence[str]) -> str:
    """Join the first few `names` into one printable line, and count the rest."""
    listed = ", ".join(n if n.isprintable() else repr(n) for n in names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def escape_control_characters(text: str) -> str:
    """Replace with `?` each character that could move the cursor or start a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


def format_duration(seconds: float) -> str:
    units = ((86400, "d"), (3600, "h"))
    unit_seconds, unit = next((pair for pair in units if seconds >= pair[0]), (60, "min"))
    return f"{max(0, round(seconds / unit_seconds))} {unit}"


def format_size(byte_count: int) -> str:
    units = ((10**9, "GB"), (10**6, "MB"))
    unit_bytes, unit = next((pair for pair in units if byte_count >= pair[0]), (1000, "kB"))
    return f"{byte_count / unit_bytes:.1f} {unit}"
