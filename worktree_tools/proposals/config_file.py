"""Verifying and writing the proposed config, and choosing `worktree.method` for one clone."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from worktree_tools.config.schema import SETTINGS, parse_layer, read_layer
from worktree_tools.config.settings import DependencyMethod
from worktree_tools.ecosystems.base import Project
from worktree_tools.errors import ErrorCode, WttError
from worktree_tools.filetree.copy import can_clone_between
from worktree_tools.fs import read_user_text, write_atomically
from worktree_tools.merge.results import CheckFailure, MergeReason
from worktree_tools.progress import ProgressReporter
from worktree_tools.proposals.base import Proposal
from worktree_tools.proposals.detection import ProposedConfig
from worktree_tools.provision.files.copy_plan import build_source_plan
from worktree_tools.repository import RepositorySnapshot
lazy from worktree_tools.merge.check_run import run_hermetic_checks
lazy from worktree_tools.merge.check_worktree import lock_check_worktree

_MAX_VERIFICATION_SECONDS = 600  # For one command. It may be a server that never exits.
_METHOD_KEY = "worktree.method"
_TEMPLATE = """\
# After changing a command here, run `wtt trust`.
# Dependencies and .env files are detected and need no setting.

[worktree]
# Run in each new worktree, after its files are copied.
setup = {setup}
{env}
[merge]
# These must pass on the merged result before the target branch is updated.
checks = {checks}
{cache}"""
_ENV_TEMPLATE = "# Each worktree has a port of its own.\nenv = {}\n"
_CACHE_TEMPLATE = "# Build output that is kept between runs of the checks.\ncache = {}\n"


def format_config(config: ProposedConfig) -> str:
    """Return the text of the config file. A rejected proposal is a comment, with the reason."""
    env, cache = config.env_templates, config.cache_paths
    return _TEMPLATE.format(
        setup=_format_proposals(config.setup_proposals),
        env=_ENV_TEMPLATE.format(_format_value(env)) if env else "",
        checks=_format_proposals(config.check_proposals),
        cache=_CACHE_TEMPLATE.format(_format_value(cache)) if cache else "",
    )


def verify_proposals(
    snapshot: RepositorySnapshot, config: ProposedConfig, progress: ProgressReporter
) -> ProposedConfig:
    """Run each proposal on the target in the check worktree, and reject those that fail there.

    Raise `WttError` if setup fails with no proposal at all, since then none can be judged.
    """
    if not (target := snapshot.branches.get(snapshot.target)):
        message = f"{snapshot.target} has no commit on which to verify the commands."
        raise WttError(ErrorCode.NOT_READY, message, "Commit the project first.")

    def run_proposals(setup: Sequence[Proposal], checks: Sequence[Proposal]) -> CheckFailure | None:
        trial_config = snapshot.config._replace(
            setup_commands=_convert_setting("worktree.setup", [p.config_value for p in setup]),
            env_templates=config.env_templates or snapshot.config.env_templates,
            timeout_seconds=min(snapshot.config.timeout_seconds, _MAX_VERIFICATION_SECONDS),
            unapproved_keys=frozenset(),  # An approval of an earlier file may remain.
        )
        commands = [proposal.shell_line for proposal in checks]
        try:
            with lock_check_worktree(snapshot.reload(trial_config), progress) as trial:
                return run_hermetic_checks(
                    trial, target.tip, target.tip, commands, progress, lambda: None
                )
        except WttError as error:
            if error.code is not ErrorCode.NOT_READY:  # That code is a timeout of the setup.
                raise
            return CheckFailure(MergeReason.NOT_READY, error.message.rstrip("."), "")

    def select_setup() -> list[Proposal]:
        if failure := run_proposals((), ()):
            message = f"{failure.cause}, so no command can be verified.\n{failure.detail}"
            remedy = "Nothing was written. Fix the cause, or accept the commands unverified."
            raise WttError(ErrorCode.NOT_READY, message.strip(), remedy)
        accepted: list[Proposal] = []
        for proposal in config.setup_proposals:
            if failure := run_proposals([*accepted, proposal], ()):
                failures[proposal] = failure
            else:
                accepted.append(proposal)
        return accepted

    failures: dict[Proposal, CheckFailure] = {}
    setup, checks = config.setup_proposals, config.check_proposals
    failure = run_proposals(setup, checks)
    if failure and not failure.command:
        setup = select_setup()
        failure = run_proposals(setup, checks)
    while failure:  # A run ends at the first check that fails, so the next run starts after it.
        index = next((i for i, p in enumerate(checks) if p.shell_line == failure.command), 0)
        failures |= dict.fromkeys(checks[index : index + 1], failure)
        checks = checks[index + 1 :]
        failure = run_proposals(setup, checks) if checks else None
    proposals = [proposal._replace(failure=failures.get(proposal)) for proposal in config.proposals]
    return config._replace(proposals=proposals)


def can_clone_into_worktrees(snapshot: RepositorySnapshot) -> bool:
    root = snapshot.worktree_root
    existing_directory = next(path for path in (root, *root.parents) if path.exists())
    return can_clone_between(snapshot.common_directory, existing_directory)


def list_linkable_projects(snapshot: RepositorySnapshot) -> list[Project]:
    """Return the installed projects whose copies `worktree.method = "install"` would replace."""
    if snapshot.config.worktree_method is DependencyMethod.INSTALL:
        return []
    projects = build_source_plan(snapshot).projects
    return [p for p in projects if p.can_install_from_store and p.list_installed_paths()]


def has_method_setting(snapshot: RepositorySnapshot) -> bool:
    return _METHOD_KEY in read_layer(snapshot.paths.local_config) | (snapshot.project_layer or {})


def set_install_method(snapshot: RepositorySnapshot) -> None:
    """Add `worktree.method = "install"` to this clone's own config, keeping its other text."""
    path = snapshot.paths.local_config
    text = read_user_text(path) or ""
    if header := re.search(r"(?m)^\s*\[\s*worktree\s*\].*", text):
        text = f'{text[: header.end()]}\nmethod = "install"{text[header.end() :]}'
    elif re.search(r"(?m)^\s*worktree\.", text):
        text = f'{_METHOD_KEY} = "install"\n{text}'
    else:
        text = f'{text}\n[worktree]\nmethod = "install"\n'.lstrip()
    parse_layer(text, path)  # Raises for a layout that cannot be extended.
    write_atomically(path, text.encode())


def _convert_setting(key: str, value: object) -> Any:
    return SETTINGS[key][1].convert(value)


def _format_proposals(proposals: Sequence[Proposal]) -> str:
    if len(proposals) < 2 and not any(proposal.failure for proposal in proposals):
        return _format_value([proposal.config_value for proposal in proposals])
    lines = []
    for proposal in proposals:
        line = f"{_format_value(proposal.config_value)},"
        if proposal.failure:
            line = f"# {line}  # {proposal.rejection_reason}"
        lines.append(f"    {line}\n")
    return f"[\n{''.join(lines)}]"


def _format_value(value: object) -> str:
    """Format a TOML value. Its strings and arrays have the syntax of JSON."""
    if isinstance(value, Mapping):
        keys = (key if re.fullmatch(r"(?a)[\w-]+", key) else json.dumps(key) for key in value)
        pairs = zip(keys, map(_format_value, value.values()), strict=True)
        return f"{{ {', '.join(f'{key} = {text}' for key, text in pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    return json.dumps(value, ensure_ascii=False)
