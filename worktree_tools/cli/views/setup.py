"""The text and JSON forms of a setup result."""

from worktree_tools.cli.console import print_message
from worktree_tools.formatting import format_truncated_list
from worktree_tools.provision.findings import Finding, FindingCode
lazy from worktree_tools.provision.setup import SetupResult


def report_setup_result(result: SetupResult, *, lists_skipped_paths: bool = False) -> None:
    """Print the findings and the provisioned paths to stderr, or nothing if there are none.

    Paths that are skipped on purpose are the same for every worktree, so they are printed only
    with `lists_skipped_paths`.
    """
    for finding in result.findings:
        if lists_skipped_paths or finding.code is not FindingCode.SKIPPED:
            print_message(finding.message)
    if not result.is_ready:
        print_message(f"Not ready: {result.path}")
    elif entries := result.provisioned_paths:
        paths = format_truncated_list([entry.path for entry in entries])
        print_message(f"Ready, with {paths} ({', '.join(sorted({e.method for e in entries}))}).")


def serialize_setup_result(result: SetupResult) -> dict[str, object]:
    return {
        "path": result.path,
        "branch": result.branch,
        "ready": result.is_ready,
        "placed": [
            {"path": entry.path, "method": entry.method, "spare": entry.from_spare}
            for entry in result.provisioned_paths
        ],
        "findings": list(map(serialize_finding, result.findings)),
    }


def serialize_finding(finding: Finding) -> dict[str, object]:
    code, path, key, message = finding.code, finding.path, finding.key, finding.message
    return {"code": code, "path": path, "key": key, "message": message}
