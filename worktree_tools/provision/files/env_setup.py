"""The setup step that adapts a worktree's `.env` files."""

import os

from worktree_tools.git.index import select_ignored_paths
from worktree_tools.provision.context import SetupContext
from worktree_tools.provision.environment import expand_env_templates
from worktree_tools.provision.files import env_file
from worktree_tools.provision.files.env_file import ENV_FILE_NAME
from worktree_tools.provision.findings import Finding, FindingCode
from worktree_tools.provision.metadata import ProvisionedPath, ProvisionMethod


def apply_env_templates(context: SetupContext) -> None:
    """Write `worktree.env` into `.env` once, so that the user's later edits are kept."""
    values, record = expand_env_templates(context.snapshot, context.worktree), context.record
    path = context.checkout / ENV_FILE_NAME
    if not values or (values == record.env_values and path.exists()):
        return
    obstacle = None
    if ENV_FILE_NAME in context.tracked_paths:
        obstacle = FindingCode.TRACKED, "is tracked"
    elif ProvisionedPath(ENV_FILE_NAME, ProvisionMethod.LINK) in record.provisioned_paths:
        obstacle = FindingCode.SHARED_LINK, "is shared with the main checkout"
    elif path.exists() and not path.is_file():
        obstacle = FindingCode.SHARED_LINK, "is not a regular file"
    elif not select_ignored_paths(context.worktree.git, [ENV_FILE_NAME]):
        obstacle = FindingCode.NOT_IGNORED, "is not in .gitignore"
    if obstacle:
        message = (
            f"{ENV_FILE_NAME} {obstacle[1]}, so `worktree.env` was not written to it. "
            'Commands that wtt starts have the values; in a shell, run `eval "$(wtt env)"`.'
        )
        context.findings.append(Finding(obstacle[0], ENV_FILE_NAME, "worktree.env", message))
    else:
        # A link to another copied file stays a link. Any other link is replaced by a file.
        target = os.path.relpath(os.path.realpath(path), context.checkout)
        target = target if target in record.file_digests else ENV_FILE_NAME
        is_unedited = not path.exists() or context.is_unedited_file(target)
        env_file.write_env_values(context.checkout / target, values)
        context.save_file_digests([target] if is_unedited else [])
    context.save_record(context.record._replace(env_values=values))


def report_absent_env_paths(context: SetupContext) -> None:
    """Add a finding for each relocated path that exists in the source but not in the worktree."""
    source = context.snapshot.source_directory
    for name in filter(env_file.is_env_file, context.record.file_digests):
        content = env_file.read_env_file(source / name)
        references = env_file.SourceReferences(content, source, context.checkouts)
        for key in references.values:
            for path in references.list_relative_paths(key):
                if (source / path).exists() and not (context.checkout / path).exists():
                    message = (
                        f"{key} in {name} names {path}, which only the main checkout has. "
                        "To copy it, add it to .worktreeinclude or `worktree.copy`."
                    )
                    context.findings.append(Finding(FindingCode.ABSENT, path, None, message))
