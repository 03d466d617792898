"""The environment variables by which tools reach an installation or a cache."""

from collections.abc import Mapping
from pathlib import Path

from worktree_tools.ecosystems.cargo import isolate_cargo_output
from worktree_tools.ecosystems.python.environments import activate_own_environment

# Their entries may name another checkout.
PATH_LIST_VARIABLES = frozenset(
    {
        *("PATH", "NODE_PATH", "PYTHONPATH", "BUNDLE_GEMFILE", "GOWORK", "TURBO_CACHE_DIR"),
        *("CARGO_TARGET_DIR", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT", "VIRTUAL_ENV"),
    }
)


def isolate_environment(
    environment: Mapping[str, str], checkout: Path, cache_directory: Path
) -> dict[str, str]:
    """Return `environment` without the installations and caches that checkouts would share.

    `cache_directory` belongs to `checkout` alone, and replaces the shared caches.
    """
    result = dict(environment)
    activate_own_environment(result, checkout)
    isolate_cargo_output(result, checkout, cache_directory)
    # Turborepo shares its cache between worktrees, and replays outputs with absolute paths.
    if any((checkout / name).exists() for name in ("turbo.json", "turbo.jsonc")):
        result["TURBO_CACHE_DIR"] = str(cache_directory / "turbo")
    return result


def deactivate_environment(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for an install. The active virtualenv may be another project's."""
    return {name: value for name, value in environment.items() if name != "VIRTUAL_ENV"}
