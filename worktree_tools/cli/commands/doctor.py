import textwrap

from worktree_tools.cli.output import CommandOutput, define_command
from worktree_tools.doctor import Diagnostic, Severity, collect_diagnostics
from worktree_tools.repository import read_repository_snapshot


@define_command("doctor", example="wtt doctor")
def run_doctor() -> CommandOutput:
    """Report what does not work, and how to fix it.

    The exit status is 1 if there is a fault.
    """
    diagnostics = collect_diagnostics(read_repository_snapshot())
    has_fault = any(diagnostic.severity is Severity.FAULT for _, diagnostic in diagnostics)
    checks = [
        {"topic": topic, "status": severity, "message": message, "remedy": remedy}
        for topic, (severity, message, remedy) in diagnostics
    ]
    text = "\n".join(_format_diagnostic(topic, diagnostic) for topic, diagnostic in diagnostics)
    return CommandOutput({"ok": not has_fault, "checks": checks}, text, int(has_fault))


def _format_diagnostic(topic: str, diagnostic: Diagnostic) -> str:
    label = "FAULT" if diagnostic.severity is Severity.FAULT else diagnostic.severity
    prefix = f"{label:<6}{topic:<11}"
    text = f"{diagnostic.message}\n{diagnostic.remedy}".rstrip()
    return prefix + textwrap.indent(text, " " * len(prefix)).lstrip()
