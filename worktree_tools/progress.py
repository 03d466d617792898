"""The interface through which long operations report progress without printing."""


class ProgressReporter:
    """Discards every report. The command line passes a subclass that writes to stderr."""

    def report_message(self, text: str) -> None:
        """Report the current step in one line."""

    def report_output(self, chunk: bytes) -> None:
        """Report output of a child process as it arrives."""

    def report_copy_progress(self, label: str, file_count: int) -> None:
        """Report the files copied so far. The source is walked once, so there is no total."""

    def report_copy_end(self) -> None:
        """Report that the copy has completed or failed."""


NULL_REPORTER = ProgressReporter()
