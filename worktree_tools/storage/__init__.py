"""The locations and formats of everything that worktree-tools stores."""
