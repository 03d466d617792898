"""Spares: copies that are built before a worktree needs them."""
