"""Creating worktrees and making them ready to use."""
