"""Checkpoints of a worktree's unsaved state: recording, storing and restoring them."""
