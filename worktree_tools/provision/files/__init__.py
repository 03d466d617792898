"""Copying and linking ignored paths into a worktree."""
