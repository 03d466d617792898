"""Stores removed worktrees, and restores them."""
