"""The former location of `has_merge_checks`."""

from worktree_tools.merge.gate import has_merge_checks as has_merge_checks
