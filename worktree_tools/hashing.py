"""Digests of Python values, for cache keys."""

lazy import hashlib


def hash_values(*values: object) -> str:
    """Hash values whose `repr` is deterministic. Sort sets and dictionaries first."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
