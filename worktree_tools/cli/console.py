"""Messages and progress on stderr. Hooks use this module, so it does not import click."""

import sys
import time
from contextlib import suppress

lazy import rich.console
lazy import rich.progress

from worktree_tools.progress import ProgressReporter

_PROGRESS_BAR_DELAY_SECONDS = 0.4


def print_message(text: str) -> None:
    """Print progress, a finding or a refusal to stderr, unless `text` is empty."""
    if text:
        with suppress(OSError):  # A closed pipe must not interrupt the operation.
            print(text, file=sys.stderr, flush=True)


class ConsoleReporter(ProgressReporter):
    """Shows child output and the progress bar on a terminal. Otherwise the log has the output."""

    def __init__(self, *, always_show_output: bool = False) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._shows_output = always_show_output or self._is_terminal
        self._copy_start_time: float | None = None
        self._progress_bar: rich.progress.Progress | None = None

    def report_message(self, text: str) -> None:
        print_message(text)

    def report_output(self, chunk: bytes) -> None:
        if self._shows_output:
            with suppress(BrokenPipeError):
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()

    def report_copy_progress(self, label: str, file_count: int) -> None:
        if self._is_terminal:
            self._copy_start_time = self._copy_start_time or time.monotonic()
            if time.monotonic() - self._copy_start_time > _PROGRESS_BAR_DELAY_SECONDS:
                bar = self._progress_bar = self._progress_bar or _start_progress_bar(label)
                bar.update(bar.task_ids[0], completed=file_count)
                bar.refresh()

    def report_copy_end(self) -> None:
        if self._progress_bar:
            self._progress_bar.stop()
        self._progress_bar = self._copy_start_time = None


def _start_progress_bar(label: str) -> rich.progress.Progress:
    bar = rich.progress.Progress(
        rich.progress.TextColumn("Copying {task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TextColumn("{task.completed:,} files"),
        rich.progress.TimeElapsedColumn(),
        console=rich.console.Console(stderr=True),
        transient=True,
        auto_refresh=False,  # A refresh thread would make forking the copy workers unsafe.
    )
    bar.add_task(label, total=None)
    bar.start()
    return bar
