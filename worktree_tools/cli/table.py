"""Tables for a terminal, and tab-separated lines for a pipe. Only the former imports rich."""

import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple
lazy import shutil
lazy import textwrap

lazy import rich.console
lazy import rich.live
lazy import rich.table
lazy import rich.text

from worktree_tools.formatting import escape_control_characters

# Plain text, or words with a rich style each.
type Cell = str | Sequence[tuple[str, str]]

_NOTE_INDENT = " " * 4
_COLUMN_GAP = 2


class Column(NamedTuple):
    heading: str
    justify: Literal["left", "right"] = "left"
    # If the table is too wide, the columns that have this are truncated to it, the last one first.
    min_width: int | None = None


class TableRow(NamedTuple):
    cells: Sequence[Cell]
    notes: Sequence[str] = ()  # Each is printed below the row, across all columns.


def format_tab_separated(rows: Iterable[Iterable[str]]) -> str:
    return "\n".join("\t".join(map(escape_control_characters, row)) for row in rows)


def is_color_enabled() -> bool:
    is_declined = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not is_declined


def format_table(columns: Sequence[Column], rows: Sequence[TableRow]) -> str:
    """Return a table with one line for each row, which fits the terminal's width."""
    terminal_width = shutil.get_terminal_size().columns
    cell_rows = [[column.heading for column in columns], *(row.cells for row in rows)]
    widths = [max(_build_text(c).cell_len for c in cells) for cells in zip(*cell_rows, strict=True)]
    for index, column in reversed(list(enumerate(columns))):
        excess = sum(widths) + _COLUMN_GAP * (len(widths) - 1) - terminal_width
        if excess > 0 and column.min_width is not None:
            widths[index] = max(widths[index] - excess, min(widths[index], column.min_width))
    table = rich.table.Table(box=None, padding=(0, _COLUMN_GAP, 0, 0), pad_edge=False)
    for column, width in zip(columns, widths, strict=True):
        table.add_column(column.heading, justify=column.justify, width=width, no_wrap=True)
    for row in rows:
        table.add_row(*map(_build_text, row.cells))
    output = io.StringIO()
    console = rich.console.Console(
        file=output,
        width=terminal_width,
        color_system="standard" if is_color_enabled() else None,
    )
    # Rich has no cells that span columns, so the notes are inserted between its lines.
    notes_by_line = [(), *(row.notes for row in rows)]
    for segments, notes in zip(console.render_lines(table), notes_by_line, strict=True):
        line = rich.text.Text.assemble(*((part.text, part.style or "") for part in segments))
        line.rstrip()
        console.print(line)
        for note_line in (*_wrap_note(note, terminal_width) for note in notes):
            console.print(rich.text.Text(note_line, style="dim"), soft_wrap=True)
    return output.getvalue().removesuffix("\n")


def show_live_frames(frames: Iterable[str]) -> None:
    """Display each text in place of the previous one, on the terminal's alternate screen."""
    with rich.live.Live(screen=True, auto_refresh=False) as live:
        for frame in frames:
            live.update(rich.text.Text.from_ansi(frame), refresh=True)


def _build_text(cell: Cell) -> rich.text.Text:
    words = [(cell, "")] if isinstance(cell, str) else cell
    texts = (rich.text.Text(escape_control_characters(word), style) for word, style in words)
    return rich.text.Text(" ").join(texts)


def _wrap_note(note: str, width: int) -> list[str]:
    # A path or a command must stay in one piece, so that it can be copied.
    lines = textwrap.wrap(
        escape_control_characters(note),
        max(1, width - len(_NOTE_INDENT)),
        break_on_hyphens=False,
        break_long_words=False,
    )
    return [_NOTE_INDENT + line for line in lines]
