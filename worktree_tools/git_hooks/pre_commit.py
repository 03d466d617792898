"""The configuration and the hook scripts of pre-commit and prek."""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from worktree_tools.fs import read_user_text, write_atomically
from worktree_tools.git.hooks import (
    HOOK_PROGRAM_PATTERN,
    get_hook_path,
    list_config_hooks,
    list_hook_programs,
)
from worktree_tools.git.runner import Git
from worktree_tools.git_hooks.events import INSTALL_ID, GitHook, HookFeature
from worktree_tools.repository import RepositorySnapshot

STAGES_BY_ID: Mapping[str, tuple[str, ...]] = frozendict(
    {
        INSTALL_ID: ("pre-commit",),
        HookFeature.SETUP: (GitHook.POST_CHECKOUT,),
        HookFeature.SWITCH_RECORDING: (GitHook.POST_CHECKOUT,),
        HookFeature.MERGE_CHECKS: (GitHook.PREPARE_COMMIT_MSG, GitHook.POST_MERGE),
        HookFeature.CLEANUP: (GitHook.POST_MERGE, GitHook.POST_REWRITE),
    }
)
PRE_COMMIT_CONFIG_NAMES = (".pre-commit-config.yaml", ".pre-commit-config.yml", "prek.toml")


def build_id_pattern(hook_id: str) -> str:
    """Return a pattern for a line that lists `hook_id`, valid for both `re` and `grep -E`."""
    return f"""^([^#]*[^-_0-9A-Za-z#])?id["']? *[:=] *["']?{hook_id}([^-_.0-9A-Za-z]|$)"""


def list_configured_ids(work_tree: Path) -> list[str]:
    texts = (read_user_text(work_tree / name) or "" for name in PRE_COMMIT_CONFIG_NAMES)
    lines = "\n".join(texts).splitlines()
    patterns = {hook_id: re.compile(build_id_pattern(hook_id)) for hook_id in STAGES_BY_ID}
    return [hook_id for hook_id, pattern in patterns.items() if any(map(pattern.match, lines))]


def list_required_stages(work_tree: Path) -> list[str]:
    """Return the git hooks that our ids in the configuration of `work_tree` need."""
    hook_ids = list_configured_ids(work_tree)
    return sorted({stage for hook_id in hook_ids for stage in STAGES_BY_ID[hook_id]})


def is_stage_installed(git: Git, stage: str) -> bool:
    return is_pre_commit_script(get_hook_path(git, stage)) or any(
        name.startswith(("pre-commit", "prek")) for name in list_config_hooks(git, stage)
    )


def is_pre_commit_script(hook_path: Path) -> bool:
    return os.access(hook_path, os.X_OK) and b"hook-impl" in hook_path.read_bytes()


def redirect_pre_commit_scripts(snapshot: RepositorySnapshot) -> None:
    """Make scripts that run a linked worktree's program run the source's, if it has the program.

    Otherwise every commit would fail once that worktree has been removed.
    """
    for hook_path, program in list_hook_programs(snapshot.common_directory).items():
        worktree = snapshot.find_containing_worktree(program)
        if worktree and worktree != snapshot.source:
            relative_path = program.relative_to(worktree.path)
        elif not program.exists():
            relative_path = Path(*program.parts[-3:])  # As in `.venv/bin/python`.
        else:
            continue
        replacement = snapshot.source_directory / relative_path
        has_manager = replacement.name == "prek" or replacement.with_name("pre-commit").exists()
        if has_manager and replacement.exists():
            value = os.fsencode(shlex.quote(str(replacement)))
            parts = re.split(HOOK_PROGRAM_PATTERN, hook_path.read_bytes(), maxsplit=1)
            write_atomically(hook_path, parts[0] + parts[1] + value + parts[3])
