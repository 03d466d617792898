"""Edit our rules in `info/exclude`. A comment above each rule gives the reason for it."""

import os
import re
from collections.abc import Iterable


def add_rule(content: bytes, reason: str, relative_path: str) -> bytes:
    rule = _format_rule(reason, relative_path)
    separator = b"\n" if content and not content.endswith(b"\n") else b""
    return content if rule in content else content + separator + rule


def remove_rules(content: bytes, reason: str, kept_paths: Iterable[str]) -> bytes:
    kept_rules = {_format_rule(reason, relative_path) for relative_path in kept_paths}
    pattern = re.escape(_format_comment(reason)) + rb".*\n"
    return re.sub(pattern, lambda match: match[0] if match[0] in kept_rules else b"", content)


def _format_comment(reason: str) -> bytes:
    return f"# worktree-tools: {reason}\n".encode()


def _format_rule(reason: str, relative_path: str) -> bytes:
    pattern = re.sub(r"([\\*?\[ ])", r"\\\1", relative_path).replace("\n", "?")
    return _format_comment(reason) + os.fsencode(f"/{pattern}\n")
