"""Ignored paths that tools regenerate by themselves."""

# Only unambiguous names: `build`, `dist`, `out` and `.cache` may contain anything.
CACHE_NAMES = frozenset(
    {
        ".wtt-cache",
        ".wtt-staging",
        ".DS_Store",
        ".eslintcache",
        ".import_linter_cache",
        ".mypy_cache",
        ".nyc_output",
        ".parcel-cache",
        ".php-cs-fixer.cache",
        ".php_cs.cache",
        ".phpunit.cache",
        ".phpunit.result.cache",
        ".rspec_status",
        ".pytest_cache",
        ".ruff_cache",
        ".stylelintcache",
        ".turbo",
        "__pycache__",
    }
)
_CACHE_PATHS = ("/.angular/cache/", "/.husky/_/", "/.next/cache/", "/.nx/cache/", ".tsbuildinfo/")


def is_cache_path(relative_path: str) -> bool:
    """Return whether `relative_path` is a known cache or is inside one."""
    path = f"/{relative_path}/"
    if ".egg-info/" in path and "/site-packages/" not in path:  # An editable install's metadata.
        return True
    return any(part in path for part in _CACHE_PATHS) or not CACHE_NAMES.isdisjoint(path.split("/"))
