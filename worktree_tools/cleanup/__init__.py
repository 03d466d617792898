"""Decides which worktrees can be removed, and removes them."""
